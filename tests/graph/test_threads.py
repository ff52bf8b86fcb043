"""The graph on a checkpointer written from the protocol alone, and on very long threads."""

import threading
from collections import defaultdict
from contextlib import asynccontextmanager

import anyio
import pytest
from attrs import field, frozen

from loom.codec import Log
from loom.graph import END, START, Builder, ThreadCache
from loom.message import Message, User
from tests.graph.parts import State, add, asks, chain, logs_itself, put


class Lists:
    def __init__(self):
        self.threads, self.locks = defaultdict(list), defaultdict(anyio.Lock)

    @asynccontextmanager
    async def hold(self, thread, wait):
        async with self.locks[thread]:
            yield ListHold(self.threads[thread])

    async def read(self, thread, known=None):
        return list(self.threads[thread])


class ListHold:
    def __init__(self, checkpoints):
        self.checkpoints = checkpoints

    async def claim(self, known):
        return list(self.checkpoints)

    async def append(self, checkpoint, after, *, step, done, last):
        newest = self.checkpoints[-1].stamp if self.checkpoints else None
        if newest != (after and after.stamp):
            return newest == checkpoint.stamp
        self.checkpoints.append(checkpoint)
        return True


def on(checkpointer):
    builder = Builder(State).with_checkpointer(checkpointer).add_sequence(START, "a", "ask", END)
    return builder.add_node("a", logs_itself).add_node("ask", asks).build()


async def test_the_cache_is_checked_against_a_plain_checkpointer_on_each_use():
    first, second = Lists(), Lists()
    second.threads = first.threads
    paused = await on(first).execute(State(), thread="t")
    await on(second).resume("t", put(answer="yes"))
    assert (await on(first).execute(add("next"), thread="t")).state.log[:3] == ("a", "yes", "next")
    assert (await on(first).fork(paused.location, thread="copy")).interrupts == paused.interrupts
    first.threads["t"].clear()
    assert await on(first).load("t") is None
    assert (await on(second).execute(add("new"), thread="t")).state.log == ("new", "a")


def test_the_cache_drops_the_least_recently_used_thread():
    cache = ThreadCache(max_threads=2, max_bytes=100)
    cache.put("a", "A", 10)
    cache.put("b", "B", 10)
    cache.get("a")
    cache.put("c", "C", 10)
    assert [cache.get(name) for name in "abc"] == ["A", None, "C"]
    cache.put("d", "D", 1000)
    assert (len(cache), cache.get("d")) == (1, "D")


while_decoding = []


def run_hook(chat, attribute, value):
    while while_decoding:
        while_decoding.pop()()


@frozen
class Chat:
    messages: Log[Message] = field(factory=Log, validator=run_hook)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("call", ["load", "history", "fork"])
async def test_other_tasks_run_while_a_long_thread_is_decoded(db, call):
    async def idle(state):
        return None

    graph = chain(db, state=Chat, idle=idle)
    saved = await graph.execute(Chat(Log(User(f"m{i}") for i in range(50_000))), thread="t")
    db.checkpointer.cache.discard("t")
    decoding, other_task_ran, waits = threading.Event(), threading.Event(), []

    def wait_for_the_other_task():
        decoding.set()
        waits.append(other_task_ran.wait(10))

    async def other_task():
        while not decoding.is_set():  # noqa: ASYNC110
            await anyio.sleep(0.001)
        other_task_ran.set()

    while_decoding.append(wait_for_the_other_task)
    async with anyio.create_task_group() as group:
        group.start_soon(other_task)
        if call == "load":
            snapshot = await graph.load("t")
        elif call == "history":
            (snapshot,) = await graph.history("t", limit=1)
        else:
            snapshot = await graph.fork(saved.location, thread="copy")
    assert waits == [True]
    assert snapshot.state == saved.state


@pytest.mark.parametrize(("count", "on_the_loop"), [(5, True), (5000, False)])
async def test_only_a_large_first_save_is_encoded_in_a_worker_thread(db, count, on_the_loop):
    encoded_in = []

    @frozen
    class Watched:
        items: tuple[int, ...] = ()

        def __attrs_post_init__(self):  # Saving builds the class again, to check it.
            encoded_in.append(threading.current_thread())

    async def idle(state):
        return None

    graph, state = chain(db, state=Watched, idle=idle), Watched(tuple(range(count)))
    await graph.execute(state, thread="t")
    assert (encoded_in[1] is encoded_in[0]) == on_the_loop
    db.checkpointer.cache.discard("t")
    assert (await graph.load("t")).state == state
