"""Reads type hints into shapes, and refuses the types that cannot be stored."""

import inspect
import sys
import types
import typing
from collections import abc
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

import attrs

from loom.codec._errors import CodecError
from loom.codec._json import Json
from loom.codec._log import Log
from loom.codec._records import Field, ModelRecord, Record, record_for
from loom.codec._scalars import scalar_for
from loom.codec._shapes import JSON, NULL, Items, OneOf, Plain, Row, Scalar, Shape, Table, Union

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
    try:
        return _HintReader().read(hint, _Owner({}))
    except CodecError as error:
        raise error.under(getattr(hint, "__name__", "")) from None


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
        try:
            hint = field.hint or _field_hint(cls, field.name)
            return field._replace(hint=hint, shape=self.read(hint, owner))
        except CodecError as error:
            raise error.under(f".{field.name}") from None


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
