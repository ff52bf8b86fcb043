import pytest

from loom.storage import SQLite


@pytest.fixture
async def db(tmp_path):
    async with SQLite(tmp_path / "agent.db") as database:
        yield database
