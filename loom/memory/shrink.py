"""Choosing what a digest keeps when it cannot keep everything.

Each piece that could be shown (a call, an excerpt of its result, all of it, a lone identifier)
has a worth, which falls with age, and a cost. Pieces are taken in order of worth per token. What
the user said, the calls that changed things, short values and the latest answers go first.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Set
from enum import IntEnum
from functools import lru_cache
from typing import TypeAlias

from attrs import evolve

from loom.memory.digest import Digest, Mention, Remark
from loom.memory.excerpt import excerpt, find_terms, one_line, opening
from loom.memory.ledger import Line, reference
from loom.message.estimate import estimate_tokens

# The worth of each kind of piece while it is new, where an identifier seen once is about 1.
_HEAD, _EXCERPT, _WHOLE = 2.0, 5.0, 5.0
_USER, _ASIDE = 4.0, 0.2  # factors for what the user said, and for other remarks
_AGE_SCALE = 20  # messages
_SHORT_RESULT = 80  # characters; a result this short stays as long as its call
_SHORT_VALUE = 128  # characters of a call and its result together
_OPENING = 100
_SHORT_REMARK = 240
_OPENING_REMARKS = 3
_IDENTIFIER, _FIGURE = re.compile(r"[A-Za-z]-?\d|\d{4}|\w[/@_]\w"), re.compile(r"\d")
_SERVED_FIRST = 800  # tokens that each favoured kind may take even of a small digest
_NEWEST_SHARE = 0.2  # for excerpts of the newest results, ahead of any older identifier
_LINE_TOKENS = 4  # the reference, the speaker or the marks, and the line break


class _Entry:
    """A remark or a ledger line.

    Attributes:
        head: The least that is shown of it while it stays.
        is_short: Whether its head is all of it.
    """

    __slots__ = ("_words", "cost", "excerpt", "head", "is_short", "source", "text")

    def __init__(self, source: Remark | Line) -> None:
        self.source = source
        if isinstance(source, Remark):
            self.text = text = one_line(source.text)
            self.head = opening(text, _SHORT_REMARK if source.speaker == "user" else _OPENING)
            self.is_short = self.head == text
        else:
            self.text = text = one_line(source.result or "")
            self.is_short = len(text) <= _SHORT_RESULT and not text.startswith("…")
            self.head = f"{source.call} {text}" if self.is_short else source.call
        self.cost = _LINE_TOKENS + _cost(self.head)
        self.excerpt = ""
        if isinstance(source, Line) and not (self.is_short or text.startswith("…")):
            self.excerpt = excerpt(source.result or "")
        self._words: dict[int, list[str]] = {}

    def words(self, level: "_Level") -> list[str]:
        """The terms that it shows at a level of detail."""
        if level not in self._words:
            text = f"{self.head} {('', self.excerpt, self.text)[level]}"
            self._words[level] = [term.text for term in find_terms(text)]
        return self._words[level]

    @property
    def is_value(self) -> bool:
        """Whether this is a short call with a short result: a whole fact in a few tokens."""
        return self.is_short and bool(self.text) and len(self.head) <= _SHORT_VALUE


def _cost(text: str) -> int:
    """A guess at the tokens of `text`. The caller's counter has the last word."""
    return _remembered_cost(text) if len(text) <= _SHORT_REMARK else len(text) // 3


_remembered_cost = lru_cache(maxsize=4096)(estimate_tokens)


class _Level(IntEnum):
    HEAD = 0
    EXCERPT = 1
    WHOLE = 2


_Piece: TypeAlias = tuple[float, int, _Entry | str, _Level]
"""Worth per token, cost, and what it shows: an entry at a level of detail, or an identifier."""


class _Choice:
    """The pieces taken so far, within a number of tokens."""

    def __init__(self, tokens: int, visible: Set[str]) -> None:
        self.room = tokens
        self.entries: dict[_Entry, tuple[_Level, int]] = {}
        self.loose: dict[str, int] = {}
        self.shown = set(visible)
        self.complete = True

    def take(self, cost: int, what: _Entry | str, level: _Level) -> None:
        if isinstance(what, str):
            if what not in self.shown and self._pay(cost):
                self.loose[what] = cost
            return
        had, paid = self.entries.get(what, (-1, 0))
        if level > had and self._pay(cost - paid):
            self.entries[what] = level, cost
            words = what.words(level)
            self.shown.update(words)
            self.room += sum([self.loose.pop(word) for word in words if word in self.loose])

    def _pay(self, cost: int) -> bool:
        if cost > self.room:
            self.complete = False
            return False
        self.room -= cost
        return True

    def render(self, entry: _Entry) -> Remark | Line:
        """The entry as chosen. It takes the loose identifiers that are its own."""
        source, level = entry.source, self.entries[entry][0]
        text = entry.text
        if level < _Level.WHOLE and not entry.is_short:
            text = entry.excerpt if level else entry.head if isinstance(source, Remark) else ""
            if own := [word for word in entry.words(_Level.WHOLE) if self.loose.pop(word, 0)]:
                text = " ".join([text.removesuffix(" …"), "…", *own]).lstrip()
        if isinstance(source, Remark):
            return source if source.text == text else Remark(source.number, source.speaker, text)
        if source.result in (None, text):
            return source
        return evolve(source, result=text if text or entry.is_short else None)


class Shrinker:
    """Shrinks one digest to any size. `visible` is the identifiers that the window shows anyway."""

    def __init__(self, digest: Digest, now: int, tokens: int, visible: Set[str]) -> None:
        self.digest, self.now, self.visible = digest, now, visible
        most = max(tokens // _LINE_TOKENS, 100)
        said = [_Entry(remark) for remark in digest.remarks if remark.speaker == "user"]
        asides = [_Entry(remark) for remark in digest.remarks if remark.speaker != "user"][-most:]
        reads = [_Entry(line) for line in digest.lines if line.read_only][-most:]
        changes = [_Entry(line) for line in digest.lines if not line.read_only][-most:]
        # The first remarks usually state the task, and one with an identifier states a fact.
        later = sorted(said[: _OPENING_REMARKS - 1 : -1], key=_vagueness)
        self.said = [*said[:_OPENING_REMARKS], *later][:most]
        # Unless some tool is known to be read-only, the changes cannot be told from the rest.
        self.changes = changes[::-1] if reads else []
        self.answers = [e for e in asides[::-1] if getattr(e.source, "speaker", "") == "assistant"]
        lines = sorted([*reads, *changes], key=lambda entry: -entry.source.number)
        # A run of small lookups needs their values. Elsewhere they compete like the rest.
        values = [entry for entry in lines if entry.is_value]
        self.values = values if 2 * len(values) > len(lines) else []
        self.newest = [entry for entry in lines if entry.excerpt]
        pieces = [*self._identifiers()]
        for entries, worth in ((self.said, _USER), (changes, 1), (reads, 1), (asides, _ASIDE)):
            for entry in entries:
                pieces += self._pieces(entry, worth, tokens)
        self.pieces = sorted(pieces, key=lambda piece: -piece[0])

    @property
    def values_cost(self) -> int:
        return sum(entry.cost for entry in self.values)

    def shrink(self, tokens: int, cost: Callable[[Digest], int]) -> Digest:
        """The fullest digest found whose `cost` is at most `tokens`, or else an empty one."""
        # A counter of messages would let the text grow without end.
        most = max(3 * tokens, 2000)
        size, best, best_cost = tokens, None, -1
        for attempt in range(12):
            candidate, complete = self._within(size)
            price = cost(candidate)
            if best_cost < price <= tokens:
                best, best_cost = candidate, price
            if best and (complete or best_cost > 0.88 * tokens or size >= most or attempt >= 2):
                return best
            size = min(most, int(size * tokens / max(price, 1) * (0.98 - 0.03 * attempt**2)))
        return self._within(0)[0]

    def _within(self, tokens: int) -> tuple[Digest, bool]:
        """The digest in about `tokens` estimated tokens, and whether more would add nothing."""
        digest = self.digest
        summary = digest.summary and digest.summary.within(tokens * 9 // 10)
        choice = _Choice(
            tokens - estimate_tokens(summary.render() if summary else ""), self.visible
        )
        for entries, share, least in (
            (self.said, 0.3, _SERVED_FIRST),
            (self.changes, 0.3, _SERVED_FIRST),
            (self.values, 0.85, 0),
            (self.answers, 0.08, 0),
        ):
            floor = choice.room - max(choice.room * share, min(choice.room * 0.7, least))
            for entry in entries:
                if choice.room - entry.cost >= floor:
                    choice.take(entry.cost, entry, _Level.HEAD)
        floor = choice.room * (1 - _NEWEST_SHARE)
        for entry in self.newest:
            if choice.room - (cost := entry.cost + _cost(entry.excerpt)) < floor:
                break
            choice.take(cost, entry, _Level.EXCERPT)
        for _, cost, what, level in self.pieces:
            choice.take(cost, what, level)
        chosen = choice.shown | choice.loose.keys()
        kept = [choice.render(e) for e in sorted(choice.entries, key=lambda e: e.source.number)]
        shrunk = Digest(
            remarks=tuple(entry for entry in kept if isinstance(entry, Remark)),
            lines=tuple(entry for entry in kept if isinstance(entry, Line)),
            mentions=tuple(mention for mention in digest.mentions if mention[0] in chosen),
            loose=_by_source(m for m in digest.mentions if m[0] in choice.loose),
            summary=summary,
            last_change=digest.last_change,
            left_out=digest.left_out + len(digest.remarks) + len(digest.lines) - len(kept),
        )
        return shrunk, choice.complete and summary == digest.summary

    def _identifiers(self) -> Iterator[_Piece]:
        for text, number, weight in self.digest.mentions:
            cost = _cost(text)
            # An identifier ages more slowly than the entry that it came in.
            worth = (weight / self._age(number)) ** 0.7
            yield worth / cost, cost, text, _Level.HEAD

    def _age(self, number: int) -> float:
        return 1 + max(self.now - number, 0) / _AGE_SCALE

    def _pieces(self, entry: _Entry, worth: float, tokens: int) -> Iterator[_Piece]:
        worth /= self._age(entry.source.number)
        yield worth * _HEAD / entry.cost, entry.cost, entry, _Level.HEAD
        if entry.is_short:
            return
        # Long results are rarely worth their price, and none may take most of the digest.
        if len(entry.text) < 2 * tokens:
            cost = entry.cost + _cost(entry.text)
            yield worth * _WHOLE / cost, cost, entry, _Level.WHOLE
        if entry.excerpt and len(entry.excerpt) < len(entry.text):
            cost = entry.cost + _cost(entry.excerpt)
            yield worth * _EXCERPT / cost, cost, entry, _Level.EXCERPT


def _vagueness(entry: _Entry) -> int:
    return 0 if _IDENTIFIER.search(entry.head) else 1 if _FIGURE.search(entry.head) else 2


def _by_source(mentions: Iterable[Mention]) -> str:
    """The identifiers, after references to the messages that held them."""
    groups: dict[int, list[str]] = {}
    for text, number, _ in mentions:
        groups.setdefault(number, []).append(text)
    return " ".join(f"({reference(at)}) {' '.join(groups[at])}" for at in sorted(groups))
