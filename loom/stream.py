"""Events, and the writer that carries them to whoever streams the running graph."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from attrs import evolve, field, frozen

__all__ = [
    "CheckpointSaved",
    "Compacted",
    "Custom",
    "Event",
    "ModelFinished",
    "ModelStarted",
    "NodeFinished",
    "NodeStarted",
    "Paused",
    "ReplyDiscarded",
    "TextDelta",
    "ThinkingDelta",
    "ToolFinished",
    "ToolStarted",
    "Writer",
    "current_writer",
    "emit",
    "events_from",
    "wants_text",
    "without_text",
    "writing_to",
]


@frozen
class _FromNode:
    """`node` is the path of the node that caused the event. The graph fills it in."""

    node: str = field(default="", kw_only=True, eq=False)


@frozen
class NodeStarted:
    """A node is about to run."""

    node: str
    step: int


@frozen
class NodeFinished:
    """A node's update has been applied and saved."""

    node: str
    step: int


@frozen
class CheckpointSaved(_FromNode):
    """A checkpoint has been stored. `node` is START for the save of a run's input."""

    thread: str
    step: int
    checkpoint: int


@frozen
class Paused:
    """The run has paused on a node's `Interrupt`. These come last, one for each pause."""

    node: str
    value: object
    id: str


@frozen
class Custom(_FromNode):
    """Whatever a node wants to tell its listener: `await emit(Custom("progress", 0.5))`."""

    name: str
    value: object = None


@frozen
class ModelStarted(_FromNode):
    """A call to a model has begun."""

    model: str


@frozen
class TextDelta(_FromNode):
    """The next piece of a model's reply."""

    text: str


@frozen
class ThinkingDelta(_FromNode):
    """The next piece of a model's reasoning."""

    text: str


@frozen
class ModelFinished(_FromNode):
    """A model's reply is complete.

    Attributes:
        model: The name that was asked for, as in `ModelStarted`.
        input_tokens: Includes the two cache figures. None if the provider gave no usage.
        response_model: The name that the reply gave, which often has a date or a version.
    """

    model: str
    stop_reason: str | None
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int = field(default=0, kw_only=True)
    cache_write_tokens: int = field(default=0, kw_only=True)
    response_model: str | None = field(default=None, kw_only=True, eq=False)


@frozen
class ReplyDiscarded(_FromNode):
    """A reply that had begun to stream has failed, and another attempt may follow.

    Discard this node's text and thinking since its last `ModelStarted`.
    """

    model: str


@frozen
class ToolStarted(_FromNode):
    """A tool call has begun."""

    tool: str
    call_id: str


@frozen
class ToolFinished(_FromNode):
    """A tool call has its result. `reused` means that an earlier call's result was used."""

    tool: str
    call_id: str
    is_error: bool
    reused: bool = False


@frozen
class Compacted(_FromNode):
    """Messages left the window, or were clipped in it. `left` holds positions in the log."""

    left: tuple[int, ...]
    clipped: tuple[int, ...]
    tokens_before: int
    tokens_after: int
    summarized: bool

    @property
    def tokens_freed(self) -> int:
        """How many tokens smaller the window is."""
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
    | ReplyDiscarded
    | ToolStarted
    | ToolFinished
    | Compacted
)
"""Anything that a run can emit. Each has `node`, the path of the node that caused it."""

Writer: TypeAlias = Callable[[Event], Awaitable[None]]
"""Takes each event to a listener."""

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


def without_text() -> AbstractContextManager[None]:
    """Keep the replies of this block's models from the listener, who still learns their usage."""
    outer = _writer.get()
    return writing_to(outer and _WithoutText(outer))


def wants_text() -> bool:
    """Whether a listener would see a model's text, so that it is worth streaming."""
    writer = _writer.get()
    return writer is not None and not isinstance(writer, _WithoutText)


@frozen
class _WithoutText:
    outer: Writer

    async def __call__(self, event: Event) -> None:
        if not isinstance(event, TextDelta | ThinkingDelta | ReplyDiscarded):
            await self.outer(event)


def events_from(name: str) -> AbstractContextManager[None]:
    """Put `name` in front of the path of each event of this block.

    A `Paused` is left out. It is from a run that the block started, which the listener could not
    resume, so the block must return an `Interrupt` of its own to pass the question on.
    """
    outer = _writer.get()
    if outer is None:
        return writing_to(None)

    async def write(event: Event) -> None:
        if not isinstance(event, Paused):
            await outer(evolve(event, node=f"{name}/{event.node}" if event.node else name))

    return writing_to(write)
