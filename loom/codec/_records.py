"""Records: the shapes of classes with named fields, which are stored as JSON objects."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import attrs

from loom.codec._errors import CodecError
from loom.codec._shapes import JSON, Drift, Shape

ABSENT = object()
_MODEL_EXTRA = "model_extra"


class Field(NamedTuple):
    """A stored field of a class."""

    name: str
    argument: str | None
    """Its name in `__init__`, or None if it is set afterwards."""
    required: bool
    omitted: object = ABSENT
    """The value for which the field is left out of the data, if there is one."""
    hint: object = None
    shape: Shape = JSON


class Record(Shape):
    """An attrs class, a dataclass or a NamedTuple.

    It starts without fields and gets them from `set_fields`, since a class may hold itself.
    """

    def __init__(self, cls: Any) -> None:
        super().__init__(cls.__name__, cls)
        self.cls = cls
        # Loom's own classes never change in place, and their defaults are part of its format.
        self.own: bool = cls.__module__.startswith("loom.")
        self.frozen = _is_frozen(cls)
        self._converts = not self.own and _may_convert(cls)
        self.set_fields(())

    def declared_fields(self) -> list[Field]:
        """Return the fields, without shapes. Caches (not in `__init__` or `==`) are left out."""
        cls = self.cls
        if attrs.has(cls):
            return [
                Field(
                    f.name,
                    argument=f.alias if f.init else None,
                    required=f.init and f.default is attrs.NOTHING,
                    omitted=f.default if self.own and f.default in (None, False, ()) else ABSENT,
                )
                for f in attrs.fields(cls)
                if f.init or f.eq
            ]
        if dataclasses.is_dataclass(cls):
            return [
                Field(
                    f.name,
                    argument=f.name if f.init else None,
                    required=f.init and f.default is f.default_factory is dataclasses.MISSING,
                )
                for f in dataclasses.fields(cls)
                if f.init or f.compare
            ]
        return [Field(name, name, name not in cls._field_defaults) for name in cls._fields]

    def set_fields(self, fields: Iterable[Field]) -> None:
        """Finish the record with its fields, now that they have shapes."""
        self.fields = {field.name: field for field in fields}
        self.always_stored = {f.name for f in self.fields.values() if self._is_always_stored(f)}
        self._takes_field_names = all(f.argument == f.name for f in self.fields.values())

    def _is_always_stored(self, field: Field) -> bool:
        return field.omitted is ABSENT

    def values(self, value: Any) -> dict[str, Any]:
        """Return what each field of `value` holds."""
        return {name: getattr(value, name) for name in self.fields}

    def build(self, values: Mapping[str, Any]) -> Any:
        """Make an instance from its fields' values. The class supplies those that are missing."""
        if self._takes_field_names:
            return self.cls(**values)
        arguments = {name: self.fields[name].argument for name in values}
        built = self.cls(**{key: values[name] for name, key in arguments.items() if key})
        for name, key in arguments.items():
            if key is None:
                object.__setattr__(built, name, values[name])
        return built

    def with_copies(self, value: Any, copies: Mapping[str, Any]) -> Any:
        """Return a copy of `value` whose fields hold `copies`, without running its `__init__`."""
        if isinstance(value, tuple | dict):
            return self.build(copies)
        value = copy.copy(value)
        for name, item in copies.items():
            object.__setattr__(value, name, item)
        return value

    def checked_values(self, value: Any, depth: int) -> dict[str, Any]:
        """As `values`, but refuse a value that could not be built from them again."""
        self.check(value, depth)
        values = self.values(value)
        if self._converts:
            try:
                again = self.build(values)
            except Exception as error:
                raise CodecError(f"{self.name}() refuses its own fields: {error!r}") from error
            if name := _first_changed(values, again):
                raise CodecError(f"{self.name}() would change it on loading", f".{name}")
        return values

    def encode(self, value: Any, depth: int) -> Any:
        data = {}
        for name, item in self.checked_values(value, depth).items():
            field = self.fields[name]
            if item is not field.omitted:
                try:
                    data[name] = field.shape.encode(item, depth + 1)
                except CodecError as error:
                    error.under(f".{name}")
                    raise
        return data

    def decode(self, data: Any, drift: Drift | None) -> Any:
        if type(data) is not dict:
            raise self.mismatch(data)
        if not self.always_stored <= data.keys() <= self.fields.keys():
            data = self._known_part(data, drift)
        values = {}
        for name, item in data.items():
            try:
                values[name] = self.fields[name].shape.decode(item, drift)
            except CodecError as error:
                error.under(f".{name}")
                raise
        return self.build_decoded(values, drift)

    def build_decoded(self, values: Mapping[str, Any], drift: Drift | None) -> Any:
        """As `build`, for values from storage. Notes in `drift` if the class changes them."""
        try:
            built = self.build(values)
        except Exception as error:
            raise CodecError(f"{self.name}() refuses the stored fields: {error}") from error
        if self._converts and drift and _first_changed(values, built):
            drift.outdated = True
        return built

    def _known_part(self, data: dict[str, Any], drift: Drift | None) -> dict[str, Any]:
        """Return the class's part of data that another version of the class wrote."""
        unknown = ", ".join(name for name in data if name not in self.fields)
        missing = [name for name in self.fields if name in self.always_stored and name not in data]
        if unknown and drift is None:
            raise CodecError(f"the class has no field for the stored {unknown}")
        if unknown and missing:
            raise CodecError(
                f"the class has no field for the stored {unknown}, and the stored data lacks "
                f"{', '.join(missing)}; that looks like a rename, which needs `migrate`"
            )
        for name in missing:
            if self.fields[name].required:
                problem = "the field is not in the stored data, and has no default"
                raise CodecError(problem, f".{name}")
        if drift:
            drift.unknown |= bool(unknown)
            drift.outdated |= bool(missing)
        return {name: item for name, item in data.items() if name in self.fields}


class DictRecord(Record):
    """A TypedDict. A key that is not required may be absent, in the value as in the data."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.classes = (dict,)

    def declared_fields(self) -> list[Field]:
        required = self.cls.__required_keys__
        return [Field(name, name, name in required) for name in self.cls.__annotations__]

    def _is_always_stored(self, field: Field) -> bool:
        return field.required

    def values(self, value: Any) -> dict[str, Any]:
        return dict(value)

    def checked_values(self, value: Any, depth: int) -> dict[str, Any]:
        values = super().checked_values(value, depth)
        if wrong := (values.keys() - self.fields.keys()) | (self.always_stored - values.keys()):
            raise CodecError(f"unknown or missing keys: {', '.join(sorted(map(str, wrong)))}")
        return values


class ModelRecord(Record):
    """A pydantic model, stored field by field like any other class.

    It is rebuilt without validation: a validator might change a value a second time, or import
    what the data names. Private attributes count as caches.
    """

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.frozen = bool(cls.model_config.get("frozen"))

    def declared_fields(self) -> list[Field]:
        self.cls.model_rebuild(raise_errors=False)  # Resolves names that were defined after it.
        fields = [
            Field(name, name, info.is_required(), hint=info.annotation or type(None))
            for name, info in self.cls.model_fields.items()
        ]
        if self.cls.model_config.get("extra") == "allow":
            fields.append(Field(_MODEL_EXTRA, None, False, hint=dict[str, Any]))
        return fields

    def build(self, values: Mapping[str, Any]) -> Any:
        fields = dict(values)
        extra = fields.pop(_MODEL_EXTRA, {})
        built = self.cls.model_construct(**fields)
        vars(built).update(fields)  # One field's alias may be another's name, and be preferred.
        if extra:
            built.model_extra.update(extra)
        return built

    def with_copies(self, value: Any, copies: Mapping[str, Any]) -> Any:
        fields, value = dict(copies), copy.copy(value)
        if extra := fields.pop(_MODEL_EXTRA, None):
            value.model_extra.update(extra)
        vars(value).update(fields)
        return value


def record_for(cls: Any) -> Record | None:
    """Return a record without fields for `cls`, or None if that is not a class with fields."""
    named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    if attrs.has(cls) or dataclasses.is_dataclass(cls) or named_tuple:
        return Record(cls)
    if issubclass(cls, dict) and hasattr(cls, "__required_keys__"):
        return DictRecord(cls)
    # Known by its interface, so that a program without models never imports pydantic.
    return ModelRecord(cls) if hasattr(cls, "model_construct") else None


def _is_frozen(cls: Any) -> bool:
    if dataclasses.is_dataclass(cls):
        return bool(cls.__dataclass_params__.frozen)  # type: ignore[union-attr]
    return issubclass(cls, tuple) or cls.__setattr__.__name__ == "_frozen_setattrs"


def _may_convert(cls: Any) -> bool:
    """Whether building the class from its own fields might fail, or give other values."""
    if attrs.has(cls):
        hooks = hasattr(cls, "__attrs_post_init__") or hasattr(cls, "__attrs_init__")
        return hooks or any(field.converter for field in attrs.fields(cls))
    return dataclasses.is_dataclass(cls)


def _first_changed(values: Mapping[str, Any], built: object) -> str | None:
    """Return the first field in which `built` does not hold the value that it was given."""
    for name, given in values.items():
        held = getattr(built, name)
        if held is not given and held != given:
            return name
    return None
