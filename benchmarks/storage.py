"""Saved chats and the store, beside LangGraph's savers. Every commit on both sides is durable."""

import gc
import random
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, closing
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Annotated, TypedDict

import anyio
from attrs import Factory, evolve, frozen
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import StateGraph
from langgraph.store.postgres.aio import AsyncPostgresStore
from langgraph.store.sqlite.aio import AsyncSqliteStore
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from benchmarks.databases import backends, empty_database
from benchmarks.harness import Row, best_async
from loom.codec import Log
from loom.graph import END, START, Builder, Update
from loom.message import Assistant, Message, User
from loom.storage import open_database

TURNS = 300
WORDS = ("order", "refund", "the", "please", "account", "is", "number", "we", "shipping", "today")


@cache
def text(index: int) -> str:
    """A question of about 80 characters, or at an odd index an answer of about 200."""
    return " ".join(random.Random(index).choices(WORDS, k=33 if index % 2 else 13))


@frozen
class Chat:
    messages: Log[Message] = Factory(Log)


class LoomChat:
    def __init__(self, db) -> None:
        async def reply(chat: Chat) -> Update[Chat]:
            return self.adding(Assistant(text(len(chat.messages))))

        builder = Builder(Chat).add_node("reply", reply).add_sequence(START, "reply", END)
        self.graph, self.db = builder.with_checkpointer(db.checkpointer).build(), db

    @staticmethod
    def adding(message: Message) -> Update[Chat]:
        return Update(lambda chat: evolve(chat, messages=chat.messages.extended([message])))

    async def say(self, thread: str, turn: int) -> None:
        await self.graph.execute(self.adding(User(text(2 * turn))), thread=thread)

    async def load(self, thread: str) -> list[str]:
        return [message.text for message in (await self.graph.load(thread)).state.messages]

    async def delete(self, threads: list[str]) -> None:
        assert await self.db.checkpointer.prune(older_than=timedelta(0)) == len(threads)


class TheirChat:
    """The cheapest reducer that there is: it only concatenates."""

    def __init__(self, saver, **options) -> None:
        def extend(messages: list, writes: list) -> list:
            return messages + [message for write in writes for message in write]

        class State(TypedDict):
            messages: Annotated[list, DeltaChannel(extend, **options)]

        def reply(state: State) -> dict:
            return {"messages": [AIMessage(text(len(state["messages"])))]}

        async def reply_async(state: State) -> dict:
            return reply(state)

        self.saver, self.blocking = saver, isinstance(saver, SqliteSaver)
        builder = StateGraph(State).add_node("reply", reply if self.blocking else reply_async)
        self.graph = builder.set_entry_point("reply").compile(saver)

    async def call(self, method: str, *args, **options):
        if self.blocking:
            return getattr(self.graph, method)(*args, **options)
        return await getattr(self.graph, f"a{method}")(*args, **options)

    async def say(self, thread: str, turn: int) -> None:
        asked = {"messages": [HumanMessage(text(2 * turn))]}
        await self.call("invoke", asked, {"thread_id": thread}, durability="sync")

    async def load(self, thread: str) -> list[str]:
        state = await self.call("get_state", {"configurable": {"thread_id": thread}})
        return [message.content for message in state.values["messages"]]

    async def delete(self, threads: list[str]) -> None:
        for thread in threads:
            await self.saver.adelete_thread(thread)


@asynccontextmanager
async def loom(address: str) -> AsyncIterator[LoomChat]:
    async with open_database(address) as db:
        yield LoomChat(db)


@asynccontextmanager
async def their_blocking(address: str, **options) -> AsyncIterator[TheirChat]:
    with closing(sqlite3.connect(address, check_same_thread=False)) as connection:
        connection.execute("PRAGMA synchronous = FULL")
        yield TheirChat(SqliteSaver(connection), **options)


def their_pool(address: str) -> AsyncConnectionPool:
    options = {"autocommit": True, "row_factory": dict_row, "prepare_threshold": 0}
    return AsyncConnectionPool(address, kwargs=options, open=False)


@asynccontextmanager
async def their_async(address: str) -> AsyncIterator[TheirChat]:
    if "://" in address:
        async with their_pool(address) as pool:
            await AsyncPostgresSaver(pool).setup()
            yield TheirChat(AsyncPostgresSaver(pool))
    else:
        async with AsyncSqliteSaver.from_conn_string(address) as saver:
            await saver.conn.execute("PRAGMA synchronous = FULL")
            yield TheirChat(saver)


async def timed(work: Awaitable[object], expected: object = None) -> float:
    start = time.perf_counter()
    result = await work
    seconds = time.perf_counter() - start
    assert result == expected
    return seconds


async def one_chat(side: Callable, backend: str, turns: int = TURNS) -> dict[str, float]:
    async def talk(chat) -> None:
        for turn in range(turns):
            await chat.say("t", turn)

    said = [text(index) for index in range(2 * turns)]
    with empty_database(backend) as address:
        async with side(address) as chat:
            figures = {"a saved turn": await timed(talk(chat)) / turns}
        if backend == "SQLite":
            figures["disk"] = sum(file.stat().st_size for file in Path(address).parent.iterdir())
        loads = []
        for _ in range(3):
            async with side(address) as chat:
                loads.append(await timed(chat.load("t"), said))
        figures["first load"] = min(loads)
    return figures


async def many_chats(side: Callable, backend: str) -> dict[str, float]:
    threads = [f"t{index}" for index in range(500)]

    async def talk(chat, thread: str) -> None:
        for turn in range(3):
            await chat.say(thread, turn)

    async def talk_at_once(chat) -> None:
        async with anyio.create_task_group() as group:
            for thread in threads:
                group.start_soon(talk, chat, thread)

    with empty_database(backend) as address:
        async with side(address) as chat:
            figures = {"3 turns each, at once": await timed(talk_at_once(chat))}
            for thread in threads[::50]:
                assert await chat.load(thread) == [text(index) for index in range(6)]
            return figures | {"prune": await timed(chat.delete(threads))}


async def corrections(size: int) -> Row:
    """`graph.update` on a thread that this process has loaded."""
    with empty_database("SQLite") as address:
        async with loom(address) as chat:
            await chat.graph.execute(Chat(Log(User(text(n)) for n in range(size))), thread="t")
            seconds = await best_async(lambda: chat.graph.update("t", chat.adding(User("Hi"))))
            assert len(await chat.load("t")) == size + 6
    return Row(f"SQLite: `graph.update` on {size:,} messages", seconds)


async def saved_map(size: int) -> Row:
    async def each(_: Chat, index: int) -> Update[Chat]:
        return LoomChat.adding(User(text(index)))

    builder = Builder(Chat).add_map("each", each, over=lambda _: range(size))
    with empty_database("SQLite") as address:
        async with open_database(address) as db:
            builder.add_sequence(START, "each", END).with_checkpointer(db.checkpointer)

            async def run() -> int:
                return len((await builder.build().execute(Chat())).state.messages)

            return Row(f"SQLite: a saved `add_map` over {size:,} items", await timed(run(), size))


@asynccontextmanager
async def loom_store(address: str) -> AsyncIterator[tuple]:
    async with open_database(address) as db:
        yield db.store.put, db.store.get


@asynccontextmanager
async def their_store(address: str) -> AsyncIterator[tuple]:
    kind = AsyncPostgresStore if "://" in address else AsyncSqliteStore
    async with kind.from_conn_string(address) as store:
        await store.setup()

        async def get(namespace: tuple[str, ...], key: str) -> object:
            return (await store.aget(namespace, key)).value

        yield store.aput, get


async def store_calls(side: Callable, backend: str) -> dict[str, float]:
    items = [(("users", f"u{i // 20:03}"), f"k{i}", {"note": text(i)}) for i in range(1000)]
    with empty_database(backend) as address:
        async with side(address) as (put, get):
            times = {
                "put": [await timed(put(*item)) for item in items],
                "get": [await timed(get(*item[:2]), item[2]) for item in items],
            }
    return {call: sum(seconds) / len(seconds) for call, seconds in times.items()}


async def compare(
    title: str, measure: Callable, sides: dict, targets: dict, rounds: int = 1
) -> list[Row]:
    """Each side's best figures. The sides take turns, so that a busy moment favours none."""
    figures: dict[str, dict[str, float]] = {name: {} for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            for work, figure in (await measure(side)).items():
                figures[name][work] = min(figure, figures[name].get(work, figure))
    return [
        Row(
            f"{title}: {work}",
            figure,
            "B" if work == "disk" else "s",
            {name: theirs[work] for name, theirs in figures.items() if work in theirs},
            at_least=targets.get(work),
        )
        for work, figure in figures.pop("Loom").items()
    ]


async def measure() -> list[Row]:
    found = []
    for backend in backends():
        sides = savers = {"Loom": loom, "LangGraph": their_async}
        if backend == "SQLite":
            savers = sides | {
                "LangGraph blocking": their_blocking,
                "LangGraph without snapshots": partial(their_blocking, snapshot_frequency=10**6),
            }
        chat, targets = partial(one_chat, backend=backend), {"a saved turn": 8, "disk": 5}
        found += await compare(f"{backend}, 300 turns", chat, savers, targets, rounds=3)
        if backend == "SQLite":
            longer = partial(chat, turns=3000)
            found += await compare(f"{backend}, 3,000 turns", longer, {"Loom": loom}, {})
        many = partial(many_chats, backend=backend)
        found += await compare(f"{backend}, 500 threads", many, sides, {})
        stores = {"Loom": loom_store, "LangGraph": their_store}
        calls = partial(store_calls, backend=backend)
        found += await compare(f"{backend}, a store of 1,000", calls, stores, {})
    found += [await corrections(size) for size in (200, 20_000)]
    return [*found, await saved_map(1000)]


def rows() -> Iterable[Row]:
    gc.freeze()  # Or a collection that falls into a turn walks all of the peer's modules.
    return anyio.run(measure)
