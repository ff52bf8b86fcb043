"""Shapes: for each kind of declared type, how its values become JSON data and come back.

A shape converts nothing silently. It encodes a value only if decoding would give it back exactly.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from loom.codec._errors import CodecError
from loom.codec._json import dumps, loads

MAX_DEPTH = 200
MAX_INT_BITS = 14_000  # Python refuses to read longer integers from text.
NULL = type(None)
_TUPLE, _DICT = "$tuple", "$dict"


class Drift:
    """How the data being decoded differs from today's classes. Decoding fills it in."""

    unknown = False
    """The data has a field that its class lacks."""
    outdated = False
    """A value has something that its data lacks: a new field's default, or a converter's work."""


class Shape:
    """A declared type. `name` tags it in a union, and `classes` are its values' exact classes.

    It is not an ABC, which would slow down the many `isinstance` checks of every save.
    """

    def __init__(self, name: str, *classes: type) -> None:
        self.name = name
        self.classes = classes

    def encode(self, value: Any, depth: int) -> Any:
        """Return the JSON data of a value that is nested `depth` deep."""
        raise NotImplementedError

    def decode(self, data: Any, drift: Drift | None) -> Any:
        """Return the value that `data` holds. Without a `drift`, an unknown field is an error."""
        raise NotImplementedError

    def check(self, value: object, depth: int) -> None:
        """Refuse a value of another class, or one nested too deep."""
        if type(value) not in self.classes:
            raise self.mismatch(value)
        if depth > MAX_DEPTH:
            raise CodecError(f"nested more than {MAX_DEPTH} deep, or circular")

    def mismatch(self, value: object) -> CodecError:
        """Return the error for a value, or for data, of the wrong class."""
        kind = type(value)
        problem = f"expected {self.name}, found {kind.__name__}"
        if base := next((cls for cls in kind.__mro__[1:] if cls in self.classes), None):
            problem += (
                f", a subclass that would come back as a plain {base.__name__}; "
                f"use {base.__name__} itself, or name {kind.__name__} in the declared type"
            )
        return CodecError(problem)


class Plain(Shape):
    """None, bool, int, float or str."""

    def encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind not in self.classes:
            raise self.mismatch(value)
        if kind is int and value.bit_length() > MAX_INT_BITS:
            raise CodecError(f"an integer of more than {MAX_INT_BITS:,} bits cannot be stored")
        return value

    def decode(self, data: Any, drift: Drift | None) -> Any:
        if type(data) not in self.classes:
            raise self.mismatch(data)
        return data


class Scalar(Shape):
    """A value written as one string or number: a date, a UUID, an enum's member."""

    def __init__(
        self,
        cls: type,
        write: Callable[[Any], object],
        read: Callable[[Any], object],
        stored_as: type = str,
    ) -> None:
        super().__init__(cls.__name__, cls)
        self.write, self.read, self.stored_as = write, read, stored_as

    def encode(self, value: Any, depth: int) -> Any:
        self.check(value, 0)
        return self.write(value)

    def decode(self, data: Any, drift: Drift | None) -> Any:
        if type(data) is not self.stored_as:
            raise self.mismatch(data)
        try:
            return self.read(data)
        except (ArithmeticError, LookupError, OSError, ValueError):
            raise CodecError(f"the stored value is not a valid {self.name}") from None


class OneOf(Shape):
    """A Literal: some of the values of the shape `base`."""

    def __init__(self, base: Shape, values: tuple[object, ...]) -> None:
        super().__init__(base.name, *base.classes)
        self.base, self.values = base, values

    def encode(self, value: Any, depth: int) -> Any:
        return self.base.encode(self._allowed(value), depth)

    def decode(self, data: Any, drift: Drift | None) -> Any:
        return self._allowed(self.base.decode(data, drift))

    def _allowed(self, value: object) -> object:
        if value not in self.values:
            raise CodecError(f"expected one of {', '.join(map(repr, self.values))}")
        return value


class Untyped(Shape):
    """JSON data. A tuple is wrapped, and so is a dict that could be taken for such a wrapper."""

    def encode(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str or kind is float or kind is bool or value is None:
            return value
        if kind is int:
            return PLAIN[int].encode(value, depth)
        if kind is dict:
            data = JSON_OBJECT.encode(value, depth)
            return {_DICT: data} if is_wrapper(data) else data
        self.check(value, depth)
        items = JSON_ARRAY.encode_items(value, depth)
        return items if kind is list else {_TUPLE: items}

    def decode(self, data: Any, drift: Drift | None) -> Any:
        if type(data) is list:
            return [self.decode(item, drift) for item in data]
        if type(data) is not dict:
            return data
        if not is_wrapper(data):
            return {key: self.decode(item, drift) for key, item in data.items()}
        if _TUPLE in data:
            return tuple(JSON_ARRAY.decode(data[_TUPLE], drift))
        return JSON_OBJECT.decode(data[_DICT], drift)


class Items(Shape):
    """A list, set, frozenset, Log or tuple of any length."""

    def __init__(self, cls: type, item: Shape) -> None:
        super().__init__(cls.__name__, cls)
        self.cls, self.item = cls, item
        self.ordered = cls not in (set, frozenset)

    def encode(self, value: Any, depth: int) -> Any:
        self.check(value, depth)
        data = self.encode_items(value, depth)
        return data if self.ordered else sorted(data, key=dumps)

    def encode_items(self, items: Iterable[object], depth: int, start: int = 0) -> list[Any]:
        """Encode some of the items. `start` is the first one's index, for an error to name."""
        data: list[Any] = []
        try:
            for item in items:
                data.append(self.item.encode(item, depth + 1))
        except CodecError as error:
            error.under(f"[{start + len(data)}]")
            raise
        return data

    def decode(self, data: Any, drift: Drift | None) -> Any:
        if type(data) is not list:
            raise self.mismatch(data)
        items: list[Any] = []
        try:
            for item in data:
                items.append(self.item.decode(item, drift))
        except CodecError as error:
            error.under(f"[{len(items)}]")
            raise
        return self.cls(items)


class Row(Shape):
    """A tuple of fixed length."""

    def __init__(self, items: list[Shape]) -> None:
        super().__init__("tuple", tuple)
        self.items = items

    def encode(self, value: Any, depth: int) -> Any:
        self.check(value, depth)
        return self._convert(value, lambda shape, item: shape.encode(item, depth + 1))

    def decode(self, data: Any, drift: Drift | None) -> Any:
        if type(data) is not list:
            raise self.mismatch(data)
        return tuple(self._convert(data, lambda shape, item: shape.decode(item, drift)))

    def _convert(self, items: Any, convert: Callable[[Shape, Any], Any]) -> list[Any]:
        if len(items) != len(self.items):
            raise CodecError(f"expected {len(self.items)} items, found {len(items)}")
        converted: list[Any] = []
        try:
            for shape, item in zip(self.items, items, strict=True):
                converted.append(convert(shape, item))
        except CodecError as error:
            error.under(f"[{len(converted)}]")
            raise
        return converted


class Table(Shape):
    """A mapping. Keys that are not stored as strings are stored as their JSON text."""

    def __init__(self, key: Shape, item: Shape, *, read_only: bool) -> None:
        super().__init__("dict", dict)
        self.key, self.item, self.read_only = key, item, read_only
        self._text_keys = key.classes == (str,) or (
            isinstance(key, Scalar) and key.stored_as is str
        )

    def encode(self, value: Any, depth: int) -> Any:
        self.check({} if self.read_only and isinstance(value, Mapping) else value, depth)
        data = {}
        for key, item in value.items():
            name = self.encode_key(key)
            try:
                data[name] = self.item.encode(item, depth + 1)
            except CodecError as error:
                error.under(f"[{name!r}]")
                raise
        return data

    def decode(self, data: Any, drift: Drift | None) -> Any:
        if type(data) is not dict:
            raise self.mismatch(data)
        value = {}
        for name, item in data.items():
            try:
                value[self.decode_key(name)] = self.item.decode(item, drift)
            except CodecError as error:
                error.under(f"[{name!r}]")
                raise
        return value

    def encode_key(self, key: object) -> str:
        """Return the name under which a key is stored."""
        try:
            data = self.key.encode(key, 0)
        except CodecError as error:
            error.under(" (a key)")
            raise
        return data if self._text_keys else dumps(data).decode("utf-8", "surrogatepass")

    def decode_key(self, name: str) -> Any:
        """Return the key that is stored under a name."""
        try:
            data = name if self._text_keys else loads(name)
        except ValueError:
            raise CodecError(f"the stored key is not a valid {self.key.name}") from None
        return self.key.decode(data, None)


class Union(Shape):
    """Several types, each stored as `{its name: data}`.

    Plain values need no such tag, and neither does `sole`: the `X` of `X | None`.
    """

    def __init__(self, members: list[Shape]) -> None:
        names = [member.name for member in members]
        super().__init__(" | ".join(names), *(cls for m in members for cls in m.classes))
        if len(set(names)) < len(names) or len({m.classes[0] for m in members}) < len(names):
            raise CodecError(f"the members of {self.name} cannot be told apart")
        self.members = members
        # A float's shape takes ints too, so a member's own class comes last and wins.
        self._by_class = {cls: m for m in members for cls in m.classes}
        self._by_class |= {m.classes[0]: m for m in members}
        others = [member for member in members if member.classes != (NULL,)]
        self.sole = others[0] if len(others) == 1 else None
        self.tagged = {m.name: m for m in others if not self.sole and m.classes[0] not in PLAIN}

    def member(self, value: object) -> Shape:
        """Return the member that a value belongs to."""
        member = self._by_class.get(type(value)) or self.sole
        if member is None:
            raise self.mismatch(value)
        return member

    def encode(self, value: Any, depth: int) -> Any:
        member = self.member(value)
        data = member.encode(value, depth + 1)
        return {member.name: data} if member.name in self.tagged else data

    def decode(self, data: Any, drift: Drift | None) -> Any:
        if self.tagged and type(data) is dict and len(data) == 1:
            (name,) = data
            if name not in self.tagged:
                raise CodecError(f"expected {self.name}, found {name[:40]!r}")
            return self.tagged[name].decode(data[name], drift)
        member = self.member(data)
        if member.name in self.tagged:
            raise self.mismatch(data)
        return member.decode(data, drift)


def is_wrapper(data: Mapping[str, object]) -> bool:
    """Whether untyped data looks like the wrapper that `Untyped` puts around a tuple or a dict."""
    return len(data) == 1 and (_TUPLE in data or _DICT in data)


PLAIN: dict[type, Shape] = {
    NULL: Plain("None", NULL),
    bool: Plain("bool", bool),
    int: Plain("int", int),
    float: Plain("float", float, int),
    str: Plain("str", str),
}
JSON = Untyped("JSON", dict, list, tuple, *PLAIN)
JSON_ARRAY = Items(list, JSON)
JSON_OBJECT = Table(PLAIN[str], JSON, read_only=True)
