import json
import sqlite3
from contextlib import closing

import anyio
import attrs
import pytest

from benchmarks.databases import POSTGRES, empty_database
from loom.graph import END, START, Builder, Interrupt, Update
from loom.storage import open_database
from tests.support import require

TRAP = "\x1b[2J\x9b\u202e[bold]é"
THREADS = ["case-1", "case-10", "paused", TRAP]


@attrs.frozen
class Case:
    note: str = ""


async def work(state):
    return Interrupt("why?") if state.note == "paused" else None


async def fill(address):
    async with open_database(address) as db:
        builder = Builder(Case).add_node("work", work).add_sequence(START, "work", END)
        graph = builder.with_checkpointer(db.checkpointer).build()
        for name in THREADS:
            await graph.execute(Update(lambda _, name=name: Case(name)), thread=name)


@pytest.fixture(params=["SQLite", "PostgreSQL"])
def db(request):
    require(POSTGRES or request.param == "SQLite", "LOOM_TEST_POSTGRES is not set")
    with empty_database(request.param) as address:
        anyio.run(fill, address)
        yield address


def names(loom, db):
    return {row["thread"] for row in json.loads(loom("threads", "list", db, "--json").out)}


def test_list_and_show_keep_text_as_text(loom, db):
    listed = loom("threads", "list", db).out
    assert "unfinished" in listed and "[bold]é" in listed and "4 threads" in listed
    shown = loom("threads", "show", db, TRAP).out
    assert (listed + shown).replace("\n", "").isprintable()
    assert (json.loads(shown)["status"], json.loads(shown)["state"]) == ("finished", {"note": TRAP})


@pytest.mark.parametrize("command", ["show", "delete"])
def test_an_unknown_thread_is_named(loom, db, command):
    ran = loom("threads", command, db, "case-")
    assert ran.code == 2 and "no thread 'case-'" in ran.err


def test_deleting_asks_first(loom, db):
    for answer in (b"", b"\n", b"n\n"):
        ran = loom("threads", "delete", db, "case-1", stdin=answer)
        assert ran.code == 2 and "Nothing was deleted" in ran.err
    assert names(loom, db) == {*THREADS}
    assert loom("threads", "delete", db, "case-1", stdin=b"y\n").code == 0
    assert loom("threads", "delete", db, TRAP, "--yes").code == 0
    assert names(loom, db) == {"case-10", "paused"}


def test_pruning_asks_first_and_spares_recent_and_unfinished_threads(loom, db):
    prune = ("threads", "prune", db, "--older-than")
    assert "a number and a unit" in loom(*prune, "90", "--yes").err
    assert "Deleted 0 threads" in loom(*prune, "90d").out
    assert "Delete 3 of 4 threads" in loom(*prune, "0s", stdin=b"n\n").out
    assert names(loom, db) == {*THREADS}
    assert "Deleted 3 threads.\nSpared 1 unfinished thread." in loom(*prune, "0s", "--yes").out
    assert "Deleted 0 threads.\nSpared 1 unfinished thread." in loom(*prune, "0s").out
    assert names(loom, db) == {"paused"}
    loom(*prune, "0s", "--yes", "--include-unfinished")
    assert names(loom, db) == set()


def test_a_mistyped_path_creates_nothing(loom, tmp_path):
    for command, *rest in (["list"], ["show", "a"], ["delete", "a"], ["prune", "--older-than=1d"]):
        ran = loom("threads", command, "ap.db", *rest)
        assert ran.code == 2 and "ap.db" in ran.err
    assert list(tmp_path.iterdir()) == []


def test_another_programs_database_is_left_alone(loom, tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as other:
        other.execute("CREATE TABLE orders (id)")
    before = (tmp_path / "shop.db").read_bytes()
    assert "not a Loom database" in loom("threads", "list", "shop.db").err
    assert (tmp_path / "shop.db").read_bytes() == before
