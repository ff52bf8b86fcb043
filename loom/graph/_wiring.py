"""A graph's edges: which are wrong, which fire, and which nodes must wait."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import CoroutineType
from typing import Any

from attrs import frozen

from loom.graph._commands import END, START
from loom.graph._errors import blame


@frozen
class Edge:
    """Leads to `routes[choose(state)]`. Without `choose`, it always leads to its one route."""

    source: str
    routes: Mapping[Any, str]
    choose: Callable[[Any], Any] | None = None
    optional: bool = False


def _exit(edge: Edge) -> tuple[Callable[[Any], Any] | None, dict[Any, tuple[str, ...]]]:
    """The edge as it is run: what chooses a key, and the nodes that each key makes due."""
    routes: dict[Any, tuple[str, ...]]
    routes = {key: () if to == END else (to,) for key, to in edge.routes.items()}
    if edge.optional and (predicate := edge.choose):
        routes[False] = ()
        return lambda state: bool(_refuse_async(predicate(state))), routes
    return edge.choose, routes


def _refuse_async(answer: object) -> object:
    if type(answer) is CoroutineType:
        answer.close()
        raise TypeError("a predicate or router is a plain function, not async")
    return answer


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
        self._exits = {source: list(map(_exit, leaving)) for source, leaving in self.edges.items()}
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
        """The nodes that the edges from `source` lead to, for this state."""
        targets: tuple[str, ...] = ()
        try:
            for choose, routes in self._exits[source]:
                key = True if choose is None else choose(state)
                if key not in routes:
                    _refuse_async(key)
                    raise LookupError(f"its router chose {key!r}, which is not in {list(routes)}")
                targets += routes[key]
        except Exception as error:
            blame(prefix + source, error)
        return targets

    def schedule(self, due: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The nodes that run now, in the order they were added, and the joins that wait."""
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
        """The nodes that every way from START to `name` passes."""
        if name not in self._gates:
            gates = (n for n in self.order if n != name and name not in self._walk(START, {n}))
            self._gates[name] = frozenset(gates)
        return self._gates[name]

    def _reach(self, origin: str, avoiding: frozenset[str] = frozenset()) -> dict[str, int]:
        if (origin, avoiding) not in self._distances:
            self._distances[origin, avoiding] = self._walk(origin, avoiding)
        return self._distances[origin, avoiding]

    def _walk(self, origin: str, avoiding: Collection[str] = ()) -> dict[str, int]:
        """How many edges away each reachable node is."""
        distance, queue = {origin: 0}, [origin]
        for name in queue:
            for edge in self.edges.get(name, ()):
                for target in edge.routes.values():
                    if target not in distance and target not in avoiding:
                        distance[target] = distance[name] + 1
                        queue.append(target)
        return distance
