"""Reads type hints into shapes, and refuses the types that cannot be stored."""

import inspect
import sys
import types
import typing
from base64 import b64decode, b64encode
from collections import abc
from datetime import date, datetime, time, timedelta
from enum import Enum, Flag
from functools import lru_cache, partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar, get_args, get_origin
from zoneinfo import ZoneInfo

import attrs

from loom.codec._errors import CodecError, within
from loom.codec._json import Json
from loom.codec._log import Log
from loom.codec._records import Field, ModelRecord, Record, record_for
from loom.codec._shapes import (
    JSON,
    NULL,
    PLAIN,
    Items,
    OneOf,
    Plain,
    Row,
    Scalar,
    Shape,
    Table,
    Union,
)

_WRAPPERS = (typing.Annotated, typing.Final, typing.Required, typing.NotRequired)
_COLLECTIONS: dict[object, tuple[type, ...]] = {
    **{kind: (kind,) for kind in (list, tuple, set, frozenset, Log)},
    abc.Sequence: (list, tuple, Log),
    abc.MutableSequence: (list,),
    abc.Set: (set, frozenset),
    abc.MutableSet: (set,),
}


class _Owner(NamedTuple):
    """What the class or alias that a hint belongs to adds to its meaning."""

    variables: dict[object, Shape]
    """The shapes that its type variables stand for."""
    enum_values: bool = False
    """Whether an enum field may hold a member's value, as under pydantic's `use_enum_values`."""


@lru_cache(maxsize=512)
def shape_of(hint: Any) -> Shape:
    """Return the shape of a declared type. Raises `CodecError` if it cannot be stored."""
    with within(getattr(hint, "__name__", "")):
        return _HintReader().read(hint, _Owner({}))


class _HintReader:
    """Reads one hint, and remembers the classes that it has met, which may hold themselves."""

    def __init__(self) -> None:
        self._records: dict[object, Record] = {}

    def read(self, hint: Any, owner: _Owner) -> Shape:
        origin, args = get_origin(hint) or hint, get_args(hint)
        if hint in (Any, Json, "Json", typing.ForwardRef("Json")):
            return JSON
        if isinstance(hint, TypeVar):
            return owner.variables.get(hint, JSON)
        if origin in _WRAPPERS:
            return self.read(args[0], owner)
        if isinstance(hint, typing.NewType):
            return self.read(hint.__supertype__, owner)
        if type(origin).__name__ == "TypeAliasType":
            return self._alias(origin, [self.read(arg, owner) for arg in args])
        if origin is typing.Literal:
            return self._literal(args)
        if origin is typing.Union or origin is types.UnionType:
            return _union(self.read(arg, owner) for arg in args)
        if origin is None or isinstance(origin, type):
            return self._class(origin or NULL, args, owner)
        raise _unsupported(hint)

    def _alias(self, alias: Any, args: list[Shape]) -> Shape:
        if (alias.__module__, alias.__name__) == ("pydantic.types", "JsonValue"):
            return JSON
        variables = dict(zip(alias.__type_params__, args, strict=False))
        try:
            return self.read(alias.__value__, _Owner(variables))
        except RecursionError:
            raise CodecError(f"the alias {alias} refers to itself; use a class or Json") from None

    def _literal(self, values: abc.Sequence[object]) -> Shape:
        return _union(OneOf(self.read(type(value), _Owner({})), (value,)) for value in values)

    def _class(self, cls: Any, args: tuple[Any, ...], owner: _Owner) -> Shape:
        if scalar := scalar_for(cls):
            if owner.enum_values and issubclass(cls, Enum):
                return _union([scalar, self._literal([member.value for member in cls])])
            return scalar
        if cls is tuple and args and args[-1] is not ...:
            return Row([self.read(arg, owner) for arg in args])
        if cls in _COLLECTIONS:
            item = self.read(args[0], owner) if args else JSON
            return _union(Items(kind, item) for kind in _COLLECTIONS[cls])
        if cls in (dict, abc.Mapping, abc.MutableMapping):
            key, item = (self.read(arg, owner) for arg in args or (str, Any))
            return Table(key, item, read_only=cls is abc.Mapping)
        return self._record(cls, tuple(self.read(arg, owner) for arg in args))

    def _record(self, cls: Any, args: tuple[Shape, ...]) -> Record:
        if known := self._records.get((cls, args)):
            return known
        record = record_for(cls)
        if record is None:
            raise _unsupported(cls)
        self._records[cls, args] = record
        owner = _Owner(
            variables=dict(zip(getattr(cls, "__parameters__", ()), args, strict=False)),
            enum_values=isinstance(record, ModelRecord) and cls.model_config.get("use_enum_values"),
        )
        for ancestor in cls.__mro__:
            for base in vars(ancestor).get("__orig_bases__", ()):
                variables = getattr(get_origin(base), "__parameters__", ())
                pairs = zip(variables, get_args(base), strict=False)
                owner.variables.update({name: self.read(arg, owner) for name, arg in pairs})
        record.set_fields([self._field(cls, field, owner) for field in record.declared_fields()])
        return record

    def _field(self, cls: type, field: Field, owner: _Owner) -> Field:
        with within(f".{field.name}"):
            hint = field.hint or _field_hint(cls, field.name)
            return field._replace(hint=hint, shape=self.read(hint, owner))


def _union(parts: abc.Iterable[Shape]) -> Shape:
    """Return the flat union of `parts`, in which the Literals of one class are one member."""
    by_kind: dict[object, Shape] = {}
    for part in parts:
        for member in part.members if isinstance(part, Union) else [part]:
            kind = member.classes[0] if isinstance(member, Plain | OneOf | Scalar) else member
            earlier = by_kind.get(kind)
            if isinstance(earlier, OneOf) and isinstance(member, OneOf):
                by_kind[kind] = OneOf(earlier.base, earlier.values + member.values)
            elif earlier is None or isinstance(earlier, OneOf):
                by_kind[kind] = member
    members = list(by_kind.values())
    if JSON in members or _spells_json(members):
        return JSON
    return members[0] if len(members) == 1 else Union(members)


def _spells_json(members: list[Shape]) -> bool:
    """Whether a union is `Json` written out, which is how it arrives in a class's hints."""
    return {"dict", "list", "str", "int"} <= {member.name for member in members} and all(
        isinstance(member, Plain) or (isinstance(member, Items | Table) and member.item is JSON)
        for member in members
    )


def _field_hint(cls: type, name: str) -> Any:
    """Resolve one field's hint alone, so that those of caches and class variables need not."""
    definer = next((base for base in cls.__mro__ if name in inspect.get_annotations(base)), None)
    if definer is None:
        if attrs.has(cls) and (given := attrs.fields_dict(cls)[name].type):
            return given
        raise CodecError("the field has no declared type")
    hint = inspect.get_annotations(definer)[name]
    if isinstance(hint, str):
        hint = typing.ForwardRef(hint, is_class=True)
    module = getattr(sys.modules.get(definer.__module__), "__dict__", {})
    names: dict[str, Any] = {key: v for key, v in vars(definer).items() if isinstance(v, type)}
    names |= {part.__name__: part for part in (definer, *getattr(definer, "__type_params__", ()))}
    # `JsonObject` mentions `Json`, which the class's module may not import.
    if module.get("Json", Json) is Json:
        names["Json"] = Any
    annotated = types.SimpleNamespace(__annotations__={name: hint})
    try:
        return typing.get_type_hints(annotated, module, names)[name]
    except NameError as error:
        raise CodecError(f"{error}; define or import it at the top of its module") from None


def _unsupported(hint: object) -> CodecError:
    name = hint.__name__ if isinstance(hint, type) else repr(hint)
    return CodecError(
        f"the type {name} cannot be stored; use an attrs class, a dataclass, a pydantic model, a "
        "collection, a plain value or loom.codec.Json, or keep an id in its place"
    )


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
