"""A built graph, and the ways to run it."""

import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic

from loom.errors import ConfigError
from loom.graph import errors
from loom.graph._checkpointer import Checkpointer
from loom.graph.branch import Branch, applied
from loom.graph.commands import START, S, Update
from loom.graph.events import Events, streaming
from loom.graph.frame import Frame, Plan
from loom.graph.mermaid import to_mermaid
from loom.graph.run import Run, Task, begin
from loom.graph.snapshot import Location, Snapshot
from loom.graph.subgraph import admit, answer
from loom.stream import CheckpointSaved, Paused, emit

if TYPE_CHECKING:
    from loom.graph.saved import Head


class _AlreadyDoneError(Exception):
    def __init__(self, snapshot: Snapshot[Any]) -> None:
        self.snapshot = snapshot


class Graph(Generic[S]):
    """Made by `Builder.build`. It holds no run's state, so any number of tasks may share it."""

    def __init__(self, plan: Plan, checkpointer: Checkpointer | None, wait: float) -> None:
        self.plan, self.name = plan, plan.name
        self._checkpointer, self._wait = checkpointer, wait

    def __repr__(self) -> str:
        return f"Graph({self.name!r}, nodes={list(self.plan.nodes)})"

    async def execute(
        self, input: S | Update[S], *, thread: str | None = None, restart: bool = False
    ) -> Snapshot[S]:
        """Run from START until done or paused.

        A state starts a thread. An `Update` applies to the thread's stored state, or to a
        default one. With a checkpointer and no `thread`, a name is made up: see `.location`.
        """
        if type(input) is not Update and not isinstance(input, self.plan.state_type):
            found, expected = type(input).__name__, self.plan.state_type.__name__
            raise ConfigError(f"This graph takes a {expected} or an Update, not a {found}.")
        if thread is None and self._checkpointer is None:
            return await _announce(await self._advance(Run(None), self._start(input, False, None)))
        thread = os.urandom(16).hex() if thread is None else thread
        return await self._run_thread(thread, partial(self._start, input, restart))

    async def resume(
        self, thread: str, update: Update[S] | None = None, *, at: Location | None = None
    ) -> Snapshot[S]:
        """Go on after a pause, an error or a crash. With `at`, only if it is still there."""
        if update is not None and not isinstance(update, Update):
            raise ConfigError(f"resume takes an Update, not a {type(update).__name__}.")
        try:
            return await self._run_thread(thread, partial(self._continue, thread, update, at))
        except _AlreadyDoneError as done:
            return done.snapshot

    def stream(
        self, input: S | Update[S], *, thread: str | None = None, restart: bool = False
    ) -> AbstractAsyncContextManager[Events[S]]:
        """`execute`, with its events. Leaving the block early cancels the run."""
        return streaming(partial(self.execute, input, thread=thread, restart=restart))

    def stream_resume(
        self, thread: str, update: Update[S] | None = None, *, at: Location | None = None
    ) -> AbstractAsyncContextManager[Events[S]]:
        """`resume`, with its events."""
        return streaming(partial(self.resume, thread, update, at=at))

    async def load(self, thread: str) -> Snapshot[S] | None:
        """The latest snapshot. It does not wait for a run that holds the thread."""
        from loom.graph.journal import load_head

        storage = self._storage()
        head = await load_head(storage, self.plan, thread, partial(storage.read, thread))
        return _snapshot(head) if head else None

    async def history(
        self, thread: str, *, limit: int | None = None, before: Location | None = None
    ) -> list[Snapshot[S]]:
        """A snapshot for each checkpoint that is kept, newest first."""
        from loom.graph.saved import no_collection, read_each

        errors.check_positive("limit", limit)
        checkpoints = await self._storage().read(thread)
        if before is not None:
            checkpoints = [c for c in checkpoints if c.number < before.checkpoint]
        first = max(len(checkpoints) - limit, 0) if limit else 0
        with no_collection():
            return list(map(_snapshot, read_each(self.plan, thread, checkpoints, first)))[::-1]

    async def fork(self, at: Location | None, *, thread: str) -> Snapshot[S]:
        """Start `thread` as a copy of a checkpoint, and run nothing. The original is untouched."""
        from loom.graph.journal import Journal
        from loom.graph.saved import read

        storage = self._storage()
        if at is None:
            raise ConfigError("fork needs the location of a saved snapshot.")
        checkpoints = [c for c in await storage.read(at.thread) if c.number <= at.checkpoint]
        source = read(self.plan, at.thread, checkpoints)
        if source is None or source.location != at:
            raise errors.ThreadNotFoundError(
                f"Thread {at.thread!r} does not have checkpoint {at.checkpoint} any more. "
                "Choose one that history() lists."
            )

        def copy(head: "Head | None") -> Frame:
            if head is not None:
                raise errors.ThreadExistsError(f"Thread {thread!r} exists; fork to a new name.")
            return source.saved.frame()

        async with storage.hold(thread, self._wait) as hold:
            journal = Journal(storage, hold, self.plan, thread)
            await journal.open(copy)
        return journal.frame.snapshot(journal.location)

    def to_mermaid(self) -> str:
        return to_mermaid(self.plan.wiring, self.plan.subgraphs)

    def _storage(self) -> Checkpointer:
        if self._checkpointer is None:
            raise ConfigError("Threads need a checkpointer: build the graph with_checkpointer().")
        return self._checkpointer

    def _start(self, input: S | Update[S], restart: bool, head: "Head | None") -> Frame:
        old = _snapshot(head) if head else None
        if head and not isinstance(input, Update):
            raise errors.ThreadExistsError(
                f"Thread {head.location.thread!r} exists, and a bare state would replace it. "
                "Pass an Update, or delete the thread first."
            )
        if head and old and not old.done and not restart:
            raise errors.ThreadPendingError(head.location.thread, old)
        state = input
        if isinstance(input, Update):
            state = applied(input.apply, old.state if old else self._default_state(), START)
        admit(self.plan, state)
        return begin(self.plan, Frame(Branch(state), old.step if old else 0), state)

    def _default_state(self) -> object:
        try:
            return self.plan.state_type()
        except TypeError as error:
            problem = f"There is no stored state for the Update, and no default one ({error})."
            raise ConfigError(f"{problem} Start with a whole state.") from error

    def _continue(
        self, thread: str, update: Update[S] | None, at: Location | None, head: "Head | None"
    ) -> Frame:
        if head is None:
            raise errors.ThreadNotFoundError(
                f"There is no thread {thread!r}. Start it with execute()."
            )
        if at is not None and at != head.location:
            raise errors.ThreadMovedError(
                f"Thread {thread!r} has moved on from that location, so the update was not "
                "applied. Call load() to see where it is now."
            )
        frame = head.saved.frame()
        if frame.done and update is None:
            raise _AlreadyDoneError(frame.snapshot(head.location))
        if frame.done:
            raise errors.ThreadMovedError(
                f"Thread {thread!r} is done, so no node would see the update. Use execute()."
            )
        _check_nodes(self.plan, frame, thread)
        if update is not None:
            answer(self.plan, frame, update)
        for inner in frame.walk():
            inner.asked, inner.paused = inner.paused, {}
        return frame

    async def _run_thread(
        self, thread: str, prepare: "Callable[[Head | None], Frame]"
    ) -> Snapshot[S]:
        from loom.graph.journal import Journal

        storage = self._storage()
        async with storage.hold(thread, self._wait) as hold:
            journal = Journal(storage, hold, self.plan, thread)
            if saved := await journal.open(prepare):
                await emit(CheckpointSaved(thread, journal.step, saved.checkpoint))
            snapshot = await self._advance(Run(journal), journal.frame)
        return await _announce(snapshot)

    async def _advance(self, run: Run, frame: Frame) -> Snapshot[S]:
        assert frame.branch is not None
        await Task(run, self.plan, frame, frame.branch).advance()
        return frame.snapshot(run.journal.location if run.journal else None)


async def _announce(snapshot: Snapshot[S]) -> Snapshot[S]:
    for pause in snapshot.interrupts:
        await emit(Paused(pause.node, pause.value, pause.id))
    return snapshot


def _snapshot(head: "Head") -> Snapshot[Any]:
    return head.saved.frame().snapshot(head.location)


def _check_nodes(plan: Plan, frame: Frame, thread: str, prefix: str = "") -> None:
    for name in frame.next + frame.waiting + frame.finished:
        child, subgraph = frame.children.get(name), plan.subgraphs.get(name)
        if name not in plan.nodes or (
            child and subgraph and (child.branch is None) != (subgraph.enter is None)
        ):
            raise errors.CheckpointError(
                f"Thread {thread!r} stopped at node {prefix + name!r}, which this graph no longer "
                "has. Nothing was changed: put the node back, or execute with restart=True."
            )
        if child and subgraph:
            _check_nodes(subgraph.plan, child, thread, f"{prefix}{name}/")
