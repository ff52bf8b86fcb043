"""Private copies of a value's mutable parts, so that a change made in place is still seen."""

from copy import copy
from functools import cache
from typing import Any

from loom.codec.shapes import (
    JSON,
    JSON_ARRAY,
    JSON_OBJECT,
    Items,
    Record,
    Row,
    Shape,
    Table,
    Union,
    is_own,
)


def detached(value: Any, shape: Shape) -> Any:
    """`value`, sharing nothing that can be changed in place. An immutable value is returned."""
    if shape is JSON:
        if type(value) is tuple:
            return tuple(detached(list(value), JSON_ARRAY))
        if type(value) in (dict, list):
            return detached(value, JSON_OBJECT if type(value) is dict else JSON_ARRAY)
        return value
    if isinstance(shape, Union):
        return detached(value, shape.member(value))
    if isinstance(shape, Record):
        return _detached_record(value, shape)
    if isinstance(shape, Row):
        return tuple(map(detached, value, shape.items))
    if isinstance(shape, Table):
        if _can_change(shape.item):
            return {key: detached(item, shape.item) for key, item in value.items()}
        return dict(value)
    if isinstance(shape, Items):
        if _can_change(shape.item):
            return type(value)([detached(item, shape.item) for item in value])
        return value.copy() if isinstance(value, list | set) else value
    return value


def _detached_record(value: Any, shape: Record) -> Any:
    if is_own(shape.cls):
        return value
    held = shape.values(value)
    copies = {name: detached(item, shape.fields[name].shape) for name, item in held.items()}
    if shape.frozen and all(copies[name] is item for name, item in held.items()):
        return value
    if isinstance(value, tuple | dict):
        return shape.build(copies)
    value = copy(value)
    for name, item in copies.items():
        object.__setattr__(value, name, item)
    return value


@cache
def _can_change(item: Shape) -> bool:
    """Whether a collection's items need copying. A frozen class's read-only fields are trusted."""
    seen: set[Shape] = set()

    def visit(shape: Shape, trusted: bool) -> bool:
        if isinstance(shape, Record):
            if shape in seen or is_own(shape.cls):
                return False
            seen.add(shape)
            return not shape.frozen or any(visit(f.shape, True) for f in shape.fields.values())
        if isinstance(shape, Table):
            return not (trusted and shape.read_only) or visit(shape.item, trusted)
        if isinstance(shape, Items):
            return shape.classes[0] in (list, set) or visit(shape.item, trusted)
        if isinstance(shape, Row | Union):
            parts = shape.items if isinstance(shape, Row) else shape.members
            return any(visit(part, trusted) for part in parts)
        return shape is JSON and not trusted

    return visit(item, False)
