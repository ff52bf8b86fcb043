"""Deps, runs inside a node, and work that outlasts a cancel."""

import asyncio

import anyio
import pytest
from attrs import frozen

from loom.errors import ConfigError
from loom.graph import Custom, NodeError, NodeStarted, Paused, emit, runtime
from tests.graph.parts import State, add, asks, chain, fan, put


@frozen
class Services:
    key: str


async def logs_deps(state):
    return add(f"{runtime().thread} {len(runtime().deps(Services).key)}")


async def test_deps_reach_every_node_and_are_never_stored(db):
    graph = chain(db, inner=fan(a=logs_deps, ask=asks), b=logs_deps)
    await graph.execute(State(), thread="t", deps=Services("secret"))
    async with graph.stream_resume("t", put(answer="yes"), deps=Services("secrets")) as events:
        _ = [event async for event in events]
    assert events.snapshot.state.log == ("t 6", "yes", "t 7")
    assert not any(b"secret" in checkpoint.data for checkpoint in await db.checkpointer.read("t"))


@pytest.mark.parametrize(("deps", "found"), [(None, "none"), ("secret", "a str")])
async def test_missing_or_mistyped_deps_are_explained(deps, found):
    with pytest.raises(ConfigError, match=f"Services, and the run has {found}"):
        await chain(a=logs_deps).execute(State(), deps=deps)


@pytest.mark.parametrize("saved", [False, True])
async def test_a_run_inside_a_node_inherits_the_thread_and_deps(db, saved):
    async def outer(state):
        inner = chain(db if saved else None, inner=logs_deps)
        inherited = await inner.execute(State())
        own = await inner.execute(State(), deps=Services("four"))
        return put(log=inherited.state.log + own.state.log)

    done = await chain(db, outer=outer).execute(State(), thread="t", deps=Services("abc"))
    assert done.state.log == ("t 3", "t 4")


async def test_a_run_inside_a_node_shows_its_path_and_no_pause():
    async def talks(state):
        await emit(Custom("hello"))

    async def outer(state):
        assert (await chain(talk=talks, ask=asks).execute(State())).interrupts

    async with chain(outer=outer).stream(State()) as events:
        seen = [event async for event in events]
    assert NodeStarted("outer/ask", 2) in seen
    assert [event.node for event in seen if isinstance(event, Custom | Paused)] == ["outer/talk"]


def paying(started, seconds, grace):
    async def pay():
        started.set()
        await anyio.sleep(seconds)
        await runtime().save(add("paid"))

    async def node(state):
        await runtime().shield(pay, grace=grace)
        await anyio.sleep_forever()

    return node


@pytest.mark.parametrize(("seconds", "grace", "log"), [(0.02, 60, ("paid",)), (60, 0.02, ())])
async def test_shielded_work_is_saved_if_it_ends_within_its_grace(db, seconds, grace, log):
    started = anyio.Event()
    graph = chain(db, pay=paying(started, seconds, grace))
    async with graph.stream(State(), thread="t") as events:
        async for event in events:
            if isinstance(event, NodeStarted):
                await started.wait()
                break
    assert (await graph.load("t")).state.log == log


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_shielded_work_outlasts_a_cancelled_asyncio_task(db):
    started = anyio.Event()
    graph = chain(db, pay=paying(started, 0.02, 60))
    task = asyncio.create_task(graph.execute(State(), thread="t"))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await graph.load("t")).state.log == ("paid",)


async def test_shielded_work_gives_its_result_or_its_error():
    async def divides(state):
        async def work():
            return 6 // state.count

        return put(count=await runtime().shield(work, grace=1))

    assert (await chain(a=divides).execute(State(count=2))).state.count == 3
    with pytest.raises(NodeError, match="ZeroDivisionError"):
        await chain(a=divides).execute(State())
