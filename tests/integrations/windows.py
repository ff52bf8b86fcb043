"""Checks on the windows that a host's model was sent."""

import itertools

from loom.message import ApproximateCounter, count_tokens, validate
from loom.message.clip import full_text
from tests.integrations.hosts import INSTRUCTIONS

BUDGET = 4000
TASK = "For account ACC-7731, read 50 pages."


def texts(window):
    return [full_text(message) for message in window]


def cuts(windows):
    """How often a window was not the start of the next."""
    pairs = itertools.pairwise(map(texts, windows))
    return sum(after[: len(before)] != before for before, after in pairs)


def assert_promises(windows, task, budget=BUDGET):
    assert windows
    for window in windows:
        validate(window)
        assert count_tokens(window, ApproximateCounter()) <= budget
        assert texts(window).count(INSTRUCTIONS) == texts(window).count(task) == 1
