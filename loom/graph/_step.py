"""The step loop, which runs a graph, a subgraph or a map."""

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from itertools import islice
from time import monotonic
from typing import Any

import anyio
import anyio.lowlevel
from attrs import Factory, define

from loom import tracing
from loom.errors import LoomError
from loom.graph._commands import START, Interrupt, Node, Update
from loom.graph._errors import NodeError, StepLimitError, blame
from loom.graph._merge import Branch, Merge, ParallelStep
from loom.graph._progress import Plan, Progress
from loom.graph._snapshot import Pause
from loom.graph._thread import ThreadWriter
from loom.stream import CheckpointSaved, NodeFinished, NodeStarted, current_writer, events_from

YIELD_EVERY = 0.002
"""Seconds between yields to the event loop. One yield costs as much as several steps."""

GRACE = 2.0
"""Seconds that a failed branch's siblings get to finish and be saved."""

PAUSED_INSIDE = Interrupt[Any]()
"""What the node of a subgraph or a map returns when a node inside it has paused."""


@define(eq=False)
class Run:
    """What all the nodes of one `execute` or `resume` share."""

    storage: ThreadWriter | None
    thread: str | None
    deps: object
    yield_at: float = Factory(lambda: monotonic() + YIELD_EVERY)

    async def give_way(self) -> None:
        """Let other tasks run if it is time, and notice a cancel that a save has held off."""
        if monotonic() > self.yield_at:
            await anyio.lowlevel.checkpoint()
            self.yield_at = monotonic() + YIELD_EVERY
        elif self.storage:
            await anyio.lowlevel.checkpoint_if_cancelled()


@define(eq=False)
class NodeCall:
    """One call of a node, which `runtime()` describes."""

    runner: "Runner"
    name: str
    branch: Branch
    ended: bool = False


current_call: ContextVar[NodeCall | None] = ContextVar("loom_node_call", default=None)


class Runner:
    """Advances one `Progress`, on the state that `branch` holds.

    `prefix` is the path of the subgraph or map, with a slash at its end, and is empty for the
    outermost graph. `in_parallel` says whether anything around it has siblings.
    """

    def __init__(
        self,
        run: Run,
        plan: Plan,
        progress: Progress,
        branch: Branch,
        prefix: str = "",
        in_parallel: bool = False,
    ) -> None:
        self.run, self.plan, self.progress, self.branch = run, plan, progress, branch
        self.prefix, self.in_parallel = prefix, in_parallel
        self._writer = current_writer()

    async def advance(self) -> None:
        """Take steps until the graph is done or paused."""
        run, plan, progress = self.run, self.plan, self.progress
        outermost, last_step = not self.prefix, progress.step + plan.max_steps
        while nodes := progress.nodes:
            if progress.step == last_step:
                raise StepLimitError(
                    f"The graph {plan.name!r} was not done after {plan.max_steps:,} steps (next: "
                    f"{', '.join(nodes)}). Mend the loop, or raise the limit with with_max_steps()."
                )
            finished = False
            if len(nodes) > 1:
                await self.run_branches(plan.nodes, len(nodes))
            elif progress.unfinished:
                finished = await self._run_node(nodes[0], plan.nodes[nodes[0]], self.branch)
            if progress.unfinished:
                if outermost:
                    await self.save(next(iter(progress.unfinished)), release=True)
                return
            step = progress.step + 1
            try:
                self._follow_edges()
            except Exception:
                await self.save(nodes[-1], finished_in=step if finished else None)
                raise
            if run.storage or self._writer:
                release = outermost and progress.done
                await self.save(nodes[-1], finished_in=step if finished else None, release=release)
            if progress.nodes:
                await run.give_way()

    async def run_branches(self, nodes: Mapping[str, Node[Any]], at_once: int) -> None:
        """Run the step's unfinished nodes in parallel, and merge their updates."""
        progress = self.progress
        step = progress.parallel = progress.parallel or ParallelStep(self.branch.state)
        merge = Merge(self.branch, step, progress.nodes, progress.unfinished, self.prefix)

        async def run_branch(name: str) -> None:
            branch = merge.start_branch(name)
            if finished := await self._run_node(name, nodes[name], branch):
                step.views.pop(name, None)
                if progress.is_map:
                    branch.state = None  # There may be thousands, each as large as the state.
            # A checkpoint lists every pause, so a map's pauses wait for the next save.
            if finished or not progress.is_map:
                await self.save(name, finished_in=progress.step + 1 if finished else None)
            if progress.unfinished:
                await self.run.give_way()

        grace = GRACE if self.run.storage else 0
        try:
            await _run_all(run_branch, list(progress.unfinished), at_once, grace)
        except Exception as error:
            # Middleware around a subgraph may go on from here, so the state should be in order.
            try:
                merge.close()
            except LoomError as conflict:
                error.add_note(f"Merging the branches failed too: {conflict}")
            raise
        merge.close()

    async def save(
        self, name: str, *, finished_in: int | None = None, release: bool = False
    ) -> None:
        """Save on behalf of node `name`, and then tell the listener.

        In that order, a listener who leaves on an event loses nothing that it saw.

        Args:
            finished_in: The step in which the node has just finished, if it has.
            release: Whether this is the run's last save.
        """
        storage = self.run.storage
        saved = storage and await storage.save(release=release)
        if self._writer:
            if finished_in:
                await self._writer(NodeFinished(name, finished_in))
            if saved and storage:
                event = CheckpointSaved(saved.thread, storage.step, saved.checkpoint, node=name)
                await self._writer(event)

    def _follow_edges(self) -> None:
        progress, wiring = self.progress, self.plan.wiring
        due = progress.waiting
        for name in progress.nodes:
            due += wiring.follow(name, self.branch.state, self.prefix)
        progress.begin_step(*wiring.schedule(due))
        progress.parallel = None
        progress.step += 1

    async def _run_node(self, name: str, node: Node[Any], branch: Branch) -> bool:
        """Call a node and carry out its command. Returns False if it paused."""
        progress, path, call = self.progress, self.prefix + name, NodeCall(self, name, branch)
        token = current_call.set(call)
        try:
            observed = self._writer or tracing.tracer
            command = await (self._observe(call, node) if observed else node(branch.state))
        except Exception as error:
            blame(path, error)
        finally:
            call.ended = True
            current_call.reset(token)
        update = command.update if isinstance(command, Interrupt) else command
        if type(update) is Update:
            branch.apply(update.apply, path)
        elif update is not command and update is not None:
            raise NodeError(path, "its Interrupt's update is not an Update")
        elif update is not None:
            found = type(command).__name__
            raise NodeError(path, f"it returned a {found}, not an Update, an Interrupt or None")
        if isinstance(command, Interrupt):
            if command is not PAUSED_INSIDE:
                self._pause(name, command)
            return False
        del progress.unfinished[name]
        progress.children.pop(name, None)
        progress.resumed.pop(name, None)
        return True

    async def _observe(self, call: NodeCall, node: Node[Any]) -> object:
        """Call a node with its events and its span."""
        path, step = self.prefix + call.name, self.progress.step + 1
        with ExitStack() as stack:
            if self._writer:
                await self._writer(NodeStarted(call.name, step))
                stack.enter_context(events_from(call.name))
            if tracing.tracer:
                attributes: tracing.Attributes
                attributes = {"loom.graph": self.plan.name, "loom.node": path, "loom.step": step}
                if self.run.thread:
                    attributes["gen_ai.conversation.id"] = self.run.thread
                stack.enter_context(tracing.span(f"node {path}", attributes))
            return await node(call.branch.state)

    def _pause(self, name: str, interrupt: Interrupt[Any]) -> None:
        pause = self.progress.resumed.get(name)
        same_question = pause is not None and pause.value == interrupt.value
        pause_id = pause.id if pause and same_question else os.urandom(8).hex()
        self.progress.paused[name] = Pause(pause_id, self.prefix + name, interrupt.value)


def begin(plan: Plan, progress: Progress, state: object, prefix: str = "") -> Progress:
    """Point `progress` at the nodes that START leads to, and return it."""
    progress.begin_step(*plan.wiring.schedule(plan.wiring.follow(START, state, prefix)))
    return progress


async def _run_all(
    work: Callable[[str], Awaitable[None]], names: Iterable[str], at_once: int, grace: float
) -> None:
    """Run `work` on each name, `at_once` at a time, and raise the first failure as itself.

    After a failure no more are started, and those that run get `grace` seconds to finish.
    """
    queue = iter(names)
    failures: list[Exception] = []

    async def worker(name: str | None) -> None:
        try:
            while name is not None:
                await work(name)
                name = None if failures else next(queue, None)
        except Exception as error:
            if not failures:
                group.cancel_scope.deadline = anyio.current_time() + grace
            failures.append(error)

    async with anyio.create_task_group() as group:
        for first in list(islice(queue, at_once)):
            group.start_soon(worker, first)
    if failures:
        for other in failures[1:]:
            if str(other) != str(failures[0]):
                failures[0].add_note(f"Another branch failed too: {other}")
        raise failures[0]
