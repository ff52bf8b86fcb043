import asyncio
import contextlib
import random
import threading
import time

import anyio
import pytest

from loom.graph import END, START, ThreadBusyError, ThreadLostError, runtime
from tests.graph.parts import State, add, chain, counted, logs_itself, returns, with_nodes


def impatient(db, node, wait):
    builder = with_nodes({"a": node}).add_sequence(START, "a", END)
    return builder.with_checkpointer(db.checkpointer, wait=wait).build()


async def test_runs_on_one_thread_take_turns(db, other):
    async def turn(storage, name):
        await chain(storage, a=returns(add(name), 0.002)).execute(add(name), thread="t")

    async with anyio.create_task_group() as group:
        for index in range(12):
            group.start_soon(turn, (db, other)[index % 2], str(index))
    log = (await chain(db, a=logs_itself).load("t")).state.log
    assert log[::2] == log[1::2]
    assert len(set(log)) == 12
    assert not db._leases._queues


@pytest.mark.parametrize("wait", [0, 0.03])
async def test_a_run_that_waits_too_long_runs_no_node(db, other, wait):
    late = counted(logs_itself)

    async def holder(state):
        for storage in (db, other):
            with pytest.raises(ThreadBusyError, match="'t'"):
                await impatient(storage, late, wait).execute(add("late"), thread="t")
            with pytest.raises(ThreadBusyError):
                await storage.checkpointer.delete_thread("t", wait=wait)

    await chain(db, a=holder).execute(State(), thread="t")
    assert late.calls == 0
    assert (await impatient(db, late, 0).execute(add("x"), thread="t")).state.log == ("x", "a")


async def test_a_waiter_from_another_process_is_not_starved(db, other):
    async def turn(storage, name):
        await chain(storage, a=returns(None, 0.03)).execute(add(name), thread="t")

    async with anyio.create_task_group() as group:
        for _ in range(10):
            group.start_soon(turn, db, "busy")
        await anyio.sleep(0.02)
        await turn(other, "waiter")
    assert (await chain(db, a=logs_itself).load("t")).state.log[-1] == "busy"


async def test_a_stalled_holder_cannot_write(db, other, raw):
    async def stalls(state):
        db._leases.stop()
        raw("UPDATE loom_threads SET held_until = 0")
        await chain(other, a=logs_itself).resume("t")
        return add("stale")

    with pytest.raises(ThreadLostError):
        await chain(db, a=stalls).execute(State(), thread="t")
    assert (await chain(db, a=stalls).load("t")).state.log == ("a",)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_node_that_blocks_the_event_loop_keeps_its_thread(db, raw):
    async def blocks(state):
        (before,) = raw("SELECT held_until FROM loom_threads")
        deadline = time.monotonic() + 30
        while raw("SELECT held_until FROM loom_threads") == [before]:
            assert time.monotonic() < deadline
            threading.Event().wait(0.05)

    assert (await chain(db, a=blocks).execute(State())).done


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asyncios_own_cancellation_at_any_moment_loses_no_save(db, other):
    chance, cleaned = random.Random(0), []

    async def busy(state):
        try:
            while True:
                await runtime().save(add("work"))
        finally:
            with anyio.CancelScope(shield=True):
                await runtime().save(add("cleanup"))
                cleaned.append(runtime().thread)

    for index in range(30):
        task = asyncio.create_task(chain(db, a=busy).execute(State(), thread=f"t{index}"))
        await anyio.sleep(chance.uniform(0, 0.01) if index else 0.3)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        free = impatient(other, logs_itself, 0)
        log = (await free.execute(add("next"), thread=f"t{index}", restart=True)).state.log
        assert ("cleanup" in log) == (f"t{index}" in cleaned) == ("work" in log)
    assert cleaned
