"""`loom_memory`, the record of a compaction that a host stores. All of this is a stored format."""

from collections.abc import Mapping
from hashlib import sha256
from typing import NamedTuple, cast

from attrs import evolve

from loom import codec
from loom.codec import Json, JsonObject
from loom.errors import ConfigError
from loom.memory import View
from loom.message import Media, Message, Native, Text, Thinking, ToolCall, ToolResult
from loom.message.clip import block_text

RECORD_KEY = "loom_memory"
# Marks thinking that LangChain keeps beside a message's content. Version 1 did not hash it.
BESIDE_CONTENT = Native("langchain", {"beside_content": True})

_VERSION = 2  # It adds fields to version 1, which is read in the same way.


class Compaction(NamedTuple):
    """A view, and the hash of the history that it was made from."""

    history: str
    view: View


def write_record(compaction: Compaction) -> JsonObject:
    """The compaction as JSON data."""
    history, view = compaction
    # The host gives its instructions again with every request, so they need not be stored.
    view = evolve(view, layout=evolve(view.layout, instructions=None))
    return {"version": _VERSION, "history": history, "view": codec.encode(view, View)}


def read_record(record: Mapping[str, object]) -> View:
    """The view in a record of any version so far. Raises a LoomError if it cannot be read."""
    if record.get("version") not in range(1, _VERSION + 1):
        raise ConfigError(
            f"it has version {record.get('version')!r}, and the newest is {_VERSION}."
        )
    return codec.decode(cast(Json, record.get("view")), View)


def chained_hash(previous: str, message: Message) -> str:
    """The hash of a history, from its last message and the hash of those before that."""
    parts = [f"{previous} {message.role} {message.pinned}"]
    if type(message) is ToolResult:
        parts += [message.call_id, str(message.is_error)]
    for block in message.content:
        match block:
            case Thinking() if block.native == BESIDE_CONTENT:
                pass
            case Text() | Thinking():
                parts.append(block.text)
            case Media():
                parts += [block.data or block.url or "", block_text(block)]
            case _:
                parts += [block.id if type(block) is ToolCall else "", block_text(block)]
    text = f"{[*map(len, parts)]}{''.join(parts)}"
    return sha256(text.encode(errors="surrogatepass")).hexdigest()
