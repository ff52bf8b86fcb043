"""The content and the calls of a LangChain message.

LangChain keeps each provider's own blocks beside its standard ones, and lists a call twice: in
`tool_calls`, and for some providers in the content too.
"""

from typing import Any

from attrs import evolve
from langchain_core.messages import AIMessage, BaseMessage
from pydantic_core import to_jsonable_python

from loom.message import Audio, Block, Document, Image, Message, Opaque, Text, Thinking, ToolCall
from loom.message.thinking import STALE
from loom.wire import (
    File,
    Spelling,
    Wire,
    hints_of,
    json_copy,
    make_native,
    media_type_of,
    placeholder_text,
    read_file,
    unknown_fields,
    with_unknown_fields,
    write_file,
)
from loom.wire.anthropic import is_signed, read_block, write_thinking

FORMAT = "langchain"
_FILES: dict[object, type[File]] = {
    **dict.fromkeys(["image", "image_url", "input_image"], Image),
    **dict.fromkeys(["audio", "input_audio"], Audio),
    **dict.fromkeys(["file", "input_file", "document", "video", "media"], Document),
}
_PAYLOADS = ("url", "image_url", "file_url", "file_uri", "base64", "data", "file_data")
_ARGUMENTS = {"tool_use": "input", "tool_call": "args", "function_call": "arguments"}


def read_content(source: BaseMessage) -> list[Block]:
    calls = _read_calls(source) if isinstance(source, AIMessage) else []
    if isinstance(source.content, str):
        return [Text(source.content), *calls] if source.content or not calls else [*calls]
    provider = source.response_metadata.get("model_provider")
    blocks: list[Block] = []
    for part in to_jsonable_python(source.content, fallback=repr, bytes_mode="base64"):
        if isinstance(part, str):
            blocks.append(Text(part, native=make_native(FORMAT, bare=True)))
            continue
        id = part.get("call_id") or part.get("id")
        call = next((c for c in calls if c.id == id and part.get("type") in _ARGUMENTS), None)
        if call is None:
            blocks.append(_read_part(part, provider))
        else:
            calls.remove(call)
            native = make_native(
                FORMAT, **hints_of(call.native, FORMAT), part=part, args=call.args_json
            )
            blocks.append(evolve(call, native=native))
    return blocks + calls


def _read_calls(source: AIMessage) -> list[ToolCall]:
    calls = [
        ToolCall(call["id"] or "", call["name"], to_jsonable_python(call["args"], fallback=repr))
        for call in source.tool_calls
    ]
    for bad in source.invalid_tool_calls:
        native = make_native(FORMAT, error=bad.get("error"))
        id, name, text = bad["id"] or "", bad["name"] or "", bad["args"] or ""
        calls.append(ToolCall(id, name, malformed_args=text, native=native))
    return calls


def _read_part(part: Wire, provider: str | None) -> Block:
    kind = str(part.get("type"))
    if kind == "text" and isinstance(part.get("text"), str):
        return Text(
            part["text"], native=make_native(FORMAT, unknown_fields(part, ("type", "text")))
        )
    is_signed = kind == "thinking" and part.get("signature") and "thinking" in part
    if kind == "redacted_thinking" or (is_signed and provider in (None, "anthropic")):
        return read_block(unknown_fields(part, ("index",)))
    if kind in ("reasoning", "thinking"):
        signature = part.get("encrypted_content") or (part.get("extras") or {}).get("signature")
        text = str(part.get(kind) or part.get("summary") or "")
        return Thinking(
            text, signature, native=make_native(FORMAT, part=part, claude=provider == "anthropic")
        )
    holder = next(
        (value for key in ("source", kind) if isinstance(value := part.get(key), dict)), part
    )
    if kind not in _FILES or holder.get("type") in ("content", "text"):
        return Opaque(FORMAT, part)
    key = next((key for key in _PAYLOADS if isinstance(holder.get(key), str)), "")
    spelling: Spelling = "url" if key.endswith(("url", "uri")) else "base64"
    media_type = holder.get("mime_type") or holder.get("media_type")
    name = holder.get("filename")
    return read_file(
        FORMAT, part, _write_file, _FILES[kind], holder.get(key), spelling, media_type, name
    )


def _write_file(file: File) -> Wire:
    kind = "file" if isinstance(file, Document) else type(file).__name__.lower()
    fields = {
        "url": file.url,
        "base64": file.data,
        "mime_type": file.media_type,
        "filename": file.name,
    }
    if file.data is not None:
        fields["mime_type"] = media_type_of(file)
    return {"type": kind, **{name: value for name, value in fields.items() if value is not None}}


def write_content(message: Message, *, as_list: bool = False) -> Wire:
    """The message's `content` and, where it has calls, its two lists of them."""
    fields: Wire = {}
    parts = []
    for block in message.content:
        if isinstance(block, ToolCall):
            _list_call(block, fields)
        if (part := _write_part(block)) is not None:
            parts.append(part)
    match parts:
        case [] if not as_list:
            return {"content": "", **fields}
        case [{"type": "text", "text": str(text), **rest}] if not (as_list or rest):
            return {"content": text, **fields}
    return {"content": parts, **fields}


def _list_call(call: ToolCall, fields: Wire) -> None:
    entry: Wire = {
        "type": "tool_call",
        "id": call.id,
        "name": call.name,
        "args": json_copy(call.args),
    }
    if call.malformed_args is not None:
        error = hints_of(call.native, FORMAT).get("error")
        entry.update(type="invalid_tool_call", args=call.malformed_args, error=error)
    fields.setdefault(f"{entry['type']}s", []).append(entry)


def _write_part(block: Block) -> Any:
    if isinstance(block, Opaque):
        return json_copy(block.data) if block.format == FORMAT else None
    hints = hints_of(block.native, FORMAT)
    if isinstance(block, Text):
        return (
            block.text
            if "bare" in hints
            else with_unknown_fields({"type": "text", "text": block.text}, hints)
        )
    if isinstance(block, Thinking):
        if is_signed(block):
            return None if block.prefix == STALE else write_thinking(block)
        return None if "claude" in hints and block.prefix == STALE else json_copy(hints.get("part"))
    if not isinstance(block, ToolCall):
        part = write_file(FORMAT, block, _write_file)
        return part or {"type": "text", "text": placeholder_text(block)}
    part = json_copy(hints.get("part"))
    if part and hints["args"] != block.args_json:
        key = _ARGUMENTS[part["type"]]
        part = unknown_fields(part, ("partial_json",))
        part[key] = block.args_json if key == "arguments" else json_copy(block.args)
    return part
