"""What a tool returned, as a message."""

import attrs

from loom.message import Audio, Document, Image, Text, ToolResult

_Content = Text | Image | Audio | Document


def to_result(value: object, call_id: str, *, is_error: bool = False) -> ToolResult:
    """Text and blocks stay as they are. Anything else is written as JSON."""
    if isinstance(value, ToolResult):
        return attrs.evolve(value, call_id=call_id)
    parts = value if isinstance(value, list | tuple) else (value,)
    if isinstance(value, str) or not any(isinstance(part, _Content) for part in parts):
        return ToolResult(_text(value), call_id, is_error=is_error)
    blocks = [part if isinstance(part, _Content) else Text(_text(part)) for part in parts]
    return ToolResult(blocks, call_id, is_error=is_error)


def _text(value: object) -> str:
    if type(value) is str and value.isascii():
        return value
    if isinstance(value, str):
        # File names can hold lone surrogates, which no request or database accepts.
        return value.encode(errors="backslashreplace").decode()
    import pydantic_core

    try:
        return pydantic_core.to_json(value, fallback=_plain).decode()
    except ValueError:
        # The tool has run. An error here would invite the model to run it again.
        return _text(repr(value))


def _plain(value: object) -> object:
    if attrs.has(kind := type(value)):
        return {field.name: getattr(value, field.name) for field in attrs.fields(kind)}
    return str(value)
