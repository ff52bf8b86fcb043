"""A built graph, and the ways to run it."""

import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Generic

from loom.errors import ConfigError
from loom.graph._checkpoint import Head
from loom.graph._commands import START, S, Update
from loom.graph._errors import (
    ThreadExistsError,
    ThreadMovedError,
    ThreadNotFoundError,
    ThreadPendingError,
    check_positive,
)
from loom.graph._events import AnyTaskGroup, Events, streaming
from loom.graph._merge import Branch, applied
from loom.graph._progress import Plan, Progress
from loom.graph._resume import answer, match_nodes
from loom.graph._snapshot import Location, Snapshot
from loom.graph._step import Run, Runner, begin, current_call
from loom.graph._subgraph import admit
from loom.graph._thread import Threads, ThreadWriter
from loom.graph._wiring import to_mermaid
from loom.stream import CheckpointSaved, Paused, emit


class _AlreadyDoneError(Exception):
    """Leaves `resume` early, with nothing saved."""

    def __init__(self, snapshot: Snapshot[Any]) -> None:
        self.snapshot = snapshot


class Graph(Generic[S]):
    """Runs nodes over a state. `Builder.build` makes it, and any number of tasks may share it."""

    def __init__(self, plan: Plan, threads: Threads | None, restart_after_failure: bool) -> None:
        self.plan, self.name = plan, plan.name
        self._threads, self._restart_after_failure = threads, restart_after_failure

    def __repr__(self) -> str:
        return f"Graph({self.name!r}, nodes={list(self.plan.nodes)})"

    async def execute(
        self,
        input: S | Update[S],
        *,
        thread: str | None = None,
        restart: bool = False,
        deps: object = None,
    ) -> Snapshot[S]:
        """Run from START until the graph is done or paused.

        Args:
            input: A state, which starts a thread, or an `Update` to the thread's stored state or
                to a default one.
            thread: With a checkpointer and no name, one is made up: see `Snapshot.location`.
            restart: Keep an unfinished thread's state, and drop its position and its pauses.
            deps: What `runtime().deps` gives the nodes. It is never stored.

        Raises:
            ThreadExistsError: The input is a state, and the thread exists.
            ThreadPendingError: The thread is unfinished.
            NodeError: A node, its update or one of its edges failed.
        """
        if type(input) is not Update and not isinstance(input, self.plan.state_type):
            found, expected = type(input).__name__, self.plan.state_type.__name__
            raise ConfigError(f"This graph takes a {expected} or an Update, not a {found}.")
        return await self._run(thread, deps, partial(self._start, input, restart))

    async def resume(
        self,
        thread: str,
        update: Update[S] | None = None,
        *,
        at: Location | None = None,
        deps: object = None,
    ) -> Snapshot[S]:
        """Go on after a pause, an error or a crash, once `update` has been applied.

        Raises:
            ThreadNotFoundError: There is no such thread.
            ThreadMovedError: The thread is not at `at`, or there is an update and it is done.
        """
        self._need_threads()
        if update is not None:
            _check_update("resume", update)
        try:
            return await self._run(thread, deps, partial(self._continue, thread, update, at))
        except _AlreadyDoneError as done:
            return done.snapshot

    async def update(
        self, thread: str, update: Update[S], *, at: Location | None = None
    ) -> Snapshot[S]:
        """Save a change to a thread's state, and run nothing. A pause stays, with its id.

        It waits for a run that holds the thread.

        Raises:
            ThreadNotFoundError: There is no such thread.
            ThreadMovedError: The thread is not at `at`.
        """
        threads = self._need_threads()
        _check_update("update", update)

        def change(head: Head | None) -> Progress:
            progress = _restore(thread, head, at)
            if progress.children or progress.old_marks:
                match_nodes(self.plan, progress, thread)
            answer(self.plan, progress, update)
            return progress

        async with threads.hold(thread) as hold:
            writer = ThreadWriter(threads, hold, thread)
            await writer.open(change, release=True)
        return writer.progress.snapshot(writer.location)

    def stream(
        self,
        input: S | Update[S],
        *,
        thread: str | None = None,
        restart: bool = False,
        deps: object = None,
        task_group: AnyTaskGroup | None = None,
    ) -> AbstractAsyncContextManager[Events[S]]:
        """Do as `execute` does, and give the run's events to an `async with` block.

        Leaving the block early cancels the run, unless it belongs to a `task_group`. Then it goes
        on, and an error that comes with nobody listening is logged.
        """
        run = partial(self.execute, input, thread=thread, restart=restart, deps=deps)
        return streaming(run, task_group)

    def stream_resume(
        self,
        thread: str,
        update: Update[S] | None = None,
        *,
        at: Location | None = None,
        deps: object = None,
        task_group: AnyTaskGroup | None = None,
    ) -> AbstractAsyncContextManager[Events[S]]:
        """Do as `resume` does, and give the run's events as `stream` does."""
        return streaming(partial(self.resume, thread, update, at=at, deps=deps), task_group)

    async def load(self, thread: str) -> Snapshot[S] | None:
        """Return a thread's latest snapshot, or None, without waiting for a run that holds it."""
        head = await self._need_threads().newest(thread)
        return head.snapshot() if head else None

    async def history(
        self, thread: str, *, limit: int | None = None, before: Location | None = None
    ) -> list[Snapshot[S]]:
        """Return up to `limit` of a thread's snapshots from before `before`, newest first."""
        check_positive("limit", limit)
        return await self._need_threads().history(thread, limit, before)

    async def fork(self, at: Location | None, *, thread: str) -> Snapshot[S]:
        """Start `thread` as a copy of the checkpoint `at`, and run nothing.

        Raises:
            ThreadNotFoundError: The checkpoint is gone.
            ThreadExistsError: `thread` exists.
        """
        threads = self._need_threads()
        if at is None:
            raise ConfigError("fork needs the location of a saved snapshot.")
        return await threads.fork(at, thread)

    def to_mermaid(self) -> str:
        """Draw the graph as a Mermaid flowchart."""
        return to_mermaid(self.plan.wiring, {*self.plan.subgraphs, *self.plan.maps})

    def _need_threads(self) -> Threads:
        if self._threads is None:
            raise ConfigError("Threads need a checkpointer: build the graph with_checkpointer().")
        return self._threads

    async def _run(
        self, thread: str | None, deps: object, prepare: Callable[[Head | None], Progress]
    ) -> Snapshot[S]:
        """Run from the progress that `prepare` makes of the thread's newest checkpoint."""
        run = Run(None, thread, deps)
        if (caller := current_call.get()) and not caller.ended:
            run.thread = caller.runner.run.thread if thread is None else thread
            run.deps = caller.runner.run.deps if deps is None else deps
        if thread is None and self._threads is None:
            snapshot = await self._advance(run, prepare(None))
        else:
            threads = self._need_threads()
            thread = os.urandom(16).hex() if thread is None else thread
            run.thread = run.thread or thread
            async with threads.hold(thread) as hold:
                writer = run.storage = ThreadWriter(threads, hold, thread)
                await writer.open(prepare)
                assert writer.location is not None
                number = writer.location.checkpoint
                await emit(CheckpointSaved(thread, writer.step, number, node=START))
                snapshot = await self._advance(run, writer.progress)
        for pause in snapshot.interrupts:
            await emit(Paused(pause.node, pause.value, pause.id))
        return snapshot

    async def _advance(self, run: Run, progress: Progress) -> Snapshot[S]:
        assert progress.branch is not None
        await Runner(run, self.plan, progress, progress.branch).advance()
        return progress.snapshot(run.storage.location if run.storage else None)

    def _start(self, input: S | Update[S], restart: bool, head: Head | None) -> Progress:
        state: object = input
        step = 0
        if head is not None:
            if not isinstance(input, Update):
                raise ThreadExistsError(
                    f"Thread {head.location.thread!r} exists, and a bare state would replace it. "
                    "Pass an Update, or delete the thread first."
                )
            old = head.saved.restore()
            if not (old.done or restart or (self._restart_after_failure and not any(old.pauses()))):
                raise ThreadPendingError(head.location.thread, old.snapshot(head.location))
            state, step = applied(input.apply, old.state, START), old.step
        elif isinstance(input, Update):
            state = applied(input.apply, self._default_state(), START)
        admit(self.plan, state)
        return begin(self.plan, Progress(Branch(state), step), state)

    def _default_state(self) -> object:
        try:
            return self.plan.state_type()
        except TypeError as error:
            problem = f"There is no stored state for the Update, and no default one ({error})."
            raise ConfigError(f"{problem} Start with a whole state.") from error

    def _continue(
        self, thread: str, update: Update[S] | None, at: Location | None, head: Head | None
    ) -> Progress:
        progress = _restore(thread, head, at)
        if head and progress.done and update is None:
            raise _AlreadyDoneError(progress.snapshot(head.location))
        if progress.done:
            raise ThreadMovedError(
                f"Thread {thread!r} is done, so no node would see the update. Use execute() to "
                "run it again, or update() to run nothing."
            )
        match_nodes(self.plan, progress, thread)
        if update is not None:
            answer(self.plan, progress, update)
        for inner in progress.walk():
            inner.resumed, inner.paused = inner.paused, {}
        return progress


def _check_update(method: str, update: object) -> None:
    if not isinstance(update, Update):
        raise ConfigError(f"{method} takes an Update, not a {type(update).__name__}.")


def _restore(thread: str, head: Head | None, at: Location | None) -> Progress:
    if head is None:
        raise ThreadNotFoundError(f"There is no thread {thread!r}. Start it with execute().")
    if at is not None and at != head.location:
        raise ThreadMovedError(
            f"Thread {thread!r} has moved on from that location, so the update was not applied. "
            "Call load() to see where it is now."
        )
    return head.saved.restore()
