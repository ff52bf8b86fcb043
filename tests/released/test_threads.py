"""Threads that the first release saved open whole, and resume with nothing run twice."""

import sqlite3
from contextlib import closing
from functools import reduce

import pytest
from attrs import evolve

from benchmarks.databases import POSTGRES, empty_database
from loom.agent import approve, ask, deny
from loom.codec import Log
from loom.graph import Update
from loom.storage import open_database
from tests.released import programs
from tests.released.programs import Desk, Graphs, Order, answer
from tests.released.stored import (
    assert_keeps,
    assert_opens_whole,
    assert_shows,
    read_bytes,
    read_json,
)
from tests.support import require

AGENTS = read_json("agents")

# The tables as the first release made them, so that opening them runs every later migration.
POSTGRES_TABLES = {
    "loom_format": "version INTEGER NOT NULL",
    "loom_threads": """
        id BIGINT GENERATED ALWAYS AS IDENTITY (START 1000) PRIMARY KEY,
        name TEXT COLLATE "C" NOT NULL UNIQUE, number BIGINT NOT NULL DEFAULT 0,
        stamp BIGINT NOT NULL DEFAULT 0, step BIGINT NOT NULL DEFAULT 0,
        done BOOLEAN NOT NULL DEFAULT TRUE, updated DOUBLE PRECISION NOT NULL,
        holder BIGINT, held_until DOUBLE PRECISION, waiter BIGINT, waits_until DOUBLE PRECISION""",
    "loom_checkpoints": """
        thread BIGINT NOT NULL, number BIGINT NOT NULL, stamp BIGINT NOT NULL,
        crc BIGINT NOT NULL, data BYTEA NOT NULL, PRIMARY KEY (thread, number)""",
    "loom_store": """
        namespace BYTEA NOT NULL, key BYTEA NOT NULL, value BYTEA NOT NULL,
        expires DOUBLE PRECISION, PRIMARY KEY (namespace, key)""",
}


def copy_to_postgres(path, address):
    import psycopg

    with closing(sqlite3.connect(path)) as source, psycopg.connect(address) as target:
        for table, columns in POSTGRES_TABLES.items():
            target.execute(f"CREATE TABLE {table} ({columns})")
            with target.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                for row in source.execute(f"SELECT * FROM {table}"):
                    copy.write_row(row)
        target.execute(
            "CREATE INDEX loom_store_expiry ON loom_store (expires) WHERE expires IS NOT NULL"
        )


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=["SQLite", "PostgreSQL"])
def address(request, tmp_path):
    path = tmp_path / "threads.db"
    path.write_bytes(read_bytes("threads.db"))
    if request.param == "SQLite":
        yield str(path)
        return
    require(POSTGRES, "LOOM_TEST_POSTGRES names no server")
    with empty_database("PostgreSQL") as fresh:
        copy_to_postgres(path, fresh)
        yield fresh


@pytest.fixture
async def db(address):
    async with open_database(address, create=False) as opened:
        yield opened


async def resumed(db, address, name, update=None, thread=None):
    """The final state, which a second worker must load too, and how often each node ran."""
    graphs, thread = Graphs(db), thread or name
    graph = getattr(graphs, name)()
    stopped = await graph.load(thread)
    assert not stopped.done
    done = await graph.resume(thread, update, at=stopped.location)
    assert done.done
    async with open_database(address) as other:
        assert (await getattr(Graphs(other), name)().load(thread)).state == done.state
    return done.state, graphs.runs


async def test_a_paused_parallel_step_keeps_what_its_finished_branches_did(db, address):
    (pause,) = (await Graphs(db).parallel().load("parallel")).interrupts
    assert (pause.node, pause.value) == ("asks", {"question": "Pot size?"})
    state, runs = await resumed(db, address, "parallel", answer("large"))
    assert runs == {"asks": 1, "join": 1}
    assert state == Order(
        notes=("start", "first", "asks", "last", "join"),
        events=Log(["first", "asks", "last"]),
        text="firstaskslast",
        prices={"fern": 7, "moss": 3},
        carrier="barge",
        count=11,
        answer="large",
    )


async def test_a_parallel_step_that_pauses_again_still_runs_no_branch_twice(db, address):
    graphs = Graphs(db)
    before = await graphs.parallel().load("parallel")
    again = await graphs.parallel().resume("parallel")
    assert again.interrupts == before.interrupts and graphs.runs == {"asks": 1}
    state, runs = await resumed(db, address, "parallel", answer("large"))
    assert (state.notes, state.count) == (("start", "first", "asks", "last", "join"), 11)
    assert runs == {"asks": 1, "join": 1}


@pytest.mark.parametrize(
    "update",
    [answer("accepted"), Update(lambda r: evolve(r, verdict="accepted")).inside("review")],
    ids=["through the parent", "inside"],
)
async def test_a_paused_subgraph_resumes_where_it_stopped(db, address, update):
    (pause,) = (await Graphs(db).subgraph().load("subgraph")).interrupts
    assert pause.node == "review/decide"
    state, runs = await resumed(db, address, "subgraph", update)
    assert state.notes == ("start", "open", "inspected", "accepted", "close")
    assert runs == {"review/decide": 1, "close": 1}


@pytest.mark.parametrize("thread", ["long_text", "pruned"])
async def test_a_long_text_is_rebuilt_from_its_patches(db, address, thread):
    state, runs = await resumed(db, address, "long_text", answer("yes"), thread)
    assert state.text == reduce(programs.revised, range(15), "") and runs == {"write": 3}


async def test_earlier_checkpoints_can_be_read_forked_and_pruned(db, address):
    graph = Graphs(db).long_text()
    history = await graph.history("long_text")
    assert {snapshot.state.count for snapshot in history} == set(range(13))
    for snapshot in history:
        assert snapshot.state.text == reduce(programs.revised, range(snapshot.state.count), "")
    await graph.fork(next(s for s in history if s.state.count == 5).location, thread="copy")
    state, runs = await resumed(db, address, "long_text", answer("yes"), "copy")
    assert state.text == reduce(programs.revised, range(15), "") and runs == {"write": 10}
    await db.checkpointer.prune_checkpoints("parallel", keep=1)
    state, _ = await resumed(db, address, "parallel", answer("large"))
    assert state.notes == ("start", "first", "asks", "last", "join")


async def test_a_failed_step_goes_on_from_its_last_save(db, address):
    state, runs = await resumed(db, address, "failed")
    assert state.notes == ("start", "pack", "charged", "receipt") and runs == {"charge": 1}


async def test_a_failed_branch_runs_again_without_its_siblings(db, address):
    state, runs = await resumed(db, address, "failed_branch")
    assert state.notes == ("start", "first", "fails", "last", "join")
    assert runs == {"fails": 1, "join": 1}


async def test_the_store_and_the_list_of_threads_open(db):
    assert await db.store.get(("growers", "g1"), "greenhouse") == {"wing": "north"}
    assert [item.key for item in await db.store.search(("growers",))] == ["greenhouse"]
    threads = await db.checkpointer.list_threads(limit=100)
    assert len(threads) == 11 and not any(thread.done for thread in threads)


@pytest.mark.parametrize("name", AGENTS)
async def test_an_agent_gets_its_approval_and_goes_on_through_compactions(db, address, name):
    expected, thread, numbers = AGENTS[name], f"agent-{name}", [*range(100, 125)]
    summarizing = programs.summarizing_model() if expected["summary"] else None
    desk = Desk(db, ["Shipped.", *map(programs.tray_call, numbers), "Checked."], summarizing)
    paused = await desk.agent.load(thread)
    assert_opens_whole(paused.state.conversation, expected)
    (pause,) = paused.interrupts
    assert (pause.value["tool"], pause.value["args"]) == ("ship", {"tray": "TR-4007"})

    done = await desk.agent.resume(thread, approve(pause), at=paused.location)
    assert done.state.outputs == {"agent": "Shipped."}
    assert (desk.shipped, desk.checked) == (["TR-4007"], [])

    done = await desk.agent.execute(ask("Check the other trays."), thread=thread)
    assert (desk.shipped, desk.checked) == (["TR-4007"], numbers)
    for request in desk.model.requests:
        assert_shows(request, expected)
    async with open_database(address) as other:
        agent = Desk(other, []).agent
        assert (await agent.load(thread)).state == done.state
        assert_keeps((await agent.load(thread)).state.conversation, expected)
        (earlier,) = [s for s in await agent.history(thread) if s.location == paused.location]
        assert_opens_whole(earlier.state.conversation, expected)


async def test_a_stored_request_for_approval_can_be_denied(db):
    desk = Desk(db, ["I will not ship it."])
    paused = await desk.agent.load("agent-compacted")
    done = await desk.agent.resume("agent-compacted", deny(paused.interrupts[0], "Frost is due."))
    assert done.done and not desk.shipped and "Frost is due." in desk.model.requests[0][-1].text
