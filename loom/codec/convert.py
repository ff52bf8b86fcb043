"""The codec's entry points. They import the machinery on first use."""

import json
from typing import Any, TypeVar, overload

from loom.codec.errors import CodecError
from loom.codec.values import Json

T = TypeVar("T")

_to_text = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


def encode(value: object, type: object) -> Json:
    """`value` as JSON data. Raises `CodecError` unless `decode` would give it back exactly."""
    from loom.codec.hints import shape_of

    shape = shape_of(type)
    try:
        encoded: Json = shape.encode(value, 0)
    except CodecError as error:
        raise error.under(shape.name) from error.__cause__
    return encoded


@overload
def decode(data: Json, type: type[T]) -> T: ...
@overload
def decode(data: Json, type: object) -> Any: ...
def decode(data: Json, type: object) -> Any:
    """The value that `data` holds. Only `type` decides which classes are built, never the data."""
    from loom.codec.decoding import decode_shape
    from loom.codec.hints import shape_of

    shape = shape_of(type)
    try:
        return decode_shape(data, shape)
    except CodecError as error:
        raise error.under(shape.name) from error.__cause__


def dumps(data: Json) -> bytes:
    """Compact JSON text that `json.loads` reads back exactly, lone surrogates included."""
    return _to_text(data).encode("utf-8", "surrogatepass")
