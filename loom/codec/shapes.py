"""One shape for each kind of declared type. A shape encodes exactly, or refuses."""

from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

from attrs import frozen

from loom.codec._errors import CodecError
from loom.codec._json import dumps

MAX_DEPTH = 200
MAX_INT_BITS = 14_000  # Python refuses to read longer integers from text.
NULL = type(None)
ABSENT = object()
TUPLE, DICT = "$tuple", "$dict"


class Shape:
    """`name` tags a union's member, and `classes` are the exact classes of the values."""

    def __init__(self, name: str, *classes: type) -> None:
        self.name = name
        self.classes = classes

    def encode(self, value: Any, depth: int) -> Any:
        raise NotImplementedError

    def check(self, value: object, depth: int) -> None:
        if type(value) not in self.classes:
            raise self.mismatch(value)
        if depth > MAX_DEPTH:
            raise CodecError(f"nested more than {MAX_DEPTH} deep, or circular")

    def mismatch(self, value: object) -> CodecError:
        return CodecError(f"expected {self.name}, found {type(value).__name__}")


class Plain(Shape):
    """None, bool, int, float or str."""

    def encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind not in self.classes:
            raise self.mismatch(value)
        if kind is int and value.bit_length() > MAX_INT_BITS:
            raise CodecError(f"an integer of more than {MAX_INT_BITS:,} bits cannot be stored")
        return value


class Scalar(Shape):
    """A value written as one string or number: a date, a UUID, an enum's member."""

    def __init__(
        self, cls: type, write: Callable[[Any], object], stored: type, read: Callable[[Any], object]
    ) -> None:
        super().__init__(cls.__name__, cls)
        self.write, self.stored, self.read = write, stored, read

    def encode(self, value: Any, depth: int) -> Any:
        self.check(value, 0)
        return self.write(value)


class Choice(Shape):
    """A Literal: some of the values of the shape `of`."""

    def __init__(self, of: Shape, values: tuple[object, ...]) -> None:
        super().__init__(of.name, *of.classes)
        self.of, self.values = of, values

    def allowed(self, value: object) -> object:
        if value not in self.values:
            raise CodecError(f"expected one of {', '.join(map(repr, self.values))}")
        return value

    def encode(self, value: Any, depth: int) -> Any:
        return self.of.encode(self.allowed(value), depth)


class Untyped(Shape):
    """JSON data. A tuple is wrapped, and so is a dict that could be taken for such a wrapper."""

    def encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str or kind is float or kind is bool or value is None:
            return value
        if kind is int:
            return INT.encode(value, depth)
        if kind is dict:
            data = JSON_OBJECT.encode(value, depth)
            return {DICT: data} if is_wrapper(data) else data
        self.check(value, depth)
        items = encode_each(value, self, depth)
        return items if kind is list else {TUPLE: items}


class Items(Shape):
    """A list, set, frozenset, Log or tuple of any length."""

    def __init__(self, cls: type, item: Shape) -> None:
        super().__init__(cls.__name__, cls)
        self.item = item

    def encode(self, value: Any, depth: int) -> Any:
        self.check(value, depth)
        items = encode_each(value, self.item, depth)
        return sorted(items, key=dumps) if isinstance(value, set | frozenset) else items


class Row(Shape):
    """A tuple of fixed length."""

    def __init__(self, items: list[Shape]) -> None:
        super().__init__("tuple", tuple)
        self.items = items

    def check_length(self, items: Sized) -> None:
        if len(items) != len(self.items):
            raise CodecError(f"expected {len(self.items)} items, found {len(items)}")

    def encode(self, value: Any, depth: int) -> Any:
        self.check(value, depth)
        self.check_length(value)
        return [shape.encode(v, depth + 1) for shape, v in zip(self.items, value, strict=True)]


class Table(Shape):
    """A mapping. Keys that are not stored as strings are stored as their JSON text."""

    def __init__(self, key: Shape, item: Shape, *, read_only: bool) -> None:
        super().__init__("dict", dict)
        self.key, self.item, self.read_only = key, item, read_only
        self.text_keys = key.classes == (str,) or getattr(key, "stored", None) is str

    def encode_key(self, key: object) -> str:
        try:
            data = self.key.encode(key, 0)
        except CodecError as error:
            raise error.under(" (a key)") from None
        return data if self.text_keys else dumps(data).decode("utf-8", "surrogatepass")

    def encode(self, value: Any, depth: int) -> Any:
        self.check({} if self.read_only and isinstance(value, Mapping) else value, depth)
        data, encode = {}, self.item.encode
        for key, item in value.items():
            name = key if type(key) is str and self.text_keys else self.encode_key(key)
            try:
                data[name] = encode(item, depth + 1)
            except CodecError as error:
                error.under(f"[{name!r}]")
                raise
        return data


@frozen
class Field:
    """`omitted` is the value that is left out of the data, if there is one."""

    name: str
    alias: str
    shape: Shape
    required: bool
    init: bool = True
    omitted: object = ABSENT
    hint: object = None


class Record(Shape):
    """An attrs class, a dataclass, a NamedTuple or a TypedDict."""

    def __init__(self, cls: type, *, keyed: bool, frozen: bool, converts: bool) -> None:
        super().__init__(cls.__name__, dict if keyed else cls)
        self.cls, self.keyed, self.frozen, self.converts = cls, keyed, frozen, converts
        self.fields: dict[str, Field] = {}

    def values(self, value: Any) -> dict[str, Any]:
        return value if self.keyed else {name: getattr(value, name) for name in self.fields}

    def build(self, values: Mapping[str, Any]) -> Any:
        fields = self.fields
        built = self.cls(**{fields[k].alias: v for k, v in values.items() if fields[k].init})
        for name, value in values.items():
            if not fields[name].init:
                object.__setattr__(built, name, value)
        return built

    def check_whole(self, value: Any, depth: int) -> None:
        """Refuse a value that its class could not be built into again."""
        self.check(value, depth)
        if self.keyed:
            required = {name for name, field in self.fields.items() if field.required}
            if wrong := (value.keys() - self.fields.keys()) | (required - value.keys()):
                raise CodecError(f"unknown or missing keys: {', '.join(sorted(map(str, wrong)))}")
        elif self.converts:
            values = self.values(value)
            try:
                again = self.values(self.build(values))
            except Exception as error:
                raise CodecError(f"{self.name}() refuses its own fields: {error!r}") from error
            for name, held in values.items():
                if again[name] is not held and again[name] != held:
                    raise CodecError(f"{self.name}() would change it on loading", f".{name}")

    def encode(self, value: Any, depth: int) -> Any:
        self.check_whole(value, depth)
        data = {}
        for name, field in self.fields.items():
            item = value.get(name, ABSENT) if self.keyed else getattr(value, name)
            if item is not field.omitted:
                try:
                    data[name] = field.shape.encode(item, depth + 1)
                except CodecError as error:
                    error.under(f".{name}")
                    raise
        return data


class Union(Shape):
    """Members are stored as `{name: data}`, except those that the data tells apart by itself."""

    def __init__(self, members: list[Shape]) -> None:
        names = [member.name for member in members]
        super().__init__(" | ".join(names), *(c for m in members for c in m.classes))
        self.members = members
        # A float's shape takes ints too, so a member's own class comes last and wins.
        self.by_class = {c: m for m in members for c in m.classes}
        self.by_class |= {m.classes[0]: m for m in members}
        if len(set(names)) < len(names) or len({m.classes[0] for m in members}) < len(names):
            raise CodecError(f"the members of {self.name} cannot be told apart")
        others = [member for member in members if member.classes != (NULL,)]
        self.only = others[0] if len(others) == 1 else None
        self.tagged = {
            m.name: m for m in others if not self.only and m.classes[0] not in PLAIN_SHAPES
        }

    def member(self, value: object) -> Shape:
        member = self.by_class.get(type(value)) or self.only
        if member is None:
            raise self.mismatch(value)
        return member

    def encode(self, value: Any, depth: int) -> Any:
        member = self.member(value)
        data = member.encode(value, depth + 1)
        return {member.name: data} if member.name in self.tagged else data


def is_wrapper(data: Mapping[str, object]) -> bool:
    return len(data) == 1 and (TUPLE in data or DICT in data)


def is_own(cls: type) -> bool:
    """Loom's own classes never change in place, and their defaults are part of its format."""
    return cls.__module__.startswith("loom.")


def encode_each(values: Iterable[object], shape: Shape, depth: int, start: int = 0) -> list[Any]:
    """`start` is the index of the first value, for an error to name."""
    data: list[Any] = []
    try:
        for value in values:
            data.append(shape.encode(value, depth + 1))
    except CodecError as error:
        error.under(f"[{start + len(data)}]")
        raise
    return data


INT = Plain("int", int)
PLAIN_SHAPES: dict[type, Shape] = {
    NULL: Plain("None", NULL),
    bool: Plain("bool", bool),
    int: INT,
    float: Plain("float", float, int),
    str: Plain("str", str),
}
JSON = Untyped("JSON", dict, list, tuple, *PLAIN_SHAPES)
JSON_ARRAY = Items(list, JSON)
JSON_OBJECT = Table(PLAIN_SHAPES[str], JSON, read_only=True)
