"""Applies the patches of `loom.codec.diffing`, to stored data or to a decoded value."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from loom.codec.decoding import decode_key, decode_shape
from loom.codec.diffing import Patch
from loom.codec.shapes import JSON, JSON_ARRAY, JSON_OBJECT, Items, Record, Shape, Table, Union


def patch_data(data: Any, patch: Patch, outer: Any = None) -> Any:
    """Patch JSON data, in place where it can be. This needs no types."""
    if isinstance(patch, dict):
        data = {} if data is None else data
        for key, change in patch.items():
            if change == ["-"]:
                del data[key]
            else:
                data[key] = patch_data(data.get(key), change, outer)
        return data
    kind = patch[0]
    if kind == "+":
        data += patch[1]
        return data
    if kind == "~":
        return _join(data, patch[1:])
    if kind == "^":
        data = _copied(outer[patch[1]])
        return patch_data(data, patch[2]) if patch[2] else data
    return patch[1]


def patch_value(value: Any, patch: Patch, shape: Shape, outer: Any = None) -> Any:
    """The patched value. Only what the patch holds is decoded, and `value` is left alone."""
    if isinstance(patch, list) and patch[0] == "=":
        return decode_shape(patch[1], shape)
    if isinstance(patch, list) and patch[0] == "^":
        value = getattr(outer, patch[1])
        return patch_value(value, patch[2], shape) if patch[2] else value
    if isinstance(shape, Union):
        member = shape.member(value)
        tagged = isinstance(patch, dict) and member.name in shape.tagged
        return patch_value(value, patch[member.name] if tagged else patch, member)  # type: ignore[call-overload]
    if isinstance(patch, dict):
        return _patch_members(value, patch, JSON_OBJECT if shape is JSON else shape, outer)
    if type(value) is str:
        return patch_data(value, patch)
    items = JSON_ARRAY if shape is JSON else shape
    assert isinstance(items, Items)
    if patch[0] == "~":
        return type(value)(_join(value, patch[1:], lambda data: decode_shape(data, items)))
    added = decode_shape(patch[1], items)
    return value | added if isinstance(value, set | frozenset) else value + added


def _patch_members(value: Any, patch: dict[str, Any], shape: Shape, outer: Any) -> Any:
    assert isinstance(shape, Record | Table)
    members = (
        dict(shape.values(value) if isinstance(shape, Record) else value)
        if value is not None
        else {}
    )
    for name, change in patch.items():
        if isinstance(shape, Record):
            key, inner = name, shape.fields[name].shape
        else:
            key, inner = decode_key(name, shape), shape.item
        if change == ["-"]:
            del members[key]
        else:
            members[key] = patch_value(members.get(key), change, inner, outer)
    return shape.build(members) if isinstance(shape, Record) else members


def _join(old: Any, pieces: list[Any], read: Callable[[Any], Any] = lambda data: data) -> Any:
    parts = [old[p[0] : p[1]] if isinstance(p, list) else read(p["+"]) for p in pieces]
    return "".join(parts) if type(old) is str else list(chain.from_iterable(parts))


def _copied(data: Any) -> Any:
    """A copy as deep as patches reach: they never change an array's items."""
    if isinstance(data, dict):
        return {key: _copied(item) for key, item in data.items()}
    return list(data) if isinstance(data, list) else data
