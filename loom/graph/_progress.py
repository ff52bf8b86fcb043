"""A built graph's plan, and how far one run of it has come."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from attrs import Factory, define, frozen

from loom.codec import Codec, JsonObject
from loom.graph._commands import Node
from loom.graph._merge import Branch, ParallelStep
from loom.graph._snapshot import Location, Pause, Snapshot
from loom.graph._wiring import Wiring


@frozen(eq=False)
class Subgraph:
    """A graph used as a node. Without `enter` and `leave`, it works on its parent's state."""

    plan: "Plan"
    enter: Callable[[Any], Any] | None = None
    leave: Callable[[Any, Any], Any] | None = None


@frozen(eq=False, slots=False)
class Plan:
    """Everything that is fixed when a graph is built.

    Attributes:
        state_hint: The state's type as it was declared, such as `State[int]`.
        nodes: Every node inside its middleware, subgraphs and maps included.
        maps: For each map, the function that lists its items.
        admits: The `admit` methods of the nodes that have one.
    """

    name: str
    state_type: type
    state_hint: Any
    migrate: Callable[[dict[str, Any]], JsonObject] | None
    nodes: Mapping[str, Node[Any]]
    subgraphs: Mapping[str, Subgraph]
    maps: Mapping[str, Callable[[Any], Sequence[Any]]]
    admits: Mapping[str, Callable[[Any], None]]
    wiring: Wiring
    max_steps: int

    @cached_property
    def codec(self) -> Codec[Any]:
        """Made on first use, since a graph that is never saved may have any state."""
        return Codec(self.state_hint, self.migrate)


@define(eq=False)
class Progress:
    """How far a run of a graph, a subgraph or a map has come. A checkpoint stores it.

    Attributes:
        branch: Holds the state. None in a subgraph or map that works on its parent's state.
        step: The steps taken.
        nodes: The nodes of the current step. A map has one step, whose nodes are "0", "1", ….
        unfinished: Those of `nodes` that have not finished, as an ordered set.
        waiting: Joins that are due, and wait for other branches.
        paused: The nodes that wait for an answer.
        resumed: The pauses that this run is resuming. A repeated question keeps its id.
        children: The progress of the subgraphs and maps that are under way.
        parallel: What the current step has merged so far, if it has several branches.
        known: False for a stored subgraph or map that this graph does not have.
        entered: What a subgraph's `enter` gave, so that the parts it shares are stored once.
        old_marks: What version 1 of the format stored in place of `parallel`.
    """

    branch: Branch | None
    step: int = 0
    nodes: tuple[str, ...] = ()
    unfinished: dict[str, None] = Factory(dict)
    waiting: tuple[str, ...] = ()
    paused: dict[str, Pause] = Factory(dict)
    resumed: dict[str, Pause] = Factory(dict)
    children: dict[str, "Progress"] = Factory(dict)
    parallel: ParallelStep | None = None
    is_map: bool = False
    known: bool = True
    entered: object = None
    old_marks: list[Any] = Factory(list)

    @property
    def done(self) -> bool:
        return not self.nodes

    @property
    def state(self) -> Any:
        assert self.branch is not None
        return self.branch.state

    def begin_step(self, nodes: tuple[str, ...], waiting: tuple[str, ...] = ()) -> None:
        self.nodes, self.unfinished, self.waiting = nodes, dict.fromkeys(nodes), waiting

    def walk(self) -> Iterator["Progress"]:
        """Yield this progress and all that is nested in it."""
        yield self
        for child in self.children.values():
            yield from child.walk()

    def pauses(self) -> Iterator[Pause]:
        """Yield the pauses at any depth, in node order."""
        for name in self.unfinished:
            if name in self.paused:
                yield self.paused[name]
            elif name in self.children:
                yield from self.children[name].pauses()

    def snapshot(self, location: Location | None) -> Snapshot[Any]:
        upcoming, pauses = (*self.unfinished, *self.waiting), tuple(self.pauses())
        return Snapshot(self.state, upcoming, self.done, pauses, location, self.step)


def item_names(count: int) -> tuple[str, ...]:
    """Name a map's items as the nodes of its one step."""
    return tuple(map(str, range(count)))
