"""A graph's edges: which are wrong, which fire, which nodes must wait, and their diagram."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import Enum
from types import CoroutineType
from typing import Any

from attrs import frozen

from loom.graph._commands import END, START
from loom.graph._errors import blame


@frozen
class Edge:
    """Leads to `routes[choose(state)]`. Without `choose`, it always leads to its one route.

    An `optional` edge has a predicate for `choose`, and leads nowhere if that is false.
    """

    source: str
    routes: Mapping[Any, str]
    choose: Callable[[Any], Any] | None = None
    optional: bool = False

    def follow(self, state: object) -> str:
        """Return where the edge leads for this state, which is END if it does not fire."""
        key = True if self.choose is None else self.choose(state)
        if type(key) is CoroutineType:
            key.close()
            raise TypeError("a predicate or router is a plain function, not async")
        if self.optional:
            return self.routes[True] if key else END
        if key not in self.routes:
            raise LookupError(f"its router chose {key!r}, which is not in {list(self.routes)}")
        return self.routes[key]


class Wiring:
    """The edges of one graph. `order` gives each node's rank in node order."""

    def __init__(self, nodes: Sequence[str], edges: Sequence[Edge]) -> None:
        self.order = {name: index for index, name in enumerate(nodes)}
        self.edges: dict[str, list[Edge]] = {name: [] for name in (START, *nodes)}
        self._sources: dict[str, set[str]] = {}
        for edge in edges:
            self.edges.setdefault(edge.source, []).append(edge)
            for target in edge.routes.values():
                self._sources.setdefault(target, set()).add(edge.source)
        self._distances: dict[tuple[str, frozenset[str]], dict[str, int]] = {}
        self._gates: dict[str, frozenset[str]] = {}

    def problems(self) -> Iterator[str]:
        """Describe each mistake in the edges."""
        for source in self.edges:
            if source == END:
                yield "An edge leaves END."
            elif source != START and source not in self.order:
                yield f"An edge leaves the unknown node {source!r}."
        for target, sources in self._sources.items():
            if target != END and target not in self.order:
                what = "START" if target == START else f"the unknown node {target!r}"
                yield f"An edge from {min(sources)!r} leads to {what}."
        if not self.edges[START]:
            yield "No edge leaves START."
        reachable = self._walk(START)
        for name in self.order:
            if name not in reachable:
                yield f"Node {name!r} is unreachable from START."
            if not self.edges[name]:
                yield f"Node {name!r} is a dead end: give it an edge, to END if nothing follows."

    def follow(self, source: str, state: object, prefix: str) -> tuple[str, ...]:
        """Return the nodes that the edges from `source` lead to, for this state."""
        targets: tuple[str, ...] = ()
        try:
            for edge in self.edges[source]:
                if (target := edge.follow(state)) != END:
                    targets += (target,)
        except Exception as error:
            blame(prefix + source, error)
        return targets

    def schedule(self, due: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the nodes that run now, in node order, and the joins that wait."""
        if len(due) < 2:
            return due, ()
        names = sorted(set(due), key=self.order.__getitem__)
        waiting = {
            name
            for name in names
            if len(self._sources[name]) > 1 and any(self._awaits(name, other) for other in due)
        }
        if len(waiting) == len(names):
            return tuple(names), ()
        return tuple(n for n in names if n not in waiting), tuple(n for n in names if n in waiting)

    def _awaits(self, join: str, other: str) -> bool:
        """Say whether `join` must wait for the branch that is now at `other`."""
        if other == join or join not in self._reach(other):
            return False
        if other not in self._reach(join):
            return True
        # In a loop each reaches the other. Only a way there within this round counts.
        if join not in self._reach(other, self._gates_of(join)):
            return False
        if other not in self._reach(join, self._gates_of(other)):
            return True
        depth = self._reach(START)
        return len(self._sources[other]) == 1 or depth[join] > depth[other]

    def _gates_of(self, name: str) -> frozenset[str]:
        """Return the nodes that every way from START to `name` passes."""
        if name not in self._gates:
            gates = (n for n in self.order if n != name and name not in self._walk(START, {n}))
            self._gates[name] = frozenset(gates)
        return self._gates[name]

    def _reach(self, origin: str, avoiding: frozenset[str] = frozenset()) -> dict[str, int]:
        if (origin, avoiding) not in self._distances:
            self._distances[origin, avoiding] = self._walk(origin, avoiding)
        return self._distances[origin, avoiding]

    def _walk(self, origin: str, avoiding: Collection[str] = ()) -> dict[str, int]:
        """Return how many edges away each reachable node is."""
        distance, queue = {origin: 0}, [origin]
        for name in queue:
            for edge in self.edges.get(name, ()):
                for target in edge.routes.values():
                    if target not in distance and target not in avoiding:
                        distance[target] = distance[name] + 1
                        queue.append(target)
        return distance


def to_mermaid(wiring: Wiring, nested: Collection[str]) -> str:
    """Draw the edges. The `nested` nodes, which run others, get a double border."""
    ids = {START: START, END: END} | {name: f"n{index}" for name, index in wiring.order.items()}
    lines = [f'{START}(["START"])']
    for name in wiring.order:
        box = f"[{_quoted(name)}]"
        lines.append(ids[name] + (f"[{box}]" if name in nested else box))
    lines.append(f'{END}(["END"])')
    for source, edges in wiring.edges.items():
        for edge in edges:
            for key, target in edge.routes.items():
                lines.append(f"{ids[source]} {_arrow(edge, key)} {ids[target]}")
    return "\n    ".join(["flowchart TD", *lines]) + "\n"


def _arrow(edge: Edge, key: object) -> str:
    if edge.choose is None:
        return "-->"
    if edge.optional:
        name = getattr(edge.choose, "__name__", "<lambda>")
        return "-.->" if name == "<lambda>" else f"-.->|{_quoted(name)}|"
    return f"-.->|{_quoted(key.name if isinstance(key, Enum) else str(key))}|"


def _quoted(text: str) -> str:
    """Anything that Mermaid, Markdown or HTML could act on becomes a character code."""
    safe = "".join(c if c.isalnum() or c in " _-.," else f"#{ord(c)};" for c in text)
    return f'"{safe or " "}"'
