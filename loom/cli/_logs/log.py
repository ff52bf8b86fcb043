"""A conversation that was read from a log, and the pieces that the readers share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from itertools import groupby
from typing import Any

from attrs import field, frozen

from loom.cli._errors import CommandError
from loom.cli._formats import describe
from loom.message import (
    Assistant,
    Audio,
    Block,
    Document,
    Image,
    Message,
    Opaque,
    Text,
    ToolResult,
    ToolSpec,
    WireFormatError,
)
from loom.message.clip import compact_json
from loom.wire import File, Wire


class LogFormat(StrEnum):
    """The formats that are read, but never written."""

    CLAUDE_CODE = "a Claude Code session"
    CODEX = "a Codex rollout"
    LANGCHAIN = "LangChain messages"
    PYDANTIC_AI = "Pydantic AI messages"
    OTEL = "OpenTelemetry spans"


@frozen
class Entry:
    """A message, and where the user finds it in the file, such as "line 12"."""

    where: str
    message: Message


@frozen
class Log:
    """One conversation.

    Attributes:
        place: Where it stands in the file, for messages to the user.
        name: The id that the file gives the conversation.
    """

    place: str
    format: LogFormat
    entries: Sequence[Entry]
    name: str | None = None
    schemas: Sequence[ToolSpec] = ()

    @property
    def label(self) -> str:
        """The place, with the name if there is one."""
        return f"{self.place} ({self.name})" if self.name else self.place

    def messages(self) -> tuple[Message, ...]:
        """The conversation."""
        return tuple(entry.message for entry in self.entries)

    def tools(self) -> list[ToolSpec]:
        """The schemas that were sent with each request. Most logs do not record them."""
        return list(self.schemas)


@frozen
class Reading:
    """The conversations of a file, and sentences that tell the user what was left out."""

    logs: list[Log] = field(factory=list)
    notes: list[str] = field(factory=list)


@contextmanager
def reading_at(place: str) -> Iterator[None]:
    """Put `place` before the cause of a `WireFormatError`."""
    try:
        yield
    except WireFormatError as error:
        raise CommandError(f"{place}: {str(error).rstrip('.')}.") from None


def string(data: Wire, key: str) -> str:
    """Read a field that must be a string."""
    if not isinstance(value := data.get(key), str):
        raise WireFormatError(f"`{key}` should be a string, but is {describe(value)}")
    return value


def objects(value: object, name: str) -> list[Wire]:
    """Check that the field `name` holds a list of objects."""
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise WireFormatError(f"`{name}` should be a list of objects, but is {describe(value)}")
    return value


def as_text(value: Any) -> Text:
    """What a tool returned, as the model is shown it."""
    return Text(value if isinstance(value, str) else compact_json(value))


def file_block(part: Wire, kind: object, media_type: object, url: object, data: object) -> Block:
    """The file in `part`. `kind` is the format's own word for it, such as "image"."""
    if isinstance(url, str) and url.startswith("data:") and ";base64," in url:
        media_type, _, data = url.removeprefix("data:").partition(";base64,")
    signs = f"{kind} {media_type}"
    block: type[File] = Image if "image" in signs else Audio if "audio" in signs else Document
    media_type = media_type if isinstance(media_type, str) else None
    if isinstance(data, str):
        return block(data=data, media_type=media_type)
    return block(url=url, media_type=media_type) if isinstance(url, str) else Opaque("log", part)


def results_first(entries: Iterable[Entry]) -> list[Entry]:
    """Move the results between two replies ahead of other input, as agents do before sending."""
    return [
        entry
        for _, run in groupby(entries, lambda entry: type(entry.message) is Assistant)
        for entry in sorted(run, key=lambda entry: type(entry.message) is not ToolResult)
    ]
