"""A run's events, as they happen."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Generic, Self

from loom.errors import ConfigError
from loom.graph.commands import S
from loom.graph.snapshot import Snapshot
from loom.stream import Event, writing_to


class Events(Generic[S]):
    """An async iterator of events. The run keeps pace with it, and its error is raised by it."""

    def __init__(self, source: AsyncIterator[Event]) -> None:
        self._source = source
        self._snapshot: Snapshot[S] | None = None
        self._error: Exception | None = None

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
        """What `execute` would have returned. It is there once the events have run out."""
        if self._snapshot is None:
            raise ConfigError("The run has no final snapshot: read all its events first.")
        return self._snapshot

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error


@asynccontextmanager
async def streaming(run: Callable[[], Awaitable[Snapshot[S]]]) -> AsyncIterator[Events[S]]:
    import anyio

    sender, receiver = anyio.create_memory_object_stream[Event]()
    events = Events[S](receiver)

    async def write(event: Event) -> None:
        # Nodes may still emit while they are being cancelled, after the listener has left.
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            try:
                sender.send_nowait(event)
            except anyio.WouldBlock:
                await sender.send(event)

    async def produce() -> None:
        with sender, writing_to(write):
            try:
                events._snapshot = await run()
            except Exception as error:
                events._error = error

    raised: BaseException | None = None
    with sender:
        async with anyio.create_task_group() as group:
            group.start_soon(produce)
            try:
                yield events
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:  # Raised below, so that no ExceptionGroup wraps it.
                raised = error
            finally:
                group.cancel_scope.cancel()
                receiver.close()
    if raised is not None:
        raise raised
    events._raise_error()
