"""Finding messages by meaning: embedding a growing log once, and ranking it for a query."""

import logging
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from threading import Lock
from time import monotonic
from weakref import WeakKeyDictionary

import anyio
from anyio import to_thread
from attrs import evolve, frozen

from loom.codec import Lineage, Log
from loom.llm import RateLimitError, TransportError
from loom.memory._conversation import Conversation
from loom.memory._search.vectors import Vector, extended, passage_hash, passages
from loom.memory._search.words import Match, from_neighbours
from loom.message import Message
from loom.vectors import Embedder, EmbeddingError, Matrix, unit_vectors

logger = logging.getLogger("loom.memory")

CANDIDATES = 60
"""How many matches by words, and how many by meaning, `fused` should be given at least."""

_BATCH_PASSAGES = 64
_BATCH_CHARACTERS = 5_000  # A local model on a busy machine must manage this within the timeout.
_CALLS_PER_TURN = 6  # A backlog may hold up a turn for this many times the timeout.
_REST_SECONDS = 30.0  # After a timeout, words serve alone for so long, so that turns stay quick.
_LONGEST_QUERY = 2_000  # characters
_MOST_REFUSALS = 2  # A text that has failed only once may have met a short outage.

_LEAST_CLOSENESS = 0.15
_FEW_MESSAGES = 8  # Too few to tell what an unrelated message scores.
_NEIGHBOUR_WEIGHT = 0.5  # Applied to the shares that the search by words gives to neighbours.
# A match scores its list's weight over its rank plus this. Words have a weight of 1.
_RANK_OFFSET = 10
_MEANING_WEIGHT = 0.6


class _Index:
    """One embedder's vectors for the logs of one lineage, with a row for each passage.

    Use it only inside `held`.
    """

    def __init__(self, embedder: str) -> None:
        self.embedder = embedder
        self.resting_until = 0.0
        self.length = 0  # So many messages have their rows.
        self.refusals = Counter[str]()  # How often the embedder has refused each passage.
        self._lock = Lock()
        self._known: dict[bytes, Vector] = {}
        self._rows: list[Vector] = []
        self._positions = array("q")  # The message that each row belongs to.
        self._values = bytearray()
        self._norms = array("f")
        # The stored vectors that were read last, their hashes, and how many rows they cover.
        self._stored: Log[Vector] = Log()
        self._stored_hashes: set[bytes] = set()
        self._stored_rows = 0

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Take turns, so that parallel agents embed nothing twice, whichever loop they run on."""
        while not self._lock.acquire(blocking=False):  # noqa: ASYNC110
            await anyio.sleep(0.005)
        try:
            yield
        finally:
            self._lock.release()

    def add_rows(self, conversation: Conversation) -> list[str]:
        """Give messages their rows while the vectors are known, and return the next to embed."""
        import numpy

        self._read(conversation.vectors)
        log = conversation.messages
        missing: dict[str, None] = {}
        for position in range(self.length, len(log)):
            wanted = (p for p in passages(log[position]) if self.refusals[p] < _MOST_REFUSALS)
            texts = {text: passage_hash(text) for text in wanted}
            missing |= {text: None for text, key in texts.items() if key not in self._known}
            if len(missing) >= _BATCH_PASSAGES or sum(map(len, missing)) >= _BATCH_CHARACTERS:
                break
            if missing:
                continue
            for vector in (self._known[key] for key in texts.values()):
                self._check_length(len(vector.values))
                self._rows.append(vector)
                self._positions.append(position)
                self._values += vector.values
                norm = numpy.linalg.norm(numpy.frombuffer(vector.values, numpy.int8))
                self._norms.append(float(norm) or 1.0)
            self.length = position + 1
        return list(missing)

    def learn(self, texts: Sequence[str], vectors: Matrix) -> None:
        """Keep new vectors, at a byte a dimension. That moves a similarity by about 0.001."""
        self._check_length(vectors.shape[1])
        for text, vector in zip(texts, vectors, strict=True):
            values = (vector * (127 / (abs(vector).max() or 1))).round().astype("int8")
            key = passage_hash(text)
            self._known[key] = Vector(self.embedder, key, values.tobytes())

    def unstored(self, conversation: Conversation) -> list[Vector]:
        """The vectors of the conversation's messages that it does not store yet."""
        self._read(conversation.vectors)
        rows, stored = self._rows, self._stored_hashes
        stop = bisect_left(self._positions, len(conversation.messages))
        while self._stored_rows < stop and rows[self._stored_rows].passage in stored:
            self._stored_rows += 1
        unique = dict.fromkeys(rows[self._stored_rows : stop])
        return [vector for vector in unique if vector.passage not in stored]

    def nearest(self, log: Log[Message], query: Matrix, limit: int) -> list[Match]:
        """The messages that are closest to `query`, best first."""
        import numpy

        count = bisect_left(self._positions, len(log))
        if not count:
            return []
        self._check_length(len(query))
        values = numpy.frombuffer(self._values, numpy.int8).reshape(-1, len(query))[:count]
        similarity = numpy.einsum("ij,j->i", values, query) / self._norms[:count]
        # Unrelated texts score near 0 with some models and near 0.7 with others.
        floor = min(float(numpy.quantile(similarity, 0.25)), 0.9) if count > _FEW_MESSAGES else 0
        closeness = numpy.zeros(len(log))
        numpy.maximum.at(closeness, self._positions[:count], (similarity - floor) / (1 - floor))
        scores = closeness + _NEIGHBOUR_WEIGHT * from_neighbours(closeness)
        close = numpy.flatnonzero(closeness >= _LEAST_CLOSENESS)[::-1]  # Ties go to the newest.
        matches = []
        for position in close[numpy.argsort(-scores[close], kind="stable")[:limit]].tolist():
            first, stop = (bisect_left(self._positions, at) for at in (position, position + 1))
            passage = ""
            if len(texts := passages(log[position])) > 1:
                key = self._rows[first + int(similarity[first:stop].argmax())].passage
                passage = next(p for p in texts if passage_hash(p) == key)
            matches.append(Match(position, 0.0, min(float(closeness[position]), 1.0), passage))
        return matches

    def _read(self, stored: Log[Vector]) -> None:
        if not stored.grew_from(self._stored):
            self._stored, self._stored_hashes, self._stored_rows = Log(), set(), 0
        for vector in stored[len(self._stored) :]:
            if vector.embedder == self.embedder:
                self._known.setdefault(vector.passage, vector)
                self._stored_hashes.add(vector.passage)
        self._stored = stored

    def _check_length(self, length: int) -> None:
        if self._rows and length != len(self._rows[0].values):
            raise EmbeddingError(
                f"its vectors have had {len(self._rows[0].values)} and now {length} dimensions. "
                "Another model needs another name."
            )


_indexes: WeakKeyDictionary[Lineage, dict[str, _Index]] = WeakKeyDictionary()


@frozen
class Meaning:
    """A Memory's use of its embedder. A failure, or a call over `timeout`, is only logged."""

    embedder: Embedder
    timeout: float

    async def search(self, conversation: Conversation, query: str, limit: int) -> list[Match]:
        """The closest messages, best first. Those that have no vector yet are embedded."""
        index = self._index(conversation)
        if not query.strip() or not conversation.messages or monotonic() < index.resting_until:
            return []
        vector, matches = None, []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.catch_up, conversation)
            with self._failure_logged(index):
                vector = (await self._embed([query[:_LONGEST_QUERY]], query=True))[0]
        if vector is not None:
            with self._failure_logged(index):
                async with index.held():
                    log = conversation.messages
                    matches = await to_thread.run_sync(index.nearest, log, vector, limit)
        return matches

    async def catch_up(self, conversation: Conversation) -> None:
        """Embed the messages that have no vector. What time does not allow is left for later."""
        index = self._index(conversation)
        deadline = monotonic() + _CALLS_PER_TURN * self.timeout
        with self._failure_logged(index):
            async with index.held():
                while index.length < len(conversation.messages):
                    texts = await to_thread.run_sync(index.add_rows, conversation)
                    if not texts or not index.resting_until <= monotonic() < deadline:
                        break
                    await self._learn(index, texts, deadline)

    async def stored(self, conversation: Conversation) -> Conversation:
        """`conversation` with the vectors that have been made for it, by `recall` too."""
        index = self._index(conversation)
        if not index.length:
            return conversation
        async with index.held():
            added = index.unstored(conversation)
        vectors = extended(conversation.vectors, added)
        return evolve(conversation, vectors=vectors) if added else conversation

    async def _learn(self, index: _Index, texts: Sequence[str], deadline: float) -> None:
        """Embed a batch. One that is refused is halved, so that a refused text blocks no other."""
        try:
            vectors = await self._embed(texts)
        except (TimeoutError, RateLimitError, TransportError):
            raise
        except Exception as error:
            await self._embed(["test"])  # If this fails too, the texts are not the cause.
            if len(texts) == 1:
                index.refusals[texts[0]] += 1
                logger.warning("The embedder %r refused a text: %r", index.embedder, error)
                return
            for half in (texts[: len(texts) // 2], texts[len(texts) // 2 :]):
                if monotonic() < deadline:
                    await self._learn(index, half, deadline)
        else:
            index.learn(texts, vectors)

    async def _embed(self, texts: Sequence[str], *, query: bool = False) -> Matrix:
        with anyio.fail_after(self.timeout):
            return await unit_vectors(self.embedder, texts, query=query)

    def _index(self, conversation: Conversation) -> _Index:
        indexes, name = _indexes.setdefault(conversation.messages.lineage, {}), self.embedder.name
        return indexes.get(name) or indexes.setdefault(name, _Index(name))

    @contextmanager
    def _failure_logged(self, index: _Index) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            index.resting_until = monotonic() + _REST_SECONDS
            logger.warning("The embedder %r is too slow, so words serve alone.", index.embedder)
        except Exception as error:  # An embedder of the user's own may raise anything.
            logger.warning("The embedder %r failed, so words serve: %r", index.embedder, error)


def fused(by_words: Sequence[Match], by_meaning: Sequence[Match], limit: int) -> list[Match]:
    """One ranking from the two. A message that has all of the query's words stays in front."""
    scores: defaultdict[int, float] = defaultdict(float)
    for weight, matches in ((1.0, by_words), (_MEANING_WEIGHT, by_meaning)):
        for rank, match in enumerate(matches):
            scores[match.position] += weight / (_RANK_OFFSET + rank)
    complete = [match.position for match in by_words if match.strength == 1]
    order = dict.fromkeys([*complete, *sorted(scores, key=lambda position: -scores[position])])
    strengths = {match.position: match.strength for match in by_words}
    found = {match.position: match for match in (*by_words, *by_meaning)}
    return [evolve(found[at], strength=strengths.get(at, 0.0)) for at in list(order)[:limit]]
