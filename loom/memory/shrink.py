"""Choosing what a digest keeps when it cannot keep everything.

Each piece that could be shown (a call, a whole result, one term of it, an identifier on its own)
has a worth, which falls with age, and a cost. Pieces are taken in order of worth per token. What
the user said, the calls that changed things, short values and the latest answers go first.
"""

from collections.abc import Callable, Iterable, Iterator, Set
from functools import cached_property
from math import sqrt
from typing import TypeAlias

from attrs import evolve

from loom.memory.digest import Digest, Mention, Remark
from loom.memory.excerpt import Kind, Term, find_terms, join_terms, one_line, opening
from loom.memory.ledger import Line, reference
from loom.message.estimate import estimate_tokens

# The worth of each kind of piece while it is new, where an identifier seen once is about 1.
_HEAD, _WHOLE, _LEAD, _ERROR_LEAD, _TERMS = 2.0, 3.0, 1.0, 8.0, 0.5
_USER, _ASIDE = 4.0, 0.2  # factors for what the user said, and for other remarks
_AGE_SCALE = 20  # messages
_SHORT_RESULT = 40  # characters; a result this short stays as long as its call
_OPENING = 100
_SHORT_REMARK = 240
_SERVED_FIRST = 800  # tokens that each favoured kind may take even of a small digest
_LINE_TOKENS = 5  # the reference, the speaker or the marks, and the line break


class _Entry:
    """A remark or a ledger line, with what is known of its text."""

    def __init__(self, source: Remark | Line) -> None:
        self.source = source
        self._text = source.text if isinstance(source, Remark) else source.result or ""

    @cached_property
    def text(self) -> str:
        return one_line(self._text)

    @cached_property
    def terms(self) -> list[Term]:
        return find_terms(self.text)

    @cached_property
    def head(self) -> str:
        """The least that is shown of it while it stays."""
        source = self.source
        if isinstance(source, Remark):
            return opening(self.text, _SHORT_REMARK if source.speaker == "user" else _OPENING)
        return f"{source.call} {self.text}" if self.is_short else source.call

    @cached_property
    def is_short(self) -> bool:
        if isinstance(self.source, Remark):
            return self.head == self.text
        return len(self._text) <= _SHORT_RESULT

    @property
    def is_value(self) -> bool:
        """Whether this is a short call with a short result: a whole fact in a few tokens."""
        return self.is_short and bool(self._text) and len(self.head) <= _OPENING

    @cached_property
    def cost(self) -> int:
        return _LINE_TOKENS + estimate_tokens(self.head)

    @cached_property
    def lead(self) -> str:
        """The opening of a result in prose. Structured data and excerpts have only terms."""
        if self.text.startswith(("{", "[", "…")):
            return ""
        return opening(self.text, _OPENING).partition(" …")[0]


_Piece: TypeAlias = tuple[float, int, _Entry | None, str | Term]
"""Worth per token, cost, its entry, and what it is: "head", "lead", "whole" or a term."""


class _Choice:
    """The pieces taken so far, within a number of tokens."""

    def __init__(self, tokens: int, visible: Set[str]) -> None:
        self.room = tokens
        self.parts: dict[_Entry, dict[str | Term, int]] = {}
        self.loose: dict[str, int] = {}
        self.shown = set(visible)
        self.complete = True

    def take(self, cost: int, entry: _Entry | None, part: str | Term) -> bool:
        if entry is None:
            assert isinstance(part, Term)
            if part.text in self.shown:
                return True
            if self._pay(cost):
                self.loose[part.text] = cost
            return part.text in self.loose
        parts = self.parts.get(entry)
        if part == "head":
            if parts is None and self._pay(cost):
                self.parts[entry] = {}
                self._show(find_terms(entry.head))
            return entry in self.parts
        if parts is None or "whole" in parts:
            return False
        if not self._pay(cost - sum(parts.values()) if part == "whole" else cost):
            return False
        parts[part] = cost
        if isinstance(part, Term):
            self._show([part])
        else:
            self._show(entry.terms if part == "whole" else find_terms(entry.lead))
        return True

    def _pay(self, cost: int) -> bool:
        if cost > self.room:
            self.complete = False
            return False
        self.room -= cost
        return True

    def _show(self, terms: list[Term]) -> None:
        for term in terms:
            self.shown.add(term.text)
            self.room += self.loose.pop(term.text, 0)

    def render(self, entry: _Entry) -> Remark | Line:
        """The entry as chosen. It takes the loose identifiers that are its own."""
        source, parts = entry.source, self.parts[entry]
        text: str | None = entry.text
        if "whole" not in parts and not entry.is_short:
            lead = (
                entry.head if isinstance(source, Remark) else entry.lead if "lead" in parts else ""
            )
            terms = [
                term if term in parts else term._replace(field="")
                for term in entry.terms
                if (term in parts or self.loose.pop(term.text, 0)) and term.text not in lead
            ]
            text = (
                f"{lead.removesuffix(' …')} … {join_terms(terms)}".strip()
                if lead or terms
                else None
            )
        if isinstance(source, Remark):
            return Remark(source.number, source.speaker, text or "")
        return evolve(source, result=None if source.result is None else text)


class Shrinker:
    """Shrinks one digest to any size. `visible` is the identifiers that the window shows anyway."""

    def __init__(self, digest: Digest, now: int, tokens: int, visible: Set[str]) -> None:
        self.digest, self.now, self.visible = digest, now, visible
        most = max(tokens // _LINE_TOKENS, 100)
        said = [_Entry(remark) for remark in digest.remarks if remark.speaker == "user"]
        asides = [_Entry(remark) for remark in digest.remarks if remark.speaker != "user"][-most:]
        reads = [_Entry(line) for line in digest.lines if line.read_only][-most:]
        changes = [_Entry(line) for line in digest.lines if not line.read_only][-most:]
        # The first request usually states the task, and one with an identifier states a fact.
        later = sorted(said[:0:-1], key=lambda entry: not _states_a_fact(entry))
        self.said = [*said[:1], *later][:most]
        # Unless some tool is known to be read-only, the changes cannot be told from the rest.
        self.changes = changes[::-1] if reads else []
        self.answers = [e for e in asides[::-1] if getattr(e.source, "speaker", "") == "assistant"]
        lines = sorted([*reads, *changes], key=lambda entry: -entry.source.number)
        self.values = [entry for entry in lines if entry.is_value]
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
            if best and (complete or best_cost > 0.92 * tokens or size >= most or attempt >= 2):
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
                    choice.take(entry.cost, entry, "head")
        for _, cost, owner, part in self.pieces:
            choice.take(cost, owner, part)
        chosen = choice.shown | choice.loose.keys()
        kept = [choice.render(e) for e in sorted(choice.parts, key=lambda e: e.source.number)]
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
            cost = estimate_tokens(text)
            # An identifier ages more slowly than the entry that it came in.
            worth = (weight / self._age(number)) ** 0.7
            yield worth / cost, cost, None, Term(text, "", Kind.IDENTIFIER)

    def _age(self, number: int) -> float:
        return 1 + max(self.now - number, 0) / _AGE_SCALE

    def _pieces(self, entry: _Entry, worth: float, tokens: int) -> Iterator[_Piece]:
        worth /= self._age(entry.source.number)
        # No part of an entry comes before its head.
        ceiling = worth * _HEAD / entry.cost
        yield ceiling, entry.cost, entry, "head"
        if entry.is_short:
            return
        if len(entry.text) < 3 * tokens:
            cost = estimate_tokens(entry.text)
            yield min(ceiling, worth * _WHOLE / cost), cost, entry, "whole"
        if isinstance(entry.source, Remark):
            return
        if entry.lead:
            cost = estimate_tokens(entry.lead)
            lead = _ERROR_LEAD if entry.source.is_error else _LEAD
            yield min(ceiling, worth * lead / cost), cost, entry, "lead"
        worth *= _TERMS / sqrt(max(len(entry.terms), 1))
        for term in entry.terms:
            cost = 1 + (len(term.field) + len(term.text)) // 3
            yield min(ceiling, worth / (cost if term.field else 4 * cost)), cost, entry, term


def _states_a_fact(entry: _Entry) -> bool:
    return any(term.kind is not Kind.NAME for term in find_terms(entry.head))


def _by_source(mentions: Iterable[Mention]) -> str:
    """The identifiers, after references to the messages that held them."""
    groups: dict[int, list[str]] = {}
    for text, number, _ in mentions:
        groups.setdefault(number, []).append(text)
    return " ".join(f"({reference(at)}) {' '.join(groups[at])}" for at in sorted(groups))
