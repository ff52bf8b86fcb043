import pytest

from loom.errors import ConfigError
from loom.graph import (
    END,
    START,
    NodeError,
    ThreadMovedError,
    ThreadNotFoundError,
    ThreadPendingError,
    runtime,
)
from tests.graph.parts import (
    State,
    add,
    asks,
    chain,
    counted,
    fan,
    logs_itself,
    put,
    raises,
    with_nodes,
)


async def test_an_update_is_saved_runs_nothing_and_leaves_a_pause(db):
    ask = counted(asks)
    graph = chain(db, ask=ask)
    paused = await graph.execute(State(), thread="t")
    changed = await graph.update("t", put(answer="yes"), at=paused.location)
    db.checkpointer.cache.discard("t")
    assert await graph.load("t") == changed
    assert (changed.interrupts, changed.step, ask.calls) == (paused.interrupts, paused.step, 1)
    assert (await graph.resume("t", at=changed.location)).state.log == ("yes",)


async def test_a_finished_thread_stays_finished(db):
    graph = chain(db, a=logs_itself)
    await graph.execute(State(), thread="t")
    changed = await graph.update("t", add("note"))
    assert (changed.done, changed.state.log) == (True, ("a", "note"))
    assert [info.done for info in await db.checkpointer.list_threads()] == [True]


async def test_a_refused_update_changes_nothing(db):
    graph = chain(db, ask=asks)
    paused = await graph.execute(State(), thread="t")
    changed = await graph.update("t", add("first"))
    with pytest.raises(ThreadMovedError):
        await graph.update("t", add("second"), at=paused.location)
    with pytest.raises(NodeError, match="totl"):
        await graph.update("t", put(totl=1))
    with pytest.raises(ConfigError, match="takes an Update"):
        await graph.update("t", State())
    with pytest.raises(ThreadNotFoundError):
        await graph.update("other", add("x"))
    assert (await graph.load("t"), await graph.load("other")) == (changed, None)


async def test_what_an_update_removes_leaves_every_branch_and_the_disk(db):
    async def saves_then_asks(state):
        if state.answer is None:
            await runtime().save(add("own secret"))
        return await asks(state)

    graph = fan(db, a=saves_then_asks, b=asks, c=logs_itself)
    await graph.execute(State(("old secret",)), thread="t")
    await graph.update("t", put(log=("c",)))
    await db.checkpointer.prune_checkpoints("t")
    assert b"secret" not in (await db.checkpointer.read("t"))[0].data
    assert (await graph.resume("t", put(answer="yes"))).state.log == ("c", "yes", "yes")


async def test_a_graph_can_take_new_input_after_a_failure_but_not_after_a_pause(db):
    def graph(node):
        builder = with_nodes({"a": logs_itself, "b": node}, db).with_restart_after_failure()
        return builder.add_sequence(START, "a", "b", END).build()

    with pytest.raises(NodeError):
        await graph(raises(OSError())).execute(add("one"), thread="t")
    with pytest.raises(ThreadPendingError):
        await chain(db, a=logs_itself, b=asks).execute(add("two"), thread="t")
    assert (await graph(asks).execute(add("two"), thread="t")).state.log == ("one", "a", "two", "a")
    with pytest.raises(ThreadPendingError):
        await graph(asks).execute(add("three"), thread="t")
