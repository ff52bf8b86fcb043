"""Choosing what a digest keeps when it cannot keep everything.

Each piece that could be shown (a call, an excerpt of its result, all of it, a lone identifier)
has a worth, which falls with age, and a cost. Pieces are taken in order of worth per token, after a
few favoured kinds have each had a share.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from math import sqrt
from typing import TypeAlias

from loom.memory.digest import Digest, Mention, Remark
from loom.memory.ledger import Line, reference
from loom.memory.pieces import LINE_TOKENS, Choice, Entry, Level, guess_cost, identifier_cost
from loom.memory.terms import shape
from loom.message.estimate import estimate_tokens

# The worth of each piece while it is new.
_LONE = 2.5  # an identifier that was seen once
_WORTH = {Level.HEAD: 2.0, Level.EXCERPT: 5.0, Level.WHOLE: 5.0}
_USER, _ASIDE = 4.0, 0.2  # factors for what the user said, and for other remarks
_AGE_SCALE = 20  # messages
_EXCERPT_TOKENS = 90
_OPENING_REMARKS = 3
_SERVED_FIRST = 800  # tokens that the user's words, and changes, may take even of a small digest
_IDENTIFIER, _FIGURE = re.compile(r"[A-Za-z]-?\d|\d{4}|\w[/@_]\w"), re.compile(r"\d")

_Piece: TypeAlias = tuple[float, Entry | str, Level]
"""Worth per token, then an entry at a level of detail or a lone identifier."""


class Shrinker:
    """Shrinks one digest to any size. `visible` is the identifiers that the window shows anyway.

    `unguessable` is the tokens of the short values and the codes that calls are likely to need.
    """

    def __init__(self, digest: Digest, now: int, tokens: int, visible: Set[str]) -> None:
        self.digest, self.now, self.visible = digest, now, visible
        most = max(tokens // LINE_TOKENS, 100)
        said = [Entry(remark) for remark in digest.remarks if remark.directs]
        asides = _newest([remark for remark in digest.remarks if not remark.directs], most)
        reads = _newest([line for line in digest.lines if line.read_only], most)
        changes = _newest([line for line in digest.lines if not line.read_only], most)
        lines = sorted([*reads, *changes], key=lambda entry: -entry.source.number)

        # The first remarks usually state the task, and one with an identifier states a fact.
        later = sorted(said[: _OPENING_REMARKS - 1 : -1], key=_vagueness)
        said = [*said[:_OPENING_REMARKS], *later][:most]
        # A run of small lookups needs their values. Elsewhere they compete like the rest.
        values = [entry for entry in lines if entry.is_value]
        values = values if 2 * len(values) > len(lines) else []
        # Calls that have quoted identifiers of some shape will want others of that shape.
        quoted = Counter(shape(text) for text, _, _, used in digest.mentions if used)
        self.demand = {kind: uses / (quoted.total() + 1) for kind, uses in quoted.items()}
        codes = {kind for kind, share in self.demand.items() if kind.numbered and share > 0.25}
        self.unguessable = sum(entry.cost for entry in values) + sum(
            identifier_cost(text) for text, *_ in digest.mentions if shape(text) in codes
        )
        answers = [e for e in asides if getattr(e.source, "speaker", None) == "assistant"]
        # Each with its levels, its share of what is left, and the tokens that it may take anyway.
        self.favoured = [
            (said, (Level.HEAD, Level.WHOLE), 0.3, _SERVED_FIRST),
            # Unless some tool is known to be read-only, changes cannot be told from the rest.
            (changes if reads else [], (Level.HEAD, Level.EXCERPT), 0.3, _SERVED_FIRST),
            (values, (Level.HEAD,), 0.85, 0),
            (answers, (Level.HEAD,), 0.08, 0),
            ([entry for entry in lines if entry.has_excerpt][:8], (Level.EXCERPT,), 0.2, 0),
        ]
        pieces = [*self._identifiers()]
        for entries, worth in ((said, _USER), (lines, 1), (asides, _ASIDE)):
            for entry in entries:
                pieces += self._pieces(entry, worth, tokens)
        self.pieces = sorted(pieces, key=lambda piece: -piece[0])

    def shrink(self, tokens: int, cost: Callable[[Digest], int]) -> Digest:
        """The fullest digest found whose `cost` is at most `tokens`, or else an empty one."""
        # A tiny allowance may be in messages, where any text costs the same and needs a bound.
        most = max(3 * tokens, 1000)
        size, best, best_cost = tokens if tokens > 50 else most, None, -1
        for attempt in range(12):
            candidate, complete = self._within(size)
            price = cost(candidate)
            if best_cost < price <= tokens:
                best, best_cost = candidate, price
            if best and (complete or best_cost > 0.9 * tokens or size >= most or attempt >= 2):
                return best
            size = min(most, int(size * tokens / max(price, 1) * (0.98 - 0.03 * attempt**2)))
        return self._within(0)[0]

    def _within(self, tokens: int) -> tuple[Digest, bool]:
        """The digest in about `tokens` estimated tokens, and whether more would add nothing."""
        digest = self.digest
        summary = digest.summary and digest.summary.within(tokens * 9 // 10)
        choice = Choice(tokens - estimate_tokens(summary.render() if summary else ""), self.visible)
        for entries, levels, share, least in self.favoured:
            floor = max(choice.room - max(choice.room * share, min(choice.room * 0.7, least)), 1)
            for level in levels:
                for entry in entries:
                    choice.take(entry, level, floor)
        for _, what, level in self.pieces:
            if choice.room < 4 * LINE_TOKENS:
                choice.complete = False
                break
            choice.take(what, level)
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
        for text, number, weight, _ in self.digest.mentions:
            worth = _LONE * sqrt(weight) * (1 + 3 * self.demand.get(shape(text), 0))
            yield worth / self._age(number) / identifier_cost(text), text, Level.HEAD

    def _pieces(self, entry: Entry, worth: float, tokens: int) -> Iterator[_Piece]:
        worth /= self._age(entry.source.number)
        yield worth * _WORTH[Level.HEAD] / entry.cost, entry, Level.HEAD
        if entry.least == entry.text:
            return
        whole = guess_cost(entry.text[:10_000]) * (1 + len(entry.text) // 10_000)
        if entry.has_excerpt:
            # Its size is guessed, since most excerpts are never made.
            cost = entry.cost + min(whole * 2 // 3, _EXCERPT_TOKENS)
            yield worth * _WORTH[Level.EXCERPT] / cost, entry, Level.EXCERPT
        if 2 * whole < tokens:  # No one result may take most of the digest.
            yield worth * _WORTH[Level.WHOLE] / (entry.cost + whole), entry, Level.WHOLE

    def _age(self, number: int) -> float:
        return 1 + max(self.now - number, 0) / _AGE_SCALE


def _newest(sources: Sequence[Remark | Line], most: int) -> list[Entry]:
    return [Entry(source) for source in sources[: -most - 1 : -1]]


def _vagueness(entry: Entry) -> int:
    return 0 if _IDENTIFIER.search(entry.head) else 1 if _FIGURE.search(entry.head) else 2


def _by_source(mentions: Iterable[Mention]) -> str:
    """The identifiers, after references to the messages that held them."""
    groups: dict[int, list[str]] = {}
    for text, number, _, _ in mentions:
        groups.setdefault(number, []).append(text)
    return " ".join(f"({reference(at)}) {' '.join(groups[at])}" for at in sorted(groups))
