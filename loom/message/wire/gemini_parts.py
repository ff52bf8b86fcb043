"""Gemini's parts, other than calls and responses. The API takes both camelCase and snake_case."""

from collections.abc import Iterable

from loom.message.blocks import Audio, Block, Document, Image, Opaque, Text, Thinking
from loom.message.wire import media
from loom.message.wire.native import hints_of, keep, restored, unknown
from loom.message.wire.reading import Wire, copied, nested, optional_string, string

FORMAT = "gemini"
# Gemini 3 wants a signature on each step's first call. This one stands for "not written by you".
NO_SIGNATURE = "skip_thought_signature_validator"
_SNAKE_CASE = {
    "fileData": "file_data",
    "fileUri": "file_uri",
    "functionCall": "function_call",
    "functionResponse": "function_response",
    "inlineData": "inline_data",
    "mimeType": "mime_type",
    "thoughtSignature": "thought_signature",
}


def spelled(data: Wire, key: str) -> str:
    """The spelling of `key` that `data` has a value for, or ""."""
    if data.get(key) is not None:
        return key
    return _SNAKE_CASE[key] if data.get(_SNAKE_CASE[key]) is not None else ""


def read_part(part: Wire) -> Block:
    if len(part) == 1 and part.get("text"):
        return Text(string(part, "text"))
    part = copied(part)
    if part.get("text") is not None:
        text = string(part, "text")
        if not part.get("thought"):
            return Text(text, native=keep(FORMAT, unknown(part, ("text",)), empty=not text))
        key = spelled(part, "thoughtSignature")
        native = keep(
            FORMAT, unknown(part, ("text", "thought", key)), key=key or "thoughtSignature"
        )
        return Thinking(text, optional_string(part, key), native=native)
    if key := spelled(part, "inlineData") or spelled(part, "fileData"):
        file = nested(part, key)
        media_type = file.get(spelled(file, "mimeType"))
        kinds: dict[str, type[media.File]] = {"image": Image, "audio": Audio}
        kind = kinds.get(str(media_type).partition("/")[0], Document)
        spelling: media.Spelling = "base64" if key.startswith("inline") else "url"
        payload = file.get("data" if spelling == "base64" else spelled(file, "fileUri"))
        return media.read_file(FORMAT, part, _write_file, kind, payload, spelling, media_type)
    return Opaque(FORMAT, part)


def write_input(blocks: Iterable[Block]) -> list[Wire]:
    written = []
    for block in blocks:
        if part := write_output(block):
            written.append(part)
        elif isinstance(block, Opaque):
            written.append({"text": media.stand_in(block)})
    return written


def write_output(block: Block) -> Wire | None:
    if isinstance(block, Text):
        hints = hints_of(block.native, FORMAT)
        return restored({"text": block.text}, hints) if block.text or hints else None
    if isinstance(block, Thinking):
        if not (hints := hints_of(block.native, FORMAT)):
            return None
        signed = {hints.get("key", "thoughtSignature"): block.signature} if block.signature else {}
        return restored({"text": block.text, "thought": True, **signed}, hints)
    if media.is_file(block):
        return media.write_file(FORMAT, block, _write_file) or {"text": media.stand_in(block)}
    return copied(block.data) if isinstance(block, Opaque) and block.format == FORMAT else None


def _write_file(file: media.File) -> Wire:
    media_type = media.media_type_of(file)
    if file.data is not None:
        return {"inlineData": {"mimeType": media_type, "data": file.data}}
    return {"fileData": {"mimeType": media_type, "fileUri": file.url}}
