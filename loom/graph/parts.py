"""A state as a tree of parts: the fields of its classes and the keys of its dicts."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from functools import lru_cache
from typing import Any

import attrs

from loom.codec import Log

Path = tuple[Any, ...]

ABSENT = object()


def members(value: Any) -> Mapping[Any, Any] | None:
    """The parts of a dict, an attrs class or a dataclass. None for any other value."""
    if isinstance(value, dict):
        return value
    kind: Any = type(value)
    names = _arguments(kind)
    return {name: getattr(value, name, None) for name in names} if names else None


@lru_cache(maxsize=512)
def _arguments(cls: type) -> dict[str, str]:
    """For each field, its name in `__init__`."""
    if attrs.has(cls):
        return {field.name: field.alias for field in attrs.fields(cls) if field.init}
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {field.name: field.name for field in fields if field.init}


def equal(a: Any, b: Any) -> bool:
    try:
        return a is b or bool(a == b)
    except (TypeError, ValueError):  # Arrays, for one, have no single answer.
        return False


def at(value: Any, path: Path) -> Any:
    for key in path:
        value = (members(value) or {}).get(key, ABSENT)
    return value


def rebuilt(value: Any, changes: Mapping[Any, Any]) -> Any:
    """A new value with these parts. Its class checks them, and its caches start empty."""
    if isinstance(value, dict):
        return value | dict(changes)
    kind: Any = type(value)
    return kind(**{a: changes.get(n, getattr(value, n)) for n, a in _arguments(kind).items()})


def forced(value: Any, changes: Mapping[Any, Any]) -> Any:
    """As `rebuilt`, for parts that the class might refuse."""
    if isinstance(value, dict):
        return rebuilt(value, changes)
    value = copy(value)
    for name, part in changes.items():
        object.__setattr__(value, name, part)
    return value


def put(
    value: Any, path: Path, part: Any, make: Callable[[Any, Mapping[Any, Any]], Any] = rebuilt
) -> Any:
    if not path:
        return part
    return make(value, {path[0]: put(at(value, path[:1]), path[1:], part, make)})


def appended(before: Any, after: Any) -> Any:
    """What a sequence or a text has gained at its end. None if it changed in another way."""
    if type(before) is not type(after) or type(after) not in (tuple, list, Log, str):
        return None
    return after[len(before) :] if equal(after[: len(before)], before[:]) else None


def changed(before: Any, after: Any) -> Iterator[Path]:
    """The innermost parts that differ."""
    old, new = members(before), members(after)
    if old is not None and new is not None and type(before) is type(after):
        for key in _differing(old, new):
            yield from ((key, *p) for p in changed(old.get(key, ABSENT), new.get(key, ABSENT)))
    elif not equal(before, after):
        yield ()


def discarded(base: Any, first: Any, second: Any, both: Any) -> Iterator[Path]:
    """Parts where `both` is just what one side alone gives, though the other made a change."""
    if first is second or (first is base and both is second) or (second is base and both is first):
        return
    parts = [members(value) for value in (base, first, second, both)]
    if all(part is not None for part in parts) and type(first) is type(second) is type(both):
        old, a, b, ab = (part or {} for part in parts)
        for key in dict.fromkeys([*_differing(old, b), *_differing(a, ab)]):
            values = (part.get(key, ABSENT) for part in (old, a, b, ab))
            yield from ((key, *path) for path in discarded(*values))
    elif not equal(first, second) and (
        (equal(both, second) and not equal(first, base))
        or (equal(both, first) and not equal(second, base))
    ):
        yield ()


def _differing(a: Mapping[Any, Any], b: Mapping[Any, Any]) -> list[Any]:
    keys = [key for key, value in b.items() if a.get(key, ABSENT) is not value]
    return keys + [key for key in a if key not in b]
