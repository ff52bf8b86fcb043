"""The content blocks of Anthropic's Messages API."""

from collections.abc import Iterable

from loom.message.blocks import Block, Document, Image, Opaque, Text, Thinking, ToolCall
from loom.message.messages import ToolResult
from loom.message.wire import media
from loom.message.wire.calls import ILLEGAL, MAX_ID_LENGTH, CallIds, read_call
from loom.message.wire.native import hints_of, keep, restored, unknown
from loom.message.wire.reading import Wire, content_parts, copied, nested, optional_string, string

FORMAT = "anthropic"
SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")


def read_block(data: Wire, *, alone: bool = False) -> Block:
    kind = string(data, "type")
    if kind == "text":
        text = string(data, "text")
        if len(data) == 2 and not text.isspace():
            return Text(text)
        # Claude itself writes white space between cited passages, and takes it back.
        spacer = text.isspace() and not alone
        return Text(text, native=keep(FORMAT, unknown(data, ("type", "text")), spacer=spacer))
    if kind == "tool_use":
        id, name, args = string(data, "id"), string(data, "name"), data.get("input")
        extra = unknown(data, ("type", "id", "name", "input"))
        if isinstance(args, dict):
            is_long = len(id) > MAX_ID_LENGTH and not ILLEGAL.search(id)
            return ToolCall(id, name, args, native=keep(FORMAT, extra, own_id=is_long))
        return read_call(FORMAT, id, name, args, extra)
    if kind == "thinking":
        native = keep(FORMAT, unknown(data, ("type", "thinking", "signature")))
        return Thinking(
            string(data, "thinking"), optional_string(data, "signature") or None, native=native
        )
    if kind == "redacted_thinking":
        native = keep(FORMAT, unknown(data, ("type", "data")), redacted=True)
        return Thinking("", string(data, "data"), native=native)
    if kind in ("image", "document") and nested(data, "source").get("type") != "content":
        return _read_file(data, Image if kind == "image" else Document)
    return Opaque(FORMAT, copied(data))


def _read_file(data: Wire, kind: type[media.File]) -> Block:
    source = nested(data, "source")
    spellings: dict[object, media.Spelling] = {"url": "url", "text": "text"}
    spelling = spellings.get(string(source, "type"), "base64")
    payload = source.get("url" if spelling == "url" else "data")
    media_type = source.get("media_type") or ("text/plain" if spelling == "text" else None)
    name = data.get("title")
    return media.read_file(FORMAT, data, _write_file, kind, payload, spelling, media_type, name)


def read_result(data: Wire) -> ToolResult:
    content, failed = data.get("content"), data.get("is_error") is True
    shape = None
    blocks: list[Block]
    if isinstance(content, str):
        blocks = [Text(content)]
    elif content is None:
        blocks, shape = [], "absent"
    else:
        blocks = [read_block(block) for block in content_parts(content)]
        shape = "list" if not blocks or is_plain(blocks) else None
    extra = unknown(data, ("type", "tool_use_id", "content", *(["is_error"] if failed else [])))
    native = keep(FORMAT, extra, content=shape)
    return ToolResult(blocks, string(data, "tool_use_id"), is_error=failed, native=native)


def is_plain(blocks: list[Block] | list[Block | ToolResult]) -> bool:
    """Whether Loom writes these blocks as a bare string."""
    return len(blocks) == 1 and type(blocks[0]) is Text and blocks[0].native is None


def write_text(block: Text) -> Wire | None:
    text = block.text
    if block.native is None:
        return {"type": "text", "text": text} if text and not text.isspace() else None
    hints = hints_of(block.native, FORMAT)
    if not text or (text.isspace() and "spacer" not in hints):
        return None
    return restored({"type": "text", "text": text}, hints)


def write_input(blocks: Iterable[Block]) -> list[Wire]:
    """The blocks of a user message or a result."""
    written = []
    for block in blocks:
        if isinstance(block, Text):
            data = write_text(block)
        else:
            data = media.write_attachment(FORMAT, block, _write_file)
            data = data or write_text(Text(media.stand_in(block)))
        if data:
            written.append(data)
    return written


def _write_file(file: media.File) -> Wire | None:
    media_type = media.media_type_of(file)
    source: Wire
    if (text := media.text_of(file)) is not None:
        source = {"type": "text", "media_type": "text/plain", "data": text}
    elif media_type not in (_IMAGE_TYPES if isinstance(file, Image) else (media.PDF,)):
        return None
    elif file.data is not None:
        source = {"type": "base64", "media_type": media_type, "data": file.data}
    elif media.is_public(file):
        source = {"type": "url", "url": file.url}
    else:
        return None
    if isinstance(file, Image):
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, **({"title": file.name} if file.name else {})}


def write_result(message: ToolResult, id: str) -> Wire:
    hints = hints_of(message.native, FORMAT)
    data: Wire = {"type": "tool_result", "tool_use_id": id}
    blocks = message.content
    if message.is_error:
        data["is_error"] = True
    if (
        len(blocks) == 1
        and type(blocks[0]) is Text
        and not (blocks[0].native or "content" in hints)
    ):
        data["content"] = blocks[0].text
    elif blocks or hints.get("content") != "absent":
        data["content"] = write_input(blocks)
    if message.is_error and not data.get("content"):
        data["content"] = "Error"  # The API rejects an error that has no content.
    return restored(data, hints)


def write_call(call: ToolCall, ids: CallIds) -> Wire:
    hints = hints_of(call.native, FORMAT)
    id = ids.for_call(call.id, as_read="own_id" in hints)
    data = {"type": "tool_use", "id": id, "name": call.name, "input": copied(call.args)}
    return restored(data, hints)


def is_signed(block: Thinking) -> bool:
    """Whether Claude wrote the block. Other providers' reasoning is never sent to it."""
    return bool(block.signature) and (block.native is None or block.native.format == FORMAT)


def write_thinking(block: Thinking) -> Wire:
    hints = hints_of(block.native, FORMAT)
    if "redacted" in hints:
        return restored({"type": "redacted_thinking", "data": block.signature}, hints)
    data = {"type": "thinking", "thinking": block.text, "signature": block.signature}
    return restored(data, hints)
