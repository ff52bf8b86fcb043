import random
from datetime import UTC, datetime, timedelta

import pytest
from attrs import evolve, frozen

from loom.codec import Log
from loom.codec.shapes import Record
from loom.errors import ConfigError
from loom.graph import Update
from loom.message import Message, User
from loom.storage import SQLite
from tests.graph.parts import State, add, asks, chain, logs_itself, put, returns


@frozen
class Inner:
    messages: Log[Message]
    digest: str


@frozen
class Chat:
    inner: Inner = Inner(Log(), "digest " * 500)
    window: tuple[Message, ...] = ()


def say(index):
    def change(chat):
        inner = evolve(chat.inner, messages=chat.inner.messages.extended([User(f"<log {index}>")]))
        return Chat(inner, (*chat.window, User(f"<window {index}>" + "x" * 1000))[-5:])

    return Update(change)


async def test_each_message_is_stored_once(db, other):
    for index in range(80):
        done = await chain((db, other)[index % 2], Chat, a=returns(None)).execute(
            say(index), thread="t"
        )
    data = b"".join(checkpoint.data for checkpoint in await db.checkpointer.read("t"))
    assert (data.count(b"<log"), data.count(b"<window"), data.count(b"digest ")) == (80, 80, 500)
    assert len(data) < 80 * 1300
    db.checkpointer.cache.discard("t")
    assert await chain(db, Chat, a=returns(None)).load("t") == done


async def test_a_turn_handles_only_what_is_new_even_after_another_workers(db, other, monkeypatch):
    graphs = [chain(storage, Chat, a=returns(None)) for storage in (db, other)]
    for index in range(40):
        await graphs[index % 2].execute(say(index), thread="t")
    touched, encode, post_init = [], Record.encode, User.__init__
    monkeypatch.setattr(Record, "encode", lambda *args: touched.append(1) or encode(*args))
    monkeypatch.setattr(User, "__init__", lambda *a, **k: touched.append(1) or post_init(*a, **k))
    await graphs[0].execute(say(40), thread="t")
    assert len(touched) < 30


async def test_threads_are_listed_and_read_without_their_types(db):
    await chain(db, a=logs_itself).execute(State(), thread="b")
    await chain(db, a=asks).execute(State(), thread="B")
    paused, done = await db.checkpointer.list_threads()
    assert [(t.id, t.done, t.steps) for t in (paused, done)] == [("B", False, 0), ("b", True, 1)]
    assert abs(datetime.now(UTC) - done.updated) < timedelta(minutes=5)
    assert await db.checkpointer.list_threads(limit=1) == [paused]
    assert await db.checkpointer.list_threads(after="B") == [done]
    state = {"log": ["a"], "count": 0, "answer": None, "table": {}}
    assert await db.checkpointer.read_state("b") == state
    assert await db.checkpointer.read_state("c") is None


async def test_a_deleted_thread_is_gone_for_every_process(db, other, raw):
    graph = chain(db, a=logs_itself)
    await graph.execute(add("old"), thread="t")
    assert await other.checkpointer.delete_thread("t")
    assert not await other.checkpointer.delete_thread("t")
    assert raw("SELECT * FROM loom_checkpoints") == raw("SELECT * FROM loom_threads") == []
    assert (await graph.execute(add("new"), thread="t")).state.log == ("new", "a")


async def test_prune_takes_old_finished_threads_by_default(db, raw):
    async def prunes(state):
        assert await db.checkpointer.prune(older_than=timedelta(0), include_unfinished=True) == 2

    await chain(db, a=logs_itself).execute(State(), thread="old")
    await chain(db, a=asks).execute(State(), thread="paused")
    raw("UPDATE loom_threads SET updated = updated - 100 * 86400")
    await chain(db, a=logs_itself).execute(State(), thread="new")
    assert await db.checkpointer.prune(older_than=timedelta(days=90)) == 1
    assert [t.id for t in await db.checkpointer.list_threads()] == ["new", "paused"]
    await chain(db, a=prunes).execute(State(), thread="running")
    assert [t.id for t in await db.checkpointer.list_threads()] == ["running"]
    with pytest.raises(ConfigError):
        await db.checkpointer.prune(older_than=timedelta(days=-1))


async def test_old_checkpoints_can_be_pruned_under_a_running_thread(db, other):
    async def prunes(state):
        assert await other.checkpointer.prune_checkpoints("t", keep=2) == 2

    def graph(storage):
        return chain(
            storage, a=logs_itself, child=chain(b=logs_itself, c=returns(None), d=prunes, ask=asks)
        )

    paused = await graph(db).execute(State(), thread="t")
    assert len(await graph(other).history("t")) == 4
    assert await db.checkpointer.prune_checkpoints("t") == 3
    done = await graph(other).resume("t", put(answer="yes"), at=paused.location)
    assert done.state.log == ("a", "child/b", "yes")
    assert await graph(db).load("t") == done


async def test_the_cache_is_bounded_by_threads_and_by_bytes(db):
    cache = db.checkpointer.cache
    cache.max_threads, cache.max_bytes = 3, 5000
    graph = chain(db, a=logs_itself)
    for index in range(5):
        await graph.execute(State(), thread=str(index))
    assert len(cache) == 3
    assert (await graph.execute(add("x" * 6000), thread="0")).state.log[0] == "a"
    assert len(cache) == 1


async def test_deleted_data_leaves_the_file_and_its_space_is_reused(tmp_path):
    def on_disk():
        return b"".join(
            file.read_bytes() for file in tmp_path.glob("a.db*") if "shm" not in file.name
        )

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


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_no_fragment_of_a_row_that_has_moved_is_left(tmp_path, anyio_backend):
    chance, path = random.Random(2), tmp_path / "a.db"
    async with SQLite(path) as db:
        graph = chain(db, a=returns(None))
        for thread in chance.choices(range(100), k=2500):
            text = f"<secret{thread}>" * chance.choice([1, 3, 10, 40])
            await graph.execute(add(text), thread=str(thread))
    for thread in chance.sample(range(100), 80):
        async with SQLite(path) as db:
            await db.checkpointer.delete_thread(str(thread))
        assert f"<secret{thread}>".encode() not in path.read_bytes()
