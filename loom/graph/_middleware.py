"""Ready-made middleware: functions from a node to a node."""

import random
from collections.abc import Callable

import anyio

from loom.errors import ConfigError, LoomError
from loom.graph._commands import Command, Middleware, Node, S
from loom.graph._errors import NodeError, NodeTimeoutError
from loom.graph._runtime import runtime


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
