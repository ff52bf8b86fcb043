"""Pydantic AI's messages, as `all_messages_json` saves them."""

from collections.abc import Sequence

from loom.cli._formats import describe
from loom.cli._logs.log import (
    Entry,
    as_text,
    file_block,
    objects,
    reading_at,
    results_first,
    string,
)
from loom.message import (
    Assistant,
    Block,
    Message,
    Opaque,
    System,
    Text,
    Thinking,
    ToolResult,
    User,
    WireFormatError,
)
from loom.wire import Wire, read_call

_FORMAT = "pydantic-ai"
_FILES = ("image-url", "audio-url", "video-url", "document-url", "binary")


def is_message(data: object) -> bool:
    """Whether `data` is a request or a response."""
    return (
        isinstance(data, dict) and data.get("kind") in ("request", "response") and "parts" in data
    )


def read(place: str, items: Sequence[Wire]) -> list[Entry]:
    """Read a list of messages. Each request repeats the instructions, and the newest are kept."""
    entries: list[Entry] = []
    instructions: list[Entry] = []
    for index, item in enumerate(items):
        where = f"message {index}"
        with reading_at(f"{place}: {where}"):
            if not is_message(item):
                raise WireFormatError(f"expected a Pydantic AI message, but found {describe(item)}")
            parts = objects(item["parts"], "parts")
            if item["kind"] == "response":
                entries.append(Entry(where, Assistant(map(_output, parts))))
                continue
            entries += [Entry(where, message) for part in parts if (message := _input(part))]
            if item.get("instructions"):
                instructions = [Entry(where, System(string(item, "instructions")))]
    return [*instructions, *results_first(entries)]


def _input(part: Wire) -> Message | None:
    """A part of a request. None for a record of changed settings or tools."""
    kind, content = string(part, "part_kind"), part.get("content")
    if kind == "system-prompt":
        return System(string(part, "content"))
    if kind == "tool-return" or (kind == "retry-prompt" and part.get("tool_name")):
        failed = kind == "retry-prompt" or part.get("outcome", "success") != "success"
        # Early versions gave no id to Gemini's calls.
        id = str(part.get("tool_call_id") or string(part, "tool_name"))
        return ToolResult(_blocks(content), id, is_error=failed)
    if kind == "user-prompt":
        pieces = content if isinstance(content, list) else [string(part, "content")]
        return User([_block(piece) for piece in pieces if not _is_kind(piece, "cache-point")])
    if text := content or part.get("transcript"):
        return User(_blocks(text))
    return None


def _output(part: Wire) -> Block:
    match string(part, "part_kind"):
        case "text":
            return Text(string(part, "content"))
        case "thinking":
            return Thinking(string(part, "content"))
        case "tool-call":
            name = string(part, "tool_name")
            return read_call(_FORMAT, str(part.get("tool_call_id") or name), name, part.get("args"))
        case "file":
            return _block(part.get("content"))
    return Opaque(_FORMAT, part)


def _blocks(content: object) -> list[Block]:
    """What a tool returned: any JSON, a file, or a list that holds files."""
    if isinstance(content, list) and any(_is_kind(piece, *_FILES) for piece in content):
        return [_block(piece) for piece in content]
    return [_block(content)]


def _block(piece: object) -> Block:
    if isinstance(piece, dict) and _is_kind(piece, *_FILES):
        # Pydantic writes bytes in the URL-safe alphabet.
        data = piece.get("data")
        data = data.replace("-", "+").replace("_", "/") if isinstance(data, str) else None
        return file_block(piece, piece["kind"], piece.get("media_type"), piece.get("url"), data)
    if isinstance(piece, dict) and _is_kind(piece, "text-content"):
        return as_text(piece.get("content"))
    return as_text(piece)


def _is_kind(piece: object, *kinds: str) -> bool:
    return isinstance(piece, dict) and piece.get("kind") in kinds
