"""The pieces that a digest is made of, and a choice among them."""

import re
from collections.abc import Set
from enum import IntEnum
from functools import lru_cache

from attrs import evolve

from loom.memory.digest import Remark
from loom.memory.excerpt import both_ends, excerpt, one_line, opening
from loom.memory.ledger import Line
from loom.memory.terms import find_terms
from loom.message.estimate import estimate_tokens

LINE_TOKENS = 4  # the reference, the speaker or the marks, and the line break
_CHEAP = b"abcdefghijklmnopqrstuvwxyz "
_SHORT_RESULT = 80  # characters; a result this short stays as long as its call
_SHORT_VALUE = 128  # characters of a call and its result together
_SHORT_ASIDE, _SHORT_REMARK = 100, 240
# OpenAI's formats have no flag for an error, so the result's own first words must tell.
_FAILURE = re.compile(r".{0,24}?(error|fail|exception|denied|invalid|cannot|not )", re.IGNORECASE)


class Level(IntEnum):
    HEAD = 0
    EXCERPT = 1
    WHOLE = 2


def guess_cost(text: str) -> int:
    """About the tokens of `text`, ten times faster than a counter, which has the last word."""
    data = text.encode("utf-8", "surrogatepass")
    return 1 + (2 * len(data) + 4 * len(data.translate(None, _CHEAP))) // 9


identifier_cost = lru_cache(maxsize=4096)(estimate_tokens)


class Entry:
    """A remark or a ledger line.

    Attributes:
        least: What is shown of its text for as long as it stays.
        head: The same, after a line's call.
    """

    __slots__ = ("_excerpt", "_words", "cost", "has_excerpt", "head", "least", "source", "text")

    def __init__(self, source: Remark | Line) -> None:
        self.source, self.has_excerpt, self._excerpt = source, False, ""
        self._words: dict[int, list[str]] = {}
        if isinstance(source, Remark):
            self.text = text = one_line(source.text)
            least = (
                both_ends(text, _SHORT_REMARK) if source.directs else opening(text, _SHORT_ASIDE)
            )
            self.least = self.head = least
        else:
            self.text = self.least = text = one_line(source.result)
            if text.startswith("…"):
                self.least = "…"
            elif len(text) > _SHORT_RESULT:
                # A call with no result shown would read as done.
                failed = source.is_error or _FAILURE.match(text)
                self.least = opening(text, _SHORT_RESULT - 2) if failed else "…"
                self.has_excerpt = True
            self.head = f"{source.call} {self.least}"
        self.cost = LINE_TOKENS + guess_cost(self.head)

    @property
    def is_value(self) -> bool:
        """Whether this is a short call with a short result: a whole fact in a few tokens."""
        return (
            self.least == self.text
            and self.text not in ("", "…")
            and len(self.head) <= _SHORT_VALUE
        )

    def at(self, level: Level) -> str:
        if level is Level.EXCERPT and self.has_excerpt and isinstance(self.source, Line):
            self._excerpt = self._excerpt or excerpt(self.source.result)
            return self._excerpt
        return self.text if level is Level.WHOLE else self.least

    def cost_at(self, level: Level) -> int:
        text = self.at(level)
        if text == self.least:
            return self.cost
        return self.cost + max(guess_cost(text) - guess_cost(self.least), 1)

    def words(self, level: Level) -> list[str]:
        """The terms that it shows at a level of detail."""
        if level not in self._words:
            text = f"{self.head} {self.at(level)}" if level else self.head
            self._words[level] = [term.text for term in find_terms(text)]
        return self._words[level]


class Choice:
    """The pieces taken so far, within a number of tokens. `visible` terms need no showing."""

    def __init__(self, tokens: int, visible: Set[str]) -> None:
        self.room = tokens
        self.entries: dict[Entry, tuple[Level, int]] = {}
        self.loose: dict[str, int] = {}
        self.shown = set(visible)
        self.complete = True

    def take(self, what: Entry | str, level: Level, floor: float = 0) -> None:
        """Take an entry or a lone identifier, if that leaves at least `floor` tokens."""
        if isinstance(what, str):
            if what not in self.shown and self._pay(cost := identifier_cost(what), floor):
                self.loose[what] = cost
            return
        had, paid = self.entries.get(what, (-1, 0))
        if level > had and self._pay((cost := what.cost_at(level)) - paid, floor):
            self.entries[what] = level, cost
            words = what.words(level)
            self.shown.update(words)
            self.room += sum([self.loose.pop(word) for word in words if word in self.loose])

    def render(self, entry: Entry) -> Remark | Line:
        """The entry as chosen. It takes the loose identifiers that are its own."""
        source, text = entry.source, entry.at(self.entries[entry][0])
        if text != entry.text:
            own = [word for word in entry.words(Level.WHOLE) if self.loose.pop(word, 0)]
            text = " ".join([text if text.endswith("…") else f"{text} …", *own]) if own else text
        if isinstance(source, Remark):
            return source if source.text == text else evolve(source, text=text)
        return source if source.result == text else evolve(source, result=text)

    def _pay(self, cost: int, floor: float) -> bool:
        if self.room - cost < floor:
            self.complete &= floor > 0
            return False
        self.room -= cost
        return True
