"""What a graph needs from storage, which sees only bytes, and the cache in front of it."""

import math
import weakref
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, suppress
from threading import Lock
from typing import NamedTuple, Protocol

from cachetools import LRUCache

from loom.graph._snapshot import Location


class Checkpoint(NamedTuple):
    """One save of a thread. A checkpointer gives back all three fields as it got them.

    Attributes:
        number: Counts from 1 in its thread.
        stamp: A random integer below 2**63, which tells this checkpoint from one with the same
            number in a deleted thread of the same name.
        data: What changed since the checkpoint before. It is never empty.
    """

    number: int
    stamp: int
    data: bytes


class Hold(Protocol):
    """One run's exclusive use of a thread. `Checkpointer.hold` makes it.

    A run may call `append` without `claim`, when it remembers where the thread was. If that
    append is refused, it calls `claim` and appends again.
    """

    async def claim(self, known: Location | None) -> Sequence[Checkpoint]:
        """Wait until this run has the thread to itself, then read it as `Checkpointer.read` does.

        Raises:
            ThreadBusyError: The `wait` given to `Checkpointer.hold` ran out.
        """

    async def append(
        self, checkpoint: Checkpoint, after: Location | None, *, step: int, done: bool, last: bool
    ) -> bool:
        """Store `checkpoint` durably, if the thread's newest checkpoint is still `after`.

        Args:
            checkpoint: What to store.
            after: The number and stamp that the newest checkpoint must have. None means that
                the thread must have no checkpoints.
            step: The steps that the thread has taken, for listings. It may be ignored.
            done: Whether the thread's run is complete, for listings. It may be ignored.
            last: The run will write no more, so the thread may be released in the same write.
                It may be ignored.

        Returns:
            True if the checkpoint is stored, also when an earlier call had stored it already.
            False, with nothing written, if the thread is not at `after` or another run has it.
        """


class Checkpointer(Protocol):
    """Stores threads, each of which is a named list of checkpoints that grows at its end.

    The simplest one keeps a list and a lock for each thread. `hold` takes the lock and yields a
    `Hold`, whose `claim` calls `read` and whose `append` compares `after` with the end of the
    list. It needs no cache: the graph has its own, and checks it against storage on each use.
    `loom.testing` has a contract suite to check an implementation with.
    """

    def hold(self, thread: str, wait: float) -> AbstractAsyncContextManager[Hold]:
        """Reserve a thread, which need not exist, for one run until the block ends.

        Other runs must be shut out either on entering the block or, to save a round trip, from
        the hold's first `claim` or successful `append`. The thread is released however the
        block ends, cancellation included.

        Raises:
            ThreadBusyError: Another run still had the thread after `wait` seconds.
        """

    async def read(self, thread: str, known: Location | None = None) -> Sequence[Checkpoint]:
        """Return a thread's checkpoints, oldest first, without waiting for a run that holds it.

        A thread that does not exist has none. Returning all of them is always right. As a
        shortcut, if a checkpoint has the number and stamp of `known`, the result may start with
        that one, with its `data` replaced by `b""`.
        """


class ThreadCache:
    """The decoded state of the threads used last. Every use is checked against storage.

    It keeps up to `max_threads` threads, made from up to `max_bytes` of stored data. Both limits
    may be changed at any time. The newest thread stays, however large it is.
    """

    def __init__(self, max_threads: int = 1024, max_bytes: int = 128_000_000) -> None:
        self.max_threads, self.max_bytes = max_threads, max_bytes
        self._entries: LRUCache[str, tuple[object, int]]
        self._entries = LRUCache(math.inf, getsizeof=lambda entry: entry[1])
        self._lock = Lock()

    @staticmethod
    def of(checkpointer: Checkpointer) -> "ThreadCache":
        """Return the cache that all graphs on `checkpointer` share, for as long as it lives."""
        key = id(checkpointer)  # A checkpointer need not be hashable.
        if key in _shared:
            return _shared[key]
        cache = ThreadCache()
        # Without a weak reference nothing says when to drop the cache, so it is not shared.
        with suppress(TypeError):
            weakref.finalize(checkpointer, _shared.pop, key, None)
            cache = _shared.setdefault(key, cache)
        return cache

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, thread: str) -> object:
        """Return what was last put for `thread`, or None."""
        with self._lock:
            return self._entries.get(thread, (None, 0))[0]

    def put(self, thread: str, value: object, size: int) -> None:
        """Keep `value`, which was made from `size` stored bytes, and drop the oldest to fit."""
        with self._lock:
            self._entries[thread] = (value, size)
            while len(self) > self.max_threads or (
                self._entries.currsize > self.max_bytes and len(self) > 1
            ):
                self._entries.popitem()

    def discard(self, thread: str) -> None:
        """Drop a thread from memory, so that its next use reads it whole."""
        with self._lock:
            self._entries.pop(thread, None)


_shared: dict[int, ThreadCache] = {}
