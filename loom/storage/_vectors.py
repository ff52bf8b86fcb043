"""Where the store's vectors are kept, and how the nearest are found.

Both databases compare the query with every vector of the namespaces searched. An approximate
index would be one graph for all tenants, in which one tenant's values decide another's results.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from threading import Lock
from typing import Protocol

from attrs import frozen
from cachetools import LRUCache
from pydantic_core import to_json

from loom.storage._driver import Driver, Sql, integer_rows
from loom.storage._errors import StorageError, UnavailableError
from loom.storage._workers import Workers, off_loop_if_large
from loom.vectors import Matrix

PAGE_BYTES = 3_000_000
"""How many bytes of vectors SQLite reads in one job. Other users' jobs run between the pages."""

CACHE_BYTES = 256_000_000
"""How many bytes of SQLite's vectors stay in memory, for the namespaces searched last."""

_COMPARING_SPEEDUP = 50  # Comparing vectors is about this much faster than decoding JSON.


@frozen
class Probe:
    """A search by meaning.

    Attributes:
        span: The `start` and `end` of the namespaces to search.
        contents: How many searchable entries those hold, and the sum of their ids. Ids only grow,
            so any change to the entries changes this.
        model: The embedder's name and the length of its vectors. Only such vectors are compared.
        vector: The query, as one unit vector.
        limit: How many of the nearest entries are wanted.
        also: Entries whose similarity is wanted even if they are not among the nearest.
    """

    span: Mapping[str, bytes]
    contents: tuple[int, int]
    model: str
    vector: Matrix
    limit: int
    also: Collection[int]


class Vectors(Protocol):
    """The table `loom_vectors` of one kind of database."""

    def set_up(self, driver: Driver) -> None:
        """Make the table ready, when a database with an embedder opens. It blocks."""

    def save(self, sql: Sql, model: str, entries: Sequence[int], vectors: Matrix) -> None:
        """Store a vector for each entry that still exists and has none of this model."""

    async def compare(self, workers: Workers, probe: Probe) -> tuple[dict[int, float], int]:
        """Return the similarity of each entry wanted, and how many vectors were compared."""


@frozen(eq=False)
class _Page:
    """Some entries' vectors, with the row of each entry. An entry's vector never changes."""

    entries: Sequence[int]
    rows: dict[int, int]
    sum_of_ids: int
    matrix: Matrix

    def compare(self, probe: Probe) -> dict[int, float]:
        import numpy

        # Unlike `@`, this starts no threads, and gives equal vectors equal scores.
        scores = numpy.einsum("ij,j->i", self.matrix, probe.vector)
        rank = max(len(scores) - probe.limit, 0)
        wanted = numpy.flatnonzero(scores >= numpy.partition(scores, rank)[rank]).tolist()
        wanted += [self.rows[entry] for entry in probe.also if entry in self.rows]
        return dict(zip([self.entries[r] for r in wanted], scores[wanted].tolist(), strict=True))


def _bytes_of(pages: Sequence[_Page]) -> int:
    return 1000 + sum(page.matrix.nbytes + 100 * len(page.entries) for page in pages)


class BlobVectors:
    """SQLite keeps each vector as little-endian 32-bit floats, and numpy compares them."""

    _INSERT = """
        INSERT OR IGNORE INTO loom_vectors
        SELECT id, :model, namespace, :vector FROM loom_entries WHERE id = :entry"""
    _ENTRIES = """
        SELECT json_group_array(entry) FROM loom_vectors
        WHERE model = :model AND namespace >= :start AND namespace < :end"""
    _READ = """
        SELECT entry, vector FROM ({INTEGER_ROWS}) AS given CROSS JOIN loom_vectors
        WHERE entry = given.a AND model = :model"""

    def __init__(self) -> None:
        self._cache = LRUCache[object, Sequence[_Page]](CACHE_BYTES, getsizeof=_bytes_of)
        self._lock = Lock()

    def set_up(self, driver: Driver) -> None:
        with self._lock:  # The file may have been replaced since it was last open.
            self._cache.clear()

    def save(self, sql: Sql, model: str, entries: Sequence[int], vectors: Matrix) -> None:
        for entry, vector in zip(entries, vectors.astype("<f4"), strict=True):
            sql(self._INSERT, {"model": model, "entry": entry, "vector": vector.tobytes()})

    async def compare(self, workers: Workers, probe: Probe) -> tuple[dict[int, float], int]:
        key = probe.model, *probe.span.values()
        with self._lock:
            cached = self._cache.get(key, ())
        page_size = max(PAGE_BYTES // probe.vector.nbytes, 1)
        count = sum(len(page.entries) for page in cached)
        pages, unread = list(cached), list[int]()
        if (count, sum(page.sum_of_ids for page in cached)) != probe.contents:
            pages, unread = await workers.read(
                "", lambda sql: self._reuse(sql, probe, cached, page_size)
            )

        def compare_pages() -> dict[int, float]:
            return {entry: score for page in pages for entry, score in page.compare(probe).items()}

        size = _bytes_of(pages)
        found = await off_loop_if_large(compare_pages, size // _COMPARING_SPEEDUP)
        count = sum(len(page.entries) for page in pages)
        for start in range(0, len(unread), page_size):
            read = partial(self._read, model=probe.model, entries=unread[start : start + page_size])
            if page := await workers.read("", read):
                found |= page.compare(probe)
                count += len(page.entries)
                size += _bytes_of([page])
                if size <= CACHE_BYTES:  # The rest of a larger span is read on every search.
                    pages.append(page)
        with self._lock:
            self._cache[key] = pages
        return found, count

    def _reuse(
        self, sql: Sql, probe: Probe, cached: Sequence[_Page], page_size: int
    ) -> tuple[list[_Page], list[int]]:
        """Return the cached pages that are full and still right, and the entries not in them."""
        ((listed,),) = sql(self._ENTRIES, {**probe.span, "model": probe.model})
        unread = set(json.loads(listed))
        pages = [p for p in cached if len(p.entries) == page_size and unread.issuperset(p.entries)]
        return pages, sorted(unread.difference(*(page.entries for page in pages)))

    def _read(self, sql: Sql, model: str, entries: Sequence[int]) -> _Page | None:
        import numpy

        rows = sql(self._READ, {**integer_rows([[entry] for entry in entries]), "model": model})
        if not rows:
            return None
        found, blobs = zip(*rows, strict=True)
        matrix = numpy.frombuffer(b"".join(blobs), "<f4").reshape(len(rows), -1)
        return _Page(found, {entry: row for row, entry in enumerate(found)}, sum(found), matrix)


class PgVectors:
    """PostgreSQL keeps and compares vectors with the extension pgvector."""

    _FIND_EXTENSION = """
        SELECT CAST(CAST(extnamespace AS regnamespace) AS TEXT) FROM pg_extension
        WHERE extname = 'vector'"""
    # In `public`, so that the extension does not go when this application's schema is dropped.
    _CREATE_EXTENSION = "CREATE EXTENSION IF NOT EXISTS vector SCHEMA public"
    _IN_SPAN = "loom_vectors WHERE model = :model AND namespace >= :start AND namespace < :end"

    def __init__(self) -> None:
        self._schema = "public"  # The extension's, which need not be on the search path.

    def set_up(self, driver: Driver) -> None:
        try:
            self._schema = driver.transact(self._find_extension, atomic=True)
        except UnavailableError:
            raise
        except StorageError as error:
            raise StorageError(
                f"Search by meaning needs the PostgreSQL extension pgvector. Install it on the "
                f"server (the package postgresql-VERSION-pgvector on Debian and Ubuntu), and run "
                f"`CREATE EXTENSION vector` in this database as a superuser. Or leave out "
                f"`embedder`, and search by words alone. {error}"
            ) from error
        driver.transact(self._create_table, atomic=True)

    def _find_extension(self, sql: Sql) -> str:
        if not (rows := sql(self._FIND_EXTENSION)):
            sql("{LOCK_SCHEMA}")
            sql(self._CREATE_EXTENSION)
            rows = sql(self._FIND_EXTENSION)
        return str(rows[0][0])

    def _create_table(self, sql: Sql) -> None:
        sql("{LOCK_SCHEMA}")
        if ("loom_vectors",) in sql("{LIST_TABLES}"):
            return
        sql("{USE_SCHEMA_OF_STORE}")
        sql(f"""CREATE TABLE loom_vectors (
            entry BIGINT NOT NULL REFERENCES loom_entries ON DELETE CASCADE,
            model {{TEXT}} NOT NULL,
            namespace BYTEA NOT NULL,
            vector {self._schema}.vector NOT NULL,
            PRIMARY KEY (entry, model))""")
        # Otherwise a vector of over 500 numbers is kept apart from its row, and is slow to scan.
        sql("ALTER TABLE loom_vectors ALTER vector SET STORAGE MAIN")
        sql("CREATE INDEX loom_vectors_span ON loom_vectors (model, namespace)")

    def save(self, sql: Sql, model: str, entries: Sequence[int], vectors: Matrix) -> None:
        statement = f"""
            INSERT INTO loom_vectors
            SELECT id, :model, namespace, CAST(given.vector AS {self._schema}.vector)
            FROM unnest(CAST(:entries AS BIGINT[]), CAST(:vectors AS TEXT[])) given (entry, vector)
            JOIN loom_entries ON id = given.entry FOR KEY SHARE OF loom_entries
            ON CONFLICT DO NOTHING"""
        texts = [_literal(vector) for vector in vectors]
        sql(statement, {"model": model, "entries": list(entries), "vectors": texts})

    async def compare(self, workers: Workers, probe: Probe) -> tuple[dict[int, float], int]:
        score = f"{self._schema}.inner_product(vector, CAST(:query AS {self._schema}.vector))"
        statement = f"""
            (SELECT entry, {score} FROM {self._IN_SPAN} ORDER BY 2 DESC, 1 DESC LIMIT :limit)
            UNION ALL SELECT entry, {score} FROM loom_vectors
                WHERE model = :model AND entry = ANY(CAST(:also AS BIGINT[]))
            UNION ALL SELECT NULL, count(*) FROM {self._IN_SPAN}"""
        given = {"model": probe.model, "query": _literal(probe.vector), "limit": probe.limit}
        values = {**probe.span, **given, "also": list(probe.also)}
        found = dict(await workers.query(repr(probe.span), statement, values))
        return found, int(found.pop(None))


def _literal(vector: Matrix) -> str:
    return to_json(vector.tolist()).decode()
