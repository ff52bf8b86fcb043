"""Reads type hints into shapes, and refuses the types that cannot be stored."""

import dataclasses
import inspect
import sys
import types
import typing
from collections import abc
from enum import Enum, Flag
from functools import lru_cache
from typing import Any, TypeVar, get_args, get_origin

import attrs

from loom.codec import shapes
from loom.codec._errors import CodecError
from loom.codec._json import Json
from loom.codec._log import Log
from loom.codec.scalars import CONCRETE, SCALARS
from loom.codec.shapes import ABSENT, JSON, NULL, PLAIN_SHAPES, Field, Record, Shape

Scope = dict[object, Shape]
"""The shapes of the type variables of the generic class being read."""

_WRAPPERS = (typing.Annotated, typing.Final, typing.Required, typing.NotRequired)
_COLLECTIONS: dict[object, tuple[type, ...]] = {
    **{kind: (kind,) for kind in (list, tuple, set, frozenset, Log)},
    abc.Sequence: (list, tuple, Log),
    abc.MutableSequence: (list,),
    abc.Set: (set, frozenset),
    abc.MutableSet: (set,),
}


@lru_cache(maxsize=512)
def shape_of(hint: Any) -> Shape:
    try:
        return _Reader().read(hint, {})
    except CodecError as error:
        raise error.under(getattr(hint, "__name__", "")) from None


def is_frozen(cls: Any) -> bool:
    if dataclasses.is_dataclass(cls):
        return bool(cls.__dataclass_params__.frozen)  # type: ignore[union-attr]
    return issubclass(cls, tuple) or cls.__setattr__.__name__ == "_frozen_setattrs"


class _Reader:
    def __init__(self) -> None:
        self.records: dict[object, Record] = {}

    def read(self, hint: Any, scope: Scope) -> Shape:
        origin, args = get_origin(hint) or hint, get_args(hint)
        if hint in (Any, Json, "Json", typing.ForwardRef("Json")):
            return JSON
        if isinstance(hint, TypeVar):
            return scope.get(hint, JSON)
        if origin in _WRAPPERS:
            return self.read(args[0], scope)
        if isinstance(hint, typing.NewType):
            return self.read(hint.__supertype__, scope)
        if type(origin).__name__ == "TypeAliasType":
            return self.alias(origin, [self.read(arg, scope) for arg in args])
        if origin is typing.Literal:
            kinds = dict.fromkeys(map(type, args))
            return _union(
                shapes.Choice(self.read(kind, scope), tuple(a for a in args if type(a) is kind))
                for kind in kinds
            )
        if origin is typing.Union or origin is types.UnionType:
            return _union(self.read(arg, scope) for arg in args)
        if origin is None or isinstance(origin, type):
            return self.of_class(CONCRETE.get(origin, origin or NULL), args, scope)
        raise _unsupported(hint)

    def alias(self, alias: Any, args: list[Shape]) -> Shape:
        try:
            return self.read(alias.__value__, dict(zip(alias.__type_params__, args, strict=False)))
        except RecursionError:
            raise CodecError(f"the alias {alias} refers to itself; use a class or Json") from None

    def of_class(self, cls: Any, args: tuple[Any, ...], scope: Scope) -> Shape:
        if cls in PLAIN_SHAPES:
            return PLAIN_SHAPES[cls]
        if cls in SCALARS:
            return shapes.Scalar(cls, *SCALARS[cls])
        if issubclass(cls, Flag):
            return shapes.Scalar(cls, lambda flag: flag.value, int, cls)
        if issubclass(cls, Enum):
            if all(type(member.value) is str for member in cls):
                return shapes.Scalar(cls, lambda member: member.value, str, cls)
            # By name, since numbers from auto() change when a member is added.
            return shapes.Scalar(cls, lambda member: member.name, str, cls.__getitem__)
        if cls is tuple and args and args[-1] is not ...:
            return shapes.Row([self.read(arg, scope) for arg in args])
        if cls in _COLLECTIONS:
            item = self.read(args[0], scope) if args else JSON
            return _union(shapes.Items(kind, item) for kind in _COLLECTIONS[cls])
        if cls in (dict, abc.Mapping, abc.MutableMapping):
            key, item = (self.read(arg, scope) for arg in args or (str, Any))
            return shapes.Table(key, item, read_only=cls is abc.Mapping)
        return self.record(cls, args, scope)

    def record(self, cls: Any, args: tuple[Any, ...], outer: Scope) -> Record:
        declared = _declared_fields(cls)
        parameters = getattr(cls, "__parameters__", ())
        given = tuple(self.read(arg, outer) for arg in args)
        if known := self.records.get((cls, given)):
            return known
        record = self.records[cls, given] = Record(
            cls, keyed=issubclass(cls, dict), frozen=is_frozen(cls), converts=_converts(cls)
        )
        scope: Scope = dict(zip(parameters, given, strict=False))
        for owner in cls.__mro__:
            for base in vars(owner).get("__orig_bases__", ()):
                names = getattr(get_origin(base), "__parameters__", ())
                pairs = zip(names, get_args(base), strict=False)
                scope |= {name: self.read(arg, scope) for name, arg in pairs}
        for field in declared:
            try:
                hint = _hint(cls, field.name)
                shape = self.read(hint, scope)
            except CodecError as error:
                raise error.under(f".{field.name}") from None
            record.fields[field.name] = attrs.evolve(field, shape=shape, hint=hint)
        return record


def _union(parts: abc.Iterable[Shape]) -> Shape:
    members: dict[object, Shape] = {}
    for part in parts:
        for member in part.members if isinstance(part, shapes.Union) else [part]:
            simple = isinstance(member, shapes.Plain | shapes.Choice | shapes.Scalar)
            key = member.classes[0] if simple else member
            other = members.get(key)
            if isinstance(other, shapes.Choice) and isinstance(member, shapes.Choice):
                members[key] = shapes.Choice(other.of, other.values + member.values)
            elif other is None or isinstance(other, shapes.Choice):
                members[key] = member
    found = list(members.values())
    # Inside a class's hints, `Json` arrives unrolled by one level.
    untyped = {m.name for m in found if isinstance(m, shapes.Plain) or vars(m).get("item") is JSON}
    if JSON in found or (len(untyped) == len(found) and untyped >= {"dict", "list", "str", "int"}):
        return JSON
    return found[0] if len(found) == 1 else shapes.Union(found)


def _hint(cls: type, name: str) -> Any:
    """One field's resolved hint, so that those of caches and class variables need not resolve."""
    owner = next((base for base in cls.__mro__ if name in inspect.get_annotations(base)), None)
    if owner is None:
        if attrs.has(cls) and (given := attrs.fields_dict(cls)[name].type):
            return given
        raise CodecError("the field has no declared type")
    names: dict[str, Any] = {key: v for key, v in vars(owner).items() if isinstance(v, type)}
    names |= {part.__name__: part for part in (owner, *getattr(owner, "__type_params__", ()))}
    # `JsonObject` mentions `Json`, which the class's module may not import.
    if getattr(sys.modules.get(owner.__module__), "Json", Json) is Json:
        names["Json"] = Any
    annotations = {name: inspect.get_annotations(owner)[name]}
    holder = type("Holder", (), {"__annotations__": annotations, "__module__": owner.__module__})
    try:
        return typing.get_type_hints(holder, localns=names)[name]
    except NameError as error:
        raise CodecError(f"{error}; define or import it at the top of its module") from None


def _declared_fields(cls: Any) -> list[Field]:
    """The stored fields, without their shapes. Caches (not in `__init__` or `==`) are left out."""
    if attrs.has(cls):
        own = shapes.is_own(cls)  # Anyone else's defaults may change, so they are stored.
        return [
            Field(
                f.name,
                f.alias,
                JSON,
                f.init and f.default is attrs.NOTHING,
                f.init,
                f.default if own and f.default in (None, False, ()) else ABSENT,
            )
            for f in attrs.fields(cls)
            if f.init or f.eq
        ]
    if dataclasses.is_dataclass(cls):
        absent = dataclasses.MISSING
        return [
            Field(f.name, f.name, JSON, f.init and f.default is f.default_factory is absent, f.init)
            for f in dataclasses.fields(cls)
            if f.init or f.compare
        ]
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return [Field(name, name, JSON, name not in cls._field_defaults) for name in cls._fields]
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
        return [Field(n, n, JSON, n in cls.__required_keys__) for n in cls.__annotations__]
    raise _unsupported(cls)


def _converts(cls: Any) -> bool:
    """Whether building the class from its own fields might fail, or give other values."""
    if shapes.is_own(cls):
        return False
    if attrs.has(cls):
        hooks = hasattr(cls, "__attrs_post_init__") or hasattr(cls, "__attrs_init__")
        return hooks or any(field.converter for field in attrs.fields(cls))
    return dataclasses.is_dataclass(cls)


def _unsupported(hint: object) -> CodecError:
    name = hint.__name__ if isinstance(hint, type) else repr(hint)
    return CodecError(
        f"the type {name} cannot be stored; use an attrs class, a dataclass, a collection, a "
        "plain value or loom.codec.Json, or keep an id in its place"
    )
