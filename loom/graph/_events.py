"""Runs a graph in a task of its own, and hands its events to a listener."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from typing import Generic, Self, TypeAlias

import anyio
from anyio.abc import TaskGroup

from loom.errors import ConfigError
from loom.graph._commands import S
from loom.graph._errors import GraphError
from loom.graph._snapshot import Snapshot
from loom.stream import Event, writing_to

AnyTaskGroup: TypeAlias = TaskGroup | asyncio.TaskGroup

_logger = logging.getLogger("loom.graph")


class Events(Generic[S]):
    """An async iterator of a run's events. It raises the run's error, if there is one.

    The run waits at each event until it has been read.
    """

    def __init__(self, source: AsyncIterator[Event]) -> None:
        self._source = source
        self._snapshot: Snapshot[S] | None = None
        self._error: BaseException | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        event = await anext(self._source, None)
        if event is None:
            self._raise_error()
            raise StopAsyncIteration
        return event

    @property
    def snapshot(self) -> Snapshot[S]:
        """What `execute` would have returned.

        Raises:
            ConfigError: The events have not run out, or the run did not get to its end.
        """
        if self._snapshot is None:
            raise ConfigError("The run has no final snapshot: read all its events first.")
        return self._snapshot

    def _raise_error(self) -> None:
        """Raise the run's error, the first time only."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _log_error(self) -> None:
        """Log the run's error, if there is one that no listener has had."""
        if self._error is not None:
            _logger.error("A run failed, and its listener has left.", exc_info=self._error)


@asynccontextmanager
async def streaming(
    run: Callable[[], Awaitable[Snapshot[S]]], task_group: AnyTaskGroup | None
) -> AsyncIterator[Events[S]]:
    """Start `run`, and yield its events. Without a task group, leaving the block cancels it.

    No cancel scope is open around the yield. One would break when the block is in an async
    generator that is dropped, since another task then closes it.
    """
    sender, receiver = anyio.create_memory_object_stream[Event]()
    events, scope, ended = Events[S](receiver), anyio.CancelScope(), anyio.Event()
    listening = True

    async def write(event: Event) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):  # Nobody listens.
            try:
                sender.send_nowait(event)
            except anyio.WouldBlock:
                await sender.send(event)

    async def produce() -> None:
        try:
            with scope, writing_to(write):
                events._snapshot = await run()
        except anyio.get_cancelled_exc_class():
            events._error = GraphError("The run was cancelled, along with its task group.")
            raise
        except BaseException as error:  # It must not take the application's task group down.
            events._error = error
            if not listening:
                events._log_error()
        finally:
            sender.close()
            ended.set()

    task = _spawn(produce, task_group)
    try:
        yield events
    except BaseException:
        events._log_error()
        raise
    finally:
        receiver.close()
        if task_group is None:
            scope.cancel()
            with anyio.CancelScope(shield=True):
                await ended.wait()
        listening = False
        del task  # asyncio keeps only weak references to tasks.
    events._raise_error()


def _spawn(work: Callable[[], Coroutine[None, None, None]], group: AnyTaskGroup | None) -> object:
    if isinstance(group, asyncio.TaskGroup):
        return group.create_task(work())
    if group is not None:
        return group.start_soon(work)
    # anyio cannot start a task outside a task group.
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        return asyncio.create_task(work())
    import trio

    return trio.lowlevel.spawn_system_task(work, context=copy_context())
