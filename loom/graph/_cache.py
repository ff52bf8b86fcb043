"""The decoded threads that a process keeps, so that a turn reads only what is new."""

import math
import weakref
from contextlib import suppress
from threading import Lock

from cachetools import LRUCache

from loom.graph._checkpointer import Checkpointer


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
