"""Messages as quotes: who said it, the pieces to choose from, and how a choice is written out."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import cached_property, lru_cache
from threading import Lock
from typing import TypeAlias

from attrs import define, evolve, frozen
from cachetools import LRUCache, cached

from loom.codec import Json
from loom.memory._digest.pieces import SHORT, Piece, split_text
from loom.memory._digest.records import split_json
from loom.memory._inner_calls import InnerCall
from loom.memory._ledger import Tools, call_text, changing_tools, paired, reference
from loom.message import Assistant, Message, Text, ToolCall, ToolResult, User
from loom.message.clip import block_text, compact_json, full_text
from loom.message.counting import estimate_tokens
from loom.text import terms

Numbered: TypeAlias = tuple[int, Message]
"""A message, after the number that references give it."""

# Any sentence of a result may be the one which says that a change failed. So prose of up to this
# many characters, repeats aside, is quoted whole or not at all.
_WHOLE_OUTCOME = 1200
_NEAR_THE_BEST = 0.5  # of its score; a piece that matches less well is not worth quoting
_LONGEST_ARGUMENT = 160  # characters
_FIGURES = re.compile(r"\d+")
_IDENTIFIER = re.compile(r"\w[\w./@-]{2,198}\w", re.ASCII)
_MARK_OF_AN_IDENTIFIER = re.compile(r"[\d@]")
# A key in JSON is passed over: it names a field, and no later call will ask for it.
_NAME = re.compile(
    r"""(?<![\w./@~-])(?:https?://[^\s"'<>)\\]{4,200}+|[\w./@~-]{4,200}+)(?![\w./@~-]|\\*+": ?)"""
)
_ESCAPE = re.compile(r"(?<!\\)\\++[ntr]")
_WORD_OR_EXTENSION = re.compile(r"[^\W\d_]{4}|\.[a-z]{1,3}$")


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


_label_size = lru_cache(4096)(estimate_tokens)  # It is asked for once for each piece.


@define(eq=False, slots=False)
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
    def label_tokens(self) -> int:
        """The tokens that the quote takes besides its pieces."""
        return _label_size(self.label + self.notes) + (3 if len(self.pieces) == 1 else 8)

    @cached_property
    def pieces(self) -> Sequence[Piece]:
        return [Piece(self.text)] if self.is_copy else _split(self.text, self.kind)

    @cached_property
    def contents(self) -> Sequence[Content]:
        return [_content(self.text)] if self.is_copy else _contents(self.text, self.kind)

    @cached_property
    def distinct(self) -> Sequence[int]:
        """The pieces that do not repeat an earlier one under the same parent."""
        first_of: dict[tuple[str, int | None], int] = {}
        for index, piece in enumerate(self.pieces):
            first_of.setdefault((piece.text, piece.parent), index)
        return list(first_of.values())

    @cached_property
    def lead(self) -> Sequence[int]:
        """The pieces that say how a call went. No other piece of it is shown without them."""
        if self.call is None:
            return ()
        if self._is_short:
            return list(self._statements.values())
        statements = [index for index, piece in enumerate(self.pieces) if not piece.is_row]
        ends = sorted({statements[0], statements[-1]})
        return [index for index in ends if len(self.pieces[index].text) <= _WHOLE_OUTCOME]

    @cached_property
    def _statements(self) -> dict[str, int]:
        """The first piece of each wording that is no row. Lines of a log differ only in figures."""
        first_of: dict[str, int] = {}
        for index, piece in enumerate(self.pieces):
            if not piece.is_row:
                first_of.setdefault(_FIGURES.sub("0", piece.text), index)
        return first_of

    @property
    def _is_short(self) -> bool:
        limit = _WHOLE_OUTCOME if self.kind is Kind.CHANGE else SHORT
        return sum(map(len, self._statements)) <= limit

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
        return quoted(f"{reference(self.number)} {self.label} {self.excerpt(chosen)}{self.notes}")

    def excerpt(self, chosen: Collection[int]) -> str:
        """The text of the chosen pieces. It marks each gap, and counts what is left out."""
        parts: list[str] = []
        previous = -1
        for index in sorted(chosen):
            piece = self.pieces[index]
            if index == previous + 1 or piece.is_row:
                parts += [piece.separator if parts else "", piece.text]
            else:
                parts += [
                    ("\n" if piece.separator == "\n" else " ") if parts else "",
                    "… ",
                    piece.text,
                ]
            previous = index
        text = "".join(parts)
        if left_out := len(self.pieces) - len(chosen):
            warning = ", which may change the outcome" * (
                self.kind is Kind.CHANGE and not self._is_short
            )
            text += f" … (+{left_out} more{warning})" if chosen else "… (not shown)"
        return text


def quoted(text: str) -> str:
    """`text` with "> " before each line but the first, so that none can pass for a label."""
    return "\n> ".join(text.splitlines())


def unquoted(text: str) -> str:
    """`text` without the marks that `quoted` added."""
    return text.replace("\n> ", "\n")


def identifiers(text: str) -> tuple[str, ...]:
    """The words that a model could not guess, and that need explaining: those with a digit or @."""
    return tuple(filter(_MARK_OF_AN_IDENTIFIER.search, dict.fromkeys(_IDENTIFIER.findall(text))))


def names_in(text: str) -> Sequence[str]:
    """The identifiers in `text` that say what they are: paths, URLs and names from code.

    A name with a digit is not one, as it may be the id of something that failed.
    """
    # Line by line, since one long search would hold up every other thread.
    lines = _ESCAPE.sub("\n", text).splitlines()
    found = (word for line in lines if "/" in line or "_" in line for word in _NAME.findall(line))
    words = dict.fromkeys(word.rstrip(".,;:?-") for word in found)
    return [
        word
        for word in words
        if _WORD_OR_EXTENSION.search(word)
        and ("/" in word or ("_" in word and not any(map(str.isdigit, word))))
    ]


def quotes_of(messages: Iterable[Numbered], tools: Tools = ()) -> Iterator[Quote]:
    """A quote for each speaker's text in `messages`, and for each call with its result."""
    changes_things = changing_tools(tools)
    for number, message, call in paired(messages):
        if isinstance(message, ToolResult):
            yield from _inner_changes(number, message)
            text = full_text(message).strip() or "(empty)"
            error = " ERROR" if message.is_error else ""
            if call is None:
                yield Quote(number, Kind.OTHER, f"tool result:{error}", text)
            else:
                kind = Kind.CHANGE if changes_things(call.name) else Kind.READ
                yield Quote(number, kind, f"{_brief(call)} ={error}", text, call)
            continue
        note = message.note if isinstance(message, User) else None
        directs = note is None and not isinstance(message, Assistant)
        said = "\n".join(block.text for block in message.content if isinstance(block, Text))
        if said.strip():
            speaker = "note" if note else message.role.value
            yield Quote(number, Kind.USER if directs else Kind.OTHER, f"{speaker}:", said.strip())
        for block in message.content:
            if not isinstance(block, Text | ToolCall) and (text := block_text(block).strip()):
                yield Quote(number, Kind.OTHER, "attachment:", text)


def _inner_changes(number: int, result: ToolResult) -> Iterator[Quote]:
    """The changes that a tool made through other tools. Its reads are left to `recall`."""
    for inner in InnerCall.all_in(result):
        if inner.changes_things:
            label = f"{_brief(inner.call)} ={' ERROR' * inner.is_error}"
            yield Quote(number, Kind.CHANGE, label, inner.result.strip() or "(empty)", inner.call)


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


def _brief(call: ToolCall) -> str:
    """The call, with each long argument left out whole."""

    def shortened(value: Json) -> Json:
        if len(compact_json(value)) <= _LONGEST_ARGUMENT:
            return value
        if isinstance(value, dict):
            return {key: shortened(field) for key, field in list(value.items())[:12]} | (
                {"…": "…"} if len(value) > 12 else {}
            )
        if isinstance(value, list | tuple):
            return [*map(shortened, value[:3]), *(["…"] if len(value) > 3 else [])]
        return "…"

    whole = call_text(call)
    if len(whole) <= SHORT:
        return whole
    args = {name: shortened(value) for name, value in call.args.items()}
    brief = call_text(evolve(call, args=args, malformed_args=None))
    return brief if args and len(brief) <= 2 * SHORT else f"{call.name[:64]}(…)"


# Successive compactions quote the same messages, so the pieces of the latest ones are kept.
# A larger cache would lengthen every full garbage collection, which stops the event loop.
@cached(LRUCache(10_000, getsizeof=len), lock=Lock())
def _split(text: str, kind: Kind) -> Sequence[Piece]:
    if kind is not Kind.USER and (records := split_json(text)):
        return records
    if len(text) <= SHORT:
        return [Piece("\n".join(filter(str.strip, text.splitlines())))]
    return split_text(text, is_prose=kind is Kind.USER)


@cached(LRUCache(10_000, getsizeof=len), lock=Lock())
def _contents(text: str, kind: Kind) -> Sequence[Content]:
    return [_content(piece.text) for piece in _split(text, kind)]


def _content(text: str) -> Content:
    tokens = estimate_tokens(text) + text.count("\n") + 1
    return Content(tokens, tuple(set(terms(text))), identifiers(text))
