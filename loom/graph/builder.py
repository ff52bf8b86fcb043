"""Assembles and checks a graph."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Generic, Self, TypeVar

from loom.codec import CodecError
from loom.errors import ConfigError
from loom.graph._checkpointer import Checkpointer
from loom.graph.commands import END, START, Middleware, Node, S
from loom.graph.errors import GraphBuildError, check_positive
from loom.graph.frame import Plan, Subgraph
from loom.graph.graph import Graph
from loom.graph.subgraph import as_node
from loom.graph.wiring import Edge, Wiring

Inner = TypeVar("Inner")
Key = TypeVar("Key")


class Builder(Generic[S]):
    """Each method returns the builder. Mistakes in the wiring are reported by `build`."""

    def __init__(self, state_type: type[S]) -> None:
        # `State[int]` is not a class, but stands for one.
        self._state_type: type = getattr(state_type, "__origin__", state_type)
        if not isinstance(self._state_type, type):
            raise ConfigError("Builder takes the state's class, not an instance of it.")
        self._state_hint = state_type
        self._name = "graph"
        self._nodes: list[tuple[str, Node[S] | Subgraph, Sequence[Middleware[S]]]] = []
        self._edges: list[Edge] = []
        self._middleware: tuple[Middleware[S], ...] = ()
        self._max_steps = 10_000
        self._checkpointer: Checkpointer | None = None
        self._wait = 0.0

    def with_name(self, name: str) -> Self:
        self._name = name
        return self

    def with_max_steps(self, steps: int) -> Self:
        """The most steps that one `execute` or `resume` may take."""
        check_positive("with_max_steps", steps)
        self._max_steps = steps
        return self

    def with_checkpointer(self, checkpointer: Checkpointer | None, *, wait: float = 60.0) -> Self:
        """Save every step. A run waits up to `wait` seconds for a thread that another holds."""
        if not wait >= 0:
            raise ConfigError(f"wait must be zero or more seconds, not {wait}.")
        if checkpointer is not None and not hasattr(checkpointer, "hold"):
            raise ConfigError("with_checkpointer takes a checkpointer, such as db.checkpointer.")
        self._checkpointer, self._wait = checkpointer, wait
        return self

    def with_middleware(self, *middleware: Middleware[S]) -> Self:
        """Wrap every node. The first is outermost, and a node's own middleware is innermost."""
        self._middleware += middleware
        return self

    def add_node(
        self, name: str, node: Node[S] | Graph[S], *, middleware: Sequence[Middleware[S]] = ()
    ) -> Self:
        """Add an async function, or a graph that works on the same state."""
        added = Subgraph(node.plan) if isinstance(node, Graph) else node
        self._nodes.append((name, added, middleware))
        return self

    def add_subgraph(
        self,
        name: str,
        graph: Graph[Inner],
        *,
        enter: Callable[[S], Inner],
        leave: Callable[[S, Inner], S],
        middleware: Sequence[Middleware[S]] = (),
    ) -> Self:
        """Add a graph with a state of its own: `enter` makes it, and `leave` takes its result."""
        self._nodes.append((name, Subgraph(graph.plan, enter, leave), middleware))
        return self

    def add_edge(self, source: str, target: str) -> Self:
        self._edges.append(Edge(source, {True: target}))
        return self

    def add_sequence(self, *names: str) -> Self:
        for source, target in pairwise(names):
            self.add_edge(source, target)
        return self

    def add_conditional_edge(
        self, source: str, target: str, predicate: Callable[[S], bool]
    ) -> Self:
        self._edges.append(Edge(source, {True: target}, predicate, optional=True))
        return self

    def add_route_edge(
        self, source: str, router: Callable[[S], Key], routes: Mapping[Key, str]
    ) -> Self:
        """Go to `routes[router(state)]`."""
        self._edges.append(Edge(source, dict(routes), router))
        return self

    def build(self) -> Graph[S]:
        names = [name for name, _, _ in self._nodes if name not in (START, END)]
        wiring = Wiring(list(dict.fromkeys(names)), self._edges)
        subgraphs = {name: node for name, node, _ in self._nodes if isinstance(node, Subgraph)}
        problems = [*self._problems(), *wiring.problems()]
        if self._checkpointer is not None:
            problems += _storage_problems(self._state_hint, subgraphs)
        if problems:
            raise GraphBuildError(self._name, problems)
        nodes, admits = {}, {}
        for name, added, middleware in self._nodes:
            node = as_node(added) if isinstance(added, Subgraph) else added
            if hasattr(node, "admit"):
                admits[name] = node.admit
            for wrap in reversed((*self._middleware, *middleware)):
                node = wrap(node)
            nodes[name] = node
        types = self._state_type, self._state_hint
        plan = Plan(self._name, *types, nodes, subgraphs, admits, wiring, self._max_steps)
        return Graph(plan, self._checkpointer, self._wait)

    def _problems(self) -> Iterator[str]:
        for name, count in Counter(name for name, _, _ in self._nodes).items():
            if name in (START, END) or not isinstance(name, str) or not name:
                yield f"{name!r} cannot be a node's name."
            elif count > 1:
                yield f"Node {name!r} is a duplicate: it was added {count} times."
        for name, node, _ in self._nodes:
            if not isinstance(node, Subgraph):
                if not callable(node):
                    yield f"Node {name!r} is a {type(node).__name__}, not an async function."
            elif "/" in name:
                yield f"The subgraph {name!r} has a slash in its name."
            elif node.enter is None and node.plan.state_type is not self._state_type:
                yield f"The subgraph {name!r} has another state type: use add_subgraph."
        for edge in self._edges:
            if not edge.routes:
                yield f"The router of {edge.source!r} has no routes."


def _storage_problems(state: Any, subgraphs: Mapping[str, Subgraph]) -> Iterator[str]:
    from loom.codec.hints import shape_of
    from loom.codec.shapes import Record

    try:
        shape = shape_of(state)
        if not isinstance(shape, Record) or not shape.frozen:
            yield f"A saved state is a frozen attrs class or dataclass, and {shape.name} is not."
    except CodecError as error:
        yield str(error)
    for inner in subgraphs.values():
        yield from _storage_problems(inner.plan.state_hint, inner.plan.subgraphs)
