"""What a node is, and what it returns."""

from collections.abc import Awaitable, Callable
from typing import Any, Final, Generic, TypeAlias, TypeVar

from attrs import frozen

from loom.codec import Json

S = TypeVar("S")

START: Final = "__start__"
END: Final = "__end__"


@frozen(init=False)
class Update(Generic[S]):
    """A change to the state. `apply` must be pure, since it may be called more than once."""

    apply: Callable[[S], S]

    def __init__(self, apply: Callable[[S], S]) -> None:
        _set_apply(self, apply)  # Twice as fast as attrs' way, and every step makes one.

    def inside(self, subgraph: str) -> "Update[Any]":
        """This update for `resume`, aimed at the state of a paused subgraph, as in "a/b"."""
        return InnerUpdate(self.apply, subgraph)


_set_apply = vars(Update)["apply"].__set__


@frozen
class InnerUpdate(Update[S]):
    subgraph: str


@frozen
class Interrupt(Generic[S]):
    """Save and pause, showing `value` to the caller. The node runs again on resume."""

    value: Json = None
    update: Update[S] | None = None


Command: TypeAlias = Update[S] | Interrupt[S] | None
Node: TypeAlias = Callable[[S], Awaitable[Command[S]]]
Middleware: TypeAlias = Callable[[Node[S]], Node[S]]
