"""What code inside a running node can use: `runtime()`, and the ready-made middleware."""

import random
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio

from loom.errors import ConfigError, LoomError
from loom.graph._commands import Command, Middleware, Node, S, Update
from loom.graph._errors import NodeError, NodeTimeoutError
from loom.graph._step import NodeCall, current_call

T = TypeVar("T")


class Runtime:
    """Describes the running node. `runtime()` returns it.

    Attributes:
        thread: The thread's name. A run with none of its own inherits that of the node that
            started it, and otherwise it is None.
        node: The node's path, such as "research/search" in a subgraph or "read/3" in a map.
        step: The step's number, from 1.
        parallel: Whether the node, or a subgraph around it, shares its step with another.
    """

    thread: str | None
    node: str
    step: int
    parallel: bool

    def __init__(self, call: NodeCall) -> None:
        self._call, runner = call, call.runner
        self.thread = runner.run.thread
        self.node = runner.prefix + call.name
        self.step = runner.progress.step + 1
        self.parallel = runner.in_parallel or call.branch.merge is not None

    def __repr__(self) -> str:
        return f"Runtime(thread={self.thread!r}, node={self.node!r}, step={self.step})"

    @property
    def state(self) -> Any:
        """The state that the node was given, with what it has saved since."""
        return self._call.branch.state

    def deps(self, cls: type[T]) -> T:
        """Return the `deps` that the run was given, as an instance of `cls`.

        Raises:
            ConfigError: The run has no deps, or deps of another class.
        """
        deps = self._call.runner.run.deps
        if isinstance(deps, cls):
            return deps
        found = "none" if deps is None else f"a {type(deps).__name__}"
        raise ConfigError(
            f"Node {self.node!r} needs deps of type {cls.__name__}, and the run has {found}. "
            "Pass deps= to execute, resume or stream: they are never stored."
        )

    async def save(self, update: Update[S]) -> S:
        """Apply and store `update` now, with the node unfinished, and return the new state.

        If the node runs again, it starts from that state. What it returns applies on top of it.

        Raises:
            ConfigError: The node has ended.
        """
        call, run = self._call, self._call.runner.run
        if call.ended:
            raise ConfigError(f"Node {self.node!r} has ended, so it can no longer save.")
        call.branch.apply(update.apply, self.node)
        state: S = call.branch.state
        if run.storage:
            await call.runner.save(call.name)
        else:
            await run.give_way()
        return state

    async def shield(self, work: Callable[[], Awaitable[T]], *, grace: float) -> T:
        """Await `work()`, and if the run is cancelled, give it `grace` more seconds to finish.

        Put an effect and its `save` in `work`, so that a cancel cannot come between them. Unlike
        a shielded cancel scope, this also holds against asyncio's `task.cancel()`.
        """
        scope, ended = anyio.CancelScope(shield=True), anyio.Event()
        results: list[T] = []
        errors: list[Exception] = []

        async def run_shielded() -> None:
            try:
                with scope:
                    results.append(await work())
            except Exception as error:  # Raised below, so that no ExceptionGroup wraps it.
                errors.append(error)
            finally:
                ended.set()

        async with anyio.create_task_group() as group:
            group.start_soon(run_shielded)
            try:
                await ended.wait()
            finally:
                scope.deadline = anyio.current_time() + grace
        if errors:
            raise errors[0]
        return results[0]


def runtime() -> Runtime:
    """Describe the node that the calling code runs in.

    Raises:
        ConfigError: No graph is running the calling code.
    """
    call = current_call.get()
    if call is None or call.ended:
        raise ConfigError("runtime() works only inside a node that a graph is running.")
    return Runtime(call)


def _may_be_transient(error: Exception) -> bool:
    return isinstance(error, NodeError) or not isinstance(error, LoomError)


def retry(
    attempts: int = 3,
    *,
    when: Callable[[Exception], bool] = _may_be_transient,
    delay: float = 0.5,
    max_delay: float = 30.0,
) -> Middleware[S]:
    """Run a failed node again on the state that it last saved, doubling the delay each time.

    By default Loom's own errors, other than a node's failure or timeout, are not retried: they
    would come again, or have been retried already.
    """
    if attempts < 1 or delay < 0 or max_delay < 0:
        raise ConfigError("retry needs at least one attempt, and delays of zero or more.")

    def wrap(node: Node[S]) -> Node[S]:
        async def retried(state: S) -> Command[S]:
            pause, before = delay, runtime().state
            for _ in range(attempts - 1):
                try:
                    return await node(state)
                except Exception as error:
                    if not when(error):
                        raise
                await anyio.sleep(min(pause, max_delay) * random.uniform(0.75, 1))
                pause *= 2
                if runtime().state is not before:
                    state = runtime().state
            return await node(state)

        return retried

    return wrap


def timeout(seconds: float) -> Middleware[S]:
    """Cancel a node that takes longer than this, and raise `NodeTimeoutError`."""
    if not seconds > 0:
        raise ConfigError(f"A timeout must be above zero, not {seconds}.")

    def wrap(node: Node[S]) -> Node[S]:
        async def timed(state: S) -> Command[S]:
            with anyio.move_on_after(seconds):
                return await node(state)
            raise NodeTimeoutError(runtime().node, f"it timed out after {seconds:g} seconds")

        return timed

    return wrap
