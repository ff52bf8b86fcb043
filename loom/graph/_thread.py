"""Reads and writes threads through a checkpointer, and keeps the cache up to date."""

import os
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import anyio
import anyio.to_thread

from loom.codec import dumps
from loom.graph._checkpoint import Head, fold_checkpoints, read, read_after, write
from loom.graph._checkpointer import Checkpoint, Checkpointer, Hold, ThreadCache
from loom.graph._errors import (
    CheckpointError,
    ThreadExistsError,
    ThreadLostError,
    ThreadNotFoundError,
)
from loom.graph._parts import is_large
from loom.graph._progress import Plan, Progress
from loom.graph._snapshot import Location, Snapshot

T = TypeVar("T")
Reader = Callable[[Location | None], Awaitable[Sequence[Checkpoint]]]

INLINE_BYTES = 100_000
"""More stored data than this is decoded in a worker thread, so that other tasks keep running."""


class Threads:
    """A checkpointer's threads, as one graph reads them."""

    def __init__(self, checkpointer: Checkpointer, plan: Plan, wait: float) -> None:
        self._checkpointer, self.plan, self._wait = checkpointer, plan, wait
        self.cache = ThreadCache.of(checkpointer)

    def hold(self, thread: str) -> AbstractAsyncContextManager[Hold]:
        return self._checkpointer.hold(thread, self._wait)

    def cached(self, thread: str) -> Head | None:
        """Return the newest checkpoint that this process has seen. It may be out of date."""
        head = self.cache.get(thread)
        return head if isinstance(head, Head) and head.saved.fits(self.plan) else None

    async def newest(self, thread: str, reader: Reader | None = None) -> Head | None:
        """Return the newest checkpoint, decoding only what this process has not seen."""
        reader = reader or partial(self._checkpointer.read, thread)
        known = self.cached(thread)
        checkpoints = await reader(known.location if known else None)
        head = await self._catch_up(known, checkpoints) if known else None
        if head is None and checkpoints and not checkpoints[0].data:
            checkpoints = await reader(None)
        if head is None and checkpoints:
            head = await _decode(_size(checkpoints), partial(read, self.plan, thread, checkpoints))
        if head is None:
            self.cache.discard(thread)
        else:
            self.cache.put(thread, head, head.size)
        return head

    async def history(
        self, thread: str, limit: int | None, before: Location | None
    ) -> list[Snapshot[Any]]:
        """Return the snapshots of the last `limit` checkpoints before `before`, newest first."""
        checkpoints = await self._checkpointer.read(thread)
        if before is not None:
            checkpoints = [c for c in checkpoints if c.number < before.checkpoint]
        skipped = max(len(checkpoints) - limit, 0) if limit else 0

        def snapshots() -> list[Snapshot[Any]]:
            oldest = read(self.plan, thread, checkpoints[: skipped + 1])
            heads = [oldest, *read_after(self.plan, oldest, checkpoints[skipped + 1 :])]
            return [head.snapshot() for head in reversed(heads)]

        return await _decode(_size(checkpoints), snapshots) if checkpoints else []

    async def fork(self, at: Location, thread: str) -> Snapshot[Any]:
        """Copy a checkpoint's stored data, unknown fields included, into a new thread."""
        source = [c for c in await self._checkpointer.read(at.thread) if c.number <= at.checkpoint]
        if not source or source[-1][:2] != (at.checkpoint, at.stamp):
            raise ThreadNotFoundError(
                f"Thread {at.thread!r} does not have checkpoint {at.checkpoint} any more. "
                "Choose one that history() lists."
            )

        def copy() -> tuple[Checkpoint, Head, Snapshot[Any]]:
            first = Checkpoint(1, _new_stamp(), fold_checkpoints(at.thread, source).data)
            head = read(self.plan, thread, [first])
            return first, head, head.snapshot()

        first, head, snapshot = await _decode(_size(source), copy)
        async with self.hold(thread) as hold:
            if await hold.claim(None):
                raise ThreadExistsError(f"Thread {thread!r} exists; fork to a new name.")
            if not await hold.append(
                first, None, step=snapshot.step, done=snapshot.done, last=True
            ):
                raise _lost(thread)
        self.cache.put(thread, head, head.size)
        return snapshot

    async def _catch_up(self, known: Head, checkpoints: Sequence[Checkpoint]) -> Head | None:
        """Apply the checkpoints that follow `known`. None if the thread must be read whole."""
        index = known.location.checkpoint - checkpoints[0].number if checkpoints else -1
        if not 0 <= index < len(checkpoints) or checkpoints[index].stamp != known.location.stamp:
            return None
        if not (newer := checkpoints[index + 1 :]):
            return known
        # `migrate` is given the whole state, however little has changed.
        size = _size(newer) + (known.size if self.plan.migrate else 0)
        # Other code may have saved something that does not fit, and have replaced it since.
        with suppress(CheckpointError):
            heads = read_after(self.plan, known, newer)
            return await _decode(size, lambda: deque(heads, maxlen=1)[0])
        return None


class _Draft(NamedTuple):
    checkpoint: Checkpoint
    head: Head
    step: int
    done: bool


class ThreadWriter:
    """Saves one run's progress to the thread that it holds."""

    progress: Progress

    def __init__(self, threads: Threads, hold: Hold, thread: str) -> None:
        self._threads, self._hold, self._thread = threads, hold, thread
        self._head = threads.cached(thread)
        self._lock = anyio.Lock(fast_acquire=True)
        self._saves_asked = self._saves_covered = 0
        self._unconfirmed: _Draft | None = None
        self.step = 0

    @property
    def location(self) -> Location | None:
        return self._head.location if self._head else None

    async def open(
        self, prepare: Callable[[Head | None], Progress], *, release: bool = False
    ) -> None:
        """Take the thread, and save the progress that `prepare` makes from its `Head`."""
        if self._head is not None:
            # Most often the cache is current, and one write both takes the thread and saves.
            with suppress(Exception):  # It counts only if it happens again on what is stored.
                self.progress = prepare(self._head)
                self._unconfirmed = self._draft()
            if self._unconfirmed and await self._send(release or self.progress.done):
                return
        self._head = await self._threads.newest(self._thread, self._hold.claim)
        self.progress = prepare(self._head)
        # No node runs yet, so a worker thread can read the progress safely.
        large = self._head is None and is_large(self.progress.state)
        with anyio.CancelScope(shield=True):
            self._unconfirmed = await _compute(partial(self._draft, large=large), large=large)
            if not await self._send(release or self.progress.done):
                raise _lost(self._thread)

    async def save(self, *, release: bool = False) -> Location | None:
        """Save the progress. Returns None if another branch's save has covered this one."""
        self._saves_asked = asked = self._saves_asked + 1
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if self._saves_covered >= asked:
                    return None
                # A write that was cut off may or may not have landed. Sending it again settles it.
                if self._unconfirmed is None or await self._send(release=False):
                    covering, self._unconfirmed = self._saves_asked, self._draft()
                    if await self._send(release):
                        self._saves_covered = covering
                        return self.location
        raise _lost(self._thread)

    def _draft(self, *, large: bool = False) -> _Draft:
        old, progress = self._head, self.progress
        entry, saved = write(self._threads.plan, progress, old.saved if old else None)
        number, size = (old.location.checkpoint + 1, old.size) if old else (1, 0)
        checkpoint = Checkpoint(number, _new_stamp(), dumps(entry, large=large))
        location = Location(self._thread, number, checkpoint.stamp)
        head = Head(location, saved, size + len(checkpoint.data))
        return _Draft(checkpoint, head, progress.step, progress.done)

    async def _send(self, release: bool) -> bool:
        assert self._unconfirmed is not None
        checkpoint, head, step, done = self._unconfirmed
        if not await self._hold.append(
            checkpoint, self.location, step=step, done=done, last=release
        ):
            return False
        self._head, self.step, self._unconfirmed = head, step, None
        self._threads.cache.put(self._thread, head, head.size)
        return True


async def _compute(work: Callable[[], T], *, large: bool) -> T:
    return await anyio.to_thread.run_sync(work) if large else work()


async def _decode(size: int, work: Callable[[], T]) -> T:
    return await _compute(work, large=size > INLINE_BYTES)


def _size(checkpoints: Sequence[Checkpoint]) -> int:
    return sum(len(checkpoint.data) for checkpoint in checkpoints)


def _new_stamp() -> int:
    return int.from_bytes(os.urandom(6)) >> 1  # Small enough for JavaScript to hold exactly.


def _lost(thread: str) -> ThreadLostError:
    return ThreadLostError(
        f"This run stalled and lost thread {thread!r} to another, or the thread was deleted. Its "
        "last step was not saved. Call load() to see where the thread is now."
    )
