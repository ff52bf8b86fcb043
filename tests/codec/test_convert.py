import dataclasses
import enum
import json
import socket
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import pytest

from loom.codec import CodecError, Json, JsonObject, Log, decode, dumps, encode, loads
from loom.message import Assistant, Image, Message, StopReason, Thinking, ToolCall, Usage, User

T = TypeVar("T")


class Colour(enum.Enum):
    RED = enum.auto()


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: int = 0


class Options(TypedDict, total=False):
    size: int


@attrs.frozen
class Box(Generic[T]):
    item: T


@attrs.frozen
class DateBox(Box[date]):
    pass


@attrs.frozen
class Tree:
    children: "tuple[Tree, ...]" = ()
    notes: JsonObject | None = None


@attrs.frozen
class Careful:
    _secret: tuple[int, ...] = attrs.field(converter=tuple)
    size: int = attrs.field(default=0, kw_only=True)
    derived: int = attrs.field(init=False, default=1)
    cache: "Undefined" = attrs.field(init=False, eq=False, repr=False, factory=object)  # noqa: F821


@dataclasses.dataclass(frozen=True)
class Order:
    total: Decimal
    lines: list[str] = dataclasses.field(default_factory=list)


@attrs.frozen
class Doubled:
    value: int = attrs.field(converter=lambda value: value * 2)


def stored(value, hint):
    return decode(json.loads(dumps(encode(value, hint))), hint)


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        ("a\0\ud800 \ud83d\ude00 😀", str),
        (10**100, int),
        (1, float),
        (-0.0, float),
        (float("nan"), float),
        (b"\0\xff", bytes),
        (Decimal("1.10"), Decimal),
        (Fraction(1, 3), Fraction),
        (UUID(int=7), UUID),
        (Path("a/b"), Path),
        (date(2024, 2, 29), date),
        (time(1, 2, 3, 4, UTC), time),
        (timedelta(days=-99999, microseconds=1), timedelta),
        (datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=5, minutes=30))), datetime),
        (datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")), datetime),
        (Colour.RED, Colour),
        (Access.READ | Access.WRITE, Access),
        ("b", Literal["a", 1] | Literal["b"] | None),
        (True, int | bool),
        (1, float | int),
        ("2024-01-01", str | date),
        (date(2024, 1, 1), str | date | datetime),
        ({"date": "x"}, dict[str, str] | date),
        ((1, "a"), tuple[int, str]),
        ([1], Sequence[int]),
        ((1,), Sequence[int]),
        (frozenset({1}), Set[int]),
        (Log([1]), Log[int]),
        ({2: "b", 1: "a"}, dict[int, str]),
        ({(1, "a"): None}, dict[tuple[int, str], None]),
        ({"1": 1, 1: 2}, dict[str | int, int]),
        ({Colour.RED: 1}, Mapping[Colour, int]),
        (5, NewType("Id", int)),
        (5, Annotated[int, "note"]),
        (Point(1), Point),
        ({}, Options),
        ({"from": 1, "reply-to": 2}, TypedDict("Mail", {"from": int, "reply-to": int})),
        (Box(date(2024, 1, 1)), Box[date]),
        (DateBox(date(2024, 1, 1)), DateBox),
        (Tree((Tree(notes={"a": [(1,)]}),)), Tree),
        (Careful([1], size=2), Careful),
        (Order(Decimal(3), ["a"]), Order),
        ([(1, [2]), {"$tuple": [1]}, {"$dict": {"$dict": 1}}], Json),
        ({"User": {"content": []}, "lc": 1, "id": ["os", "system"]}, dict[str, Any]),
    ],
    ids=ascii,
)
def test_a_value_comes_back_exactly(value, hint):
    assert repr(stored(value, hint)) == repr(value)


def test_messages_come_back_with_fields_that_equality_ignores():
    blocks = [Thinking("hm", prefix="abc"), ToolCall("1", "f", {"a": [None]}), Image(url="u")]
    reply = Assistant(blocks, stop_reason=StopReason.END, usage=Usage(1, 0))
    messages = (User("hi", pinned=True, metadata={"k": 1}), reply)
    again = stored(messages, tuple[Message, ...])
    assert again == messages
    assert again[1].content[0].prefix == "abc"


def test_only_looms_own_defaults_are_left_out():
    assert encode(User("hi"), User) == {"content": [{"Text": {"text": "hi"}}]}
    assert encode(Tree(), Tree) == {"children": [], "notes": None}


@pytest.mark.parametrize(
    ("value", "hint", "message"),
    [
        (Order(1.5), Order, r"Order\.total: expected Decimal, found float"),
        (Order(Decimal(1), ["a", 2]), Order, r"Order\.lines\[1\]: expected str"),
        (Tree([]), Tree, r"Tree\.children: expected tuple, found list"),
        (Tree(notes={"a": {1: 2}}), Tree, r"notes\['a'\] \(a key\)"),
        (Tree(notes={"a": b""}), Tree, r"notes\['a'\]: expected JSON, found bytes"),
        (DateBox(date.min), Box[date], "expected Box, found DateBox"),
        (datetime.min, date, "found datetime"),
        (StopReason.END, str, "found StopReason"),
        (True, Literal[1], "found bool"),
        (defaultdict(int), dict[str, int], "found defaultdict"),
        (OrderedDict(), Json, "found OrderedDict"),
        ({"other": 1}, Options, "other"),
        ((1,), tuple[int, int], "expected 2 items"),
        (Doubled(1), Doubled, r"Doubled\.value: .* would change it"),
        pytest.param(10**5000, int, "bits", id="huge"),
    ],
)
def test_a_value_that_would_change_is_refused_by_name(value, hint, message):
    with pytest.raises(CodecError, match=message):
        encode(value, hint)


@pytest.mark.parametrize("hint", [object, socket.socket, Callable[[], int], list[int] | list[str]])
def test_an_unsupported_type_is_refused_by_name(hint):
    holder = attrs.make_class("Holder", {"thing": attrs.field(type=hint | None)})
    with pytest.raises(CodecError, match=r"Holder\.thing"):
        encode(holder(None), holder)


@pytest.mark.parametrize(
    ("data", "hint", "message"),
    [
        ("5", int, "expected int, found str"),
        (5, str, "expected str"),
        (1.5, int, "expected int"),
        ("abc", tuple[str, ...], "expected tuple"),
        ({"a": 1}, list[str], "expected list"),
        ("BLUE", Colour, "not a valid Colour"),
        ("c", Literal["a"], "one of 'a'"),
        ({"lines": []}, Order, r"Order\.total: .*no default"),
        ({"total": "1", "old": 1}, Order, "no field for the stored old"),
        ({"total": "1", "lines": [1]}, Order, r"Order\.lines\[0\]"),
        ({"os.system": {"content": []}}, Message, "found 'os.system'"),
    ],
)
def test_data_of_another_type_is_not_converted(data, hint, message):
    with pytest.raises(CodecError, match=message):
        decode(data, hint)


def test_whatever_depth_is_accepted_can_be_read_again():
    tree, data = Tree(), []
    for _ in range(99):
        tree, data = Tree((tree,)), [{"a": data}]
    assert stored(tree, Tree) == tree
    assert stored(data, Json) == data
    data.append(data)
    with pytest.raises(CodecError, match="deep, or circular"):
        encode(data, Json)


@attrs.frozen
class Oak(Tree):
    age: int = 0


def test_a_subclass_of_a_unions_member_is_refused_unless_it_is_declared():
    trees = (Tree(), Oak(age=300))
    with pytest.raises(CodecError, match=r"\[1\]: .*Oak, a subclass .* plain Tree"):
        encode(trees, tuple[Tree | Order, ...])
    assert stored(trees, tuple[Tree | Order | Oak, ...]) == trees


def test_stored_data_that_is_nested_too_deep_is_refused():
    data = []
    for _ in range(5000):
        data = [data]
    with pytest.raises(CodecError, match="nested too deep"):
        decode(data, Json)


def test_a_long_text_is_parsed_like_a_short_one():
    data = [{"text": "é\ud800", "numbers": [1, 1.5, None], "inner": {}}] * 10_000
    assert loads(dumps(data)) == data


@pytest.mark.parametrize("length", [0, 1, 100, 101, 200, 250])
def test_text_made_in_pieces_is_the_same_text(length):
    data = {"d": ["=", {'a"\ud800': [{"n": index} for index in range(length)], "b": {}}], "s": None}
    assert dumps(data, large=True) == dumps(data)
