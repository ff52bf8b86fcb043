"""Where the store's vectors are kept, and how the nearest are found.

Both databases compare the query with every vector of the namespaces searched. An approximate
index would be one graph for all tenants, in which one tenant's values decide another's results.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from attrs import frozen
from pydantic_core import to_json

from loom.storage._driver import Driver, Sql
from loom.storage._errors import StorageError, UnavailableError
from loom.storage._workers import Workers
from loom.vectors import Matrix

PAGE_BYTES = 3_000_000
"""How much SQLite compares in one job. Other users' jobs run between the pages."""


@frozen
class Probe:
    """A search by meaning.

    Attributes:
        span: The `start` and `end` of the namespaces to search.
        model: The embedder's name and the length of its vectors. Only such vectors are compared.
        vector: The query, as one unit vector.
        limit: How many of the nearest entries are wanted.
        also: Entries whose similarity is wanted even if they are not among the nearest.
    """

    span: Mapping[str, bytes]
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


class BlobVectors:
    """SQLite keeps each vector as little-endian 32-bit floats, and numpy compares them."""

    _INSERT = """
        INSERT OR IGNORE INTO loom_vectors
        SELECT id, :model, namespace, :vector FROM loom_entries WHERE id = :entry"""
    # Two ranges, since SQLite would scan a namespace from its start for `(a, b) > (:a, :b)`.
    _PAGE = """
        SELECT entry, vector, namespace FROM loom_vectors
        WHERE model = :model AND namespace = :start AND entry > :entry
        UNION ALL SELECT entry, vector, namespace FROM loom_vectors
        WHERE model = :model AND namespace > :start AND namespace < :end
        ORDER BY namespace, entry LIMIT :limit"""

    def set_up(self, driver: Driver) -> None:
        """The table is part of the schema."""

    def save(self, sql: Sql, model: str, entries: Sequence[int], vectors: Matrix) -> None:
        for entry, vector in zip(entries, vectors.astype("<f4"), strict=True):
            sql(self._INSERT, {"model": model, "entry": entry, "vector": vector.tobytes()})

    async def compare(self, workers: Workers, probe: Probe) -> tuple[dict[int, float], int]:
        import numpy

        size = max(PAGE_BYTES // probe.vector.nbytes, 1)
        place = {**probe.span, "model": probe.model, "entry": 0, "limit": size}
        found: dict[int, float] = {}

        def compare_page(sql: Sql) -> tuple[int, int, bytes]:
            """Return how many rows the page has, and the entry and namespace of its last."""
            rows = sql(self._PAGE, place)
            if not rows:
                return 0, 0, b""
            entries, blobs, namespaces = zip(*rows, strict=True)
            matrix = numpy.frombuffer(b"".join(blobs), "<f4").reshape(len(rows), -1)
            # Unlike `@`, this starts no threads, and gives equal vectors equal scores.
            scores = numpy.einsum("ij,j->i", matrix, probe.vector)
            nearest = numpy.lexsort((entries, scores))[-probe.limit :].tolist()
            wanted = [row for row, entry in enumerate(entries) if entry in probe.also]
            found.update({entries[row]: float(scores[row]) for row in nearest + wanted})
            return len(rows), entries[-1], namespaces[-1]

        compared = 0
        while True:
            count, place["entry"], place["start"] = await workers.read("", compare_page)
            compared += count
            if count < size:
                return found, compared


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
