"""What changed between two values, as a patch. Only what is new is encoded.

A patch is JSON, in one of these forms:

    {key: patch}            patches for an object's members; ["-"] removes one
    ["=", data]             a new value
    ["+", items or text]    an addition at the end
    ["~", piece, ...]       an array or text in pieces: [start, stop] of the old one, or {"+": new}
    ["^", name, patch]      a field of the enclosing graph's state, patched unless that is null
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import is_
from typing import Any, TypeAlias

from loom.codec._errors import CodecError
from loom.codec._json import dumps
from loom.codec._log import Log
from loom.codec.shapes import (
    ABSENT,
    JSON,
    JSON_ARRAY,
    JSON_OBJECT,
    MAX_DEPTH,
    Items,
    Record,
    Shape,
    Table,
    Union,
    encode_each,
    is_wrapper,
)

Patch: TypeAlias = dict[str, Any] | list[Any]
Gaps: TypeAlias = Mapping[str, "Gaps | None"]
"""Where stored data lacks a field that its class has since gained. None marks the field."""

NO_GAPS: Gaps = {}


def diff(old: Any, new: Any, shape: Shape, gaps: Gaps = NO_GAPS, depth: int = 0) -> Patch | None:
    """The patch from `old`, which must not have changed since it was stored. None if no change."""
    if old is new and not gaps:
        return None
    if type(old) is not type(new) or depth > MAX_DEPTH:
        return ["=", shape.encode(new, depth)]
    if shape is JSON:
        if type(new) is list:
            shape = JSON_ARRAY
        elif type(new) is dict and not is_wrapper(old) and not is_wrapper(new):
            shape = JSON_OBJECT
    if isinstance(shape, Record):
        return _diff_record(old, new, shape, gaps, depth)
    if isinstance(shape, Union):
        return _diff_union(old, new, shape, gaps, depth)
    if isinstance(shape, Table):
        return _diff_table(old, new, shape, gaps, depth)
    if isinstance(shape, Items):
        return _diff_items(old, new, shape, depth)
    data = shape.encode(new, depth)
    if type(new) is str:
        return None if new == old else _diff_text(old, new)
    return None if dumps(data) == dumps(shape.encode(old, depth)) else ["=", data]


def diff_from_outer(
    first: Any, new: Any, shape: Record, outer: Any, outer_shape: Record
) -> dict[str, Any]:
    """A new record's patch, which refers to the fields that it `first` took from `outer`."""
    shape.check_whole(new, 0)
    lent = {id(value): outer_shape.fields[k] for k, value in outer_shape.values(outer).items()}
    patch: dict[str, Any] = {}
    for name, field in shape.fields.items():
        old, value = getattr(first, name), getattr(new, name)
        source = lent.get(id(old))
        try:
            if source and source.hint == field.hint and old is not source.omitted:
                patch[name] = ["^", source.name, diff(old, value, field.shape, depth=1)]
            else:
                patch[name] = ["=", field.shape.encode(value, 1)]
        except CodecError as error:
            error.under(f".{name}")
            raise
    return patch


def find_gaps(patch: Patch, shape: Shape, known: Gaps = NO_GAPS) -> Gaps:
    """The `known` gaps and those in what the patch sets, as far as patches reach."""
    whole = isinstance(patch, list)
    members = patch if isinstance(patch, dict) else patch[1] if patch[0] == "=" else None
    if isinstance(shape, Union) and shape.only:
        return find_gaps(patch, shape.only, known)
    if type(members) is not dict or not isinstance(shape, Record | Table | Union):
        return known
    gaps = {} if whole else dict(known)
    if whole and isinstance(shape, Record) and not shape.keyed:
        gaps = {
            n: None for n, f in shape.fields.items() if f.omitted is ABSENT and n not in members
        }
    for key, member in members.items():
        if isinstance(shape, Record):
            inner = shape.fields[key].shape
        else:
            inner = shape.item if isinstance(shape, Table) else shape.tagged[key]
        gaps[key] = find_gaps(["=", member] if whole else member, inner, gaps.get(key) or NO_GAPS)
    return {key: found for key, found in gaps.items() if found != NO_GAPS}


def _diff_text(old: str, new: str) -> Patch:
    """A digest or a document is mostly the lines that it had before."""
    if len(old) <= 64:
        return ["=", new]
    if new.startswith(old):
        return ["+", new[len(old) :]]
    lines = old.splitlines(keepends=True)
    starts = dict(zip(lines, accumulate(map(len, lines), initial=0), strict=False))
    pieces: list[Any] = []
    for line in new.splitlines(keepends=True):
        last = pieces[-1] if pieces else None
        if type(last) is list and old.startswith(line, last[1]):
            last[1] += len(line)
        elif len(line) > 12 and line in starts:
            pieces.append([starts[line], starts[line] + len(line)])
        elif type(last) is dict:
            last["+"].append(line)
        else:
            pieces.append({"+": [line]})
    if not any(type(piece) is list for piece in pieces):
        return ["=", new]
    return ["~", *[p if type(p) is list else {"+": "".join(p["+"])} for p in pieces]]


def _diff_union(old: Any, new: Any, shape: Union, gaps: Gaps, depth: int) -> Patch | None:
    member = shape.member(new)
    if member.name not in shape.tagged:
        return diff(old, new, member, gaps, depth + 1)
    patch = diff(old, new, member, gaps.get(member.name) or NO_GAPS, depth + 1)
    return patch and {member.name: patch}


def _diff_record(old: Any, new: Any, shape: Record, gaps: Gaps, depth: int) -> Patch | None:
    shape.check_whole(new, depth)
    before, after = shape.values(old), shape.values(new)
    patch: dict[str, Any] = {name: ["-"] for name in before if name not in after}
    for name, value in after.items():
        field, earlier = shape.fields[name], before.get(name, ABSENT)
        inner = gaps.get(name, NO_GAPS)
        try:
            if inner is None or (earlier is field.omitted and value is not earlier):
                patch[name] = ["=", field.shape.encode(value, depth + 1)]
            elif change := diff(earlier, value, field.shape, inner, depth + 1):
                patch[name] = change
        except CodecError as error:
            error.under(f".{name}")
            raise
    return patch or None


def _diff_table(old: Any, new: Any, shape: Table, gaps: Gaps, depth: int) -> Patch | None:
    if (
        not gaps
        and len(old) == len(new)
        and all(map(is_, old.values(), new.values()))
        and all(map(is_, old, new))
    ):
        return None
    kept = [key for key in old if key in new]
    # Keys are equal but not the same in {1: ...} and {1.0: ...}, and their order counts.
    if not all(a is b or repr(a) == repr(b) for a, b in zip(kept, new, strict=False)):
        return ["=", shape.encode(new, depth)]
    patch: dict[str, Any] = {}
    if len(kept) < len(old):
        patch = {shape.encode_key(key): ["-"] for key in old if key not in new}
    for key, value in new.items():
        earlier = old.get(key, ABSENT)
        if earlier is not value or gaps:
            name = shape.encode_key(key)
            try:
                if change := diff(earlier, value, shape.item, gaps.get(name) or {}, depth + 1):
                    patch[name] = change
            except CodecError as error:
                error.under(f"[{name!r}]")
                raise
    return patch or None


def _diff_items(old: Any, new: Any, shape: Items, depth: int) -> Patch | None:
    if isinstance(new, set | frozenset):
        held = set(map(id, old))
        added = [item for item in new if id(item) not in held]
        if len(new) - len(added) < len(old):
            return ["=", shape.encode(new, depth)]
        return ["+", encode_each(added, shape.item, depth)] if added else None
    if (type(new) is Log and new.grew_from(old)) or all(map(is_, old, new)):
        same = min(len(old), len(new))
    else:
        same = _common_start(old, new, shape.item, depth)
    if same < len(old):
        return _splice(tuple(old), new, same, shape.item, depth)
    return ["+", encode_each(new[same:], shape.item, depth, same)] if len(new) > same else None


def _common_start(old: Sequence[Any], new: Sequence[Any], item: Shape, depth: int) -> int:
    for index, (before, after) in enumerate(zip(old, new, strict=False)):
        try:
            if before is not after and diff(before, after, item, NO_GAPS, depth + 1):
                return index
        except CodecError as error:
            error.under(f"[{index}]")
            raise
    return min(len(old), len(new))


def _splice(old: Sequence[Any], new: Sequence[Any], same: int, item: Shape, depth: int) -> Patch:
    """Find the new items among the old: the same objects first, then rebuilt ones."""
    rest = range(len(old) - 1, same - 1, -1)
    by_identity = {id(old[index]): index for index in rest}
    staying = set(map(id, new[same:]))
    by_content: dict[bytes, int] | None = None
    pieces: list[Any] = [[0, same]] if same else []
    for position, value in enumerate(new[same:], same):
        last = pieces[-1] if pieces else None
        follows = last[1] if type(last) is list and last[1] < len(old) else None
        if follows is not None and old[follows] is value:
            index: int | None = follows
        elif (index := by_identity.get(id(value))) is None:
            data = encode_each([value], item, depth, position)
            if by_content is None:
                left = [i for i in rest if id(old[i]) not in staying]
                by_content = {dumps([item.encode(old[i], depth + 1)]): i for i in left}
            index = by_content.get(dumps(data))
        if index is None and type(last) is dict:
            last["+"] += data
        elif index is None:
            pieces.append({"+": data})
        elif index == follows:
            pieces[-1][1] += 1
        else:
            pieces.append([index, index + 1])
    return ["~", *pieces]
