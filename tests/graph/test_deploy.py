"""Old and new workers share one database, while a thread stays paused."""

import pytest
from attrs import evolve, frozen

from loom.graph import END, START, Builder, CheckpointError, Interrupt, Update, runtime
from loom.storage import SQLite
from tests.graph.parts import add, put


@frozen
class Old:
    log: tuple[str, ...] = ()
    lang: str = "en"
    answer: str | None = None


@frozen
class Added(Old):
    tier: str = "free"


@frozen
class Renamed:
    log: tuple[str, ...] = ()
    language: str = "en"
    answer: str | None = None
    tier: str = "free"


def renaming(old, new):
    def migrate(state):
        if old in state:
            state[new] = state.pop(old)
        return state

    return migrate


async def asks(state):
    if not state.log:
        await runtime().save(add("asked"))
    language = state.language if isinstance(state, Renamed) else state.lang
    return Interrupt("ok?") if state.answer is None else add(f"answered in {language}")


async def works(state):
    return add("worked")


def worker(state, db, parallel=True, migrate=None):
    builder = Builder(state).with_checkpointer(db.checkpointer, migrate=migrate)
    builder.add_node("ask", asks).add_node("work", works)
    if parallel:
        return builder.add_sequence(START, "ask", END).add_sequence(START, "work", END).build()
    return builder.add_sequence(START, "ask", "work", END).build()


@pytest.fixture(params=["one process", "two processes"])
async def databases(request, tmp_path, anyio_backend):
    async with SQLite(tmp_path / "app.db") as first, SQLite(tmp_path / "app.db") as second:
        yield first, first if request.param == "one process" else second


@pytest.mark.parametrize("parallel", [False, True])
async def test_an_added_and_then_a_renamed_field_deploy_under_a_paused_thread(databases, parallel):
    here, there = databases
    old, added = worker(Old, here, parallel), worker(Added, there, parallel)
    paused = await old.execute(Old(lang="hi"), thread="t")

    assert (await added.update("t", put(tier="gold"))).interrupts == paused.interrupts
    assert (await old.resume("t", put(lang="ta"))).interrupts == paused.interrupts
    assert (await added.load("t")).state.tier == "gold"

    backwards = worker(Added, there, parallel, renaming("language", "lang"))
    renamed = worker(Renamed, here, parallel, renaming("lang", "language"))
    for _ in range(2):
        assert (await renamed.resume("t")).state.language == "ta"
        again = await backwards.resume("t")
        assert (again.state.lang, again.interrupts) == ("ta", paused.interrupts)

    done = await renamed.resume("t", put(answer="yes"))
    assert done.state == Renamed(("asked", "answered in ta", "worked"), "ta", "yes", "gold")
    assert "lang" not in await here.checkpointer.read_state("t")
    assert (await renamed.history("t"))[-1].state.language == "hi"
    assert await worker(Renamed, there, parallel).load("t") == done


async def test_a_rename_without_migrate_is_refused_and_changes_nothing(db):
    await worker(Old, db).execute(Old(lang="hi"), thread="t")
    stored = await db.checkpointer.read("t")
    with pytest.raises(CheckpointError, match=r"lang.*migrate"):
        await worker(Renamed, db).resume("t", put(answer="yes"))
    assert await db.checkpointer.read("t") == stored


async def test_a_fork_by_an_old_worker_keeps_the_fields_that_it_does_not_know(db):
    paused = await worker(Added, db).execute(Added(tier="gold"), thread="t")
    await worker(Old, db).fork(paused.location, thread="copy")
    await worker(Old, db).resume("copy", put(answer="yes"))
    assert (await worker(Added, db).load("copy")).state.tier == "gold"


async def test_a_failing_migrate_is_named(db):
    await worker(Old, db).execute(Old(), thread="t")
    with pytest.raises(CheckpointError, match=r"migrate.*KeyError"):
        await worker(Old, db, migrate=lambda state: state["missing"]).load("t")


async def test_a_subgraph_migrates_its_own_state(db):
    def around(state, migrate=None):
        builder = Builder(Old).with_checkpointer(db.checkpointer).add_sequence(START, "in", END)
        return builder.add_subgraph(
            "in",
            worker(state, db, migrate=migrate),
            enter=lambda outer: state((), outer.lang, outer.answer),
            leave=lambda outer, inner: evolve(outer, log=inner.log),
        ).build()

    await around(Old).execute(Old(lang="hi"), thread="t")
    answer = Update(lambda s: evolve(s, answer="yes"))
    done = await around(Renamed, renaming("lang", "language")).resume("t", answer)
    assert done.state.log == ("asked", "answered in hi", "worked")
