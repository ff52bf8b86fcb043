"""Two versions of a class share one stored value."""

from typing import TypedDict

import attrs
import pytest
from attrs import Factory, evolve, frozen
from hypothesis import given, settings
from hypothesis import strategies as st

from loom.codec import Codec, CodecError, Log, apply_patch, dumps, encode, loads


@frozen
class Order:
    id: int
    status: str = "open"


@frozen
class Shop:
    current: Order | None = None
    queue: tuple[Order, ...] = ()
    done: Log[Order] = Factory(Log)
    by_name: dict[str, Order] = Factory(dict)
    held: frozenset[Order] = frozenset()


@frozen
class NewOrder:
    id: int
    status: str = "open"
    note: str = ""


@frozen
class NewShop:
    current: NewOrder | None = None
    queue: tuple[NewOrder, ...] = ()
    done: Log[NewOrder] = Factory(Log)
    by_name: dict[str, NewOrder] = Factory(dict)
    held: frozenset[NewOrder] = frozenset()
    tier: str = "free"


class Worker:
    """Reads and writes a shared list of patches, as a process does a thread's checkpoints."""

    def __init__(self, patches, hint, migrate=None):
        self.patches, self.codec = patches, Codec(hint, migrate)
        self.stored, self.seen = None, 0

    def load(self):
        if self.stored is None:
            self.stored = self.codec.read(["=", replay(self.patches)])
        else:
            for patch in self.patches[self.seen :]:
                self.stored = self.codec.read(loads(patch), self.stored)
        self.seen = len(self.patches)
        return self.codec.copy(self.stored.value)

    def change(self, **changes):
        patch, self.stored = self.codec.write(evolve(self.load(), **changes), self.stored)
        if patch:
            self.patches.append(dumps(patch))
        self.seen = len(self.patches)
        return patch


def replay(patches):
    data = None
    for patch in patches:
        data = apply_patch(data, loads(patch))
    return data


def start(value):
    return [dumps(["=", encode(value, type(value))])]


def noted(number, status="open"):
    return NewOrder(number, status, f"note {number}")


def test_an_old_worker_keeps_the_fields_it_lacks_and_writes_only_its_change():
    patches = start(NewShop(noted(1), (noted(2),), tier="gold"))
    old = Worker(patches, Shop)
    assert old.change() is None
    assert old.change(current=Order(1, "paid")) == {"current": {"status": ["=", "paid"]}}
    assert old.change(queue=(Order(2), Order(3))) == {"queue": ["+", [{"id": 3, "status": "open"}]]}
    expected = NewShop(noted(1, "paid"), (noted(2), NewOrder(3)), tier="gold")
    assert Worker(patches, NewShop).load() == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"queue": (Order(1), Order(2, "paid"))}, {"queue": (noted(1), noted(2, "paid"))}),
        ({"queue": (Order(2, "paid"), Order(3))}, {"queue": (noted(2, "paid"), NewOrder(3))}),
        ({"queue": (Order(2), Order(3))}, {"queue": (noted(2), NewOrder(3))}),
        ({"queue": (Order(1), Order(3, "paid"))}, {"queue": (noted(1), NewOrder(3, "paid"))}),
        ({"queue": (Order(1), Order(7))}, {"queue": (noted(1), NewOrder(7))}),
        (
            {"queue": (Order(2),), "done": Log([Order(1, "paid")])},
            {"queue": (noted(2),), "done": Log([noted(1, "paid")])},
        ),
        ({"queue": (), "current": Order(2)}, {"queue": (), "current": noted(2)}),
        (
            {"by_name": {"b": Order(5), "a": Order(4, "paid")}},
            {"by_name": {"b": noted(5), "a": noted(4, "paid")}},
        ),
        ({"by_name": {"c": Order(4)}}, {"by_name": {"c": noted(4)}}),
        ({"held": frozenset({Order(9)})}, {"held": frozenset({noted(9)})}),
    ],
    ids=[
        "edit",
        "filter",
        "slide",
        "replace",
        "another-id",
        "move",
        "take",
        "reorder",
        "rekey",
        "set",
    ],
)
@pytest.mark.parametrize("migrate", [None, lambda data: data | {"other": 1}], ids=["", "migrated"])
def test_unknown_fields_follow_their_record(changes, expected, migrate):
    shop = NewShop(
        queue=(noted(1), noted(2)),
        by_name={"a": noted(4), "b": noted(5)},
        held=frozenset({noted(8), noted(9)}),
    )
    patches = start(shop)
    Worker(patches, Shop, migrate).change(**changes)
    assert Worker(patches, NewShop).load() == evolve(shop, **expected)


def test_another_record_in_the_same_place_gets_its_own_unknown_fields_or_none():
    patches = start(NewShop(noted(1), (noted(2),), by_name={"a": noted(3)}))
    Worker(patches, Shop).change(current=Order(2), queue=(), by_name={"a": Order(4)})
    assert Worker(patches, NewShop).load() == NewShop(noted(2), by_name={"a": NewOrder(4)})


@frozen
class Turn:
    role: str
    text: str


@frozen
class Talk:
    turns: tuple[Turn, ...] = ()
    last: Turn | None = None


@pytest.mark.parametrize(
    ("changes", "authors"),
    [
        ({"turns": (Turn("user", "a"), Turn("user", "new"))}, ["ann", None]),
        ({"turns": (Turn("user", "b"), Turn("user", "new"))}, ["bob", None]),
        ({"turns": (Turn("user", "b"), Turn("user", "a"))}, ["bob", "ann"]),
        ({"turns": (Turn("user", "b"),), "last": Turn("user", "a")}, ["bob", "ann"]),
    ],
)
def test_a_record_without_an_id_is_never_taken_for_one_that_resembles_it(changes, authors):
    turns = [{"role": "user", "text": text, "by": by} for text, by in (("a", "ann"), ("b", "bob"))]
    patches = [dumps(["=", {"turns": turns}])]
    Worker(patches, Talk).change(**changes)
    stored = replay(patches)
    assert [turn.get("by") for turn in (*stored["turns"], stored["last"]) if turn] == authors


def test_equal_records_keep_their_unknown_fields_when_the_class_gains_a_field():
    turns = [{"role": "user", "text": "yes", "by": by} for by in ("ann", "bob")]
    patches = [dumps(["=", {"turns": turns}])]
    Worker(patches, Talk).change()
    assert replay(patches) == {"turns": turns, "last": None}


@settings(max_examples=100)
@given(st.lists(st.tuples(st.booleans(), st.sampled_from("aepmrc"), st.integers(0, 9))))
def test_old_and_new_workers_in_any_order_lose_nothing(turns):
    patches, notes = start(Shop()), {}
    old, new = Worker(patches, Shop), Worker(patches, NewShop)
    for number, (is_new, action, choice) in enumerate(turns):
        worker = new if is_new else old
        if action == "c":
            worker.stored = None
        shop = worker.load()
        queue, done = list(shop.queue), shop.done
        if action == "a" or not queue:
            queue.append(noted(number) if is_new else Order(number))
            notes[number] = f"note {number}" if is_new else ""
        elif action == "e":
            queue[choice % len(queue)] = evolve(queue[choice % len(queue)], status=str(number))
        elif action == "p":
            queue = [evolve(order, status="paid") for order in queue[choice % 2 :]]
        elif action == "m":
            done = done.extended([evolve(queue.pop(choice % len(queue)), status="done")])
        else:
            queue.reverse()
        worker.change(queue=tuple(queue), done=done)
        seen = Worker(patches, NewShop).load()
        assert [(o.id, o.status, o.note) for o in (*seen.queue, *seen.done)] == [
            (o.id, o.status, notes[o.id]) for o in (*queue, *done)
        ]
    assert new.load() == Worker(patches, NewShop).load()


def test_a_new_field_is_stored_by_the_next_save_and_nothing_else_is():
    new = Worker(start(Shop(Order(1))), NewShop)
    assert new.change() == {"current": {"note": ["=", ""]}, "tier": ["=", "free"]}
    assert new.change() is None


@frozen
class Before:
    lang: str = "en"
    active: int = 1
    lines: tuple[str, ...] = ()


@frozen
class After:
    language: str = "en"
    active: bool = True
    lines: tuple[str, ...] = ()


def convert(data):
    if "lang" in data:
        data["language"] = data.pop("lang")
    data["active"] = bool(data["active"])
    return data


def test_an_unknown_field_beside_a_missing_one_is_taken_for_a_rename():
    with pytest.raises(CodecError, match=r"After: .*stored lang.*lacks language.*migrate"):
        Worker(start(Before("hi")), After).load()
    nested = ["=", {"queue": [{"id": 1, "state": "paid"}]}]
    with pytest.raises(CodecError, match=r"Shop\.queue\[0\]: .*rename"):
        Codec(Shop).read(nested)


def test_a_worker_that_is_already_running_notices_a_rename():
    patches = start(Before("hi"))
    old = Worker(patches, Before)
    old.load()
    Worker(patches, After, convert).change()
    with pytest.raises(CodecError, match="rename"):
        old.load()


def test_migrate_converts_every_load_and_the_next_save_stores_its_work():
    patches, calls = start(Before("hi", lines=("kept",))), []
    new = Worker(patches, After, lambda data: calls.append(1) or convert(data))
    assert new.load() == After("hi", lines=("kept",))
    assert len(patches) == 1
    assert b"kept" not in dumps(new.change(lines=("kept", "new")))
    assert replay(patches) == {"language": "hi", "active": True, "lines": ["kept", "new"]}
    Worker(patches, After).change(language="fr")
    assert new.load().language == "fr"
    assert len(calls) == 2


def test_migrate_can_change_a_value_to_an_equal_one_of_another_type():
    data = {"language": "en", "active": 1, "lines": []}
    assert Codec(After, convert).read(["=", data]).value.active is True


@pytest.mark.parametrize(
    ("migrate", "message"),
    [
        (lambda data: data["gone"], "raised KeyError"),
        (lambda data: None, "returned None"),
        (lambda data: data | {"when": object()}, "must return JSON"),
        (lambda data: data | {"lang": 5}, r"Before\.lang: expected str"),
    ],
)
def test_a_faulty_migrate_is_named(migrate, message):
    with pytest.raises(CodecError, match=message):
        Worker(start(Before()), Before, migrate).load()


def test_an_optional_key_that_is_absent_is_not_a_rename():
    codec = Codec(TypedDict("Options", {"size": int}, total=False))
    assert codec.read(["=", {"colour": "red"}]).value == {}


def test_a_converter_that_was_added_later_does_not_garble_the_next_patch():
    @frozen
    class Sorted(Before):
        lines: tuple[str, ...] = attrs.field(default=(), converter=lambda v: tuple(sorted(v)))

    patches = start(Before(lines=("c", "a", "b")))
    Worker(patches, Sorted).change(lines=("b", "c"))
    assert replay(patches)["lines"] == ["b", "c"]
