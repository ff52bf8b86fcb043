"""A function's parameters as a JSON schema, and a model's arguments as Python values.

This imports pydantic, which is slow to load, so it is imported when the first tool is made.
"""

import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial, reduce
from inspect import Parameter
from operator import or_
from types import SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    NotRequired,
    Required,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

import attrs
import typing_extensions
from pydantic import AfterValidator, ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from loom.codec import JsonObject
from loom.errors import ConfigError
from loom.message import ToolCall
from loom.message.clip import brief, compact_json
from loom.tool._errors import ToolError
from loom.tool._schema import portable_schema
from loom.tool._tool import ToolContext

_MAX_PROBLEMS = 10
_PLAINER = {
    "missing_keyword_only_argument": "required, but missing",
    "unexpected_keyword_argument": "no such parameter",
}


class _WithoutTitles(GenerateJsonSchema):
    """Leaves out each field's title, which repeats its name and is billed on every request."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class Arguments:
    """Checks a call's arguments against a function's type hints, whose JSON schema is `schema`.

    Args:
        function: The tool's function.
        name: The tool's name, for error messages.
        descriptions: What the docstring says of each parameter.
    """

    def __init__(self, function: Callable[..., object], name: str, descriptions: Mapping[str, str]):
        self._name = name
        parameters = _parameters(function, name)
        self._injected = [p.name for p in parameters if _is_context(p.annotation)]
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]
        shown = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p.name not in self._injected]
        self._names = [p.name for p in shown]

        # pydantic validates a call to this function, which has only the model's parameters.
        def collect(**values: object) -> dict[str, object]:
            return values

        collect.__annotations__ = {p.name: p.annotation for p in shown}
        vars(collect)["__signature__"] = inspect.Signature(shown)
        try:
            adapter: TypeAdapter[dict[str, object]] = TypeAdapter(cast(Any, collect))
            schema = adapter.json_schema(schema_generator=_WithoutTitles)
        except PydanticUserError as error:
            raise ConfigError(
                f"A parameter of the tool {name} has no JSON schema. Use plain types, attrs "
                f"classes, dataclasses, TypedDicts or pydantic models. "
                f"{error.message.split('. ')[0]}"
            ) from error
        for key, described in schema["properties"].items():
            if key in descriptions:
                described.setdefault("description", descriptions[key])
        self.schema: JsonObject = portable_schema(schema)
        self._validate = adapter.validator.validate_json

    def bind(self, call: ToolCall, context: ToolContext) -> tuple[list[object], dict[str, object]]:
        """The function's positional and keyword arguments. Raises `ToolError` on invalid ones."""
        try:
            # Through JSON, so that the function gets values of its own and cannot edit the log.
            values = self._validate(call.args_json)
        except ValidationError as error:
            raise ToolError(explain(error, self._name, self._names)) from None
        for name in self._injected:
            values[name] = context
        return [values.pop(name) for name in self._positional], values


def explain(error: ValidationError, tool: str, names: Iterable[str]) -> str:
    """Tell the model what is wrong with its arguments to `tool`, which takes `names`."""
    lines = [f"{tool} did not run, because its arguments are invalid:"]
    for problem in error.errors()[:_MAX_PROBLEMS]:
        place = ".".join(map(str, problem["loc"]))[:100] or "arguments"
        reason = _PLAINER.get(problem["type"], problem["msg"])
        if isinstance(given := problem["input"], str):
            reason += f" (got {brief(given)})"
        elif isinstance(given, int | float | None):
            reason += f" (got {compact_json(given)})"
        lines.append(f"- {place}: {reason}")
    if error.error_count() > _MAX_PROBLEMS:
        lines.append(f"- and {error.error_count() - _MAX_PROBLEMS} more")
    lines.append(f"Correct them and call it again. It takes: {', '.join(names) or '{}'}")
    return "\n".join(lines)


def _parameters(function: Callable[..., object], name: str) -> list[Parameter]:
    """The parameters that a call supplies, with their hints resolved."""
    parameters = list(inspect.signature(function).parameters.values())
    if isinstance(function, partial):
        # What the application has bound is not the model's to see or change.
        parameters = [p for p in parameters if p.name not in function.keywords]
        function = function.func
    for p in parameters:
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise ConfigError(f"The tool {name} takes {p}. Give each parameter a name.")
        if p.name == "self" and p.annotation is p.empty:
            raise ConfigError(f"{name} is a method. Bind it first: tool(instance.{name}).")
    written = {p.name: Any if p.annotation is p.empty else p.annotation for p in parameters}
    source = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    try:
        hints = get_type_hints(
            SimpleNamespace(__annotations__=written),
            getattr(source, "__globals__", {}),
            include_extras=True,
        )
        converted: dict[type, Any] = {}
        hints = {k: h if _is_context(h) else _for_pydantic(h, converted) for k, h in hints.items()}
    except NameError as error:
        raise ConfigError(
            f"A type hint of the tool {name} cannot be resolved: {error}. "
            "Import or define that type at the top level of the module, above the tool."
        ) from error
    return [p.replace(annotation=hints[p.name]) for p in parameters]


def _is_context(hint: Any) -> bool:
    if get_origin(hint) is Annotated:
        hint = hint.__origin__
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return [get_origin(m) or m for m in members if m is not type(None)] == [ToolContext]


def _for_pydantic(hint: Any, converted: dict[type, Any]) -> Any:
    """`hint`, with a stand-in for each attrs class in it, since pydantic cannot read those.

    `converted` holds the stand-ins made so far, so that a recursive class is converted once.
    """
    if isinstance(hint, type) and attrs.has(hint):
        return converted.get(hint) or _dataclass_for(hint, converted)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint) and _holds_attrs(hint, set()):
        return converted.get(hint) or _dataclass_for(hint, converted)
    if sys.version_info < (3, 12) and typing.is_typeddict(hint):
        return converted.get(hint) or _typed_dict_for(hint, converted)
    origin, given = get_origin(hint), get_args(hint)
    arguments = tuple(_for_pydantic(argument, converted) for argument in given)
    if all(new is old for new, old in zip(arguments, given, strict=True)):
        return hint
    if origin in (Union, UnionType):
        return reduce(or_, arguments)
    return origin[arguments[0] if origin in (Required, NotRequired) else arguments]


def _holds_attrs(hint: Any, seen: set[type]) -> bool:
    """Whether there is an attrs class anywhere in `hint`."""
    parts: Iterable[object] = get_args(hint)
    if isinstance(hint, type) and hint not in seen:
        seen.add(hint)
        if attrs.has(hint):
            return True
        if dataclasses.is_dataclass(hint) or typing.is_typeddict(hint):
            with suppress(
                NameError
            ):  # pydantic can resolve more, such as a local class's own name.
                parts = get_type_hints(hint).values()
    return any(_holds_attrs(part, seen) for part in parts)


def _typed_dict_for(kind: Any, converted: dict[type, Any]) -> Any:
    """A copy of a `typing.TypedDict`, which pydantic refuses on Python 3.11."""
    stand_in = converted[kind] = cast(Any, typing_extensions.TypedDict)(kind.__name__, {})
    hints = get_type_hints(kind, include_extras=True)
    stand_in.__annotations__ = {key: _for_pydantic(hint, converted) for key, hint in hints.items()}
    stand_in.__required_keys__, stand_in.__doc__ = kind.__required_keys__, kind.__doc__
    return stand_in


def _dataclass_for(kind: type, converted: dict[type, Any]) -> Any:
    """A hint that validates as a dataclass with the fields of `kind`, and then builds a `kind`."""

    def build(values: object) -> object:
        return kind(**{k: v for k, v in vars(values).items() if v is not attrs.NOTHING})

    stand_in = type(kind.__name__, (), {"__pydantic_config__": ConfigDict(extra="forbid")})
    # Recorded before the fields are read, since one of them may refer back to this class.
    converted[kind] = Annotated[stand_in, AfterValidator(build)]
    for name, hint, default in _init_fields(kind):
        stand_in.__annotations__[name] = _for_pydantic(hint, converted)
        if isinstance(default, str | int | float | None):
            setattr(stand_in, name, default)
        elif default is not attrs.NOTHING:
            # The schema cannot show this default. `build` leaves it for the class to fill.
            setattr(stand_in, name, dataclasses.field(default_factory=lambda: attrs.NOTHING))
    dataclasses.dataclass(stand_in, kw_only=True)
    stand_in.__doc__ = kind.__doc__
    return converted[kind]


def _init_fields(kind: type) -> list[tuple[str, Any, object]]:
    """The name, hint and default of each argument of an attrs class or a dataclass."""
    hints = get_type_hints(kind, include_extras=True)
    if attrs.has(kind):
        fields = [f for f in attrs.fields(kind) if f.init]
        return [(f.alias, hints.get(f.name, f.type or Any), f.default) for f in fields]
    return [
        (p.name, hints.get(p.name, Any), attrs.NOTHING if p.default is p.empty else p.default)
        for p in inspect.signature(kind).parameters.values()
    ]
