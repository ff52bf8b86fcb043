"""What SQLite's files hold after a deletion, and how its write-ahead log is kept."""

import random
import sqlite3
import time
from contextlib import closing
from datetime import timedelta

import anyio
import pytest

from loom.storage import SQLite, _sqlite
from tests.graph.parts import State, add, chain, logs_itself, put, returns


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def on_disk(tmp_path):
    return lambda: b"".join(
        file.read_bytes() for file in tmp_path.glob("a.db*") if "shm" not in file.name
    )


@pytest.fixture
def watch(monkeypatch):
    """Functions in this list are called before each statement on Loom's connections."""
    watchers, connect = [], sqlite3.connect

    class Watched(sqlite3.Connection):
        def execute(self, statement, *values):
            for watcher in watchers:
                watcher(self, statement)
            return super().execute(statement, *values)

    def watched_connect(*arguments, **options):
        factory = Watched if options.get("uri") else sqlite3.Connection
        return connect(*arguments, **options, factory=factory)

    monkeypatch.setattr(sqlite3, "connect", watched_connect)
    return watchers


async def test_deleted_data_leaves_the_file_and_its_space_is_reused(tmp_path, on_disk):
    async with SQLite(tmp_path / "a.db") as db:
        graph, sizes = chain(db, a=logs_itself), []
        for _ in range(3):
            for index in range(60):
                await graph.execute(
                    add(f"secret{index % 3} " * index * 9), thread=f"name{index % 3}"
                )
            await db.store.put(("a",), "b", "secret3")
            assert b"secret0" in on_disk()
            await db.checkpointer.delete_thread("name0")
            assert b"secret0" not in on_disk()
            await graph.execute(put(log=()), thread="name1")
            await db.checkpointer.prune_checkpoints("name1")
            assert b"secret1" not in on_disk()
            await db.checkpointer.prune(older_than=timedelta(0))
            await db.store.delete(("a",), "b")
            assert b"secret" not in on_disk()
            assert b"name0" not in on_disk()
            sizes.append(len(on_disk()))
    assert sizes[-1] <= sizes[0] * 1.1


@pytest.mark.parametrize("small_file", [_sqlite.SMALL_FILE, 0])
async def test_erasing_leaves_no_fragment_of_a_row_that_has_moved(
    tmp_path, on_disk, monkeypatch, small_file
):
    monkeypatch.setattr(_sqlite, "SMALL_FILE", small_file)
    chance = random.Random(2)
    async with SQLite(tmp_path / "a.db") as db:
        graph = chain(db, a=returns(None))
        for index, name in enumerate(chance.choices(range(60), k=900)):
            repeats = chance.choice([1, 3, 10, 40])
            await graph.execute(add(f"<said {name}>" * repeats), thread=str(name))
            await db.store.put((f"<id {name}>",), str(index % 7), f"<fact {name}>" * repeats)
        for name in chance.sample(range(60), 30):
            await db.checkpointer.delete_thread(str(name))
            assert f"<said {name}>".encode() not in on_disk()
            assert await db.store.delete_all((f"<id {name}>",))
            assert f"<fact {name}>".encode() not in on_disk()
            assert f"<id {name}>".encode() not in on_disk()


async def test_only_erasing_rewrites_the_file(tmp_path, watch):
    statements = []
    watch.append(lambda _, statement: statements.append(statement))
    async with SQLite(tmp_path / "a.db") as db:
        await db.store.put(("a",), "kept", 1)
        await db.store.put(("a",), "deleted", 1)
        await db.store.put(("a",), "expired", 1, ttl=timedelta(microseconds=1))
        await anyio.sleep(0.01)
        assert await db.store.delete(("a",), "deleted")
        assert await db.store.purge_expired() == 1
        assert await db.checkpointer.prune(older_than=timedelta(0)) == 0
        assert "VACUUM" not in statements
        assert await db.store.delete_all(("a",)) == 1
    assert statements.count("VACUUM") == 1


async def test_a_reader_puts_off_an_erasure_but_does_not_prevent_it(
    tmp_path, on_disk, monkeypatch, caplog
):
    monkeypatch.setattr(_sqlite, "READER_WAIT", 0.05)
    # While a second process has the file open, SQLite does not remove the WAL on closing.
    async with SQLite(tmp_path / "a.db") as second, SQLite(tmp_path / "a.db") as db:
        await second.store.put(("a",), "k", "secret")
        with closing(sqlite3.connect(tmp_path / "a.db")) as backup:
            backup.executescript("BEGIN; SELECT * FROM loom_store")
            assert await db.store.delete_all(("a",)) == 1
        assert "being read by another program" in caplog.text
        await db.__aexit__()
        assert b"secret" not in on_disk()


async def test_a_lease_does_not_run_down_during_a_rewrite(tmp_path, watch):
    def held_until():
        with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
            return connection.execute("SELECT held_until FROM loom_threads").fetchone()[0]

    watch.append(lambda _, statement: statement == "VACUUM" and time.sleep(0.3))
    async with SQLite(tmp_path / "a.db") as db, db.checkpointer.hold("t", 1) as hold:
        db._leases.stop()
        await hold.claim(None)
        before = held_until()
        await db.store.delete_all(("a",))
        assert held_until() >= before + 0.3


async def test_the_wal_is_flushed_only_while_nobody_can_commit(tmp_path, watch):
    """A commit during a flush is what SQLite's WAL-reset bug needs."""
    path, flushes, automatic = tmp_path / "a.db", [], set()

    def try_to_commit(connection, statement):
        automatic.update(connection.cursor().execute("PRAGMA wal_autocheckpoint").fetchone())
        if "wal_checkpoint" in statement:
            with closing(sqlite3.connect(path, timeout=0)) as rival:
                try:
                    rival.execute("BEGIN IMMEDIATE")
                    flushes.append("unprotected")
                except sqlite3.OperationalError:
                    flushes.append("protected")

    watch.append(try_to_commit)
    async with SQLite(path) as db:
        for index in range(60):
            await db.store.put(("a",), str(index), "x" * 100_000)
            assert (tmp_path / "a.db-wal").stat().st_size < 1.3 * _sqlite.MAX_WAL_BYTES
        await chain(db, a=logs_itself).execute(State(), thread="t")
        await db.checkpointer.delete_thread("t")
    assert (set(flushes), automatic) == ({"protected"}, {0})
