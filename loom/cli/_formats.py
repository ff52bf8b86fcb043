"""The four wire formats, and the signs that tell them apart."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

from loom.cli._errors import CommandError
from loom.message import ToolSpec
from loom.wire import Wire


class Format(StrEnum):
    """A provider's request format, as `--format` names it."""

    OPENAI = "openai"
    RESPONSES = "openai-responses"
    ANTHROPIC = "anthropic"
    GEMINI = "gemini"


_SCHEMA_KEYS = ("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema")
_RESPONSES_ITEM = re.compile(
    r"reasoning|compaction|compaction_trigger|item_reference|program|program_output|mcp_[a-z_]+"
    r"|tool_search_output|(?!tool_call)[a-z_]+_call(_output)?"
)
_BY_PART = {
    **dict.fromkeys(["input_text", "output_text", "input_image", "input_file"], Format.RESPONSES),
    **dict.fromkeys(
        ["tool_use", "tool_result", "server_tool_use", "redacted_thinking", "compaction"],
        Format.ANTHROPIC,
    ),
    "image_url": Format.OPENAI,
}


def parts_of(item: Wire, key: str = "content") -> list[Wire]:
    """The objects in the list `item[key]`. Anything else that a file has there is ignored."""
    parts = item.get(key)
    return [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []


def describe(data: object) -> str:
    """A JSON value in a few words, for an error message."""
    if isinstance(data, dict) and data:
        return f"an object with the keys {', '.join(repr(key[:30]) for key in list(data)[:6])}"
    return "a list" if isinstance(data, list) else json.dumps(data, ensure_ascii=False)[:60]


def tool_specs(entries: Iterable[Wire]) -> list[ToolSpec]:
    """Read a request's tools, in any of the formats. Hosted tools have no schema."""
    declared: list[object] = []
    for entry in entries:
        group = parts_of(entry, "functionDeclarations") + parts_of(entry, "function_declarations")
        declared += group or [entry.get("function", entry)]
    return [
        ToolSpec(
            str(tool["name"]),
            str(tool.get("description") or ""),
            next((tool[key] for key in _SCHEMA_KEYS if isinstance(tool.get(key), dict)), {}),
        )
        for tool in declared
        if isinstance(tool, dict) and "name" in tool
    ]


def is_message(data: object) -> bool:
    """Whether `data` looks like a message, in any of the formats."""
    return isinstance(data, dict) and ("role" in data or "parts" in data or is_responses_item(data))


def is_responses_item(data: Wire) -> bool:
    """Whether this is one of the Responses items that have no role."""
    kind = data.get("type")
    if not isinstance(kind, str) or "role" in data:
        return False
    return bool(_RESPONSES_ITEM.fullmatch(kind))


def detect(items: Sequence[Wire], body: Wire, given: Format | None) -> Format | None:
    """The format of a conversation, or None where its messages would suit several."""
    found: dict[Format, str] = {}
    for key, format in (("contents", Format.GEMINI), ("input", Format.RESPONSES)):
        if key in body and "messages" not in body:
            found[format] = f"`{key}` belongs to the {format} format"
    for index, item in enumerate(items):
        for format in _signs(item):
            if format not in found:
                found[format] = f"message {index} is in the {format} format"
    signs = ", but ".join(found.values())
    if given and found and given not in found:
        raise CommandError(f"{signs}, not {given}. Leave out --format.")
    if not given and len(found) > 1:
        raise CommandError(f"{signs}. Convert them to one format, or name it with --format.")
    if given or found:
        return given or next(iter(found))
    if "system" in body or any("input_schema" in tool for tool in parts_of(body, "tools")):
        return Format.ANTHROPIC
    if items and items[0].get("role") in ("system", "developer"):
        return Format.OPENAI
    return Format.ANTHROPIC if str(body.get("model")).startswith("claude") else None


def _signs(item: Wire) -> Iterator[Format]:
    """The formats that this message's keys and parts belong to."""
    if "parts" in item:
        yield Format.GEMINI
    elif is_responses_item(item):
        yield Format.RESPONSES
    elif (
        item.get("role") in ("tool", "function") or "tool_calls" in item or "function_call" in item
    ):
        yield Format.OPENAI
    for part in parts_of(item):
        if format := _BY_PART.get(str(part.get("type"))):
            yield format
        elif "source" in part or "signature" in part or "tool_use_id" in part:
            yield Format.ANTHROPIC
