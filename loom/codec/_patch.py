"""The format of a patch, and how one is applied to stored data or to a decoded value.

A patch is JSON, in one of these forms:

    {key: patch}            patches for an object's members; ["-"] removes one
    ["=", data]             a new value
    ["+", items or text]    an addition at the end
    ["~", piece, ...]       an array or text in pieces: [start, stop] of the old one, or {"+": new}
    ["^", name, patch]      a field of the enclosing graph's state, patched unless that is null
"""

from collections.abc import Callable
from itertools import chain
from typing import Any, TypeAlias

from loom.codec._errors import CodecError
from loom.codec._json import Json
from loom.codec._records import Record
from loom.codec._shapes import JSON, JSON_ARRAY, JSON_OBJECT, Drift, Items, Shape, Table, Union

Patch: TypeAlias = dict[str, Any] | list[Any]
"""The change from one version of a value to the next, as JSON data."""

SET, APPEND, SPLICE, BORROW = "=", "+", "~", "^"
REMOVE = ["-"]

MISFIT = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
"""What a patch raises on something that it was not made for."""


def apply_patch(data: Json, patch: Patch, outer: Json = None) -> Any:
    """Apply a patch to plain JSON data, and return the result. This needs no types.

    `data` is changed in place where it can be, so that replaying a long history takes linear time,
    and parts of `patch` become parts of it. `outer` is the data of the state around a subgraph.
    Raises `CodecError` if the patch was not made for this data.
    """
    return patch_data(data, patch, outer, in_place=True)


def patch_data(data: Any, patch: Patch, outer: Any = None, *, in_place: bool = False) -> Any:
    """As `apply_patch`. Unless `in_place`, `data` is left alone and shares what did not change."""
    try:
        return _patch_data(data, patch, outer, in_place)
    except MISFIT as error:
        raise CodecError("a stored patch does not fit the data before it") from error


def _patch_data(data: Any, patch: Patch, outer: Any, in_place: bool) -> Any:
    if isinstance(patch, dict):
        if data is None:
            data = {}
        elif not in_place:
            data = data.copy()
        for key, change in patch.items():
            if change == REMOVE:
                del data[key]
            else:
                data[key] = _patch_data(data.get(key), change, outer, in_place)
        return data
    kind = patch[0]
    if kind == SET:
        return patch[1]
    if kind == APPEND and in_place:
        data += patch[1]
        return data
    if kind == APPEND:
        return data + patch[1]
    if kind == SPLICE:
        return _join(data, patch[1:], lambda new: new)
    if kind == BORROW:
        data = _copy_patchable(outer[patch[1]])
        return _patch_data(data, patch[2], None, in_place) if patch[2] else data
    raise ValueError(f"unknown kind of patch {kind!r}")


def _copy_patchable(data: Any) -> Any:
    """Copy data as deep as patches reach: they never change an array's items."""
    if isinstance(data, dict):
        return {key: _copy_patchable(item) for key, item in data.items()}
    return list(data) if isinstance(data, list) else data


def borrows(patch: Patch) -> bool:
    """Whether a state's patch refers to the fields of the state around it."""
    changes = patch.values() if isinstance(patch, dict) else ()
    return any(isinstance(change, list) and change[:1] == [BORROW] for change in changes)


def patch_value(value: Any, patch: Patch, shape: Shape, drift: Drift, outer: Any = None) -> Any:
    """Return the patched value, decoding only what the patch holds. `value` is left alone.

    Raises one of `MISFIT` if the patch does not fit.
    """
    if isinstance(patch, list) and patch[0] == SET:
        return shape.decode(patch[1], drift)
    if isinstance(patch, list) and patch[0] == BORROW:
        value = getattr(outer, patch[1])
        return patch_value(value, patch[2], shape, drift) if patch[2] else value
    if isinstance(shape, Union):
        member = shape.member(value)
        if isinstance(patch, dict) and member.name in shape.tagged:
            patch = patch[member.name]
        return patch_value(value, patch, member, drift)
    if shape is JSON:
        shape = JSON_OBJECT if isinstance(patch, dict) else JSON_ARRAY
    if isinstance(patch, dict) and isinstance(shape, Record):
        return _patch_record(value, patch, shape, drift, outer)
    if isinstance(patch, dict) and isinstance(shape, Table):
        return _patch_table(value, patch, shape, drift)
    if type(value) is str:
        return patch_data(value, patch)
    if isinstance(patch, dict) or not isinstance(shape, Items):
        raise shape.mismatch(patch)
    if patch[0] == SPLICE:
        return shape.cls(_join(value, patch[1:], lambda new: shape.decode(new, drift)))
    added = shape.decode(patch[1], drift)
    return value + added if shape.ordered else value | added


def _patch_record(
    value: Any, patch: dict[str, Any], shape: Record, drift: Drift, outer: Any
) -> Any:
    values = {} if value is None else shape.values(value)
    for name, change in patch.items():
        if name not in shape.fields:
            drift.unknown = True
        elif change == REMOVE:
            del values[name]
        else:
            inner = shape.fields[name].shape
            values[name] = patch_value(values.get(name), change, inner, drift, outer)
    drift.outdated |= not shape.always_stored <= values.keys()
    return shape.build_decoded(values, drift)


def _patch_table(value: Any, patch: dict[str, Any], shape: Table, drift: Drift) -> Any:
    value = dict(value)
    for name, change in patch.items():
        key = shape.decode_key(name)
        if change == REMOVE:
            del value[key]
        else:
            value[key] = patch_value(value.get(key), change, shape.item, drift)
    return value


def _join(old: Any, pieces: list[Any], read: Callable[[Any], Any]) -> Any:
    """Put a splice's pieces together. `read` converts the new ones."""
    parts = [old[p[0] : p[1]] if isinstance(p, list) else read(p[APPEND]) for p in pieces]
    return "".join(parts) if type(old) is str else list(chain.from_iterable(parts))
