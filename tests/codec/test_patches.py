import json
from collections.abc import Sequence

import attrs
from hypothesis import given, settings
from hypothesis import strategies as st

from loom.codec import Json, Log, decode, dumps, encode
from loom.codec.copying import detached
from loom.codec.diffing import diff
from loom.codec.hints import shape_of
from loom.codec.patching import patch_data, patch_value
from loom.message import Message, User


@attrs.frozen
class Note:
    text: str = ""
    tags: list[str] = attrs.Factory(list)


@attrs.frozen
class Sample:
    data: Json = None
    numbers: tuple[float | bool, ...] = ()
    log: Log[int] = attrs.Factory(Log)
    either: Sequence[int] = ()
    notes: dict[int, Note] = attrs.Factory(dict)
    choice: Note | str | None = None
    seen: frozenset[int] = frozenset()
    message: Message | None = None


small = st.integers(0, 3)
numbers = st.sampled_from([0, 0.0, -0.0, False, 1, 1.0, True])
lines = st.lists(st.sampled_from(["a", "\n", "b" * 40 + "\n", "\ud800" * 40 + "\r\n", "\udc00"]))
texts = st.sampled_from(["", "a", "a" * 70, "a" * 70 + "b"]) | lines.map("".join)
keys = st.sampled_from(["a", "b", "$tuple", "$dict"])
notes = st.builds(Note, texts, st.lists(texts, max_size=2))
FIELDS = {
    "data": st.recursive(
        numbers | texts | st.none(),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(keys, inner),
        max_leaves=6,
    ),
    "numbers": st.lists(numbers, max_size=6).map(tuple),
    "log": st.lists(small, max_size=5).map(Log),
    "either": st.lists(small, max_size=3) | st.lists(small, max_size=3).map(tuple),
    "notes": st.dictionaries(small, notes),
    "choice": notes | texts | st.none(),
    "seen": st.frozensets(small),
    "message": st.none()
    | st.builds(
        User, texts, pinned=st.booleans(), metadata=st.none() | st.dictionaries(keys, small)
    ),
}
SHAPE = shape_of(Sample)


@settings(max_examples=200)
@given(st.lists(st.fixed_dictionaries(FIELDS), min_size=2, max_size=4))
def test_patches_lead_to_exactly_the_new_value(versions):
    old = patched = Sample()
    data = encode(old, Sample)
    for fields in versions:
        new = Sample(**fields)
        if patch := diff(old, new, SHAPE):
            data = patch_data(data, json.loads(dumps(patch)))
            patched = patch_value(patched, json.loads(dumps(patch)), SHAPE)
        expected = dumps(encode(new, Sample))
        assert dumps(encode(decode(data, Sample), Sample)) == expected
        assert dumps(encode(patched, Sample)) == expected
        old = detached(new, SHAPE)
        assert diff(old, new, SHAPE) is None


def test_items_that_stay_are_not_written_again():
    old = tuple(User(f"message {index}") for index in range(50))
    rebuilt = [User(message.text) for message in old]
    for new in (old[1:], (old[0], User("summary"), *old[30:]), old[::-1], tuple(rebuilt[5:])):
        patch = dumps(diff(old, (*new, User("new")), shape_of(tuple[Message, ...])))
        assert b"message" not in patch
        assert patch.count(b"new") == 1


def test_lines_that_stay_in_a_text_are_not_written_again():
    old = "".join(f"m{index} user: message\n" for index in range(50))
    new = "Heading\n" + old.replace("m7 user: message\n", "") + "more"
    patch = diff(old, new, shape_of(str))
    assert b"message" not in dumps(patch)
    assert patch_data(old, patch) == patch_value(old, patch, shape_of(str)) == new


def test_a_change_made_in_place_is_seen():
    value = Sample(data={"a": [{"b": 1}]}, notes={1: Note()})
    before = detached(value, SHAPE)
    value.data["a"][0]["b"] = True
    value.notes[1].tags.append("x")
    assert diff(before, value, SHAPE) == {
        "data": {"a": ["~", {"+": [{"b": True}]}]},
        "notes": {"1": {"tags": ["+", ["x"]]}},
    }
