"""Where a run stands."""

from typing import Generic, TypeVar

from attrs import frozen

from loom.codec import Json

S_co = TypeVar("S_co", covariant=True)


@frozen
class Location:
    """One checkpoint of a thread. `stamp` tells it from one of a deleted thread of that name."""

    thread: str
    checkpoint: int
    stamp: int


@frozen
class Pause:
    """A node's `Interrupt`. `id` stays the same for as long as the node asks the same thing."""

    id: str
    node: str
    value: Json


@frozen
class Snapshot(Generic[S_co]):
    """`next` holds the nodes still to run. `location` is None without a checkpointer."""

    state: S_co
    next: tuple[str, ...]
    done: bool
    interrupts: tuple[Pause, ...]
    location: Location | None
    step: int
