import os
import shutil
import subprocess
import time

import anyio
import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from benchmarks.databases import POSTGRES, free_port
from loom.storage import Postgres, StorageError, UnavailableError, _leases, _postgres, open_database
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


@pytest.mark.parametrize("cursor", [psycopg.ClientCursor, psycopg.RawCursor])
async def test_a_pool_may_have_any_kind_of_cursor(address, cursor):
    with ConnectionPool(address, min_size=1, kwargs={"cursor_factory": cursor}) as pool:
        async with Postgres(pool) as db:
            await converse(db)


async def test_a_connection_string_opens_postgres(address, db):
    await db.store.put(("a",), "k", 1)
    async with open_database(make_conninfo(address, password="it's secret")) as same:
        assert await same.store.get(("a",), "k") == 1
        assert "secret" not in repr(same)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("trouble", ["busy pool", "blocked loop"])
async def test_renewal_needs_neither_the_callers_pool_nor_its_loop(
    address, raw, monkeypatch, trouble, anyio_backend
):
    monkeypatch.setattr(_leases, "LEASE_SECONDS", 0.5)
    ((schema,),) = raw("SELECT current_schema()")
    name = f"renews{os.getpid()}"

    async def choose_schema(connection):
        await connection.execute(f"SET search_path = {schema}")
        await connection.commit()

    def wait_for_renewal():
        before, deadline = raw("SELECT held_until FROM loom_threads"), time.monotonic() + 20
        while raw("SELECT held_until FROM loom_threads") == before:
            assert time.monotonic() < deadline
            time.sleep(0.02)

    async def node(state):
        if trouble == "busy pool":
            async with pool.connection():
                await anyio.to_thread.run_sync(wait_for_renewal)
        else:
            wait_for_renewal()
            where = f"FROM pg_stat_activity WHERE application_name = '{name}'"
            assert len(raw(f"SELECT pg_terminate_backend(pid, 5000) {where}")) == 2
            wait_for_renewal()

    source = make_conninfo(POSTGRES, application_name=name)
    pool = AsyncConnectionPool(source, min_size=1, configure=choose_schema, open=False)
    async with pool, Postgres(pool) as db:
        assert (await chain(db, a=node).execute(State())).done


@pytest.fixture
def role(address, raw):
    """A user of this test's own, who may create tables in the test's schema."""
    ((schema,),) = raw("SELECT current_schema()")
    name = f"user_{schema}"
    raw(f"CREATE ROLE {name} LOGIN PASSWORD 'test'; GRANT ALL ON SCHEMA {schema} TO {name}")
    yield name
    raw(f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("borrowed", [False, True])
async def test_writes_go_on_after_a_failover_through_a_read_only_node(
    address, raw, role, monkeypatch, borrowed, anyio_backend
):
    source = make_conninfo(address, user=role, password="test")
    with ConnectionPool(source, min_size=2) as pool:
        async with Postgres(pool if borrowed else source) as db:
            await db.store.put(("a",), "k", 1)
            pool.wait()
            raw(f"ALTER ROLE {role} SET default_transaction_read_only = on")
            where = f"FROM pg_stat_activity WHERE usename = '{role}'"
            raw(f"SELECT pg_terminate_backend(pid, 5000) {where}")
            assert await db.store.get(("a",), "k") == 1
            with monkeypatch.context() as patch:
                patch.setattr(_postgres, "RECONNECT_FOR", 0.3)
                with pytest.raises(UnavailableError, match="read-only"):
                    await db.store.put(("a",), "k", 2)
            raw(f"ALTER ROLE {role} RESET default_transaction_read_only")
            await db.store.put(("a",), "k", 3)
            assert await db.store.get(("a",), "k") == 3


@pytest.mark.parametrize(("first", "found"), [("$user", 1), ("{role}", None)])
async def test_a_later_user_schema_hides_nothing_but_a_named_one_is_separate(
    address, raw, role, first, found
):
    ((schema,),) = raw("SELECT current_schema()")
    path = f'-csearch_path="{first.format(role=role)}",{schema}'
    source = make_conninfo(address, user=role, password="test", options=path)
    async with Postgres(source) as db:
        await db.store.put(("a",), "k", 1)
    raw(f"CREATE SCHEMA AUTHORIZATION {role}")
    async with Postgres(source) as db:
        assert await db.store.get(("a",), "k") == found
