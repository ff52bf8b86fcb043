"""What a graph needs from storage. Storage sees only bytes."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from loom.graph.snapshot import Location


class Checkpoint(NamedTuple):
    """One save. `number` counts from 1 in its thread, and `stamp` is random."""

    number: int
    stamp: int
    data: bytes


class Hold(Protocol):
    """One run's turn at a thread. Other processes are shut out from its first success on."""

    async def claim(self, known: Location | None) -> Sequence[Checkpoint]:
        """Wait until no other run holds the thread, then read it as `Checkpointer.read` does."""

    async def append(
        self, checkpoint: Checkpoint, after: Location | None, *, step: int, done: bool, last: bool
    ) -> bool:
        """Store durably, unless the thread is no longer at `after` or another run holds it.

        `last` lets go of the thread in the same write. Repeating a success is a success.
        """


class Checkpointer(Protocol):
    @property
    def cache(self) -> "ThreadCache": ...

    def hold(self, thread: str, wait: float) -> AbstractAsyncContextManager[Hold]:
        """Raises `ThreadBusyError`, here or in `claim`, after `wait` seconds in all."""

    async def read(self, thread: str, known: Location | None = None) -> Sequence[Checkpoint]:
        """The thread's checkpoints, oldest first.

        If `known` is among them they start there, and its own data is left empty.
        """


class ThreadCache:
    """The decoded state of the threads used last. Every use is checked against storage."""

    def __init__(self, max_threads: int = 1024, max_bytes: int = 128_000_000) -> None:
        self.max_threads, self.max_bytes = max_threads, max_bytes
        self._entries: OrderedDict[str, tuple[object, int]] = OrderedDict()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, thread: str) -> object:
        return self._entries.get(thread, (None, 0))[0]

    def put(self, thread: str, value: object, size: int) -> None:
        """`size` is in stored bytes. The newest thread stays, however large it is."""
        self.discard(thread)
        self._entries[thread] = (value, size)
        self._bytes += size
        while len(self) > self.max_threads or (self._bytes > self.max_bytes and len(self) > 1):
            self.discard(next(iter(self._entries)))

    def discard(self, thread: str) -> None:
        self._bytes -= self._entries.pop(thread, (None, 0))[1]
