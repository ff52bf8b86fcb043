"""A state as a tree of parts: the fields of its classes and the keys of its dicts."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple, TypeAlias

import attrs

from loom.codec import Log

Address: TypeAlias = tuple[Any, ...]
"""The field names and dict keys that lead from a state to one of its parts."""

ABSENT: Any = object()
"""Stands for a part that a value does not have."""

_SEQUENCES = (tuple, list, Log, str)


class _Field(NamedTuple):
    argument: str
    may_conflict: bool


@lru_cache(maxsize=512)
def _fields(cls: type) -> dict[str, _Field]:
    found: Any = ()
    if attrs.has(cls):
        found = attrs.fields(cls)
    elif dataclasses.is_dataclass(cls):
        found = dataclasses.fields(cls)
    return {
        field.name: _Field(
            getattr(field, "alias", field.name), field.metadata.get("loom_conflicts", True)
        )
        for field in found
        if field.init
    }


def parts(value: Any) -> Mapping[Any, Any] | None:
    """Return the parts of a dict, an attrs class or a dataclass, and None for anything else."""
    if isinstance(value, dict):
        return value
    cls: Any = type(value)
    return {name: getattr(value, name, None) for name in _fields(cls)} or None


def may_conflict(value: Any, address: Address) -> bool:
    """Return False in a field that is declared with `metadata={"loom_conflicts": False}`."""
    for key in address:
        cls: Any = type(value)
        if not isinstance(value, dict) and not _fields(cls)[key].may_conflict:
            return False
        value = part_at(value, (key,))
    return True


def equal(a: Any, b: Any) -> bool:
    """Compare two values. Those with no single answer, such as arrays, count as different."""
    try:
        return a is b or bool(a == b)
    except (TypeError, ValueError):
        return False


def part_at(value: Any, address: Address) -> Any:
    """Return the part at `address`, or ABSENT."""
    for key in address:
        value = (parts(value) or {}).get(key, ABSENT)
    return value


def with_parts(value: Any, changes: Mapping[Any, Any]) -> Any:
    """Return a copy with some parts replaced. ABSENT removes a dict's key."""
    if isinstance(value, dict):
        changed = value | dict(changes)
        for key in [key for key, part in changes.items() if part is ABSENT]:
            del changed[key]
        return changed
    cls: Any = type(value)
    fields = _fields(cls).items()
    return cls(**{f.argument: changes.get(name, getattr(value, name)) for name, f in fields})


def with_part_at(value: Any, address: Address, part: Any) -> Any:
    """Return a copy with the part at `address` replaced."""
    if not address:
        return part
    inner = with_part_at(part_at(value, address[:1]), address[1:], part)
    return with_parts(value, {address[0]: inner})


def is_large(value: Any, depth: int = 4) -> bool:
    """Say whether there is a collection of over 500 items within `depth` levels of a value."""
    if isinstance(value, tuple | list | set | frozenset | dict | Log) and len(value) > 500:
        return True
    return depth > 0 and any(is_large(part, depth - 1) for part in (parts(value) or {}).values())


def appended(before: Any, after: Any) -> Any:
    """Return what a sequence or text has gained at its end, or None if it changed otherwise."""
    if type(before) is not type(after) or type(after) not in _SEQUENCES:
        return None
    grew = type(after) is Log and after.grew_from(before)
    return after[len(before) :] if grew or equal(after[: len(before)], before[:]) else None


def differing_keys(a: Mapping[Any, Any], b: Mapping[Any, Any]) -> list[Any]:
    """Return the keys under which two mappings do not hold the very same object."""
    keys = list(compress(b, map(is_not, b.values(), map(a.get, b, repeat(ABSENT)))))
    if len(b) - sum(key not in a for key in keys) < len(a):
        keys += [key for key in a if key not in b]
    return keys


def changed_addresses(before: Any, after: Any) -> Iterator[Address]:
    """Yield the addresses of the innermost parts that differ."""
    old, new = parts(before), parts(after)
    if old is not None and new is not None and type(before) is type(after):
        for key in differing_keys(old, new):
            for address in changed_addresses(old.get(key, ABSENT), new.get(key, ABSENT)):
                yield (key, *address)
    elif not equal(before, after):
        yield ()


def carry_over(own: Any, before: Any, after: Any, *, append: bool) -> Any:
    """Make the change from `before` to `after` in `own` too, keeping its other differences.

    With `append`, items that a sequence gained are added to the one in `own`. Otherwise every
    part that changed replaces the one in `own`.
    """
    if equal(before, after):
        return own
    if equal(own, before) or not type(own) is type(before) is type(after):
        return after
    if append and not isinstance(own, str) and (items := appended(before, after)):
        return own + items
    mine, old, new = parts(own), parts(before), parts(after)
    if mine is None or old is None or new is None:
        return after
    changes = {
        key: carry_over(*(side.get(key, ABSENT) for side in (mine, old, new)), append=append)
        for key in differing_keys(old, new)
    }
    return with_parts(own, changes)
