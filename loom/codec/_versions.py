"""Lets two versions of a class share stored data. Everything here works on data, not on values.

A stored field that its class lacks is *unknown*. A patch leaves such a field alone while its record
stays in place. A record that moves, or that is edited inside a list, is written anew. It gets the
unknown fields of a record that the same save removes only if that is the same record: one of the
same class with the same `id` field or, in a class without one, with all the same fields.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import repeat
from typing import Any, TypeAlias

from loom.codec._json import dumps, same_data
from loom.codec._patch import APPEND, BORROW, REMOVE, SET, SPLICE, Patch, patch_data
from loom.codec._records import Record
from loom.codec._shapes import JSON, Drift, Items, Row, Shape, Table, Union

_ID = "id"
_Found: TypeAlias = tuple[dict[str, Any], Record]


def diff_data(old: Any, new: Any, shape: Shape) -> Patch | None:
    """Return a patch from the data that another version stored to `new`, or None if they match."""
    if old is new:
        return None
    shape = _without_none(shape)
    if type(old) is type(new) is dict and _can_patch_members(old, new, shape):
        patch: dict[str, Any] = {key: REMOVE for key in old if key not in new}
        for key, item in new.items():
            if key not in old:
                patch[key] = [SET, item]
            elif change := diff_data(old[key], item, _member_shape(shape, key)):
                patch[key] = change
        return patch or None
    if type(old) is type(new) is list and isinstance(shape, Items) and shape.ordered:
        pairs = enumerate(zip(old, new, strict=False))
        changed = (index for index, (a, b) in pairs if diff_data(a, b, shape.item))
        same = next(changed, min(len(old), len(new)))
        return None if len(old) == same == len(new) else [SPLICE, [0, same], {APPEND: new[same:]}]
    return None if same_data(old, new) else [SET, new]


def _can_patch_members(old: dict[str, Any], new: dict[str, Any], shape: Shape) -> bool:
    if isinstance(shape, Table):  # A patch cannot reorder keys.
        kept = [key for key in old if key in new]
        return kept == list(new)[: len(kept)]
    return isinstance(shape, Record) or (isinstance(shape, Union) and old.keys() == new.keys())


def keep_unknown(old: Any, new: Any, shape: Shape) -> None:
    """Copy the unknown fields of the data `old` into `new`, which takes its place."""
    removed: list[_Found] = []
    added: list[_Found] = []
    _replace(old, new, shape, removed, added)
    _hand_on(removed, added)


def carry_unknown(data: Any, patch: Patch, shape: Shape, outer: Any = None) -> None:
    """Add to the records that a state's `patch` writes the unknown fields that they had."""
    removed: list[_Found] = []
    added: list[_Found] = []

    def follow(data: Any, patch: Patch, shape: Shape) -> None:
        shape = _without_none(shape)
        if isinstance(patch, dict):
            for key, change in patch.items():
                patch[key] = follow_member((data or {}).get(key), change, _member_shape(shape, key))
        elif patch == REMOVE:
            removed.extend(_records(data, shape))
        elif patch[0] == SET:
            _replace(data, patch[1], shape, removed, added)
        elif patch[0] == BORROW and patch[2]:
            patch[2] = follow_member(outer[patch[1]], patch[2], shape)
        elif patch[0] == APPEND:
            added.extend(_records(patch[1], shape))
        elif patch[0] == SPLICE and isinstance(shape, Items):
            kept = {index for piece in patch[1:] if type(piece) is list for index in range(*piece)}
            removed.extend(_records([item for i, item in enumerate(data) if i not in kept], shape))
            for piece in patch[1:]:
                added.extend(_records(piece[APPEND], shape) if type(piece) is dict else ())

    def follow_member(data: Any, patch: Patch, shape: Shape) -> Patch:
        # Another `id` means another record, which must not inherit this one's unknown fields.
        if isinstance(patch, dict) and _ID in patch and _has_id(shape):
            patch = [SET, _known(patch_data(data, patch), shape)]
        follow(data, patch, shape)
        return patch

    follow(data, patch, shape)
    _hand_on(removed, added)


def _replace(old: Any, new: Any, shape: Shape, removed: list[_Found], added: list[_Found]) -> None:
    """Copy the unknown fields of records that stay in place, and collect the other records."""
    shape = _without_none(shape)
    in_place = type(old) is type(new) is dict and shape is not JSON
    if not in_place or (_has_id(shape) and _id(old, shape) != _id(new, shape)):
        removed += _records(old, shape)
        added += _records(new, shape)
        return
    for key in old | new:
        if isinstance(shape, Record) and key not in shape.fields:
            new[key] = old[key]
        else:
            _replace(old.get(key), new.get(key), _member_shape(shape, key), removed, added)


def _hand_on(removed: list[_Found], added: list[_Found]) -> None:
    """Give each added record the unknown fields that it had as a removed one."""
    if not removed or not added:
        return
    groups: dict[tuple[Record, bytes], tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
    for side, records in enumerate((removed, added)):
        for data, shape in records:
            known = _known(data, shape)
            identity = known if known.get(_ID) in (None, "") else [known[_ID]]
            groups[shape, dumps(identity)][side].append(data)
    for (shape, _), (olds, news) in groups.items():
        # Of several that look alike, only an unchanged row says which one is which.
        if len(olds) == len(news) == 1 or [_known(old, shape) for old in olds] == news:
            for old, new in zip(olds, news, strict=True):
                keep_unknown(old, new, shape)


def _has_id(shape: Shape) -> bool:
    shape = _without_none(shape)
    return isinstance(shape, Record) and _ID in shape.fields


def _id(data: Any, shape: Shape) -> Any:
    return _known(data, shape).get(_ID)


def _known(data: Any, shape: Shape) -> Any:
    """Return the data as today's class would write it, without its unknown fields."""
    return shape.encode(shape.decode(data, Drift()), 0)


def _records(data: Any, shape: Shape) -> Iterator[_Found]:
    """Yield the outermost records in `data`."""
    shape = _without_none(shape)
    if isinstance(shape, Record) and type(data) is dict:
        yield data, shape
    elif type(data) is dict and shape is not JSON:
        for key, item in data.items():
            yield from _records(item, _member_shape(shape, key))
    elif type(data) is list and isinstance(shape, Items | Row):
        shapes = shape.items if isinstance(shape, Row) else repeat(shape.item)
        for item, inner in zip(data, shapes, strict=False):
            yield from _records(item, inner)


def _without_none(shape: Shape) -> Shape:
    return shape.sole if isinstance(shape, Union) and shape.sole else shape


def _member_shape(shape: Shape, key: str) -> Shape:
    """Return the shape of one member of a JSON object. An unknown field is untyped."""
    if isinstance(shape, Record) and key in shape.fields:
        return shape.fields[key].shape
    if isinstance(shape, Union):
        return shape.tagged.get(key, JSON)
    return shape.item if isinstance(shape, Table) else JSON
