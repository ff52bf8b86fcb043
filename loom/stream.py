"""Events, and the writer that carries them to whoever streams the running graph."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from attrs import frozen


@frozen
class NodeStarted:
    node: str
    step: int


@frozen
class NodeFinished:
    node: str
    step: int


@frozen
class CheckpointSaved:
    thread: str
    step: int
    checkpoint: int


@frozen
class Paused:
    node: str
    value: object
    id: str


@frozen
class Custom:
    """Whatever a node wants to tell its listener: `await emit(Custom("progress", 0.5))`."""

    name: str
    value: object = None


@frozen
class ModelStarted:
    model: str


@frozen
class TextDelta:
    """The next piece of a model's reply."""

    text: str


@frozen
class ThinkingDelta:
    text: str


@frozen
class ModelFinished:
    model: str
    stop_reason: str | None
    input_tokens: int | None
    output_tokens: int | None


@frozen
class ToolStarted:
    tool: str
    call_id: str


@frozen
class ToolFinished:
    tool: str
    call_id: str
    is_error: bool
    reused: bool = False


@frozen
class Compacted:
    """Messages left the window, or were clipped in it. `left` holds positions in the log."""

    left: tuple[int, ...]
    clipped: tuple[int, ...]
    tokens_before: int
    tokens_after: int
    summarized: bool

    @property
    def tokens_freed(self) -> int:
        return self.tokens_before - self.tokens_after


Event: TypeAlias = (
    NodeStarted
    | NodeFinished
    | CheckpointSaved
    | Paused
    | Custom
    | ModelStarted
    | TextDelta
    | ThinkingDelta
    | ModelFinished
    | ToolStarted
    | ToolFinished
    | Compacted
)
Writer: TypeAlias = Callable[[Event], Awaitable[None]]

_writer: ContextVar[Writer | None] = ContextVar("loom_writer", default=None)

current_writer: Callable[[], Writer | None] = _writer.get
"""The writer, or None when nobody listens. Hot paths ask before they build an event."""


async def emit(event: Event) -> None:
    """Send an event to the listener, if there is one."""
    if writer := _writer.get():
        await writer(event)


@contextmanager
def writing_to(writer: Writer | None) -> Iterator[None]:
    """Send this block's events to `writer`. None mutes them."""
    token = _writer.set(writer)
    try:
        yield
    finally:
        _writer.reset(token)
