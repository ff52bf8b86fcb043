"""Runs a graph's steps."""

import os
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from time import monotonic
from typing import TYPE_CHECKING, Any

from loom import tracing
from loom.errors import LoomError
from loom.graph.branch import Branch, Fan, applied
from loom.graph.commands import START, Interrupt, Update
from loom.graph.errors import NodeError, StepLimitError, blame
from loom.graph.frame import Frame, Plan
from loom.graph.snapshot import Pause
from loom.stream import CheckpointSaved, NodeFinished, NodeStarted, current_writer

if TYPE_CHECKING:
    from loom.graph.journal import Journal

SLICE = 0.002
"""Seconds between yields to the event loop. One yield costs as much as several steps."""

GRACE = 2.0
"""Seconds that a failed branch's siblings get to finish and be saved."""

IN_SUBGRAPH = Interrupt[Any]()
"""What a subgraph's node returns when a node inside it has paused."""


class Run:
    """What every task of one `execute` or `resume` shares."""

    def __init__(self, journal: "Journal | None") -> None:
        self.journal = journal
        self.writer = current_writer()
        self.yield_at = monotonic() + SLICE

    async def give_way(self) -> None:
        from anyio.lowlevel import checkpoint

        await checkpoint()
        self.yield_at = monotonic() + SLICE

    async def commit(self, finished: NodeFinished | None = None, *, last: bool = False) -> None:
        """Save first, so that a listener who leaves on an event loses nothing that it saw."""
        saved = self.journal and await self.journal.commit(release=last)
        if self.writer:
            if finished:
                await self.writer(finished)
            if saved and self.journal:
                await self.writer(
                    CheckpointSaved(saved.thread, self.journal.step, saved.checkpoint)
                )


class Task:
    """Runs one node at a time on one branch. `prefix` is the path of the enclosing subgraphs."""

    __slots__ = ("branch", "frame", "node", "parallel", "plan", "prefix", "run")

    def __init__(
        self,
        run: Run,
        plan: Plan,
        frame: Frame,
        branch: Branch,
        prefix: str = "",
        parallel: bool = False,
    ) -> None:
        self.run, self.plan, self.frame, self.branch, self.prefix = run, plan, frame, branch, prefix
        self.node, self.parallel = "", parallel

    async def advance(self) -> None:
        """Take steps until the graph is done or paused."""
        token = current_task.set(self)
        try:
            await self._take_steps()
        finally:
            self.node = ""
            current_task.reset(token)

    async def _take_steps(self) -> None:
        run, plan, frame, branch, prefix = self.run, self.plan, self.frame, self.branch, self.prefix
        nodes, follow = plan.nodes, plan.wiring.follow
        watched = run.writer is not None or tracing.tracer is not None
        recorded = run.writer is not None or run.journal is not None
        for _ in range(plan.max_steps):
            if len(frame.next) == 1 and not frame.finished and not frame.waiting:
                name = self.node = frame.next[0]
                try:
                    command = await (self._call_watched() if watched else nodes[name](branch.state))
                except Exception as error:
                    blame(prefix + name, error)
                self.node = ""
                if type(command) is Update and not (branch.around or frame.children or frame.asked):
                    branch.state = applied(command.apply, branch.state, prefix + name)
                elif not self._settle(name, command):
                    return None if prefix else await run.commit(last=True)
                try:
                    due = follow(name, branch.state, prefix)
                except Exception:
                    await run.commit(self._mark_finished(name))
                    raise
                if len(due) > 1:
                    due, frame.waiting = plan.wiring.schedule(due)
                frame.next = due
                frame.step += 1
                if recorded:
                    finished = NodeFinished(prefix + name, frame.step)
                    await run.commit(finished, last=not due and not prefix)
            elif frame.done or not await self._fan_out():
                return None
            if not frame.next:
                return None
            if monotonic() > run.yield_at:
                await run.give_way()
        raise StepLimitError(
            f"The graph {plan.name!r} was not done after {plan.max_steps:,} steps (next: "
            f"{', '.join(frame.next)}). Mend the loop, or raise the limit with with_max_steps()."
        )

    async def _call_watched(self) -> object:
        path, step = self.prefix + self.node, self.frame.step + 1
        if self.run.writer:
            await self.run.writer(NodeStarted(path, step))
        node = self.plan.nodes[self.node]
        if tracing.tracer is None:
            return await node(self.branch.state)
        attributes: tracing.Attributes
        attributes = {"loom.graph": self.plan.name, "loom.node": path, "loom.step": step}
        if self.run.journal:
            attributes["gen_ai.conversation.id"] = self.run.journal.thread
        with tracing.span(f"node {path}", attributes):
            return await node(self.branch.state)

    def _settle(self, name: str, command: object) -> bool:
        """Carry out a node's command. False if the node has paused."""
        if type(command) is Update:
            self.branch.apply(command.apply, self.prefix + name)
        elif isinstance(command, Interrupt):
            if isinstance(command.update, Update):
                self.branch.apply(command.update.apply, self.prefix + name)
            elif command.update is not None:
                raise NodeError(self.prefix + name, "its Interrupt's update is not an Update")
            if command is not IN_SUBGRAPH:
                self._pause(name, command)
            return False
        elif command is not None:
            problem = f"it returned a {type(command).__name__}, not an Update, an Interrupt or None"
            raise NodeError(self.prefix + name, problem)
        frame = self.frame
        if frame.children or frame.asked:
            frame.children.pop(name, None)
            frame.asked.pop(name, None)
        return True

    def _pause(self, name: str, interrupt: Interrupt[Any]) -> None:
        pause = self.frame.asked.get(name)
        if pause is None or pause.value != interrupt.value:
            pause = Pause(os.urandom(8).hex(), self.prefix + name, interrupt.value)
        self.frame.paused[name] = pause

    def _mark_finished(self, name: str) -> NodeFinished:
        self.frame.next = tuple([other for other in self.frame.next if other != name])
        self.frame.finished += (name,)
        return NodeFinished(self.prefix + name, self.frame.step + 1)

    async def _run_as_branch(self, name: str) -> None:
        self.node = name
        current_task.set(self)  # In a task of its own, so nothing needs resetting.
        try:
            command = await self._call_watched()
        except Exception as error:
            blame(self.prefix + name, error)
        finally:
            self.node = ""
        finished = self._mark_finished(name) if self._settle(name, command) else None
        self.branch.merge_anew()
        await self.run.commit(finished)

    async def _fan_out(self) -> bool:
        """Take a step of several branches. False if one has paused."""
        frame, branch, wiring, prefix = self.frame, self.branch, self.plan.wiring, self.prefix
        names = sorted(frame.next + frame.finished, key=wiring.order.__getitem__)
        fan = frame.fan = branch.fan = Fan(branch, [prefix + name for name in names], frame.marks)
        parallel = self.parallel or len(names) > 1

        def run_branch(name: str) -> Awaitable[None]:
            task = Task(self.run, self.plan, frame, fan.branches[prefix + name], prefix, parallel)
            return task._run_as_branch(name)

        start, failed = (frame.next, frame.finished), True
        try:
            await _run_all(run_branch, frame.next, GRACE if self.run.journal else 0)
            failed = False
        finally:
            # Middleware around a subgraph may go on from here, so the frame must match the state.
            frame.fan = None
            try:
                branch.join()
                frame.marks = fan.marks() if frame.next else []
            except LoomError:
                frame.next, frame.finished = start
                frame.children.clear()
                if not failed:
                    raise
        if frame.next:
            if not self.prefix:
                await self.run.commit(last=True)
            return False
        due = list(frame.waiting)
        for name in frame.finished:
            due += wiring.follow(name, branch.state, self.prefix)
        frame.next, frame.waiting = wiring.schedule(due)
        frame.finished = ()
        frame.step += 1
        await self.run.commit(last=frame.done and not self.prefix)
        return True


current_task: ContextVar[Task | None] = ContextVar("loom_task", default=None)


def begin(plan: Plan, frame: Frame, state: object, prefix: str = "") -> Frame:
    """Point `frame` at the nodes that START leads to."""
    frame.next, frame.waiting = plan.wiring.schedule(plan.wiring.follow(START, state, prefix))
    return frame


async def _run_all(
    work: Callable[[str], Awaitable[None]], names: tuple[str, ...], grace: float
) -> None:
    """Run the branches together, and raise the first failure as itself."""
    import anyio

    failures: list[Exception] = []

    async def guarded(name: str) -> None:
        try:
            await work(name)
        except Exception as error:
            if not failures:
                group.cancel_scope.deadline = anyio.current_time() + grace
            failures.append(error)

    async with anyio.create_task_group() as group:
        for name in names:
            group.start_soon(guarded, name)
    if failures:
        for other in failures[1:]:
            if str(other) != str(failures[0]):
                failures[0].add_note(f"Another branch failed too: {other}")
        raise failures[0]
