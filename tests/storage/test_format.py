import shutil
import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import anyio
import attrs
import pytest

from loom.codec import Log
from loom.graph import CheckpointError, Update
from loom.storage import FormatError, SQLite, StorageError, open_database
from loom.storage import _schema as schema
from tests.graph.parts import State, add, asks, chain, logs_itself, put, returns
from tests.storage import version_1

FIXTURE = Path(__file__).with_name("version-1.db")


def state_with(**fields):
    made = {
        name: attrs.field(type=kind, default=default) for name, (kind, default) in fields.items()
    }
    return attrs.make_class("State", made, frozen=True)


async def test_a_version_1_database_opens_whole(tmp_path):
    async with SQLite(shutil.copy(FIXTURE, tmp_path)) as db:
        graph = version_1.build(db)
        assert (await graph.load("case")).interrupts[0].value == {"amount": 4.5}
        assert len(await graph.history("case")) > 2
        assert (await graph.resume("case", put(approved=True))).state == version_1.Case(
            Log(version_1.MESSAGES), ("b", "c"), {2: Decimal("4.50")}, approved=True
        )
        assert await db.store.get(("customers", "c7"), "router") == {"band": "dual"}


async def test_a_migration_runs_once_and_a_failed_one_changes_nothing(
    db, address, raw, monkeypatch
):
    def extend(sql):
        sql("ALTER TABLE loom_store ADD COLUMN extra BIGINT")

    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, extend, extend])
    with pytest.raises(StorageError):
        await open_database(address).__aenter__()
    assert raw("SELECT version FROM loom_format") == [(1,)]
    schema.MIGRATIONS.pop()
    for _ in range(2):
        async with open_database(address):
            assert raw("SELECT version FROM loom_format") == [(2,)]


async def test_many_workers_can_create_one_database_at_once(address, raw):
    async def opens():
        async with open_database(address):
            pass

    async with anyio.create_task_group() as group:
        for _ in range(6):
            group.start_soon(opens)
    assert raw("SELECT version FROM loom_format") == [(1,)]


@pytest.mark.parametrize(
    ("statement", "message"),
    [("UPDATE loom_format SET version = 99", "newer"), ("DROP TABLE loom_store", "damaged")],
)
async def test_a_newer_or_incomplete_database_is_refused(db, address, raw, statement, message):
    raw(statement)
    with pytest.raises(FormatError, match=message):
        await open_database(address).__aenter__()


@pytest.mark.parametrize("kind", ["text", "foreign", "newer", "cut", "overwritten"])
async def test_a_file_that_is_refused_is_untouched(tmp_path, kind):
    path, good = tmp_path / "a.db", FIXTURE.read_bytes()
    damaged = good[:8192] + b"\xff" * 4096 + good[12288:]
    contents = {
        "text": b"name,age\n" * 99,
        "newer": good,
        "cut": good[:9000],
        "overwritten": damaged,
    }
    path.write_bytes(contents.get(kind, b""))
    changes = {"foreign": "CREATE TABLE users (a)", "newer": "UPDATE loom_format SET version = 2"}
    if kind in changes:
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute(changes[kind])
    before = path.read_bytes()
    with pytest.raises(FormatError, match=r"a\.db"):
        await SQLite(path).__aenter__()
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE loom_checkpoints SET crc = crc + 1 WHERE number = 2",
        *(f"DELETE FROM loom_checkpoints WHERE number = {number}" for number in (1, 2, 3)),
        "DELETE FROM loom_checkpoints",
    ],
)
async def test_a_damaged_thread_is_reported_and_can_be_deleted(db, other, raw, statement):
    await chain(db, a=logs_itself, b=logs_itself).execute(State(), thread="t")
    raw(statement)
    with pytest.raises((FormatError, CheckpointError), match="'t'.* damaged"):  # noqa: RUF043
        await chain(other, a=logs_itself).execute(add("x"), thread="t")
    assert await other.checkpointer.delete_thread("t")


async def test_a_mistyped_address_creates_nothing(address, tmp_path):
    with pytest.raises(StorageError, match=r"not exist|not a Loom database"):
        await open_database(address, create=False).__aenter__()
    assert not await anyio.Path(address).exists()
    with pytest.raises(StorageError, match="no folder"):
        await SQLite(tmp_path / "typo" / "a.db").__aenter__()
    with pytest.raises(StorageError, match="async with"):
        await open_database(address).store.get(("a",), "b")


async def test_a_new_field_loads_old_threads_and_a_new_default_changes_none(db, other):
    old = state_with(count=(int, 1))
    new = state_with(count=(int, 2), log=(tuple[str, ...], ("default",)))
    await chain(db, old, a=returns(None)).execute(old(), thread="t")
    done = await chain(db, new, a=logs_itself).execute(add("x"), thread="t")
    assert done.state == new(1, ("default", "x", "a"))
    assert await chain(other, new, a=logs_itself).load("t") == done


async def test_a_nested_value_written_by_older_code_gains_its_new_field(db, other):
    inner_old, inner_new = state_with(a=(int, 0)), state_with(a=(int, 0), log=(tuple[str, ...], ()))
    old, new = (state_with(inner=(inner | None, None)) for inner in (inner_old, inner_new))
    graph = chain(db, new, a=returns(None))
    await graph.execute(new(), thread="t")
    await chain(other, old, a=returns(None)).execute(put(inner=inner_old(5)), thread="t")
    await graph.execute(Update(lambda s: new(add("x").apply(s.inner))), thread="t")
    assert await db.checkpointer.read_state("t") == {"inner": {"a": 5, "log": ["x"]}}


@pytest.mark.parametrize("fields", [{"total": (str, "")}, {"renamed": (int, 0)}])
async def test_a_changed_type_is_named_and_loses_nothing(db, fields):
    old = state_with(total=(int, 5))
    done = await chain(db, old, a=returns(None)).execute(old(), thread="t")
    with pytest.raises(CheckpointError, match="total"):
        await chain(db, state_with(**fields), a=returns(None)).execute(put(), thread="t")
    assert await chain(db, old, a=returns(None)).load("t") == done


async def test_a_removed_node_is_named_and_loses_nothing(db):
    paused = await chain(db, child=chain(ask=asks)).execute(State(), thread="t")
    for graph, name in (
        (chain(db, b=asks), "'child'"),
        (chain(db, child=chain(b=asks)), "child/ask"),
    ):
        with pytest.raises(CheckpointError, match=name):
            await graph.resume("t", put(answer="yes"))
    assert await chain(db, child=chain(ask=asks)).load("t") == paused
    assert (await chain(db, b=logs_itself).execute(put(), thread="t", restart=True)).done
