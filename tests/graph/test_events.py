import asyncio

import anyio
import pytest

from loom.errors import ConfigError, LoomError
from loom.graph import (
    START,
    CheckpointSaved,
    Custom,
    NodeFinished,
    NodeStarted,
    Paused,
    emit,
    runtime,
)
from loom.stream import TextDelta
from tests.graph.parts import State, add, asks, chain, fan, logs_itself, put, raises


async def test_events_tell_the_whole_run(db):
    async def talks(state):
        await emit(Custom("progress", 0.5))

    graph = chain(db, a=talks, ask=asks)
    async with graph.stream(State(), thread="t") as events:
        seen = [event async for event in events]
    assert seen == [
        CheckpointSaved("t", 0, 1),
        NodeStarted("a", 1),
        Custom("progress", 0.5),
        NodeFinished("a", 1),
        CheckpointSaved("t", 1, 2),
        NodeStarted("ask", 2),
        CheckpointSaved("t", 1, 3),
        Paused("ask", {"question": "ok?"}, events.snapshot.interrupts[0].id),
    ]
    async with graph.stream_resume("t", put(answer="yes")) as events:
        assert NodeFinished("ask", 2) in [event async for event in events]
    assert events.snapshot == await graph.load("t")


async def test_leaving_early_keeps_what_was_seen_and_frees_the_thread(db):
    async def careful(state):
        try:
            await emit(Custom("started"))
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await emit(Custom("nobody hears this"))
                await runtime().save(add("cleaned up"))

    async with chain(db, a=logs_itself, b=careful).stream(State(), thread="t") as events:
        async for event in events:
            if event == Custom("started"):
                break
    with pytest.raises(ConfigError):
        _ = events.snapshot
    done = await chain(db, a=logs_itself, b=logs_itself).resume("t")
    assert done.state.log == ("a", "cleaned up", "b")


async def test_a_stream_ends_only_once_a_slow_save_is_done(db, monkeypatch):
    from loom.storage._checkpointer import _SqlHold

    async def slow(*args, append=_SqlHold.append, **options):
        await anyio.sleep(0.1)
        return await append(*args, **options)

    monkeypatch.setattr(_SqlHold, "append", slow)
    graph = chain(db, a=logs_itself)
    async with graph.stream(State(), thread="t") as events:
        async for event in events:
            if isinstance(event, NodeFinished):
                break
    assert (await graph.load("t")).done


async def test_errors_are_not_wrapped_in_groups():
    with pytest.raises(LoomError, match="from a node"):
        async with fan(a=logs_itself, b=raises(LoomError("from a node"))).stream(State()) as events:
            async for _ in events:
                pass
    with pytest.raises(KeyError):
        async with chain(a=logs_itself).stream(State()) as events:
            await anext(events)
            raise KeyError


async def test_a_stream_can_be_left_unread_or_cancelled():
    graph = chain(a=logs_itself)
    async with graph.stream(State()):
        pass
    with anyio.move_on_after(0.01) as scope:
        async with graph.stream(State()):
            await anyio.sleep_forever()
    assert scope.cancelled_caught


async def test_every_event_has_the_path_of_its_node(db):
    async def talks(state):
        await emit(TextDelta(runtime().node))
        await runtime().save(add("said"))

    graph = fan(db, a=chain(b=talks, ask=asks), c=talks)
    async with graph.stream(State(), thread="t") as events:
        first, *seen = [event async for event in events]
    assert first.node == START
    assert {event.node for event in seen} == {"a", "a/b", "a/ask", "c"}
    assert {e.node: e.text for e in seen if isinstance(e, TextDelta)} == {"a/b": "a/b", "c": "c"}
    assert (type(seen[-1]), seen[-1].node) == (Paused, "a/ask")


async def test_a_run_in_a_task_group_outlives_its_listener(db):
    graph = chain(db, a=logs_itself, b=logs_itself)
    async with (
        anyio.create_task_group() as tasks,
        graph.stream(State(), thread="t", task_group=tasks) as events,
    ):
        await anext(events)
    assert (await graph.load("t")).state.log == ("a", "b")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_run_can_belong_to_an_asyncio_task_group(db):
    graph = chain(db, a=logs_itself)
    async with asyncio.TaskGroup() as tasks, graph.stream(State(), thread="t", task_group=tasks):
        pass
    assert (await graph.load("t")).done


async def test_an_error_goes_to_the_listener_or_the_log_and_never_to_the_task_group(caplog):
    graph = chain(a=raises(LoomError("broken")))
    async with anyio.create_task_group() as tasks:
        with pytest.raises(LoomError, match="broken"):
            async with graph.stream(State(), task_group=tasks) as events:
                _ = [event async for event in events]
        assert not caplog.records
        async with graph.stream(State(), task_group=tasks):
            pass
    assert "broken" in caplog.text


@pytest.mark.parametrize("in_group", [False, True])
async def test_a_generator_around_a_stream_can_be_closed_by_another_task(db, in_group, caplog):
    graph = chain(db, a=logs_itself, b=logs_itself)

    async def body(tasks):
        async with graph.stream(State(), thread="t", task_group=tasks) as events:
            async for event in events:
                yield event

    async with anyio.create_task_group() as tasks:
        generator = body(tasks if in_group else None)
        await anext(generator)

        async def close():
            await generator.aclose()

        tasks.start_soon(close)  # As the event loop does with one that is dropped.
    assert (await graph.load("t")).done is in_group
    assert (await graph.resume("t")).state.log == ("a", "b")
    assert not caplog.records


async def test_an_error_that_the_listener_leaves_unread_is_logged(caplog):
    async def leaves():
        async with chain(a=raises(LoomError("broken"))).stream(State()) as events:
            await anext(events)
            await anyio.wait_all_tasks_blocked()
            raise KeyError

    with pytest.raises(KeyError):
        await leaves()
    assert "broken" in caplog.text
