import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loom.message import ApproximateCounter, Assistant, ToolCall, ToolResult
from loom.message.clip import clip, full_text

COUNTER = ApproximateCounter()
MARK = re.compile(r"\n?\[… \d+ characters clipped …\]\n?")


def kept(text, tokens, **options):
    """The text before the mark and the text after it."""
    clipped = clip(ToolResult(text, "c"), tokens, COUNTER, **options)
    assert tokens / 2 < COUNTER(clipped) <= tokens
    return MARK.split(clipped.text)


@pytest.mark.parametrize("tokens", [150, 333, 1000])
@pytest.mark.parametrize(
    "unit",
    [
        "Never delete row {}. ",
        'She asked "is {} safe?" ',
        "切勿删除第{}行。",
        "पंक्ति {} कभी न हटाएँ। ",
        "row {}: ok. took 3 ms\n",
        "word{} ",
    ],
)
def test_a_cut_falls_between_lines_sentences_or_else_words(unit, tokens):
    units = [unit.format(n) for n in range(2000)]
    start, end = kept("".join(units), tokens)
    assert start in {"".join(units[:n]).rstrip() for n in range(1, 999)}
    assert end in {"".join(units[-n:]) for n in range(1, 999)}


def test_a_distant_line_end_does_not_waste_the_room():
    start, end = kept("Result:\n" + "0123456789" * 5000 + "\nDone", 500)
    assert len(start) > 500 and len(end) > 100


@pytest.mark.parametrize(("keep", "empty"), [("start", 1), ("end", 0)])
def test_one_side_can_be_kept(keep, empty):
    sides = kept("It rained. " * 1000, 100, keep=keep)
    assert not sides[empty] and sides[1 - empty].startswith("It rained.")


@given(st.text("ab .\n。", max_size=600), st.integers(1, 200), st.booleans())
def test_a_clipped_message_fits_and_only_quotes_its_two_ends(text, tokens, split):
    clipped = clip(ToolResult(text, "c"), tokens, COUNTER, splitter=str.split if split else None)
    if clipped is not None:
        assert COUNTER(clipped) <= tokens
        if MARK.search(clipped.text):
            start, end = MARK.split(clipped.text)
            assert text.startswith(start) and text.endswith(end)
        else:
            assert clipped.text in (text, "[clipped]")


@pytest.mark.parametrize("splitter", [None, str.split, lambda text: text.upper().split()])
@pytest.mark.parametrize(
    "make",
    [lambda text: ToolResult(text, "c"), lambda text: Assistant([ToolCall("c", "f", {"a": text})])],
)
def test_a_huge_text_is_counted_and_split_once(make, splitter):
    text, counted, splits = "some words. " * 100_000, [], []

    def counter(message):
        counted.append(len(full_text(message)))
        return counted[-1] // 4

    def split(text):
        splits.append(text)
        return splitter(text)

    assert counter(clip(make(text), 1000, counter, splitter=splitter and split)) <= 1000
    assert sum(counted) < 1.1 * len(text) and len(splits) <= 2
