"""Keeps the store's search index up to date, and ranks its entries.

Each stored value has an *entry*, to which its terms and vectors belong. Triggers give a changed
value a new entry and remove the old one with all that belongs to it, whoever made the change.
Whatever an entry still lacks is added by the next search of its namespace.
"""

import heapq
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import anyio

from loom.codec import loads
from loom.errors import LoomError
from loom.storage._driver import Sql, integer_rows
from loom.storage._errors import StorageError
from loom.storage._vectors import Probe, Vectors
from loom.storage._words import (
    MAX_TERMS,
    TERMS_COST,
    Terms,
    count_terms,
    rank_by_words,
    save_terms,
    text_of,
)
from loom.storage._workers import Workers, off_loop_if_large
from loom.vectors import Embedder, Matrix, unit_vectors

logger = logging.getLogger("loom.storage")

BATCH = 256
MAX_EMBEDDED_CHARACTERS = 8000
WORDS_WEIGHT = 0.5
"""What matching the whole query by words adds to a cosine similarity."""

WORD_CANDIDATES = 50
"""With an embedder, at least this many of the best matches by words get their share."""

MAX_REFUSALS = 2
"""Searches stop sending a text that the embedder has refused this often, while it took others."""

_BY_WORDS = "A value is found by words until it is embedded."
_IN_SPAN = "namespace >= :start AND namespace < :end"
_ENTRY = "loom_entries WHERE namespace = :namespace AND key = :key"
_CENSUS = f"""
    SELECT count(NULLIF(length, 0)), coalesce(sum(CASE WHEN length > 0 THEN id END), 0),
        coalesce(sum(length), 0), count(*) - count(length),
        (SELECT count(*) FROM loom_store WHERE expires <= (SELECT {{NOW}}) AND {_IN_SPAN})
    FROM loom_entries WHERE {_IN_SPAN}"""
_LACKS_TERMS = "length IS NULL"
_LACKS_VECTOR = """
    length > 0 AND NOT EXISTS (SELECT 1 FROM loom_vectors WHERE entry = id AND model = :model)"""
_TEXTS = """
    SELECT id, key, text, CASE WHEN text IS NULL THEN value END
    FROM ({INTEGER_ROWS}) AS given CROSS JOIN loom_entries JOIN loom_store USING (namespace, key)
    WHERE id = given.a"""


class _Census(NamedTuple):
    """Counts of the values in a span of namespaces."""

    searchable: int
    sum_of_ids: int
    terms: int
    unindexed: int
    expired: int


class Index:
    """The terms and vectors of a store's values. A `span` is a `start` and `end` of namespaces."""

    def __init__(self, workers: Workers, vectors: Vectors, embedder: Embedder | None) -> None:
        self._workers = workers
        self._vectors = vectors
        self._embedder = embedder
        self._refusals = Counter[int]()  # by entry

    def add_terms(
        self, sql: Sql, address: Mapping[str, bytes], text: str | None, terms: Terms
    ) -> int | None:
        """Index the value just put at `address`. Return its entry, or None if nothing changed."""
        given = {**address, "text": None if text is None else text.encode("utf-8", "replace")}
        rows = sql(f"SELECT id, length, text FROM {_ENTRY}", address)
        if rows and rows[0][2] == given["text"]:
            entry, length, _ = rows[0]
            if length is not None:
                return None
        else:
            sql(f"DELETE FROM {_ENTRY}", address)
            insert = "INSERT INTO loom_entries (namespace, key, text)"
            ((entry,),) = sql(f"{insert} VALUES (:namespace, :key, :text) RETURNING id", given)
        save_terms(sql, {entry: terms})
        return int(entry)

    async def add_vector(self, entry: int, text: str) -> None:
        """Embed an entry's text, if there is an embedder. A failure is left for a search."""
        if embedder := self._embedder:
            try:
                vectors = await _embed_texts(embedder, [(entry, text)])
            except Exception as error:
                _warn(embedder, error, _BY_WORDS)
            else:
                await self._save_vectors([(entry, text)], vectors)

    async def complete(self, span: Mapping[str, bytes]) -> None:
        """Add every term and vector that is missing. Raises the embedder's error if it is down."""
        await self.add_missing_terms(span)
        if embedder := self._embedder:
            model = self._model(await unit_vectors(embedder, ["length"], query=True))
            async for batch in self._lacking(_LACKS_VECTOR, {**span, "model": model}):
                await self._embed(embedder, batch)

    async def add_missing_terms(self, span: Mapping[str, bytes]) -> None:
        async for batch in self._lacking(_LACKS_TERMS, span):
            for entries in await anyio.to_thread.run_sync(_count_in_groups, batch):
                await self._workers.transact(repr(span), partial(save_terms, entries=entries))

    async def rank(
        self,
        span: Mapping[str, bytes],
        query: str,
        limit: int,
        purge_expired: Callable[[], Awaitable[object]],
    ) -> dict[int, float]:
        """The best entries, in order, with their scores. Of equals, the newer comes first."""
        terms = await off_loop_if_large(lambda: count_terms(query), len(query) * TERMS_COST)
        candidates = max(limit, WORD_CANDIDATES) if self._embedder else limit

        def by_words(sql: Sql) -> tuple[_Census, dict[int, float]]:
            census = _Census(*map(int, sql(_CENSUS, span)[0]))
            if not census.searchable:
                return census, {}
            return census, rank_by_words(
                sql, span, terms, values=census.searchable, length=census.terms, limit=candidates
            )

        census, scores = await self._workers.read(repr(span), by_words)
        if census.expired or census.unindexed:
            if census.expired:  # They would take the places of live values.
                await purge_expired()
            await self.add_missing_terms(span)
            census, scores = await self._workers.read(repr(span), by_words)
        embedder = self._embedder if census.searchable else None
        if embedder and (vector := await _try_query(embedder, query)) is not None:
            contents = census.searchable, census.sum_of_ids
            probe = Probe(span, contents, self._model(vector), vector[0], limit, also=scores)
            similar = await self._compare(embedder, probe, census.searchable)
            scores = {
                entry: similar.get(entry, 0) + WORDS_WEIGHT * scores.get(entry, 0)
                for entry in similar.keys() | scores.keys()
            }
        return dict(heapq.nlargest(limit, scores.items(), key=lambda pair: pair[::-1]))

    async def _compare(self, embedder: Embedder, probe: Probe, expected: int) -> dict[int, float]:
        similar, compared = await self._vectors.compare(self._workers, probe)
        if compared >= expected:
            return similar
        async for batch in self._lacking(_LACKS_VECTOR, {**probe.span, "model": probe.model}):
            wanted = [item for item in batch if self._refusals[item[0]] < MAX_REFUSALS]
            try:
                if wanted:
                    await self._embed(embedder, wanted)
            except StorageError:
                raise
            except Exception as error:
                _warn(embedder, error, _BY_WORDS)
                break
        return (await self._vectors.compare(self._workers, probe))[0]

    async def _lacking(
        self, condition: str, values: Mapping[str, object]
    ) -> AsyncIterator[list[tuple[int, str]]]:
        """The entries that meet `condition`, with their texts, a batch at a time."""
        key = repr(values["start"])
        statement = f"SELECT id FROM loom_entries WHERE {_IN_SPAN} AND {condition}"
        entries = await self._workers.query(key, statement, values)
        for start in range(0, len(entries), BATCH):
            given = integer_rows(entries[start : start + BATCH])
            rows = await self._workers.query(key, _TEXTS, given)
            if rows:
                yield await anyio.to_thread.run_sync(_read_texts, rows)

    async def _embed(self, embedder: Embedder, batch: Sequence[tuple[int, str]]) -> None:
        """Embed and save a batch. One that fails is halved, so a refused text blocks no other.

        Raises the embedder's error if it fails whatever the text.
        """
        try:
            vectors = await _embed_texts(embedder, batch)
        except Exception as error:
            await unit_vectors(embedder, ["test"])
            if len(batch) == 1:
                self._refusals[batch[0][0]] += 1
                _warn(embedder, error, _BY_WORDS)
            else:
                await self._embed(embedder, batch[: len(batch) // 2])
                await self._embed(embedder, batch[len(batch) // 2 :])
        else:
            await self._save_vectors(batch, vectors)

    async def _save_vectors(self, batch: Sequence[tuple[int, str]], vectors: Matrix) -> None:
        entries, model = [entry for entry, _ in batch], self._model(vectors)
        await self._workers.transact(
            str(entries[0]), lambda sql: self._vectors.save(sql, model, entries, vectors)
        )

    def _model(self, vectors: Matrix) -> str:
        """Vectors are compared only if their embedder's name and their length are the same."""
        assert self._embedder
        return f"{self._embedder.name}/{vectors.shape[1]}"


async def _embed_texts(embedder: Embedder, batch: Sequence[tuple[int, str]]) -> Matrix:
    return await unit_vectors(embedder, [_embeddable(text) for _, text in batch])


async def _try_query(embedder: Embedder, query: str) -> "Matrix | None":
    try:
        return await unit_vectors(embedder, [_embeddable(query)], query=True)
    except Exception as error:
        _warn(embedder, error, "This search is by words alone.")
        return None


def _embeddable(text: str) -> str:
    """The start of `text`, without the lone surrogates that no tokenizer takes."""
    return text[:MAX_EMBEDDED_CHARACTERS].encode("utf-8", "replace").decode()


def _warn(embedder: Embedder, error: Exception, outcome: str) -> None:
    # Only Loom's errors are known to hold no key.
    cause = error if isinstance(error, LoomError) else type(error).__name__
    logger.warning("%s The embedder %r failed: %s", outcome, embedder.name, cause)


def _read_texts(rows: list[tuple[int, bytes, bytes | None, bytes]]) -> list[tuple[int, str]]:
    return [
        (entry, text_of(key.decode("utf-8", "surrogatepass"), loads(value)))
        if text is None
        else (entry, text.decode())
        for entry, key, text, value in rows
    ]


def _count_in_groups(batch: Sequence[tuple[int, str]]) -> list[dict[int, Terms]]:
    """Count each text's terms, and group the entries so that no transaction is long."""
    groups: list[dict[int, Terms]] = [{}]
    size = 0
    for entry, text in batch:
        if size > MAX_TERMS:
            groups.append({})
            size = 0
        groups[-1][entry] = terms = count_terms(text)
        size += len(terms)
    return groups
