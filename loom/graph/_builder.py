"""Assembles and checks a graph."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Generic, NamedTuple, Self, TypeVar

from loom.codec import Codec, CodecError, JsonObject
from loom.errors import ConfigError
from loom.graph._checkpointer import Checkpointer
from loom.graph._commands import END, START, Command, Middleware, Node, S
from loom.graph._errors import GraphBuildError, check_positive
from loom.graph._graph import Graph
from loom.graph._progress import Plan, Subgraph
from loom.graph._subgraph import item_node, list_items, map_node, subgraph_node
from loom.graph._thread import Threads
from loom.graph._wiring import Edge, Wiring

Inner = TypeVar("Inner")
Item = TypeVar("Item")
Key = TypeVar("Key")


class _Map(NamedTuple):
    function: Callable[[Any, Any], Awaitable[Command[Any]]]
    items: Callable[[Any], Sequence[Any]]
    max_concurrency: int


class _Added(NamedTuple):
    name: str
    node: Node[Any] | Subgraph | _Map
    middleware: Sequence[Middleware[Any]]


class Builder(Generic[S]):
    """Assembles a graph over states of `state_type`.

    Each method returns the builder. Mistakes in the wiring are reported by `build`.
    """

    def __init__(self, state_type: type[S]) -> None:
        # `State[int]` is not a class, but stands for one.
        self._state_type: type = getattr(state_type, "__origin__", state_type)
        if not isinstance(self._state_type, type):
            raise ConfigError("Builder takes the state's class, not an instance of it.")
        self._state_hint = state_type
        self._name = "graph"
        self._nodes: list[_Added] = []
        self._edges: list[Edge] = []
        self._middleware: tuple[Middleware[S], ...] = ()
        self._max_steps = 10_000
        self._checkpointer: Checkpointer | None = None
        self._wait = 0.0
        self._migrate: Callable[[dict[str, Any]], JsonObject] | None = None
        self._restart_after_failure = False

    def with_name(self, name: str) -> Self:
        """Name the graph, for errors and spans."""
        self._name = name
        return self

    def with_max_steps(self, steps: int) -> Self:
        """Limit the steps of one `execute` or `resume`. The default is 10,000."""
        check_positive("with_max_steps", steps)
        self._max_steps = steps
        return self

    def with_checkpointer(
        self,
        checkpointer: Checkpointer | None,
        *,
        wait: float = 60.0,
        migrate: Callable[[dict[str, Any]], JsonObject] | None = None,
    ) -> Self:
        """Save every step.

        Args:
            checkpointer: Where threads are stored, such as `db.checkpointer`.
            wait: Seconds that a run waits for a thread that another run holds.
            migrate: Converts a stored state, as a JSON object, to what the state's class reads.
                It is called whenever one is read, and must return it unchanged when there is
                nothing to do. A subgraph with a state of its own uses its own `migrate`.
        """
        if migrate is not None and not callable(migrate):
            raise ConfigError("migrate is a function from a JSON object to a JSON object.")
        if not wait >= 0:
            raise ConfigError(f"wait must be zero or more seconds, not {wait}.")
        if checkpointer is not None and not hasattr(checkpointer, "hold"):
            raise ConfigError("with_checkpointer takes a checkpointer, such as db.checkpointer.")
        self._checkpointer, self._wait, self._migrate = checkpointer, wait, migrate
        return self

    def with_restart_after_failure(self) -> Self:
        """Let `execute` take new input on a thread that an error, a cancel or a crash cut short.

        It does as `restart=True` does. Only a paused thread then raises `ThreadPendingError`.
        """
        self._restart_after_failure = True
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
        self._nodes.append(_Added(name, added, middleware))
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
        self._nodes.append(_Added(name, Subgraph(graph.plan, enter, leave), middleware))
        return self

    def add_map(
        self,
        name: str,
        node: Callable[[S, Item], Awaitable[Command[S]]],
        *,
        over: Callable[[S], Iterable[Item]],
        max_concurrency: int = 8,
        middleware: Sequence[Middleware[S]] = (),
    ) -> Self:
        """Add a node that calls `node(state, item)` for each item, as parallel branches.

        Updates apply in the items' order. A finished item is saved and never runs again.

        Args:
            over: Lists the items. It must be pure, since it is called again on resume.
            max_concurrency: How many items run at a time.
            middleware: Wraps each item's call, as the graph's middleware does.
        """
        check_positive("max_concurrency", max_concurrency)
        if not callable(over):
            raise ConfigError("over is a function from the state to a list of items.")
        added = _Map(node, partial(list_items, over), max_concurrency)
        self._nodes.append(_Added(name, added, middleware))
        return self

    def add_edge(self, source: str, target: str) -> Self:
        """Run `target` after `source`."""
        self._edges.append(Edge(source, {True: target}))
        return self

    def add_sequence(self, *names: str) -> Self:
        """Add an edge from each name to the next."""
        for source, target in pairwise(names):
            self.add_edge(source, target)
        return self

    def add_conditional_edge(
        self, source: str, target: str, predicate: Callable[[S], bool]
    ) -> Self:
        """Run `target` after `source`, if the predicate holds for the state after that step."""
        self._edges.append(Edge(source, {True: target}, predicate, optional=True))
        return self

    def add_route_edge(
        self, source: str, router: Callable[[S], Key], routes: Mapping[Key, str]
    ) -> Self:
        """After `source`, run `routes[router(state)]`. Any other key is an error."""
        self._edges.append(Edge(source, dict(routes), router))
        return self

    def build(self) -> Graph[S]:
        """Check the graph and return it.

        Raises:
            GraphBuildError: It lists every unknown, duplicate, unreachable and dead-end node,
                and any part of the state that a checkpointer could not store.
        """
        names = [added.name for added in self._nodes if added.name not in (START, END)]
        wiring = Wiring(list(dict.fromkeys(names)), self._edges)
        subgraphs = {n.name: n.node for n in self._nodes if isinstance(n.node, Subgraph)}
        problems = [*self._problems(), *wiring.problems()]
        if self._checkpointer is not None:
            problems += _storage_problems(self._state_hint, subgraphs)
        if problems:
            raise GraphBuildError(self._name, problems)
        plan = Plan(
            name=self._name,
            state_type=self._state_type,
            state_hint=self._state_hint,
            migrate=self._migrate,
            nodes={added.name: self._runnable(added) for added in self._nodes},
            subgraphs=subgraphs,
            maps={n.name: n.node.items for n in self._nodes if isinstance(n.node, _Map)},
            admits={n.name: hook for n in self._nodes if (hook := getattr(n.node, "admit", None))},
            wiring=wiring,
            max_steps=self._max_steps,
        )
        checkpointer = self._checkpointer
        threads = None if checkpointer is None else Threads(checkpointer, plan, self._wait)
        return Graph(plan, threads, self._restart_after_failure)

    def _runnable(self, added: _Added) -> Node[S]:
        def wrapped(node: Node[S]) -> Node[S]:
            for wrap in reversed((*self._middleware, *added.middleware)):
                node = wrap(node)
            return node

        node = added.node
        if isinstance(node, _Map):
            return map_node(wrapped(item_node(node.function)), node.items, node.max_concurrency)
        return wrapped(subgraph_node(node) if isinstance(node, Subgraph) else node)

    def _problems(self) -> Iterator[str]:
        for name, count in Counter(added.name for added in self._nodes).items():
            if name in (START, END) or not isinstance(name, str) or not name:
                yield f"{name!r} cannot be a node's name."
            elif count > 1:
                yield f"Node {name!r} is a duplicate: it was added {count} times."
        for name, node, _ in self._nodes:
            if not isinstance(node, Subgraph):
                function = node.function if isinstance(node, _Map) else node
                if not callable(function):
                    yield f"Node {name!r} is a {type(function).__name__}, not an async function."
            elif "/" in name:
                yield f"The subgraph {name!r} has a slash in its name."
            elif node.enter is None and node.plan.state_type is not self._state_type:
                yield f"The subgraph {name!r} has another state type: use add_subgraph."
        for edge in self._edges:
            if not edge.routes:
                yield f"The router of {edge.source!r} has no routes."


def _storage_problems(state: Any, subgraphs: Mapping[str, Subgraph]) -> Iterator[str]:
    try:
        codec: Codec[Any] = Codec(state)
        if not codec.is_frozen_class:
            yield f"A saved state is a frozen attrs class or dataclass, and {codec.name} is not."
    except CodecError as error:
        yield str(error)
    for inner in subgraphs.values():
        yield from _storage_problems(inner.plan.state_hint, inner.plan.subgraphs)
