"""Plain JSON data, and its text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Json: TypeAlias = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
"""Any JSON data."""

JsonObject: TypeAlias = Mapping[str, Json]
"""A JSON object."""

_LONG_TEXT = 256 * 1024  # A few milliseconds of parsing.
_ITEMS_IN_A_PIECE = 100
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))


def dumps(data: Json, *, large: bool = False) -> bytes:
    """Return compact JSON text that `loads` reads back exactly, lone surrogates included.

    With `large`, the same text is made in pieces, between which other threads can run.
    """
    text = "".join(_pieces(data)) if large else _ENCODER.encode(data)
    return text.encode("utf-8", "surrogatepass")


def _pieces(data: Any) -> Iterator[str]:
    if type(data) is dict and data:
        for index, (key, item) in enumerate(data.items()):
            yield ("," if index else "{") + _ENCODER.encode(key) + ":"
            yield from _pieces(item)
        yield "}"
    elif type(data) is list and len(data) > _ITEMS_IN_A_PIECE:
        for start in range(0, len(data), _ITEMS_IN_A_PIECE):
            items = _ENCODER.encode(data[start : start + _ITEMS_IN_A_PIECE])[1:-1]
            yield ("," if start else "[") + items
        yield "]"
    elif type(data) is list and data:  # It is short, but may hold a long one.
        for index, item in enumerate(data):
            yield "," if index else "["
            yield from _pieces(item)
        yield "]"
    else:
        yield _ENCODER.encode(data)


def loads(text: bytes | str) -> Any:
    """Parse JSON as `json.loads` does, but let other threads run while a long text is parsed."""
    if len(text) < _LONG_TEXT:
        return json.loads(text)
    # The C parser holds the GIL until it calls Python code, so give it some for each object.
    return json.loads(text, object_hook=lambda members: members)


def copy_data(data: Any) -> Any:
    """Return a deep copy of parsed JSON."""
    if type(data) is dict:
        return {key: copy_data(item) for key, item in data.items()}
    return [copy_data(item) for item in data] if type(data) is list else data


def same_data(a: Any, b: Any) -> bool:
    """Whether two pieces of data have the same text. `==` takes 1, 1.0 and True for the same."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is dict:
        return list(a) == list(b) and all(map(same_data, a.values(), b.values()))
    if type(a) is list:
        return len(a) == len(b) and all(map(same_data, a, b))
    return repr(a) == repr(b) if type(a) is float else bool(a == b)
