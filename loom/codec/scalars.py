"""The standard library's value types, each as one JSON string or number."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from loom.codec._errors import CodecError

Moment = TypeVar("Moment", datetime, time)

_MICROSECOND = timedelta(microseconds=1)


def _write_moment(value: datetime | time) -> str:
    """ISO 8601, then the zone's name and the fold where there is one."""
    text, zone = value.isoformat(), value.tzinfo
    if isinstance(zone, ZoneInfo) and zone.key:
        text += f" {zone.key}"
    elif zone is not None and not isinstance(zone, timezone):
        raise CodecError(f"a {type(zone).__name__} cannot be stored; use timezone or ZoneInfo")
    return text + " fold" * value.fold


def _read_moment(kind: type[Moment], text: str) -> Moment:
    stamp, _, zone = text.removesuffix(" fold").partition(" ")
    value = kind.fromisoformat(stamp).replace(fold=int(text.endswith(" fold")))
    return value.replace(tzinfo=ZoneInfo(zone)) if zone else value


_AS_TEXT: list[type] = [Decimal, Fraction, UUID, complex, PurePosixPath, PureWindowsPath]

SCALARS: dict[type, tuple[Callable[[Any], str | int], type, Callable[[Any], object]]] = {
    datetime: (_write_moment, str, lambda text: _read_moment(datetime, text)),
    time: (_write_moment, str, lambda text: _read_moment(time, text)),
    date: (date.isoformat, str, date.fromisoformat),
    timedelta: (lambda span: span // _MICROSECOND, int, lambda count: count * _MICROSECOND),
    bytes: (lambda raw: b64encode(raw).decode(), str, lambda text: b64decode(text, validate=True)),
    **{kind: (str, str, kind) for kind in [*_AS_TEXT, type(Path())]},
}
"""For each class: how it is written, the JSON type that gives, and how it is read."""

CONCRETE: dict[object, type] = {Path: type(Path()), PurePath: type(PurePath())}
