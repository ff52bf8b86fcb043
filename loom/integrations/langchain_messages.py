"""LangChain's messages, to and from Loom's."""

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

from loom.integrations.langchain_blocks import FORMAT, read_content, write_content
from loom.message import (
    Assistant,
    Message,
    StopReason,
    System,
    ToolResult,
    Usage,
    User,
    WireFormatError,
)
from loom.wire import Wire, hints_of, json_copy, make_native

# Loom's own fields travel under this key of `additional_kwargs`.
_KEY = "loom"
_KEPT = ("name", "additional_kwargs", "response_metadata", "artifact", "usage_metadata")
_ROLES = {"human": "user", "ai": "assistant", "developer": "system"}


def from_langchain(messages: Iterable[MessageLikeRepresentation]) -> tuple[Message, ...]:
    """Read LangChain messages, or anything that LangChain itself takes as a message."""
    history: list[Message] = []
    for given in messages:
        try:
            source = given if isinstance(given, BaseMessage) else convert_to_messages([given])[0]
            history.append(_with_extras(read_message(source), source))
        except (ValueError, NotImplementedError) as error:
            raise WireFormatError(f"LangChain message {len(history)}: {error}") from error
    return tuple(history)


def to_langchain(history: Iterable[Message]) -> list[AnyMessage]:
    """Write LangChain messages. Claude's thinking is left out where a cut has made it stale."""
    return [_write(message) for message in history]


def read_message(source: BaseMessage, id: str | None = None) -> Message:
    """What a model would be sent of `source`, and Loom's own fields."""
    own = source.additional_kwargs.get(_KEY) or {}
    if not own and type(source.content) is str:  # A quick way for the commonest messages.
        if type(source) is HumanMessage:
            return User(source.content, id=id or source.id)
        if type(source) is AIMessage and not (source.tool_calls or source.invalid_tool_calls):
            usage = _read_usage(source.usage_metadata)
            return Assistant(source.content, id=id or source.id, usage=usage)
    blocks = read_content(source)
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
        return Assistant(blocks, stop_reason=stop_reason, usage=usage, **common)
    if isinstance(source, SystemMessage) or role == "system":
        return System(blocks, **common)
    raise WireFormatError(f"Loom has no message for the role {role or source.type!r}.")


def _with_extras(message: Message, source: BaseMessage) -> Message:
    extra = {name: value for name in _KEPT if (value := vars(source).get(name)) is not None}
    extra["additional_kwargs"] = {k: v for k, v in source.additional_kwargs.items() if k != _KEY}
    if isinstance(message, Assistant) and extra.get("usage_metadata") == _write_usage(
        message.usage
    ):
        extra.pop("usage_metadata", None)
    extra = {name: value for name, value in extra.items() if value.__class__ is not dict or value}
    if extra:
        extra = to_jsonable_python(extra, fallback=repr, bytes_mode="base64")
    as_list = isinstance(source.content, list) and isinstance(
        write_content(message)["content"], str
    )
    native = make_native(
        FORMAT, extra, list=as_list, role=isinstance(source, ChatMessage) and source.role
    )
    return message if native is None else evolve(message, native=native)


def _write(message: Message) -> AnyMessage:
    hints = hints_of(message.native, FORMAT)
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
