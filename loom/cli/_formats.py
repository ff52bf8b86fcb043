"""The four wire formats, and the signs that tell them apart."""

from collections.abc import Iterator, Sequence
from enum import StrEnum

from loom.cli._errors import CommandError
from loom.wire import Wire


class Format(StrEnum):
    """A provider's request format, as `--format` names it."""

    OPENAI = "openai"
    RESPONSES = "openai-responses"
    ANTHROPIC = "anthropic"
    GEMINI = "gemini"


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


def is_message(data: object) -> bool:
    """Whether `data` looks like a message, in any of the formats."""
    return isinstance(data, dict) and ("role" in data or "parts" in data or _is_item(data))


def _is_item(data: Wire) -> bool:
    """Whether this is one of the Responses items that have no role."""
    kind = data.get("type")
    if not isinstance(kind, str) or "role" in data:
        return False
    return kind in ("reasoning", "compaction") or "_" in kind or "call_id" in data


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
    elif _is_item(item):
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
