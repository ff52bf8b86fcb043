"""The contract between a graph and its checkpointer, on both backends."""

import anyio
import pytest
from attrs import evolve

from loom.codec import CodecError
from loom.errors import ConfigError
from loom.graph import (
    END,
    START,
    Interrupt,
    NodeError,
    StepLimitError,
    ThreadExistsError,
    ThreadMovedError,
    ThreadNotFoundError,
    ThreadPendingError,
    Update,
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
    returns,
    with_nodes,
)


async def test_turns_build_on_each_other_whoever_takes_them(db, other):
    for index, storage in enumerate([db, db, other, db, other]):
        snapshot = await chain(storage, a=logs_itself).execute(add(str(index)), thread="t")
    assert "".join(snapshot.state.log) == "0a1a2a3a4a"
    assert await chain(db, a=logs_itself).load("t") == snapshot
    assert await chain(db, a=logs_itself).load("unknown") is None


async def test_a_step_is_saved_before_the_next_begins(db, other):
    async def looks(state):
        seen = await chain(other, a=logs_itself, b=looks).load(runtime().thread)
        assert (seen.state, seen.next) == (state, ("b",))

    assert (await chain(db, a=logs_itself, b=looks).execute(State())).location.thread


async def test_a_pause_is_answered_once(db, other):
    paused = await chain(db, a=logs_itself, ask=asks).execute(State(), thread="t")
    graph = chain(other, a=logs_itself, ask=asks)
    assert await graph.load("t") == paused
    assert paused.interrupts[0].value == {"question": "ok?"}
    done = await graph.resume("t", put(answer="yes"), at=paused.location)
    assert (done.state.log, done.interrupts) == (("a", "yes"), ())
    for at in (paused.location, None):
        with pytest.raises(ThreadMovedError):
            await chain(db, a=logs_itself, ask=asks).resume("t", put(answer="no"), at=at)
    assert await graph.resume("t") == done


async def test_a_location_does_not_fit_a_new_thread_of_the_same_name(db, other):
    graph = chain(db, ask=asks)
    first = await graph.execute(add("old"), thread="t")
    await other.checkpointer.delete_thread("t")
    await chain(other, ask=asks).execute(add("new"), thread="t")
    with pytest.raises(ThreadMovedError):
        await graph.resume("t", put(answer="yes"), at=first.location)
    assert (await graph.load("t")).state.log == ("new",)


async def test_two_questions_in_one_node_repeat_no_effect(db):
    async def node(state):
        if not state.count:
            await runtime().save(Update(lambda s: evolve(s, count=s.count + 1)))
        open_questions = [name for name in "xy" if name not in state.table]
        return Interrupt(open_questions[0], add("asked")) if open_questions else None

    graph = fan(db, node=node, ask=asks)
    x, ok = (await graph.execute(State(), thread="t")).interrupts
    y, still_ok = (await graph.resume("t", put(table={"x": 1}))).interrupts
    assert (y.value, still_ok) == ("y", ok)
    assert len({x.id, y.id, ok.id}) == 3
    done = await graph.resume("t", put(table={"x": 1, "y": 2}, answer="yes"))
    assert (done.state.count, done.state.log) == (1, ("asked", "asked", "yes"))


async def test_input_never_replaces_or_overtakes_a_thread(db):
    graph = chain(db, a=logs_itself, ask=asks)
    paused = await graph.execute(State(), thread="t")
    with pytest.raises(ThreadExistsError):
        await graph.execute(State(), thread="t", restart=True)
    with pytest.raises(ThreadPendingError) as caught:
        await graph.execute(add("x"), thread="t")
    assert caught.value.snapshot == paused == await graph.load("t")
    restarted = await graph.execute(put(answer="yes"), thread="t", restart=True)
    assert restarted.state.log == ("a", "a", "yes")
    with pytest.raises(ThreadNotFoundError):
        await graph.resume("unknown")
    assert [thread.id for thread in await db.checkpointer.list_threads()] == ["t"]


async def test_a_failed_node_runs_again_on_what_it_saved(db, other):
    async def fails(state):
        await runtime().save(add("saved"))
        raise OSError

    with pytest.raises(NodeError):
        await chain(db, a=logs_itself, b=fails).execute(State(), thread="t")
    done = await chain(other, a=raises(OSError()), b=logs_itself).resume("t")
    assert done.state.log == ("a", "saved", "b")


async def test_a_node_whose_router_failed_does_not_run_again(db):
    def routed(router):
        builder = with_nodes({"a": logs_itself}, db).add_edge(START, "a")
        return builder.add_route_edge("a", router, {1: END}).build()

    with pytest.raises(NodeError):
        await routed(lambda s: 0).execute(State(), thread="t")
    assert (await routed(lambda s: 1).resume("t")).state.log == ("a",)


async def test_a_run_over_its_step_limit_can_be_resumed(db):
    builder = with_nodes(dict.fromkeys("abc", logs_itself), db).add_sequence(START, *"abc", END)
    graph = builder.with_max_steps(2).build()
    with pytest.raises(StepLimitError):
        await graph.execute(State(), thread="t")
    assert (await graph.resume("t")).state.log == ("a", "b", "c")


async def test_concurrent_saves_from_one_node_all_land(db, other):
    async def node(state):
        async with anyio.create_task_group() as group:
            for index in range(20):
                group.start_soon(runtime().save, add(str(index)))
        assert len((await chain(other, a=node).load("t")).state.log) == 20

    assert (await chain(db, a=node).execute(State(), thread="t")).done


async def test_input_that_the_first_node_refuses_is_not_stored(db):
    class Picky:
        async def __call__(self, state):
            return await asks(state)

        def admit(self, state):
            if state.count:
                raise OverflowError

    graph = chain(db, child=chain(a=Picky()))
    with pytest.raises(OverflowError):
        await graph.execute(put(count=1), thread="t")
    assert await graph.load("t") is None
    paused = await graph.execute(State(), thread="t")
    with pytest.raises(OverflowError):
        await graph.execute(put(count=1), thread="t", restart=True)
    assert await graph.load("t") == paused


@pytest.mark.parametrize(
    ("command", "message"),
    [(add(5), r"State\.log\[1\]"), (Interrupt(object()), "Interrupt of node 'b'")],
)
async def test_a_value_that_cannot_be_stored_leaves_the_last_step_whole(db, command, message):
    graph = chain(db, a=logs_itself, b=returns(command))
    with pytest.raises(CodecError, match=message):
        await graph.execute(State(), thread="t")
    assert (await graph.load("t")).state == State(("a",))


async def test_changes_in_place_are_saved_by_a_node_and_ignored_from_outside(db, other):
    async def mutates(state):
        state.table["inside"] = 1

    graph = chain(db, a=mutates)
    (await graph.execute(State(), thread="t")).state.table["outside"] = 1
    (await graph.load("t")).state.table["outside"] = 1
    for reader in (graph, chain(other, a=mutates)):
        assert (await reader.load("t")).state.table == {"inside": 1}


async def test_history_is_paged_newest_first(db):
    graph = chain(db, a=logs_itself, b=logs_itself)
    done = await graph.execute(State(), thread="t")
    history = await graph.history("t")
    assert [(s.state.log, s.next) for s in history[1:]] == [(("a",), ("b",)), ((), ("a",))]
    assert history[0] == done
    assert await graph.history("t", limit=1, before=done.location) == [history[1]]
    assert await graph.history("unknown") == []


async def test_a_fork_goes_its_own_way(db):
    first = counted(logs_itself)
    graph = chain(db, a=first, ask=asks)
    paused = await graph.execute(State(), thread="t")
    done = await graph.resume("t", put(answer="yes"))
    assert (await graph.fork(paused.location, thread="u")).interrupts == paused.interrupts
    assert (await graph.resume("u", put(answer="no"))).state.log == ("a", "no")
    assert (await graph.load("t"), first.calls) == (done, 1)
    with pytest.raises(ThreadExistsError):
        await graph.fork(paused.location, thread="t")
    with pytest.raises(ThreadNotFoundError):
        await graph.fork(evolve(paused.location, stamp=0), thread="v")


async def test_a_threads_name_is_only_text(db):
    graph, names = chain(db, a=logs_itself), ["%", "'; DROP TABLE loom_threads; --", ":me", "é"]
    for name in names:
        await graph.execute(add(name + "\0\ud800"), thread=name)
        db.checkpointer.cache.discard(name)
        assert (await graph.load(name)).state.log == (name + "\0\ud800", "a")
    for name in ("", "a\0", "\ud800", "x" * 1001, 7):
        with pytest.raises(ConfigError):
            await graph.execute(State(), thread=name)
