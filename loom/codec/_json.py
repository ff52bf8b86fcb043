"""Plain JSON data, and its text."""

import json
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any, TypeAlias

Json: TypeAlias = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
"""Any JSON data."""

JsonObject: TypeAlias = Mapping[str, Json]
"""A JSON object."""

_LONG_TEXT = 256 * 1024  # A few milliseconds of parsing.
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))


def dumps(data: Json, *, large: bool = False) -> bytes:
    """Return compact JSON text that `loads` reads back exactly, lone surrogates included.

    With `large`, the same text is made more slowly, in pieces, so that other threads can run.
    """
    if not large:
        return _ENCODER.encode(data).encode("utf-8", "surrogatepass")
    text = BytesIO()  # Joining a million pieces at the end would hold the GIL.
    text.writelines(piece.encode("utf-8", "surrogatepass") for piece in _ENCODER.iterencode(data))
    return text.getvalue()


def loads(text: bytes | str) -> Any:
    """Parse JSON as `json.loads` does, but let other threads run while a long text is parsed."""
    if len(text) < _LONG_TEXT:
        return json.loads(text)
    # The C parser holds the GIL until it calls Python code, so give it some for each object.
    return json.loads(text, object_hook=lambda members: members)


def copy_data(data: Any) -> Any:
    """Return a deep copy of JSON data."""
    if type(data) is dict:
        return {key: copy_data(item) for key, item in data.items()}
    return type(data)(map(copy_data, data)) if type(data) in (list, tuple) else data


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
