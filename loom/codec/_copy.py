"""Copies of a value's mutable parts, so that a later change made in place still shows in a diff."""

from functools import lru_cache
from typing import Any

from loom.codec._records import Record
from loom.codec._shapes import JSON, Items, Row, Shape, Table, Union


def copy_value(value: Any, shape: Shape) -> Any:
    """Return `value` with a copy of each part that can change in place. The rest is shared."""
    if isinstance(shape, Record):
        return _copy_record(value, shape)
    if isinstance(shape, Union):
        return copy_value(value, shape.member(value))
    if isinstance(shape, Row):
        return tuple(map(copy_value, value, shape.items))
    if isinstance(shape, Table):
        if _is_mutable(shape.item):
            return {key: copy_value(item, shape.item) for key, item in value.items()}
        return dict(value)
    if isinstance(shape, Items):
        if _is_mutable(shape.item):
            return shape.cls([copy_value(item, shape.item) for item in value])
        return value.copy() if isinstance(value, list | set) else value
    return _copy_json(value) if shape is JSON else value


def _copy_json(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy_json(item) for key, item in value.items()}
    return type(value)(map(_copy_json, value)) if type(value) in (list, tuple) else value


def _copy_record(value: Any, shape: Record) -> Any:
    if shape.own:
        return value
    held = shape.values(value)
    copies = {name: copy_value(item, shape.fields[name].shape) for name, item in held.items()}
    if shape.frozen and all(copies[name] is item for name, item in held.items()):
        return value
    return shape.with_copies(value, copies)


@lru_cache(maxsize=1024)
def _is_mutable(item: Shape) -> bool:
    """Whether the items of a collection need copying.

    In a frozen class, fields declared read-only (`Mapping`, `Json`) are taken at their word.
    Otherwise every save would have to walk the whole of a long list of such classes.
    """
    seen: set[Shape] = set()

    def visit(shape: Shape, in_frozen: bool) -> bool:
        if isinstance(shape, Record):
            if shape in seen or shape.own:
                return False
            seen.add(shape)
            return not shape.frozen or any(visit(f.shape, True) for f in shape.fields.values())
        if isinstance(shape, Table):
            return not (in_frozen and shape.read_only) or visit(shape.item, in_frozen)
        if isinstance(shape, Items):
            return shape.cls in (list, set) or visit(shape.item, in_frozen)
        if isinstance(shape, Row | Union):
            parts = shape.items if isinstance(shape, Row) else shape.members
            return any(visit(part, in_frozen) for part in parts)
        return shape is JSON and not in_frozen

    return visit(item, False)
