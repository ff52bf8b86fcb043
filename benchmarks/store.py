"""Searching the store, beside LangGraph's stores: `python -m benchmarks.store [VALUES]`.

The values are simulated: eight words drawn by Zipf's law, whose vector is the sum of the words'
random vectors. They lie in namespaces of 100 under one prefix. A search of one namespace meets 100
of them, and a search of the prefix meets them all, as it would if they shared one namespace.

Each value is looked for by a query that shares its vector's words but none of its spellings, like
a paraphrase. Recall is the share of the ten nearest vectors that a search returns. The embedder
takes almost no time, so the figures are the stores' own. Both sides are loaded in bulk.

LangGraph's SQLite store needs a Python whose `sqlite3` can load extensions, such as Debian's.
"""

import json
import sqlite3
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

import anyio
import numpy
import psycopg
from langgraph.store.base import BaseStore, PutOp
from langgraph.store.postgres.aio import AsyncPostgresStore
from langgraph.store.sqlite.aio import AsyncSqliteStore

from benchmarks.databases import POSTGRES, backends, empty_database
from benchmarks.harness import Row, table
from loom.storage import Database, open_database

DIMENSIONS = 384
VOCABULARY = 20_000
PER_NAMESPACE = 100
LIMIT = 10
QUERIES = 7
HNSW = "CREATE INDEX ON store_vectors USING hnsw (embedding vector_cosine_ops)"
MAX_HNSW = 20_000
"""LangGraph's default, approximate index is also compared up to this size. It is slow to build."""

Search = Callable[..., Awaitable[Sequence]]


class Corpus:
    """The values, and an embedder for them that both libraries can use."""

    name = "simulated"

    def __init__(self, size: int) -> None:
        self.chance = numpy.random.default_rng(0)
        self.meanings = self.chance.standard_normal((VOCABULARY, DIMENSIONS), dtype="f4")
        frequency = 1 / numpy.arange(1, VOCABULARY + 1)
        self.words = self.chance.choice(VOCABULARY, (size, 8), p=frequency / frequency.sum())
        self.texts = [spell(words, 10_000_000) for words in self.words.tolist()]
        self.vectors = self.vectors_of(self.texts)

    def vectors_of(self, texts: Sequence[str]) -> numpy.ndarray:
        rows = [[int(word) % 10_000_000 for word in text.split()] for text in texts]
        vectors = numpy.array([self.meanings[row].sum(axis=0) for row in rows])
        return vectors / numpy.linalg.norm(vectors, axis=1, keepdims=True)

    async def embed(self, texts: Sequence[str], *, query: bool = False) -> numpy.ndarray:
        # Loom puts the key first, and asks once for the length of a vector.
        return self.vectors_of([t.rpartition(": ")[2] if t[-1].isdigit() else "0" for t in texts])

    def peer_index(self) -> dict:
        def embed(texts: Sequence[str]) -> list[list[float]]:
            return self.vectors_of(texts).tolist()

        return {"dims": DIMENSIONS, "embed": embed, "fields": ["text"], "text_fields": ["text"]}

    def namespace(self, number: int) -> tuple[str, str]:
        return ("all", f"t{number % (len(self.texts) // PER_NAMESPACE):05}")

    def cases(self, *, whole: bool, offset: int = 20_000_000) -> list[tuple[tuple, str, set]]:
        """Prefixes and queries, each with the keys of its nearest values."""
        size, step = len(self.texts), 1 if whole else len(self.texts) // PER_NAMESPACE
        cases = []
        for number in self.chance.choice(size, QUERIES).tolist():
            query = spell(self.words[number, :5].tolist(), offset)
            numbers = numpy.arange(number % step, size, step)
            similarity = self.vectors[number % step :: step] @ self.vectors_of([query])[0]
            least = numpy.sort(similarity)[-LIMIT] - 1e-5  # Any of several equals is right.
            nearest = {str(n) for n in numbers[similarity >= least]}
            cases.append((self.namespace(number)[: 1 if whole else 2], query, nearest))
        return cases


def spell(words: list[int], offset: int) -> str:
    return " ".join(str(offset + word) for word in words)


async def load_loom(db: Database, corpus: Corpus) -> None:
    """Write the rows as a version without search would have, and then index them."""
    rows = [
        {
            "namespace": "".join(f'"{s}",' for s in corpus.namespace(number)).encode(),
            "key": str(number).encode(),
            "value": json.dumps(text).encode(),
        }
        for number, text in enumerate(corpus.texts)
    ]
    rows.sort(key=lambda row: row["namespace"])
    marks = ", ".join(f"(:namespace{n}, :key{n}, :value{n}, NULL)" for n in range(PER_NAMESPACE))
    for start in range(0, len(rows), PER_NAMESPACE):
        page = enumerate(rows[start : start + PER_NAMESPACE])
        values = {f"{column}{n}": cell for n, row in page for column, cell in row.items()}
        await db._workers.query("", f"INSERT INTO loom_store VALUES {marks}", values, writes=True)
    await db.store.reindex()


async def load_peer(store: BaseStore, corpus: Corpus) -> None:
    puts = [
        PutOp(corpus.namespace(number), str(number), {"text": text})
        for number, text in enumerate(corpus.texts)
    ]
    puts.sort(key=lambda put: put.namespace)
    for start in range(0, len(puts), 1000):
        await store.abatch(puts[start : start + 1000])


@asynccontextmanager
async def peer_on(backend: str, corpus: Corpus) -> AsyncIterator[BaseStore]:
    """LangGraph's store with exact search, since that is the recall to match."""
    with empty_database(backend) as address:
        if backend == "SQLite":
            opening = AsyncSqliteStore.from_conn_string(address, index=corpus.peer_index())
        else:
            opening = AsyncPostgresStore.from_conn_string(
                f"{address},public", index=corpus.peer_index()
            )
        async with opening as store:
            await store.setup()
            if backend == "SQLite":
                await load_peer(store, corpus)
            else:
                await store.conn.execute("DROP INDEX store_vectors_embedding_idx")
                await copy_into_peer(store.conn, corpus)
            yield store


async def copy_into_peer(connection: psycopg.AsyncConnection, corpus: Corpus) -> None:
    """The rows that its `put` writes. Writing 100,000 through `put` takes minutes."""
    order = sorted(range(len(corpus.texts)), key=corpus.namespace)
    places = [(".".join(corpus.namespace(number)), str(number), number) for number in order]
    header = DIMENSIONS.to_bytes(2) + bytes(2)  # pgvector's binary form
    async with connection.cursor() as cursor:
        async with cursor.copy("COPY store (prefix, key, value) FROM STDIN") as copy:
            for prefix, key, number in places:
                await copy.write_row((prefix, key, json.dumps({"text": corpus.texts[number]})))
        columns = "store_vectors (prefix, key, field_name, embedding)"
        async with cursor.copy(f"COPY {columns} FROM STDIN (FORMAT BINARY)") as copy:
            for prefix, key, number in places:
                vector = header + corpus.vectors[number].astype(">f4").tobytes()
                await copy.write_row((prefix, key, "text", vector))


async def measure(searches: dict[str, Search], cases: list) -> tuple[dict, dict]:
    """Each search's median seconds and its recall. They take turns, after one query to warm up."""
    seconds = {name: [] for name in searches}
    recall = dict.fromkeys(searches, 0.0)
    for number, (prefix, query, nearest) in enumerate([cases[0], *cases]):
        for name, search in searches.items():
            start = time.perf_counter()
            found = await search(prefix, query=query, limit=LIMIT)
            if number:
                seconds[name].append(time.perf_counter() - start)
                recall[name] += sum(item.key in nearest for item in found) / LIMIT / len(cases)
    return {name: statistics.median(times) for name, times in seconds.items()}, recall


def recalls(recall: dict[str, float]) -> str:
    return f"recall {recall['Loom']:.2f} and {recall['LangGraph']:.2f}"


async def compare(backend: str, corpus: Corpus) -> list[Row]:
    rows = []
    with empty_database(backend) as address:
        async with open_database(address, embedder=corpus) as db, peer_on(backend, corpus) as peer:
            start = time.perf_counter()
            await load_loom(db, corpus)
            rows.append(Row(f"{backend}: load and index", time.perf_counter() - start))
            if backend == "PostgreSQL":
                with psycopg.connect(POSTGRES, autocommit=True) as connection:
                    connection.execute("VACUUM ANALYZE")
            searches = {"Loom": db.store.search, "LangGraph": peer.asearch}
            for whole in (False, True):
                work = f"{backend}: {len(corpus.texts) if whole else PER_NAMESPACE:,} values"
                for wording, offset in (("paraphrase", 20_000_000), ("same words", 10_000_000)):
                    cases = corpus.cases(whole=whole, offset=offset)
                    seconds, recall = await measure(searches, cases)
                    label = f"{work}, {wording}"
                    if wording == "paraphrase":  # Otherwise Loom rightly ranks by words too.
                        label += f", {recalls(recall)}"
                    rows.append(Row(label, seconds.pop("Loom"), peers=seconds, at_least=2))
            if backend == "PostgreSQL" and len(corpus.texts) <= MAX_HNSW:
                await peer.conn.execute(HNSW)
                seconds, recall = await measure(searches, corpus.cases(whole=True))
                label = f"{work}, LangGraph's HNSW, {recalls(recall)}"
                rows.append(Row(label, seconds.pop("Loom"), peers=seconds))
    return rows


def rows(size: int = 100_000) -> Iterator[Row]:
    corpus = Corpus(size)
    for backend in backends():
        if backend == "SQLite" and not hasattr(sqlite3.Connection, "enable_load_extension"):
            print("SQLite is left out: LangGraph needs a Python that can load SQLite extensions.")
            continue
        yield from anyio.run(partial(compare, backend, corpus))


if __name__ == "__main__":
    print(table(rows(*map(int, sys.argv[1:]))))
