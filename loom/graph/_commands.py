"""What a node is, and what it returns."""

from collections.abc import Awaitable, Callable
from typing import Any, Final, Generic, TypeAlias, TypeVar

from attrs import frozen

from loom.codec import Json

S = TypeVar("S")

START: Final = "__start__"
"""The source of the edges that begin a run."""

END: Final = "__end__"
"""The target of an edge after which nothing runs."""


@frozen
class Update(Generic[S]):
    """A change to the state, as a function from the state to the next one.

    `apply` must be pure, since it may be called more than once.
    """

    apply: Callable[[S], S]

    def inside(self, subgraph: str) -> "Update[Any]":
        """Aim this update at an unfinished subgraph, named by a path such as "a/b".

        The result is for `Graph.resume` and `Graph.update`.
        """
        return SubgraphUpdate(self.apply, subgraph)


@frozen
class SubgraphUpdate(Update[S]):
    """An update for the state of the subgraph at the path `subgraph`."""

    subgraph: str


@frozen
class Interrupt(Generic[S]):
    """Apply `update`, save and pause, showing `value` to the caller.

    The node runs again from its start when the thread is resumed.
    """

    value: Json = None
    update: Update[S] | None = None


Command: TypeAlias = Update[S] | Interrupt[S] | None
"""What a node returns. None changes nothing."""

Node: TypeAlias = Callable[[S], Awaitable[Command[S]]]
"""An async function that reads the state and returns a command."""

Middleware: TypeAlias = Callable[[Node[S]], Node[S]]
"""A function that wraps a node, such as `retry()` or `timeout(30)`."""
