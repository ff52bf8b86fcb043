import os
import shutil
import subprocess
import time
import traceback

import anyio
import psycopg
import pytest
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from benchmarks.databases import free_port
from loom.errors import LoomError
from loom.storage import Postgres, StorageError
from tests.graph.parts import State, add, chain, logs_itself
from tests.support import require

pytestmark = pytest.mark.parametrize("address", ["PostgreSQL"], indirect=True)


async def converse(db):
    graph = chain(db, a=logs_itself)

    async def talk(thread):
        for _ in range(8):
            await graph.execute(add("x"), thread=thread)
        db.checkpointer.cache.discard(thread)
        assert (await graph.load(thread)).state.log == ("x", "a") * 8
        await db.store.put(("a",), thread, 1)

    async with anyio.create_task_group() as group:
        for thread in "pqrstu":
            group.start_soon(talk, thread)
    assert len(await db.store.search()) == 6


async def test_the_callers_pool_is_used_and_left_as_it_was(address):
    options = {"row_factory": dict_row, "prepare_threshold": 0}
    with ConnectionPool(address, min_size=1, max_size=1, kwargs=options) as pool:
        async with Postgres(pool) as db:
            await converse(db)
        with pool.connection() as connection:
            assert not connection.autocommit
            query = "SELECT * FROM pg_prepared_statements"
            assert connection.execute(query, prepare=False).fetchall() == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_async_pool_is_accepted(address, anyio_backend):
    async with AsyncConnectionPool(address, min_size=2, open=False) as pool, Postgres(pool) as db:
        await converse(db)


@pytest.fixture
def pooler(address, tmp_path):
    """PgBouncer, which hands each transaction to the next of its server connections."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    require(program, "pgbouncer is not installed")
    server, port = psycopg.conninfo.conninfo_to_dict(address), free_port()
    search_path = server.pop("options").removeprefix("-c")
    target = " ".join(f"{key}={value}" for key, value in server.items())
    (tmp_path / "pooler.ini").write_text(
        f"[databases]\nloom = {target} connect_query='SET {search_path}'\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
        "server_reset_query_always = 1\nserver_reset_query = DEALLOCATE ALL\n"
    )
    user = ["-u", "nobody"] if os.geteuid() == 0 else []
    url = f"postgresql://anyone@127.0.0.1:{port}/loom"
    with subprocess.Popen([program, "-q", *user, tmp_path / "pooler.ini"]) as process:
        try:
            while process.poll() is None and psycopg.pq.PGconn.ping(url.encode()):
                time.sleep(0.02)
            yield url
        finally:
            process.terminate()


async def test_it_works_behind_a_transaction_pooler(pooler):
    async with Postgres(pooler) as db:
        await converse(db)


async def test_a_run_outlives_dropped_connections(address, raw):
    name = f"dropped{os.getpid()}"

    async def drops(state):
        where = f"FROM pg_stat_activity WHERE application_name = '{name}'"
        assert raw(f"SELECT pg_terminate_backend(pid, 5000) {where}")
        return add("dropped")

    async with Postgres(f"{address}&application_name={name}") as db:
        done = await chain(db, a=drops, b=drops).execute(State())
    assert done.state.log == ("dropped", "dropped")


async def test_a_commit_whose_reply_was_lost_counts_once(db, monkeypatch):
    commit, calls = psycopg.Connection.commit, []

    def lose_every_other_reply(connection):
        commit(connection)
        calls.append(1)
        if len(calls) % 2:
            connection.close()
            raise psycopg.OperationalError("connection lost")

    monkeypatch.setattr(psycopg.Connection, "commit", lose_every_other_reply)
    graph = chain(db, a=logs_itself)
    for _ in range(2):
        await graph.execute(add("x"), thread="t")
    assert [len(snapshot.state.log) for snapshot in await graph.history("t")] == [4, 3, 2, 1]


async def test_a_simulated_full_disk_leaves_the_last_checkpoint_whole(db, raw):
    raw(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END $$; "
        "CREATE TRIGGER refuse BEFORE INSERT ON loom_checkpoints FOR EACH ROW "
        "WHEN (NEW.number = 3) EXECUTE FUNCTION refuse()"
    )
    graph = chain(db, a=logs_itself, b=logs_itself)
    with pytest.raises(StorageError, match="No space left"):
        await graph.execute(State(), thread="t")
    raw("DROP TRIGGER refuse ON loom_checkpoints")
    assert (await graph.resume("t")).state.log == ("a", "b")


@pytest.mark.parametrize("form", ["{}@127.0.0.1:{}/d", "{}%zz@127.0.0.1:{}/d", "a@{}@127.0.0.1:{}"])
async def test_errors_never_show_the_password(address, form):
    secret = "hunter" + "2"
    with pytest.raises(LoomError) as caught:
        async with Postgres("postgresql://user:" + form.format(secret, free_port())):
            pass
    assert secret not in "".join(traceback.format_exception(caught.value))
