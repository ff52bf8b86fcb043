"""A graph as it is run, and how far one run of it has come."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from attrs import Factory, define, frozen

from loom.graph.branch import Branch, Fan
from loom.graph.commands import Node
from loom.graph.marks import Mark
from loom.graph.snapshot import Location, Pause, Snapshot
from loom.graph.wiring import Wiring


@frozen(eq=False)
class Subgraph:
    """Without `enter` and `leave`, the graph works on its parent's state."""

    plan: "Plan"
    enter: Callable[[Any], Any] | None = None
    leave: Callable[[Any, Any], Any] | None = None


@frozen(eq=False)
class Plan:
    name: str
    state_type: type
    state_hint: object
    nodes: Mapping[str, Node[Any]]
    subgraphs: Mapping[str, Subgraph]
    admits: Mapping[str, Callable[[Any], None]]
    wiring: Wiring
    max_steps: int


@define(eq=False)
class Frame:
    """Within a step, nodes move from `next` to `finished`. Their edges are followed at its end.

    `branch` is None in a subgraph that works on its parent's state. `entered` is the state that
    any other subgraph began with, until it is stored. `asked` holds the pauses being resumed.
    While branches run, their `fan` has the marks.
    """

    branch: Branch | None
    step: int = 0
    next: tuple[str, ...] = ()
    waiting: tuple[str, ...] = ()
    finished: tuple[str, ...] = ()
    marks: list[Mark] = Factory(list)
    paused: dict[str, Pause] = Factory(dict)
    children: dict[str, "Frame"] = Factory(dict)
    entered: object = None
    asked: dict[str, Pause] = Factory(dict)
    fan: Fan | None = None

    @property
    def done(self) -> bool:
        return not self.next and not self.finished

    def walk(self) -> Iterator["Frame"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def pauses(self) -> Iterator[Pause]:
        for name in self.next:
            if name in self.paused:
                yield self.paused[name]
            elif name in self.children:
                yield from self.children[name].pauses()

    def snapshot(self, location: Location | None) -> Snapshot[Any]:
        assert self.branch is not None
        upcoming, pauses = self.next + self.waiting, tuple(self.pauses())
        return Snapshot(self.branch.state, upcoming, self.done, pauses, location, self.step)
