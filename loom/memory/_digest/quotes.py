"""A quote: who said something, the pieces to choose from, and how a choice is written out."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto
from functools import cached_property, lru_cache
from threading import Lock

from attrs import define, evolve, frozen
from cachetools import LRUCache, cached

from loom.memory._digest.identifiers import identifiers, names_in
from loom.memory._digest.pieces import SHORT, Piece, split_text
from loom.memory._digest.records import is_data, split_result
from loom.memory._ledger import reference
from loom.message import ToolCall
from loom.message.counting import estimate_tokens
from loom.text import terms

# Any sentence of a result may be the one which says that the call failed. So prose of up to this
# many characters, repeats aside, is quoted whole or not at all.
_WHOLE_OUTCOME = 1200
_NEAR_THE_BEST = 0.5  # of its score; a piece that matches less well is not worth quoting
_PHRASE = re.compile(r"(?: [^\W\d_]++){3}|[^\x00-\x7f]{4}")
_LIST = re.compile(r"\[[^\[\]{}]*+\]")
_FIGURES = re.compile(r"\d+")


class Kind(Enum):
    """What a quote is of. The digest ranks quotes by this first."""

    USER = auto()
    CHANGE = auto()
    READ = auto()
    OTHER = auto()


@frozen
class Content:
    """What ranking needs to know about a piece."""

    tokens: int
    terms: tuple[str, ...]
    identifiers: tuple[str, ...]
    names: tuple[str, ...]


_label_size = lru_cache(4096)(estimate_tokens)  # It is asked for once for each piece.


@define(eq=False)
class Quote:
    """One speaker's text in one message, or a call with its result.

    The text is split only when its pieces are asked for, since most of a long log is never quoted.

    Attributes:
        number: The number of the message, or for a call of its result.
        label: Who said it. It opens the quote's first line.
        notes: Marks that close the quote, such as "[2 calls]".
        is_copy: Whether `text` is from an earlier digest, because the original was forgotten.
            It is then one piece.
    """

    number: int
    kind: Kind
    label: str
    text: str
    call: ToolCall | None = None
    notes: str = ""
    is_copy: bool = False

    @property
    def source(self) -> str:
        """The speaker or the tool. A tool's results and its arguments are different sources."""
        return f"{self.call.name} =" if self.call else self.label.partition("(")[0]

    @property
    def label_tokens(self) -> int:
        """The tokens that the quote takes besides its pieces."""
        return _label_size(self.label + self.notes) + (3 if len(self.pieces) == 1 else 8)

    @cached_property
    def pieces(self) -> Sequence[Piece]:
        return [Piece(self.text)] if self.is_copy else _split(self.text, self.kind is Kind.USER)

    @cached_property
    def contents(self) -> Sequence[Content]:
        return [_content(self.text, frozenset())] if self.is_copy else _contents(self)

    @cached_property
    def distinct(self) -> Sequence[int]:
        """The pieces that do not repeat an earlier one under the same parent."""
        first_of: dict[tuple[str, int | None], int] = {}
        for index, piece in enumerate(self.pieces):
            first_of.setdefault((piece.text, piece.parent), index)
        return tuple(first_of.values())

    @cached_property
    def lead(self) -> Sequence[int]:
        """The pieces that no other is shown without.

        In a result they say how the call went. In a remark they are its two ends, which say what
        any text between them was pasted for.
        """
        # The last piece counts even as a repeat: "failed, sent, failed" must not end on "sent".
        indexes = sorted({*self.distinct, len(self.pieces) - 1}) if self.pieces else []
        statements = [index for index in indexes if not self.pieces[index].is_row]
        if self.kind is Kind.OTHER or not statements:
            return ()
        ends = {statements[0], statements[-1]}
        if self.kind is Kind.USER:
            return [index for index in ends if len(self.pieces[index].text) <= SHORT]
        if self.kind is Kind.READ and self.text.startswith(("{", "[")):
            statements[1:] = [i for i in statements[1:] if not self._is_separate_record(i)]
        for choice in (statements, self._first_and_last_of_each_wording(statements)):
            if sum(len(self.pieces[index].text) for index in choice) <= _WHOLE_OUTCOME:
                return choice
        return [index for index in ends if len(self.pieces[index].text) <= _WHOLE_OUTCOME]

    def _is_separate_record(self, index: int) -> bool:
        """Whether a nested record has identifiers of its own, and no message such as an error's."""
        return bool(self.contents[index].identifiers) and not _PHRASE.search(
            self.pieces[index].text
        )

    def _first_and_last_of_each_wording(self, indexes: Iterable[int]) -> Sequence[int]:
        """These pieces without most lines of a log, which differ only in their figures."""
        first: dict[str, int] = {}
        last: dict[str, int] = {}
        for index in indexes:
            wording = _FIGURES.sub("0", self.pieces[index].text)
            first.setdefault(wording, index)
            last[wording] = index
        return [*{*first.values(), *last.values()}]

    def with_needs(self, indexes: Iterable[int]) -> set[int]:
        """These pieces, with all those that must be shown beside them."""
        needed: set[int] = set()
        for index in (*self.lead, *indexes):
            above: int | None = index
            while above is not None and above not in needed:
                needed.add(above)
                above = self.pieces[above].parent
        return needed

    def render(self, chosen: Collection[int]) -> str:
        """The quote with the chosen pieces, under its reference and label."""
        label = "\\n".join(self.label.splitlines())
        return quoted(f"{reference(self.number)} {label} {self.excerpt(chosen)}{self.notes}")

    def excerpt(self, chosen: Collection[int]) -> str:
        """The text of the chosen pieces. It marks each gap, and counts what is left out."""
        if not chosen:
            return "… (not shown)"
        parts: list[str] = []
        previous = -1
        for index in sorted(chosen):
            piece = self.pieces[index]
            follows_a_gap = index > previous + 1 and not piece.is_row
            if parts:
                parts.append(piece.separator or " " * follows_a_gap)
            parts.append(f"… {piece.text}" if follows_a_gap else piece.text)
            previous = index
        if left_out := len(self.pieces) - len(chosen):
            is_doubtful = self.kind is Kind.CHANGE and any(i not in chosen for i in self.distinct)
            parts.append(f" … (+{left_out} more{', which may change the outcome' * is_doubtful})")
        return "".join(parts)


def quoted(text: str) -> str:
    """`text` with "> " before each line but the first, so that none can pass for a label."""
    return "\n> ".join(text.splitlines())


def unquoted(text: str) -> str:
    """`text` without the marks that `quoted` added."""
    return text.replace("\n> ", "\n")


def best_pieces(quote: Quote, query: str, tokens: int) -> set[int]:
    """The pieces of `quote` that match `query` best and fit in `tokens`. That may be none."""
    if estimate_tokens(quote.text[: 16 * tokens]) <= tokens and len(quote.text) < 16 * tokens:
        return set(range(len(quote.pieces)))
    wanted = frozenset(terms(query))
    matches = [wanted.intersection(content.terms) for content in quote.contents]
    holders = Counter(term for match in matches for term in match)
    scores = [sum(1 / holders[term] for term in sorted(match)) for match in matches]
    chosen: set[int] = set()
    best = max(scores, default=0)
    for index in sorted(range(len(scores)), key=lambda index: -scores[index]):
        if scores[index] < best * _NEAR_THE_BEST:
            break
        added = quote.with_needs([index]) - chosen
        if (cost := sum(quote.contents[i].tokens for i in added)) <= tokens:
            chosen |= added
            tokens -= cost
    return chosen


# Successive compactions quote the same messages, so the pieces of the latest ones are kept.
# A larger cache would lengthen every full garbage collection, which stops the event loop.
@cached(LRUCache(10_000, getsizeof=len), lock=Lock())
def _split(text: str, is_remark: bool) -> Sequence[Piece]:
    if len(text) <= SHORT and (is_remark or not is_data(text)):
        return [Piece("\n".join(filter(str.strip, text.splitlines())))]
    return split_text(text, is_prose=True) if is_remark else split_result(text)


@cached(LRUCache(10_000, getsizeof=len), key=lambda q: (q.text, q.kind is Kind.USER), lock=Lock())
def _contents(quote: Quote) -> Sequence[Content]:
    # In a record's piece, the name of a field looks like a name from code. In the text it does not.
    names = frozenset(names_in(quote.text))
    by_text = {text: _content(text, names) for text in {piece.text for piece in quote.pieces}}
    # A bare list of ids says little about them, so those that have a row count only there.
    rows = [by_text[piece.text] for piece in quote.pieces if piece.is_row]
    in_rows = {name for row in rows for name in row.identifiers}
    for text in {piece.text for piece in quote.pieces if not piece.is_row} if rows else ():
        listed = in_rows.intersection(identifiers(" ".join(_LIST.findall(text))))
        own = tuple(name for name in by_text[text].identifiers if name not in listed)
        by_text[text] = evolve(by_text[text], identifiers=own)
    return [by_text[piece.text] for piece in quote.pieces]


def _content(text: str, names: frozenset[str]) -> Content:
    tokens = estimate_tokens(text) + text.count("\n") + 1
    held = tuple(name for name in names_in(text) if name in names)
    return Content(tokens, tuple(set(terms(text))), identifiers(text), held)
