"""What a running node can learn about its run, and do to it."""

from time import monotonic
from typing import Any

from loom.errors import ConfigError
from loom.graph.commands import S, Update
from loom.graph.run import Task, current_task


class Runtime:
    """`node` is a path such as "research/search" inside a subgraph. Steps count from 1.

    `parallel` is set if the node, or a subgraph around it, shares its step with another.
    """

    __slots__ = ("_name", "_task", "node", "parallel", "step", "thread")

    def __init__(self, task: Task) -> None:
        self._task, self._name = task, task.node
        self.thread: str | None = task.run.journal.thread if task.run.journal else None
        self.node: str = task.prefix + task.node
        self.step: int = task.frame.step + 1
        self.parallel: bool = task.parallel

    async def save(self, update: Update[S]) -> S:
        """Apply and store `update` now, with the node unfinished, and return the new state.

        If the node runs again, it starts from that state. What it returns applies on top of it.
        """
        task, run = self._task, self._task.run
        if task.node != self._name or task.frame.step + 1 != self.step:
            raise ConfigError(f"Node {self.node!r} has ended, so it can no longer save.")
        task.branch.apply(update.apply, self.node)
        state: S = task.branch.state
        if run.journal:
            await run.commit()
        elif monotonic() > run.yield_at:
            await run.give_way()
        return state

    @property
    def state(self) -> Any:
        """The state that the node was given, with what it has saved since."""
        return self._task.branch.state

    def __repr__(self) -> str:
        return f"Runtime(thread={self.thread!r}, node={self.node!r}, step={self.step})"


def runtime() -> Runtime:
    """The thread, node and step that the calling code runs in."""
    task = current_task.get()
    if task is None or not task.node:
        raise ConfigError("runtime() works only inside a node that a graph is running.")
    return Runtime(task)
