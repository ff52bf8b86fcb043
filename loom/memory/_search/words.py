"""Finding the messages that match a query, by their words."""

import re
import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from math import log
from time import monotonic
from typing import TYPE_CHECKING, Protocol

from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar
from attrs import frozen

from loom.codec import Log
from loom.memory._inner_calls import InnerCall, searched_text
from loom.memory._search.index import Index, Postings, index_of
from loom.message import Document, Message
from loom.message.clip import block_text
from loom.text import iter_terms, terms

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

# BM25's two settings: how soon repeats of a term stop counting, and how much length is held
# against a message.
_SATURATION = 1.2
_LENGTH_PENALTY = 0.3
# An answer seldom repeats the words of its question, so a message gets a share of the scores of
# the messages around it. These go from two before the message that gives them to two after it.
_NEIGHBOUR_SHARES = (0.3, 0.3, 0.0, 0.5, 0.3)

# Words that shape a question without saying what it is about.
_FUNCTION_WORDS = frozenset(
    terms("""
    a about am an and any are as at be been but by can could d did do does for from had has have
    he her him his how i if in is it its ll m me my of on or our re s she should so t that the
    their them there they this to us ve was we were what when where which who whom why will with
    would you your
    """)
)
_FUNCTION_WORD_WEIGHT = 0.2
_PART_OF_A_TERM = 0.3  # What "4471" counts for in a message that has only "44710".
_IDENTIFIER = re.compile(r"[_./@]|\d.{4}|.{4}\d")
_RARE = 3  # So few messages hold the identifier that the user must mean those.

# These bound the work of one search, however long the log and the query are.
_MOST_PARTS = 8
_MOST_LONGER_TERMS = 50
_SHORTLIST = 200
_MOST_TERMS_TO_REREAD = 50_000

# Work up to these sizes takes a few milliseconds, and is done on the event loop.
_INLINE_MESSAGES = 20_000
_INLINE_TERMS = 500_000
_INLINE_CHARACTERS = 8_000
_SECONDS_PER_PIECE = 0.02


@frozen
class Match:
    """A message that a search found.

    Attributes:
        position: Its index in the messages that were searched.
        strength: How much of the query it covers, from 0 to 1. Rare words count for most.
        closeness: How close it is in meaning, from 0 for an unrelated message to 1.
        passage: The part of a long message that is closest in meaning.
    """

    position: int
    strength: float
    closeness: float = 0.0
    passage: str = ""


class Search(Protocol):
    """How a `Memory` finds earlier messages. `WordSearch` is the default."""

    async def search(self, messages: Sequence[Message], query: str, limit: int) -> Sequence[Match]:
        """At most `limit` of the messages that match `query`, best first."""


@frozen
class WordSearch:
    """Finds messages by their words and identifiers, in any script, and ranks them with BM25.

    Each message of a conversation is indexed once. Large jobs run in a worker thread.
    """

    async def search(self, messages: Sequence[Message], query: str, limit: int) -> Sequence[Match]:
        """At most `limit` of the messages that match `query`, best first."""
        messages = _as_log(messages)
        index = index_of(messages)
        if index.lock.acquire(blocking=False):
            try:
                if _is_small_job(index, messages, query):
                    return search_words(messages, query, limit)
            finally:
                index.lock.release()
        # Between pieces, the task can be cancelled and other conversations get the worker.
        while len(index) < len(messages):
            await to_thread.run_sync(_index_a_piece, index, messages, limiter=_one_worker())
        return await to_thread.run_sync(search_words, messages, query, limit, limiter=_one_worker())


def search_words(messages: Sequence[Message], query: str, limit: int) -> list[Match]:
    """What `WordSearch` finds, worked out in the calling thread."""
    if limit <= 0 or not messages or not query.strip():
        return []
    messages = _as_log(messages)
    wanted = list(dict.fromkeys(iter_terms(query)))
    if not wanted:
        return _search_punctuation(messages, query.strip(), limit)
    index = index_of(messages)
    with index.lock:
        while len(index) < len(messages):
            index.add(messages[len(index)])
        return _Ranking(index, messages, query, wanted).best(limit)


def _as_log(messages: Sequence[Message]) -> Log[Message]:
    return messages if isinstance(messages, Log) else Log(messages)


def _search_punctuation(messages: Log[Message], query: str, limit: int) -> list[Match]:
    """The newest messages that hold a query such as `=>`, which has no terms and so no weight."""
    newest_first = reversed(range(len(messages)))
    found = (position for position in newest_first if query in searched_text(messages[position]))
    return [Match(position, 0.0) for position in islice(found, limit)]


@frozen
class _QueryTerm:
    text: str
    weight: float
    holders: Postings


class _Ranking:
    """The scores of one log's messages for one query, in arrays with an item for each message."""

    def __init__(self, index: Index, messages: Log[Message], query: str, wanted: list[str]) -> None:
        import numpy

        self._index = index
        self._messages = messages
        self._query = query.strip().casefold()
        self._terms = [self._weigh(term) for term in wanted]
        sizes = index.sizes(len(messages))
        lengths = sizes / (sizes.mean() or 1)
        self._damping = _SATURATION * (1 - _LENGTH_PENALTY + _LENGTH_PENALTY * lengths)
        self._scores = numpy.zeros(len(messages))
        self._covered = numpy.zeros(len(messages))  # The query's weight in each message.

    def best(self, limit: int) -> list[Match]:
        """Score the messages, and give the best."""
        import numpy

        for term in self._terms:
            self._add(term.weight, term.holders)
        self._score_parts_of_terms()
        strengths = (self._covered / sum(term.weight for term in self._terms)).round(6)
        scores = self._scores + from_neighbours(self._scores)
        # Whatever the scores say, the query word for word comes first, then all of its terms,
        # then its rare identifiers.
        tiers = 2 * (strengths == 1)
        tiers[self._holders_of_rare_identifiers()] += 1
        merits = tiers * (scores.max() + 1) + scores
        found = self._scores.nonzero()[0]
        if (surplus := len(found) - max(limit, _SHORTLIST)) > 0:
            found = found[merits[found] >= numpy.partition(merits[found], surplus)[surplus]]
        likely = found[merits[found].argsort(kind="stable")[::-1]].tolist()  # Newest on a tie.
        verbatim = self._verbatim(likely[:_SHORTLIST])
        ranked = sorted(likely, key=lambda position: position not in verbatim)[:limit]
        return [Match(position, float(strengths[position])) for position in ranked]

    def _weigh(self, term: str) -> _QueryTerm:
        holders = self._index.postings(term, len(self._messages))
        weight = log((len(self._messages) + 1) / (len(holders.positions) + 0.5))
        if term in _FUNCTION_WORDS:
            weight *= _FUNCTION_WORD_WEIGHT
        return _QueryTerm(term, weight, holders)

    def _score_parts_of_terms(self) -> None:
        """Look inside longer terms for a query of one word, and for terms that nothing holds."""
        import numpy

        parts = [
            term
            for term in self._terms
            if (len(self._terms) == 1 or not len(term.holders.positions))
            and len(term.text.encode()) >= 3
        ]
        for part in parts[:_MOST_PARTS]:
            holds = numpy.zeros(len(self._messages), dtype=numpy.int64)
            for longer in islice(self._index.terms_containing(part.text), _MOST_LONGER_TERMS):
                holds[self._index.postings(longer, len(self._messages)).positions] = 1
            holds[part.holders.positions] = 0
            positions = holds.nonzero()[0]
            self._add(part.weight * _PART_OF_A_TERM, Postings(positions, holds[positions]))

    def _add(self, weight: float, holders: Postings) -> None:
        """Add one term's BM25 score to each message that holds it."""
        positions, counts = holders
        if len(positions):
            self._scores[positions] += weight * counts / (counts + self._damping[positions])
            self._covered[positions] += weight

    def _verbatim(self, positions: Iterable[int]) -> set[int]:
        """Those of the messages that hold the query as it was written."""
        found = set()
        terms_left = _MOST_TERMS_TO_REREAD
        for position in positions:
            if (size := self._index.size(position, position + 1)) <= terms_left:
                terms_left -= size
                if self._query in searched_text(self._messages[position]).casefold():
                    found.add(position)
        return found

    def _holders_of_rare_identifiers(self) -> list[int]:
        return [
            position
            for term in self._terms
            if len(term.holders.positions) <= _RARE and _IDENTIFIER.search(term.text)
            for position in term.holders.positions.tolist()
        ]


def from_neighbours(scores: "NDArray[numpy.float64]") -> "NDArray[numpy.float64]":
    """What each message gains from the scores of the messages around it."""
    import numpy

    reach = len(_NEIGHBOUR_SHARES) // 2
    gains = numpy.convolve(scores, _NEIGHBOUR_SHARES)[reach : reach + len(scores)]
    return gains.astype(numpy.float64, copy=False)


def _is_small_job(index: Index, messages: Log[Message], query: str) -> bool:
    if "numpy" not in sys.modules:  # The first search imports it, which is slow.
        return False
    if len(messages) - len(index) > _INLINE_CHARACTERS // 10:
        return False
    if len(messages) > _INLINE_MESSAGES or index.size(0, len(index)) > _INLINE_TERMS:
        return False
    characters = 10 * len(query)  # A word costs more to look up than to index.
    unread = messages[len(index) :]
    characters += sum(10 + len(call.result) for m in unread for call in InnerCall.all_in(m))
    for block in (block for message in unread for block in message.content):
        if characters > _INLINE_CHARACTERS:
            break
        characters += len(block.data or "") if type(block) is Document else len(block_text(block))
    return characters <= _INLINE_CHARACTERS


def _index_a_piece(index: Index, messages: Log[Message]) -> None:
    with index.lock:
        deadline = monotonic() + _SECONDS_PER_PIECE
        while len(index) < len(messages) and monotonic() < deadline:
            index.add(messages[len(index)])


_worker: RunVar[CapacityLimiter] = RunVar("loom search worker")


def _one_worker() -> CapacityLimiter:
    """Each busy thread makes the event loop wait longer for the GIL, and adds no speed."""
    if (limiter := _worker.get(None)) is None:
        _worker.set(limiter := CapacityLimiter(1))
    return limiter
