from collections.abc import Sequence

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loom.codec import Codec, CodecError, Json, Log, apply_patch, decode, dumps, encode, loads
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
CODEC = Codec(Sample)


def patch_between(old, new, hint):
    codec = Codec(hint)
    return codec.write(new, codec.write(old, None)[1])[0]


def through_text(patch):
    return loads(dumps(patch))


@settings(max_examples=100)
@given(st.lists(st.fixed_dictionaries(FIELDS), min_size=2, max_size=4))
def test_patches_lead_to_exactly_the_new_value(versions):
    patch, written = CODEC.write(Sample(), None)
    data, read = apply_patch(None, through_text(patch)), CODEC.read(through_text(patch))
    for fields in versions:
        new = Sample(**fields)
        patch, written = CODEC.write(new, written)
        if patch:
            data = apply_patch(data, through_text(patch))
            read = CODEC.read(through_text(patch), read)
        expected = dumps(encode(new, Sample))
        assert dumps(encode(decode(data, Sample), Sample)) == expected
        assert dumps(encode(read.value, Sample)) == expected
        assert CODEC.write(new, written)[0] is None


def test_items_that_stay_are_not_written_again():
    old = tuple(User(f"message {index}") for index in range(50))
    rebuilt = [User(message.text) for message in old]
    for new in (old[1:], (old[0], User("summary"), *old[30:]), old[::-1], tuple(rebuilt[5:])):
        patch = dumps(patch_between(old, (*new, User("new")), tuple[Message, ...]))
        assert b"message" not in patch
        assert patch.count(b"new") == 1


def test_lines_that_stay_in_a_text_are_not_written_again():
    old = "".join(f"m{index} user: message\n" for index in range(50))
    new = "Heading\n" + old.replace("m7 user: message\n", "") + "more"
    patch, codec = patch_between(old, new, str), Codec(str)
    assert b"message" not in dumps(patch)
    assert apply_patch(old, patch) == codec.read(patch, codec.read(["=", old])).value == new


def test_a_change_made_in_place_is_seen():
    value = Sample(data={"a": [{"b": 1}]}, notes={1: Note()})
    _, before = CODEC.write(value, None)
    value.data["a"][0]["b"] = True
    value.notes[1].tags.append("x")
    assert CODEC.write(value, before)[0] == {
        "data": {"a": ["~", {"+": [{"b": True}]}]},
        "notes": {"1": {"tags": ["+", ["x"]]}},
    }


def test_reading_a_patch_decodes_only_what_it_holds():
    codec = Codec(Log[Message])
    before = codec.read(["=", encode(Log([User("one")]), Log[Message])])
    after = codec.read(["+", [encode(User("two"), Message)]], before)
    assert after.value == (User("one"), User("two"))
    assert after.value.grew_from(before.value)


@attrs.frozen
class Inner:
    history: Log[int]
    note: str = ""


def test_a_subgraphs_state_refers_to_what_it_took_from_the_outer_state():
    state, codec = Sample(log=Log(range(100))), Codec(Inner)
    _, outer = CODEC.write(state, None)
    now = Inner(state.log.extended([100]), "hi")
    patch, _ = codec.write(now, None, entered=Inner(state.log), outer=outer)
    assert patch == {"history": ["^", "log", ["+", [100]]], "note": ["=", "hi"]}
    assert codec.read(patch, outer=outer).value == now
    outer_data = encode(state, Sample)
    assert apply_patch(None, patch, outer_data) == encode(now, Inner)
    assert outer_data == encode(state, Sample)


def test_a_bad_value_in_a_change_is_named_by_its_path():
    with pytest.raises(CodecError, match=r"Sample\.notes\['1'\]\.tags\[1\]: expected str"):
        patch_between(Sample(), Sample(notes={1: Note("", ["a", 2])}), Sample)


@pytest.mark.parametrize(
    "patch",
    [[], ["?", 1], {"log": ["+", 1]}, {"notes": {"1": ["-"]}}, {"log": {"a": ["=", 1]}}],
    ids=str,
)
def test_a_damaged_patch_is_refused(patch):
    with pytest.raises(CodecError):
        CODEC.read(patch, CODEC.write(Sample(), None)[1])
