"""The errors of building and running a graph."""

from collections.abc import Sequence
from typing import Any, NoReturn

from loom.errors import ConfigError, LoomError
from loom.graph._commands import START
from loom.graph._snapshot import Snapshot


class GraphError(LoomError):
    """The base of the graph's errors. They all survive pickling."""

    def __reduce__(self) -> tuple[object, ...]:
        return BaseException.__new__, (type(self), *self.args), vars(self)


class GraphBuildError(GraphError):
    """A graph is wired wrongly. `problems` lists every mistake that was found."""

    def __init__(self, name: str, problems: Sequence[str]) -> None:
        super().__init__("\n- ".join([f"The graph {name!r} cannot be built:", *problems]))
        self.problems = tuple(problems)


class NodeError(GraphError):
    """A node, its update or one of its edges failed. `__cause__` is what was raised."""

    def __init__(self, node: str, problem: str) -> None:
        culprit = "The input, or an edge from START," if node == START else f"Node {node!r}"
        super().__init__(f"{culprit} failed: {problem}")
        self.node = node


class NodeTimeoutError(NodeError, TimeoutError):
    """A node ran for longer than its `timeout` middleware allows."""


class StepLimitError(GraphError):
    """A run took more steps than `with_max_steps` allows. Its thread can be resumed."""


class UpdateConflictError(GraphError):
    """Merging the parallel `nodes` would lose the change that one made to `field`."""

    def __init__(self, path: Sequence[object], nodes: Sequence[str]) -> None:
        field = ".".join(map(str, path))
        super().__init__(
            f"Merging the parallel nodes {' and '.join(map(repr, nodes))} would lose a change to "
            f"{field!r}. Give each its own field, or have each add to the value in the state that "
            "its Update is given."
        )
        self.field = field
        self.nodes = tuple(nodes)


class ThreadNotFoundError(GraphError, LookupError):
    """There is no such thread or checkpoint."""


class ThreadExistsError(GraphError):
    """A bare state, or a fork, would replace a thread that exists."""


class ThreadPendingError(GraphError):
    """New input came for a thread that is paused or was cut short. `snapshot` is where it is."""

    def __init__(self, thread: str, snapshot: Snapshot[Any]) -> None:
        super().__init__(
            f"Thread {thread!r} is unfinished (next: {', '.join(snapshot.next) or 'its edges'}). "
            "Call resume() to go on, or pass restart=True to start again from its state."
        )
        self.snapshot = snapshot


class ThreadMovedError(GraphError):
    """An answer came for a thread that is no longer waiting for it."""


class ThreadBusyError(GraphError):
    """Another run held the thread for longer than this one would wait."""


class ThreadLostError(GraphError):
    """This run stalled and another took its thread, so its step was not saved."""


class CheckpointError(GraphError):
    """A stored thread is damaged, or does not fit this graph. It was left as it is."""


def check_positive(name: str, count: int | None) -> None:
    """Refuse a count below 1 for the option `name`."""
    if count is not None and count < 1:
        raise ConfigError(f"{name} must be at least 1, not {count}.")


def blame(node: str, error: Exception) -> NoReturn:
    """Raise what the caller gets for an error in `node`."""
    if isinstance(error, ExceptionGroup):
        own, others = error.split(LoomError)
        if own is not None and others is None:
            blame(node, own.exceptions[0])
    if not isinstance(error, LoomError):
        hint = ". Is it defined with `async def`?" if "'await' expression" in str(error) else ""
        raise NodeError(node, f"{type(error).__name__}: {error}{hint}") from error
    note = f"Raised in node {node!r}."
    if not isinstance(error, NodeError) and note not in getattr(error, "__notes__", ()):
        error.add_note(note)
    raise error from error.__cause__
