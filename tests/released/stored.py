"""Reading the fixtures, and what it means for a stored conversation to open whole."""

import gzip
import json
import re
from pathlib import Path

from loom.message import ApproximateCounter, count_tokens, validate
from tests.released.programs import BUDGET


def read_bytes(name):
    return gzip.decompress((Path(__file__).with_name("data") / f"{name}.gz").read_bytes())


def read_json(name):
    return json.loads(read_bytes(f"{name}.json"))


def text_of(messages):
    return "\n".join(message.text for message in messages)


def assert_sendable(window):
    validate(window)
    assert count_tokens(window, ApproximateCounter()) <= BUDGET


def assert_keeps(conversation, expected):
    """The log, references, facts and pins are as the release described them."""
    log = [[message.role, message.text] for message in conversation.messages]
    assert log[: len(expected["log"])] == expected["log"]
    for number, message in zip(expected["numbers"], conversation.messages, strict=False):
        assert conversation.recall(f"m{number}")[0] == message
    for number in set(range(expected["numbers"][-1])) - set(expected["numbers"]):
        assert not conversation.recall(f"m{number}")
    assert dict(conversation.facts) == expected["facts"]
    assert [pin.text for pin in conversation.pins] == expected["pins"]


def assert_shows(window, expected):
    """The window is valid, within budget, and holds the pins, facts and summary."""
    assert_sendable(window)
    text = text_of(window)
    for part in (*expected["pins"], *expected["facts"].values(), expected["summary"] or ""):
        assert part in text


def assert_opens_whole(conversation, expected):
    assert len(conversation.messages) == len(expected["log"])
    assert_keeps(conversation, expected)
    assert_shows(conversation.window, expected)
    # A forgotten conversation's digest is the only record of what it quotes.
    digest = (expected["forgotten_digest"] or "").splitlines()
    for quotation in (line for line in digest if re.search(r"\bm\d+\b", line)):
        assert quotation in text_of(conversation.window)
