"""attrs classes as parameters. pydantic cannot read them, so it reads a dataclass like each."""

import dataclasses
from functools import reduce
from operator import or_
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import attrs
from pydantic import AfterValidator, ConfigDict


def readable(hint: Any, twins: dict[type, Any]) -> Any:
    """`hint`, with each attrs class in it replaced. `twins` holds those that were made so far."""
    if isinstance(hint, type) and attrs.has(hint):
        return twins.get(hint) or _twin(hint, twins)
    origin, given = get_origin(hint), get_args(hint)
    arguments = tuple(readable(argument, twins) for argument in given)
    if all(new is old for new, old in zip(arguments, given, strict=True)):
        return hint
    return reduce(or_, arguments) if origin in (Union, UnionType) else origin[arguments]


def _twin(kind: type, twins: dict[type, Any]) -> Any:
    def build(values: object) -> object:
        return kind(**{k: v for k, v in vars(values).items() if v is not attrs.NOTHING})

    twin = type(kind.__name__, (), {"__pydantic_config__": ConfigDict(extra="forbid")})
    twins[kind] = Annotated[twin, AfterValidator(build)]  # Now, since a field may refer to it.
    hints = get_type_hints(kind, include_extras=True)
    for field in attrs.fields(kind):
        if not field.init:
            continue
        hint = hints.get(field.name, field.type or Any)
        twin.__annotations__[field.alias] = readable(hint, twins)
        if isinstance(field.default, str | int | float | None):
            setattr(twin, field.alias, field.default)
        elif field.default is not attrs.NOTHING:  # The class fills it in itself.
            setattr(twin, field.alias, dataclasses.field(default_factory=lambda: attrs.NOTHING))
    dataclasses.dataclass(twin, kw_only=True)
    twin.__doc__ = kind.__doc__
    return twins[kind]
