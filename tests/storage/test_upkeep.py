import copy
import json
from datetime import UTC, datetime, timedelta

import anyio
import pytest
from attrs import evolve, frozen

from loom.codec import Log
from loom.errors import ConfigError
from loom.graph import NodeError, Update
from loom.message import Message, User
from loom.storage import _checkpointer
from tests.graph.parts import State, add, asks, chain, logs_itself, put, raises, returns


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
    built, init = [], User.__init__
    monkeypatch.setattr(User, "__init__", lambda *a, **k: built.append(1) or init(*a, **k))
    await graphs[0].execute(say(40), thread="t")
    assert 0 < len(built) < 10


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


async def test_prune_counts_the_old_threads_that_it_spared(db):
    await chain(db, a=logs_itself).execute(State(), thread="done")
    await chain(db, a=asks).execute(State(), thread="paused")
    with pytest.raises(NodeError):
        await chain(db, a=raises(OSError())).execute(State(), thread="failed")
    assert (await db.checkpointer.prune(older_than=timedelta(days=1))).spared == 0
    deleted = await db.checkpointer.prune(older_than=timedelta(0))
    assert (deleted, deleted.spared, copy.deepcopy(deleted).spared) == (1, 2, 2)
    assert (f"{deleted}", json.dumps(deleted), deleted + 1) == ("1", "1", 2)
    rest = await db.checkpointer.prune(older_than=timedelta(0), include_unfinished=True)
    assert (rest, rest.spared) == (2, 0)


@pytest.mark.parametrize(
    ("method", "function"),
    [("read_state", "replay_state"), ("prune_checkpoints", "fold_checkpoints")],
)
async def test_other_tasks_run_while_a_thread_is_replayed(db, monkeypatch, method, function):
    replay, loop_ran = getattr(_checkpointer, function), []

    def needs_the_loop(*arguments):
        anyio.from_thread.run_sync(loop_ran.append, True)  # Raises on the loop's own OS thread.
        return replay(*arguments)

    await chain(db, a=logs_itself).execute(State(), thread="t")
    monkeypatch.setattr(_checkpointer, function, needs_the_loop)
    assert await getattr(db.checkpointer, method)("t")
    assert loop_ran


async def test_threads_are_listed_and_deleted_by_prefix(db, other):
    inside = ["c_/", "c_/1", "c_/é", "c_/" + "\U0010ffff" * 249]
    outside = ["C_/1", "c7/1", "c_", "c_0/1", "x/c_/1"]
    graph = chain(other, a=returns(None))
    for name in inside + outside:
        await graph.execute(State(), thread=name)

    async def listed(**options):
        return [thread.id for thread in await db.checkpointer.list_threads(**options)]

    assert await listed(prefix="c_/") == inside
    assert await listed(prefix="c_/", after="c_/", limit=2) == inside[1:3]
    with pytest.raises(ConfigError, match="every thread"):
        await db.checkpointer.delete_threads("")
    assert await db.checkpointer.delete_threads("c_/") == len(inside)
    assert await listed() == outside and await graph.load("c_/1") is None
