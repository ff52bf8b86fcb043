import pytest

from loom.storage import SQLite


@pytest.fixture
async def db(anyio_backend):
    async with SQLite(":memory:") as opened:
        yield opened
