"""JSON data to values, through cattrs, set up so that it converts nothing silently."""

import json
from collections.abc import Callable
from functools import cache, singledispatch
from keyword import iskeyword
from types import GenericAlias
from typing import Any, Generic

import attrs
import cattrs
from cattrs.cols import mapping_structure_factory
from cattrs.gen import make_dict_structure_fn_from_attrs

from loom.codec import shapes
from loom.codec._errors import CodecError
from loom.codec.shapes import DICT, TUPLE, Shape

Hook = Callable[[Any, Any], Any]

_converter = cattrs.Converter(forbid_extra_keys=True)
_hook_for: Callable[[Any], Hook] = _converter.get_structure_hook


def decode_shape(data: object, shape: Shape) -> Any:
    try:
        return _hook_for(shape)(data, shape)
    except Exception as error:
        first = cattrs.transform_error(error, "", _describe)[0]
        problem, _, where = first.partition("\0 @ ")
        raise CodecError(problem, where) from None


def decode_key(text: str, shape: shapes.Table) -> Any:
    return decode_shape(text if shape.text_keys else json.loads(text), shape.key)


def _describe(error: BaseException, _: object) -> str:
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        problem = f"the class has no field for the stored {', '.join(sorted(error.extra_fields))}"
    elif isinstance(error, KeyError):
        problem = "the field is not in the stored data, and has no default"
    else:
        problem = str(error)
    return problem + "\0"


@singledispatch
def _make_hook(shape: Shape) -> Hook:
    def plain(data: Any, _: object) -> Any:
        if type(data) not in shape.classes:
            raise shape.mismatch(data)
        return data

    return plain


@_make_hook.register
def _scalar(shape: shapes.Scalar) -> Hook:
    def scalar(data: Any, _: object) -> Any:
        if type(data) is not shape.stored:
            raise shape.mismatch(data)
        try:
            return shape.read(data)
        except (ArithmeticError, LookupError, ValueError):
            raise CodecError(f"the stored value is not a valid {shape.name}") from None

    return scalar


@_make_hook.register
def _choice(shape: shapes.Choice) -> Hook:
    hook = _hook_for(shape.of)
    return lambda data, _: shape.allowed(hook(data, shape.of))


@_make_hook.register
def _untyped(shape: shapes.Untyped) -> Hook:
    def untyped(data: Any, _: object = None) -> Any:
        if type(data) is list:
            return [untyped(item) for item in data]
        if type(data) is not dict:
            return data
        if len(data) == 1:
            if TUPLE in data:
                return tuple(untyped(data[TUPLE]))
            data = data.get(DICT, data)
        return {key: untyped(item) for key, item in data.items()}

    return untyped


@_make_hook.register
def _items(shape: shapes.Items) -> Hook:
    hook, kind = _hook_for(shape.item), shape.classes[0]

    def items(data: Any, _: object) -> Any:
        if type(data) is not list:
            raise shape.mismatch(data)
        values: list[Any] = []
        try:
            for item in data:
                values.append(hook(item, None))
        except Exception as error:
            error.add_note(cattrs.IterableValidationNote("", len(values), None))
            raise cattrs.IterableValidationError("", [error], list) from None
        return kind(values)

    return items


@_make_hook.register
def _row(shape: shapes.Row) -> Hook:
    hint = GenericAlias(tuple, tuple(shape.items))

    def row(data: Any, _: object) -> Any:
        if type(data) is not list:
            raise shape.mismatch(data)
        shape.check_length(data)
        return _hook_for(hint)(data, hint)

    return row


@_make_hook.register
def _table(shape: shapes.Table) -> Hook:
    hint: Any = GenericAlias(dict, (shapes.PLAIN_SHAPES[str], shape.item))
    hook = mapping_structure_factory(hint, _converter)

    def table(data: Any, _: object) -> Any:
        if type(data) is not dict:
            raise shape.mismatch(data)
        values = hook(data, hint)
        if shape.key is shapes.PLAIN_SHAPES[str]:
            return values
        return {decode_key(key, shape): value for key, value in values.items()}

    return table


@_make_hook.register
def _record(shape: shapes.Record) -> Hook:
    def record(data: Any, _: object) -> Any:
        if type(data) is not dict:
            raise shape.mismatch(data)
        return _generated(shape)(data, shape)

    return record


@cache  # Called on first use, since a class may hold itself.
def _generated(shape: shapes.Record) -> Hook:
    # cattrs writes code with these names, and a TypedDict's keys may be any text.
    names = {
        name if name.isidentifier() and not iskeyword(name) else f"key{index}": name
        for index, name in enumerate(shape.fields)
    }
    direct = Generic not in shape.cls.__mro__ and all(
        field.init and field.name in names for field in shape.fields.values()
    )
    fields = {
        safe: _attribute(shape.fields[name], shape.fields[name].alias if direct else safe)
        for safe, name in names.items()
    }
    described = attrs.fields(attrs.make_class("Stored", fields, init=False))
    renames: Any = {safe: cattrs.override(rename=name) for safe, name in names.items()}
    build = shape.cls if direct else _builder(shape, names)
    return make_dict_structure_fn_from_attrs(described, build, _converter, **renames)


def _attribute(field: shapes.Field, alias: str) -> Any:
    """The field as cattrs is told of it. The class itself supplies the real default."""
    options: Any = {"type": field.shape, "default": attrs.NOTHING if field.required else None}
    return attrs.field(alias=alias, kw_only=True, **options)


def _builder(shape: shapes.Record, names: dict[str, str]) -> Any:
    """Stands in for a class that cattrs cannot call: a generic one, or one with unusual fields."""

    def build(_: type, /, **values: object) -> Any:
        return shape.build({names[alias]: value for alias, value in values.items()})

    return type(shape.name, (), {"__new__": build})


@_make_hook.register
def _union(shape: shapes.Union) -> Hook:
    tagged = {name: _hook_for(member) for name, member in shape.tagged.items()}
    records = {name: m for name, m in shape.tagged.items() if isinstance(m, shapes.Record)}

    def union(data: Any, _: object) -> Any:
        if tagged and type(data) is dict and len(data) == 1:
            (name,) = data
            inner = data[name]
            if name in records and type(inner) is dict:  # Every message and block comes this way.
                return _generated(records[name])(inner, None)
            if name not in tagged:
                raise CodecError(f"expected {shape.name}, found {name[:40]!r}")
            return tagged[name](inner, None)
        member = shape.member(data)
        if member.name in tagged:
            raise shape.mismatch(data)
        return _hook_for(member)(data, member)

    return union


_converter.register_structure_hook_factory(
    lambda hint: isinstance(hint, Shape), lambda shape: _make_hook(shape)
)
