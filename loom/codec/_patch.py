"""Patches: how one is found between two versions of a value, and how it is applied.

A patch is JSON, in one of these forms:

    {key: patch}            patches for an object's members; ["-"] removes one
    ["=", data]             a new value
    ["+", items or text]    an addition at the end
    ["~", piece, ...]       an array or text in pieces: [start, stop] of the old one, or {"+": new}
    ["^", name, patch]      a field of the enclosing graph's state, patched unless that is null
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from operator import is_
from typing import Any, TypeAlias

from loom.codec._errors import CodecError, within
from loom.codec._json import Json, dumps
from loom.codec._log import Log
from loom.codec._records import ABSENT, Record
from loom.codec._shapes import (
    JSON,
    JSON_ARRAY,
    JSON_OBJECT,
    MAX_DEPTH,
    Drift,
    Items,
    Shape,
    Table,
    Union,
    is_wrapper,
)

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


# Up to these lengths, writing a text or a line again is as short as referring to the old one.
_SHORT_TEXT = 64
_SHORT_LINE = 12


def diff(old: Any, new: Any, shape: Shape, depth: int = 0) -> Patch | None:
    """Return the patch from `old` to `new`, or None if there is no change."""
    if old is new:
        return None
    if type(old) is not type(new) or depth > MAX_DEPTH:
        return [SET, shape.encode(new, depth)]
    if shape is JSON:
        if type(new) is list:
            shape = JSON_ARRAY
        elif type(new) is dict and not is_wrapper(old) and not is_wrapper(new):
            shape = JSON_OBJECT
    if isinstance(shape, Record):
        return _diff_record(old, new, shape, depth)
    if isinstance(shape, Union):
        member = shape.member(new)
        patch = diff(old, new, member, depth + 1)
        return {member.name: patch} if patch and member.name in shape.tagged else patch
    if isinstance(shape, Table):
        return _diff_table(old, new, shape, depth)
    if isinstance(shape, Items):
        return (_diff_sequence if shape.ordered else _diff_set)(old, new, shape, depth)
    data = shape.encode(new, depth)
    if type(new) is str:
        return None if new == old else _diff_text(old, new)
    # Compared as text, since 0.0 == -0.0 and Decimal("1.0") == Decimal("1.00").
    return None if dumps(data) == dumps(shape.encode(old, depth)) else [SET, data]


def diff_from_outer(
    entered: Any, new: Any, shape: Record, outer: Any, outer_shape: Record
) -> dict[str, Any]:
    """Return the first patch of a subgraph's state, which began as `entered` and is now `new`.

    A field that `entered` took from the `outer` state is referred to, and not written again.
    """
    sources = {id(item): outer_shape.fields[key] for key, item in outer_shape.values(outer).items()}
    first_values = shape.values(entered)
    patch: dict[str, Any] = {}
    for name, value in shape.checked_values(new, 0).items():
        field, first = shape.fields[name], first_values[name]
        source = sources.get(id(first))
        with within(f".{name}"):
            if source and source.hint == field.hint and first is not source.omitted:
                patch[name] = [BORROW, source.name, diff(first, value, field.shape, 1)]
            else:
                patch[name] = [SET, field.shape.encode(value, 1)]
    return patch


def _diff_record(old: Any, new: Any, shape: Record, depth: int) -> Patch | None:
    before, after = shape.values(old), shape.checked_values(new, depth)
    patch: dict[str, Any] = {name: REMOVE for name in before if name not in after}
    for name, value in after.items():
        field, earlier = shape.fields[name], before.get(name, ABSENT)
        if value is earlier:
            continue
        try:
            if earlier is field.omitted:  # The data has nothing to patch.
                patch[name] = [SET, field.shape.encode(value, depth + 1)]
            elif change := diff(earlier, value, field.shape, depth + 1):
                patch[name] = change
        except CodecError as error:
            error.under(f".{name}")
            raise
    return patch or None


def _diff_table(old: Any, new: Any, shape: Table, depth: int) -> Patch | None:
    same_keys = len(old) == len(new) and all(map(is_, old, new))
    if same_keys and all(map(is_, old.values(), new.values())):
        return None
    # A patch can neither reorder keys nor replace one by an equal one, such as 1 by 1.0.
    kept = [key for key in old if key in new]
    if not all(a is b or repr(a) == repr(b) for a, b in zip(kept, new, strict=False)):
        return [SET, shape.encode(new, depth)]
    patch: dict[str, Any] = {shape.encode_key(key): REMOVE for key in old if key not in new}
    for key, value in new.items():
        earlier = old.get(key, ABSENT)
        if earlier is value:
            continue
        name = shape.encode_key(key)
        try:
            if change := diff(earlier, value, shape.item, depth + 1):
                patch[name] = change
        except CodecError as error:
            error.under(f"[{name!r}]")
            raise
    return patch or None


def _diff_set(old: Any, new: Any, shape: Items, depth: int) -> Patch | None:
    held = set(map(id, old))
    added = [item for item in new if id(item) not in held]
    if len(new) - len(added) < len(old):
        return [SET, shape.encode(new, depth)]
    return [APPEND, shape.encode_items(added, depth)] if added else None


def _diff_sequence(old: Any, new: Any, shape: Items, depth: int) -> Patch | None:
    same = _common_start(old, new, shape, depth)
    if same < len(old):
        return _splice(tuple(old), new, same, shape, depth)
    return [APPEND, shape.encode_items(new[same:], depth, same)] if len(new) > same else None


def _common_start(old: Any, new: Any, shape: Items, depth: int) -> int:
    """Return how many items at the start are unchanged."""
    if not (type(new) is Log and new.grew_from(old)) and not all(map(is_, old, new)):
        for index, (before, after) in enumerate(zip(old, new, strict=False)):
            try:
                if before is not after and diff(before, after, shape.item, depth + 1):
                    return index
            except CodecError as error:
                error.under(f"[{index}]")
                raise
    return min(len(old), len(new))


def _splice(old: Sequence[Any], new: Sequence[Any], same: int, shape: Items, depth: int) -> Patch:
    """Find the new items among the old: the same objects first, then ones with the same data."""
    rest = range(len(old) - 1, same - 1, -1)  # Backwards, so that the first of equals wins.
    by_identity = {id(old[index]): index for index in rest}
    by_data: dict[bytes, int] | None = None
    pieces: list[Any] = [[0, same]] if same else []
    for position, value in enumerate(new[same:], same):
        last = pieces[-1] if pieces else None
        following = last[1] if type(last) is list and last[1] < len(old) else None
        if following is not None and old[following] is value:
            index: int | None = following
        elif (index := by_identity.get(id(value))) is None:
            data = shape.encode_items([value], depth, position)
            if by_data is None:
                staying = set(map(id, new[same:]))
                leaving = [i for i in rest if id(old[i]) not in staying]
                by_data = {dumps(shape.encode_items([old[i]], depth)): i for i in leaving}
            index = by_data.get(dumps(data))
        if index is None and type(last) is dict:
            last[APPEND] += data
        elif index is None:
            pieces.append({APPEND: data})
        elif index == following:
            pieces[-1][1] += 1
        else:
            pieces.append([index, index + 1])
    return [SPLICE, *pieces]


def _diff_text(old: str, new: str) -> Patch:
    """Refer to the lines that stay, since a digest or a document keeps most of them."""
    if len(old) <= _SHORT_TEXT:
        return [SET, new]
    if new.startswith(old):
        return [APPEND, new[len(old) :]]
    lines = old.splitlines(keepends=True)
    starts = dict(zip(lines, accumulate(map(len, lines), initial=0), strict=False))
    pieces: list[Any] = []
    for line in new.splitlines(keepends=True):
        last = pieces[-1] if pieces else None
        if type(last) is list and old.startswith(line, last[1]):
            last[1] += len(line)
        elif len(line) > _SHORT_LINE and line in starts:
            pieces.append([starts[line], starts[line] + len(line)])
        elif type(last) is dict:
            last[APPEND].append(line)
        else:
            pieces.append({APPEND: [line]})
    if not any(type(piece) is list for piece in pieces):
        return [SET, new]
    return [SPLICE, *[p if type(p) is list else {APPEND: "".join(p[APPEND])} for p in pieces]]
