"""Keeps one run and its thread in step."""

import os
from collections.abc import Awaitable, Callable, Sequence

import anyio

from loom.codec import dumps
from loom.graph._cache import ThreadCache
from loom.graph._checkpointer import Checkpoint, Checkpointer, Hold
from loom.graph.errors import CheckpointError, ThreadLostError
from loom.graph.frame import Frame, Plan
from loom.graph.saved import Head, read, write
from loom.graph.snapshot import Location

Reader = Callable[[Location | None], Awaitable[Sequence[Checkpoint]]]


def cached_head(checkpointer: Checkpointer, plan: Plan, thread: str) -> Head | None:
    head = ThreadCache.of(checkpointer).get(thread)
    return head if isinstance(head, Head) and head.saved.fits(plan) else None


async def load_head(
    checkpointer: Checkpointer, plan: Plan, thread: str, reader: Reader
) -> Head | None:
    """The newest checkpoint. Only what this process has not seen is read and decoded."""
    known = cached_head(checkpointer, plan, thread)
    checkpoints = await reader(known.location if known else None)
    try:
        head = read(plan, thread, checkpoints, known)
    except CheckpointError:
        if known is None:
            raise
        # Other code may have written something unfit in between, and replaced it since.
        head = read(plan, thread, await reader(None))
    if head is None:
        ThreadCache.of(checkpointer).discard(thread)
    else:
        ThreadCache.of(checkpointer).put(thread, head, head.size)
    return head


class Journal:
    frame: Frame

    def __init__(self, checkpointer: Checkpointer, hold: Hold, plan: Plan, thread: str) -> None:
        self._checkpointer, self._hold, self._plan, self.thread = checkpointer, hold, plan, thread
        self.head = cached_head(checkpointer, plan, thread)
        self.step = 0
        self._lock = anyio.Lock(fast_acquire=True)
        self._asked = self._covered = 0
        self._unconfirmed: tuple[Checkpoint, Head, list[Frame], bool] | None = None

    @property
    def location(self) -> Location | None:
        return self.head.location if self.head else None

    async def open(self, prepare: Callable[[Head | None], Frame]) -> Location | None:
        """Take the thread, and save the frame that `prepare` makes from its head."""
        if self.head is not None:
            # Most often the cached head is current, and one write takes the thread and saves.
            try:
                self.frame = prepare(self.head)
                self._unconfirmed = self._draft()
            except Exception:
                pass  # It counts only if it happens again below, on the true head.
            else:
                if await self._send(self.frame.done):
                    return self.location
        self.head = await load_head(self._checkpointer, self._plan, self.thread, self._hold.claim)
        self.frame, self._unconfirmed = prepare(self.head), None
        return await self.commit(release=self.frame.done)

    async def commit(self, *, release: bool = False) -> Location | None:
        """Save the frame. None if another branch's save has covered this one."""
        self._asked = asked = self._asked + 1
        with anyio.CancelScope(shield=True):
            async with self._lock:
                if self._covered >= asked:
                    return None
                # A write that was cut off may or may not have landed. Sending it again settles it.
                if self._unconfirmed is None or await self._send(False):
                    covering, self._unconfirmed = self._asked, self._draft()
                    if await self._send(release):
                        self._covered = covering
                        return self.location
        raise ThreadLostError(
            f"This run stalled and lost thread {self.thread!r} to another, or the thread was "
            "deleted. Its last step was not saved. Call load() to see where the thread is now."
        )

    def _draft(self) -> tuple[Checkpoint, Head, list[Frame], bool]:
        old = self.head
        entry, saved = write(self._plan, self.frame, old.saved if old else None)
        number, size = (old.location.checkpoint + 1, old.size) if old else (1, 0)
        checkpoint = Checkpoint(number, int.from_bytes(os.urandom(6)) >> 1, dumps(entry))
        location = Location(self.thread, number, checkpoint.stamp)
        head = Head(location, saved, size + len(checkpoint.data))
        return checkpoint, head, list(self.frame.walk()), self.frame.done

    async def _send(self, release: bool) -> bool:
        assert self._unconfirmed is not None
        checkpoint, head, frames, done = self._unconfirmed
        after, step = self.location, head.saved.position.get("s", 0)
        if not await self._hold.append(checkpoint, after, step=step, done=done, last=release):
            return False
        for frame in frames:
            frame.entered = None  # Storage has this subgraph's state now, to make patches against.
        self.head, self.step, self._unconfirmed = head, step, None
        ThreadCache.of(self._checkpointer).put(self.thread, head, head.size)
        return True
