"""The value types that are stored as one JSON string or number."""

from base64 import b64decode, b64encode
from datetime import date, datetime, time, timedelta
from enum import Enum, Flag
from functools import partial
from pathlib import Path, PurePath
from typing import Any
from zoneinfo import ZoneInfo

from loom.codec._errors import CodecError
from loom.codec._shapes import PLAIN, Scalar, Shape

_MICROSECOND = timedelta(microseconds=1)


def _write_moment(value: datetime | time) -> str:
    """Return ISO 8601, then the zone's name and the fold where there is one."""
    text, zone = value.isoformat(), value.tzinfo
    if isinstance(zone, ZoneInfo) and zone.key:
        text += f" {zone.key}"
    elif zone is not None and zone.utcoffset(None) is None:  # Its offset is not a fixed one.
        raise CodecError(f"a {type(zone).__name__} cannot be stored; use timezone or ZoneInfo")
    return text + " fold" * value.fold


def _read_moment(kind: type[datetime] | type[time], text: str) -> datetime | time:
    stamp, _, zone = text.removesuffix(" fold").partition(" ")
    value = kind.fromisoformat(stamp).replace(fold=int(text.endswith(" fold")))
    return value.replace(tzinfo=ZoneInfo(zone)) if zone else value


_SHAPES: dict[type, Shape] = {
    **PLAIN,
    datetime: Scalar(datetime, _write_moment, partial(_read_moment, datetime)),
    time: Scalar(time, _write_moment, partial(_read_moment, time)),
    date: Scalar(date, date.isoformat, date.fromisoformat),
    timedelta: Scalar(timedelta, lambda span: span // _MICROSECOND, _MICROSECOND.__mul__, int),
    bytes: Scalar(bytes, lambda raw: b64encode(raw).decode(), partial(b64decode, validate=True)),
}

# The next two tables name their classes, so that a program imports only the modules that it uses.
_AS_TEXT = {"builtins.complex", "decimal.Decimal", "fractions.Fraction", "uuid.UUID"} | {
    f"ipaddress.IPv{version}{kind}"
    for version in (4, 6)
    for kind in ("Address", "Interface", "Network")
}
_STANDS_FOR: dict[str, type] = {
    "pydantic.networks.EmailStr": str,
    "pydantic.types.AwareDatetime": datetime,
    "pydantic.types.FutureDate": date,
    "pydantic.types.FutureDatetime": datetime,
    "pydantic.types.NaiveDatetime": datetime,
    "pydantic.types.PastDate": date,
    "pydantic.types.PastDatetime": datetime,
}


def scalar_for(cls: Any) -> Shape | None:
    """Return the shape of a class that is stored as one plain value, or None for any other."""
    name = f"{cls.__module__}.{cls.__name__}"
    if shape := _SHAPES.get(_STANDS_FOR.get(name, cls)):
        return shape
    if cls in (Path, PurePath):
        cls = type(cls())  # These two make instances of the system's own subclass.
    is_path = issubclass(cls, PurePath) and name.startswith("pathlib.")
    is_url = name.startswith("pydantic.networks.") and name.endswith("Url")
    if name in _AS_TEXT or is_path or is_url:
        return Scalar(cls, str, cls)
    if issubclass(cls, Flag):
        return Scalar(cls, lambda flag: flag.value, cls, int)
    if not issubclass(cls, Enum):
        return None
    if all(type(member.value) is str for member in cls):
        return Scalar(cls, lambda member: member.value, cls)
    # By name, since numbers from auto() change when a member is added.
    return Scalar(cls, lambda member: member.name, cls.__getitem__)
