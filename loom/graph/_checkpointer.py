"""What a graph needs from storage. Storage sees only bytes."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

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
