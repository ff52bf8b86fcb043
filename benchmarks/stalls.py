"""The event loop's longest stall during long work, alone and while it serves 100 stored threads.

Each of the 100 sends its agent a message every second. A stall is the longest gap between the
ticks of a task that sleeps for a millisecond. Python has its default settings, but in one row.
"""

import gc
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterator, Mapping
from statistics import median

import anyio

from benchmarks.chats import chat
from benchmarks.databases import empty_database
from benchmarks.harness import Row
from loom.agent import AgentState, ask, build_agent
from loom.graph import END, START, Builder, Graph
from loom.memory import Conversation, Memory
from loom.message import Assistant
from loom.storage import Database, open_database

THREADS = 100
MESSAGES = 50_000
ROUNDS = 3
AIM = 0.025


class Instant:
    async def invoke(self, messages, *, tools=()) -> Assistant:
        return Assistant("An engineer will visit on Friday.")


def full_collections() -> int:
    return gc.get_stats()[-1]["collections"]


class Stalls:
    """The longest stall of each round, for each kind of work."""

    def __init__(self) -> None:
        self.found: defaultdict[str, list[float]] = defaultdict(list)
        self.without_collections: defaultdict[str, list[float]] = defaultdict(list)
        self._longest = self._longest_without = 0.0

    async def tick(self) -> None:
        while True:
            collections, before = full_collections(), time.perf_counter()
            await anyio.sleep(0.001)
            gap = time.perf_counter() - before
            self._longest = max(self._longest, gap)
            if full_collections() == collections:
                self._longest_without = max(self._longest_without, gap)

    async def during(self, name: str, work: Awaitable):
        await anyio.sleep(0.05)  # The threads catch up after this benchmark's own preparations.
        self._longest = self._longest_without = 0.0
        result = await work
        await anyio.sleep(0.005)
        self.found[name].append(self._longest)
        self.without_collections[name].append(self._longest_without)
        return result


async def serve(agent: Graph[AgentState], number: int) -> None:
    await anyio.sleep(number / THREADS)
    while True:
        await agent.execute(ask("My line has dropped again."), thread=f"customer-{number}")
        await anyio.sleep(1)


async def one_round(stalls: Stalls, db: Database, thread: str) -> None:
    async def nothing(_: AgentState) -> None:
        """The graph only stores its input."""

    builder = Builder(AgentState).add_node("nothing", nothing).add_sequence(START, "nothing", END)
    graph, memory = builder.with_checkpointer(db.checkpointer).build(), Memory(8000)
    state = AgentState(conversation=Conversation(chat(MESSAGES, tools=True)))
    ticket = state.conversation.messages[42].tool_calls[0].args["ticket"]

    await stalls.during("Serving: nothing else", anyio.sleep(1))
    await stalls.during(
        "Serving: the first save of 50,000 messages", graph.execute(state, thread=thread)
    )
    del state
    db.checkpointer.cache.discard(thread)
    loaded = (await stalls.during("Serving: loading them", graph.load(thread))).state.conversation
    assert len(loaded.messages) == MESSAGES

    found = await stalls.during("Serving: the first search of them", memory.recall(loaded, ticket))
    assert ticket in str(found[0].content)
    for budget in (8000, 1_000_000):
        name = f"Serving: compacting them to a budget of {budget:,} tokens"
        compacted = await stalls.during(name, Memory(budget).fit(loaded))
        assert len(compacted.window) < MESSAGES
    db.checkpointer.cache.discard(thread)


async def alone() -> Stalls:
    stalls = Stalls()
    async with anyio.create_task_group() as group:
        group.start_soon(stalls.tick)
        for _ in range(ROUNDS):
            for budget in (200_000, 1_000_000):
                conversation = Conversation(chat(budget // 40, tools=True))
                gc.collect()
                name = f"Alone: compacting to a budget of {budget:,} tokens"
                fitted = await stalls.during(name, Memory(budget).fit(conversation))
                assert fitted.view.layout.cut
            name = f"Alone: the first search of {len(fitted.messages):,} messages"
            await stalls.during(name, Memory(budget).recall(fitted, "router"))
        group.cancel_scope.cancel()
    return stalls


async def while_serving(address: str) -> Stalls:
    stalls = Stalls()
    async with open_database(address) as db, anyio.create_task_group() as group:
        agent = build_agent(Instant(), checkpointer=db.checkpointer)
        group.start_soon(stalls.tick)
        for number in range(THREADS):
            group.start_soon(serve, agent, number)
        for number in range(ROUNDS):
            await one_round(stalls, db, f"long-{number}")
            gc.collect()
        group.cancel_scope.cancel()
    return stalls


def worst(found: Mapping[str, list[float]]) -> float:
    return max(map(median, found.values()))


def rows_of(stalls: Stalls) -> Iterator[Row]:
    yield from (Row(name, median(found), aim=AIM) for name, found in stalls.found.items())
    name = "… the worst of these with no full garbage collection in it"
    yield Row(name, worst(stalls.without_collections), aim=AIM)


def rows() -> Iterator[Row]:
    yield from rows_of(anyio.run(alone))
    with empty_database("SQLite") as address:
        yield from rows_of(anyio.run(while_serving, address))
    # Each benchmark has a process of its own, so these settings reach no other.
    sys.setswitchinterval(0.0005)
    gc.set_threshold(700, 10, 1000)
    with empty_database("SQLite") as address:
        tuned = anyio.run(while_serving, address)
    yield Row("… the worst of these with the two settings below", worst(tuned.found), aim=AIM)
