"""Telling a provider's message from a look-alike that some other program saved.

The converters keep what they do not know as opaque data. That suits a provider's new block, but
would let a whole foreign file pass as a conversation with no calls in it.
"""

import re

from loom.cli._formats import Format, describe, is_responses_item, parts_of
from loom.wire import Wire

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "model")
_FIELDS_OF_A_REPLY = ("content", "tool_calls", "function_call", "audio", "refusal")
_FIELDS_WITHOUT_CONTENT = {"role", "name", "type", "id", "status", "tool_call_id"}
_OTHER_FIELD_FOR_CALLS = re.compile(r"(?i)(tool|function).?(call|use|invocation|result|response)s?")
_CHAT_PART = re.compile(r"text|input_audio|file|refusal|thinking|reference|[a-z]+_url")
# Anthropic and Responses add kinds of block often, always in this style.
_TYPED_PART = re.compile(r"(?!tool_call|tool$)[a-z_\d]+")
_GEMINI_PART = re.compile(
    r"text|thought|(inline|file)_?data|(function|tool)_?(call|response)"
    r"|executable_?code|code_?execution_?result|thought_?signature",
    re.IGNORECASE,
)


def why_foreign(item: Wire, format: Format) -> str | None:
    """Why `item` cannot be a message of `format`. None if it can, even a faulty one."""
    role = item.get("role")
    if role not in (*_ROLES, None, ""):
        return f"the role {str(role)[:60]!r} is not known"
    if "parts" in item:
        return _why_not_gemini(item)
    if is_responses_item(item) or (format is Format.RESPONSES and _is_typed(item)):
        return None
    if not role:
        return "it has no role"
    for key, value in item.items():
        if value and key not in _FIELDS_OF_A_REPLY and _OTHER_FIELD_FOR_CALLS.fullmatch(key):
            return f"no provider has the field {key!r}"
    if not item.keys() & _FIELDS_OF_A_REPLY and item.keys() - _FIELDS_WITHOUT_CONTENT:
        return f"it has no `content`, and is {describe(item)}"
    # A tool's bare data is a fault that `check` reports and mends.
    return None if role in ("tool", "function") else _why_foreign_content(item, format)


def _is_typed(item: Wire) -> bool:
    """Whether this is a Responses item with a role, such as a list of tools, but no message."""
    return item.get("type") not in (None, "message") and item.get("role") == "developer"


def _why_foreign_content(item: Wire, format: Format) -> str | None:
    content = item.get("content")
    if not isinstance(content, str | list | None):
        return f"its `content` is {describe(content)}"
    known = _CHAT_PART if format is Format.OPENAI else _TYPED_PART
    for part in content if isinstance(content, list) else ():
        if not (isinstance(part, dict) and isinstance(part.get("type"), str)):
            return f"a part of its content has no `type`, and is {describe(part)}"
        if not known.fullmatch(part["type"]):
            return f"a part of its content has the unknown type {part['type'][:60]!r}"
    return None


def _why_not_gemini(item: Wire) -> str | None:
    if "role" not in item and len(item) > 1:
        return f"it has no `role`, and is {describe(item)}"
    for part in parts_of(item, "parts"):
        keys = {key for key, value in part.items() if value is not None}
        if keys & {"type", "kind", "part_kind"} or (
            keys and not any(map(_GEMINI_PART.fullmatch, keys))
        ):
            return f"one of its `parts` is not Gemini's, and is {describe(part)}"
    return None
