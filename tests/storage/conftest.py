import pytest

from benchmarks.databases import POSTGRES, empty_database
from loom.storage import open_database
from tests.support import require


@pytest.fixture(params=["SQLite", "PostgreSQL"])
def address(request):
    require(request.param == "SQLite" or POSTGRES, "LOOM_TEST_POSTGRES names no server")
    with empty_database(request.param) as fresh:
        yield fresh


@pytest.fixture
async def db(address, anyio_backend):
    async with open_database(address) as opened:
        yield opened


@pytest.fixture
async def other(address, db):
    """The same database, as another process would have it open."""
    async with open_database(address) as opened:
        yield opened


@pytest.fixture
def raw(address):
    """Runs a statement behind Loom's back."""

    def run(statement):
        if "://" in address:
            import psycopg

            connection = psycopg.connect(address, autocommit=True)
        else:
            import sqlite3

            connection = sqlite3.connect(address, isolation_level=None)
        try:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []
        finally:
            connection.close()

    return run


@pytest.fixture
def vector_address(address, raw):
    """The address of a database that can take an embedder."""
    available = "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"
    require("://" not in address or raw(available), "the PostgreSQL server has no pgvector")
    return address
