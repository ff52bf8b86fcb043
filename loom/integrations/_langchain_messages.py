"""LangChain's messages, to and from Loom's.

LangChain keeps each provider's own blocks beside its standard ones, and lists a call twice: in
`tool_calls`, and for some providers in the content too.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from attrs import evolve
from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    BaseMessage,
    ChatMessage,
    HumanMessage,
    MessageLikeRepresentation,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
)
from pydantic_core import to_jsonable_python

from loom.integrations._record import BESIDE_CONTENT
from loom.message import (
    Assistant,
    Audio,
    Block,
    Document,
    Image,
    Message,
    Opaque,
    StopReason,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Usage,
    User,
    WireFormatError,
)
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

# The key of `additional_kwargs` that holds the thinking of DeepSeek, Ollama and others.
REASONING = "reasoning_content"

_FORMAT = "langchain"
_FILES: dict[object, type[File]] = {
    **dict.fromkeys(["image", "image_url", "input_image"], Image),
    **dict.fromkeys(["audio", "input_audio"], Audio),
    **dict.fromkeys(["file", "input_file", "document", "video", "media"], Document),
}
_PAYLOAD_KEYS = ("url", "image_url", "file_url", "file_uri", "base64", "data", "file_data")
_ARGUMENT_KEYS = {"tool_use": "input", "tool_call": "args", "function_call": "arguments"}
# Loom's own fields travel under this key of `additional_kwargs`.
_KEY = "loom"
_EXTRA_FIELDS = ("name", "additional_kwargs", "response_metadata", "artifact", "usage_metadata")
_ROLES = {"human": "user", "ai": "assistant", "developer": "system"}


def from_langchain(messages: Iterable[MessageLikeRepresentation]) -> tuple[Message, ...]:
    """Convert LangChain's messages, or anything that LangChain takes as a message, to Loom's.

    Names, ids, metadata, usage and providers' own blocks are kept for `to_langchain`.

    Raises:
        WireFormatError: An item is no message, or has a role that Loom lacks.
    """
    history: list[Message] = []
    for given in messages:
        try:
            source = given if isinstance(given, BaseMessage) else convert_to_messages([given])[0]
            history.append(_with_extras(read_message(source), source))
        except (ValueError, NotImplementedError) as error:
            raise WireFormatError(f"LangChain message {len(history)}: {error}") from error
    return tuple(history)


def to_langchain(history: Iterable[Message]) -> list[AnyMessage]:
    """Convert Loom's messages to LangChain's.

    Claude's thinking is left out where a trim or a compaction has changed what came before it.
    """
    return [_write(message) for message in history]


def read_message(source: BaseMessage, id: str | None = None) -> Message:
    """Read what a model would be sent of `source`, and Loom's own fields, such as a pin."""
    own = source.additional_kwargs.get(_KEY) or {}
    blocks = _read_content(source)
    common: Wire = {"id": id or source.id}
    if own:
        common.update(pinned=bool(own.get("pinned")), metadata=own.get("metadata"))
    if isinstance(source, ToolMessage):
        return ToolResult(blocks, source.tool_call_id, is_error=source.status == "error", **common)
    role = _ROLES.get(source.role, source.role) if isinstance(source, ChatMessage) else None
    if isinstance(source, HumanMessage) or role == "user":
        return User(blocks, note=own.get("note"), **common)
    if isinstance(source, AIMessage) or role == "assistant":
        stop_reason = StopReason(own["stop_reason"]) if "stop_reason" in own else None
        usage = _read_usage(getattr(source, "usage_metadata", None))
        reasoning = source.additional_kwargs.get(REASONING)
        if reasoning and isinstance(reasoning, str) and Thinking not in map(type, blocks):
            blocks.insert(0, Thinking(reasoning, native=BESIDE_CONTENT))
        return Assistant(blocks, stop_reason=stop_reason, usage=usage, **common)
    if isinstance(source, SystemMessage) or role == "system":
        return System(blocks, **common)
    raise WireFormatError(f"Loom has no message for the role {role or source.type!r}.")


def _with_extras(message: Message, source: BaseMessage) -> Message:
    """Attach the fields that only LangChain uses, so that `to_langchain` can restore them."""
    extra = {name: value for name in _EXTRA_FIELDS if (value := vars(source).get(name)) is not None}
    extra["additional_kwargs"] = {k: v for k, v in source.additional_kwargs.items() if k != _KEY}
    if isinstance(message, Assistant) and extra.get("usage_metadata") == _write_usage(
        message.usage
    ):
        extra.pop("usage_metadata", None)
    extra = {name: value for name, value in extra.items() if not isinstance(value, dict) or value}
    if extra:
        extra = to_jsonable_python(extra, fallback=repr, bytes_mode="base64")
    as_list = isinstance(source.content, list) and isinstance(
        write_content(message)["content"], str
    )
    native = make_native(
        _FORMAT, extra, list=as_list, role=isinstance(source, ChatMessage) and source.role
    )
    return message if native is None else evolve(message, native=native)


def _write(message: Message) -> AnyMessage:
    hints = hints_of(message.native, _FORMAT)
    fields = write_content(message, as_list="list" in hints)
    fields.update(json_copy(hints.get("extra", {})), id=message.id)
    own = {
        "pinned": message.pinned,
        "metadata": message.metadata and json_copy(dict(message.metadata)),
        "note": isinstance(message, User) and message.note,
        "stop_reason": isinstance(message, Assistant) and str(message.stop_reason or ""),
    }
    if own := {name: value for name, value in own.items() if value}:
        fields.setdefault("additional_kwargs", {})[_KEY] = own
    if "role" in hints:
        return ChatMessage(role=hints["role"], **fields)
    if isinstance(message, Assistant):
        return AIMessage(**{"usage_metadata": _write_usage(message.usage), **fields})
    if isinstance(message, ToolResult):
        status = "error" if message.is_error else "success"
        return ToolMessage(tool_call_id=message.call_id, status=status, **fields)
    return HumanMessage(**fields) if isinstance(message, User) else SystemMessage(**fields)


def _read_usage(data: Mapping[str, Any] | None) -> Usage | None:
    if not data:
        return None
    details = data.get("input_token_details") or {}
    cached = details.get("cache_read") or 0, details.get("cache_creation") or 0
    return Usage(data["input_tokens"], data["output_tokens"], *cached)


def _write_usage(usage: Usage | None) -> Any:
    if usage is None:
        return None
    data: Wire = {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
    if usage.cache_read_tokens or usage.cache_write_tokens:
        details = {
            "cache_read": usage.cache_read_tokens,
            "cache_creation": usage.cache_write_tokens,
        }
        data["input_token_details"] = details
    return data


def _read_content(source: BaseMessage) -> list[Block]:
    calls = _read_calls(source) if isinstance(source, AIMessage) else []
    if isinstance(source.content, str):
        return [Text(source.content), *calls] if source.content or not calls else [*calls]
    provider = source.response_metadata.get("model_provider")
    blocks: list[Block] = []
    for part in to_jsonable_python(source.content, fallback=repr, bytes_mode="base64"):
        if isinstance(part, str):
            blocks.append(Text(part, native=make_native(_FORMAT, bare=True)))
            continue
        id = part.get("call_id") or part.get("id")
        call = next((c for c in calls if c.id == id and part.get("type") in _ARGUMENT_KEYS), None)
        if call is None:
            blocks.append(_read_part(part, provider))
        else:
            calls.remove(call)
            native = make_native(
                _FORMAT, **hints_of(call.native, _FORMAT), part=part, args=call.args_json
            )
            blocks.append(evolve(call, native=native))
    return blocks + calls


def _read_calls(source: AIMessage) -> list[ToolCall]:
    calls = [
        ToolCall(call["id"] or "", call["name"], to_jsonable_python(call["args"], fallback=repr))
        for call in source.tool_calls
    ]
    for bad in source.invalid_tool_calls:
        native = make_native(_FORMAT, error=bad.get("error"))
        id, name, text = bad["id"] or "", bad["name"] or "", bad["args"] or ""
        calls.append(ToolCall(id, name, malformed_args=text, native=native))
    return calls


def _read_part(part: Wire, provider: str | None) -> Block:
    kind = str(part.get("type"))
    if kind == "text" and isinstance(part.get("text"), str):
        return Text(
            part["text"], native=make_native(_FORMAT, unknown_fields(part, ("type", "text")))
        )
    signed = kind == "thinking" and part.get("signature") and "thinking" in part
    if kind == "redacted_thinking" or (signed and provider in (None, "anthropic")):
        return read_block(unknown_fields(part, ("index",)))
    if kind in ("reasoning", "thinking"):
        signature = part.get("encrypted_content") or (part.get("extras") or {}).get("signature")
        text = str(part.get(kind) or part.get("summary") or "")
        return Thinking(
            text, signature, native=make_native(_FORMAT, part=part, claude=provider == "anthropic")
        )
    holder = next(
        (value for key in ("source", kind) if isinstance(value := part.get(key), dict)), part
    )
    if kind not in _FILES or holder.get("type") in ("content", "text"):
        return Opaque(_FORMAT, part)
    key = next((key for key in _PAYLOAD_KEYS if isinstance(holder.get(key), str)), "")
    spelling: Spelling = "url" if key.endswith(("url", "uri")) else "base64"
    media_type = holder.get("mime_type") or holder.get("media_type")
    name = holder.get("filename")
    return read_file(
        _FORMAT, part, _write_file, _FILES[kind], holder.get(key), spelling, media_type, name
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
        error = hints_of(call.native, _FORMAT).get("error")
        entry.update(type="invalid_tool_call", args=call.malformed_args, error=error)
    fields.setdefault(f"{entry['type']}s", []).append(entry)


def _write_part(block: Block) -> Any:
    if isinstance(block, Opaque):
        return json_copy(block.data) if block.format == _FORMAT else None
    hints = hints_of(block.native, _FORMAT)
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
        part = write_file(_FORMAT, block, _write_file)
        return part or {"type": "text", "text": placeholder_text(block)}
    part = json_copy(hints.get("part"))
    if part and hints["args"] != block.args_json:
        key = _ARGUMENT_KEYS[part["type"]]
        part = unknown_fields(part, ("partial_json",))
        part[key] = block.args_json if key == "arguments" else json_copy(block.args)
    return part
