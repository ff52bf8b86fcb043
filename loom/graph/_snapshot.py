"""What a caller sees of a run."""

from typing import Generic, TypeVar

from attrs import frozen

from loom.codec import Json

S_co = TypeVar("S_co", covariant=True)


@frozen
class Location:
    """Names one checkpoint of a thread.

    Attributes:
        thread: The thread's name.
        checkpoint: The checkpoint's number, from 1.
        stamp: A random number that tells it from a checkpoint of a deleted thread of that name.
    """

    thread: str
    checkpoint: int
    stamp: int


@frozen
class Pause:
    """A node's `Interrupt` that waits for an answer.

    Attributes:
        id: Stays the same for as long as the node asks the same thing.
        node: The node's path.
        value: What the node asks.
    """

    id: str
    node: str
    value: Json


@frozen
class Snapshot(Generic[S_co]):
    """A run's state, and how far the run has come.

    Attributes:
        state: The state, with the changes of an unfinished step so far.
        next: The nodes still to run.
        done: Whether the run has reached its end.
        interrupts: The pauses that wait for an answer.
        location: The checkpoint that holds this, or None without a checkpointer.
        step: How many steps the thread has taken.
    """

    state: S_co
    next: tuple[str, ...]
    done: bool
    interrupts: tuple[Pause, ...]
    location: Location | None
    step: int
