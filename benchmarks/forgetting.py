"""Memory, recall, the Summarizer and the Ledger, small and large."""

import gc
import time
import tracemalloc
from collections.abc import Iterator
from itertools import repeat

import anyio
from attrs import evolve

from benchmarks.chats import chat
from benchmarks.harness import Row, best, best_async
from loom.memory import (
    Conversation,
    Ledger,
    Memory,
    Summarizer,
    SummarizerConfig,
    trigger_summary_on_token_count,
)
from loom.message import Assistant, ToolCall, ToolResult, User
from loom.testing import ScriptedModel

MEMORY = Memory(8000)


async def turn(size: int) -> tuple[float, float]:
    """Seconds for a first fit, and for each append and fit after it, compactions included."""
    messages = chat(size + 1000, tools=True)
    start = time.perf_counter()
    conversation = await MEMORY.fit(Conversation(messages[:size]))
    fitted = time.perf_counter()
    for index in range(size, len(messages), 2):
        conversation = await MEMORY.fit(conversation.append(*messages[index : index + 2]))
    return fitted - start, (time.perf_counter() - fitted) / 500


async def peaks(turns: int) -> tuple[int, int]:
    """Peak memory in the second tenth of a long thread, once caches are full, and in the last."""
    tracemalloc.start()
    conversation, found, pool = Conversation(), [], chat(2001)[1:]
    for number in range(turns):
        at = 2 * (number % 1000)
        request = evolve(pool[at], content=f"Ticket T-{number}: {pool[at].text}")
        conversation = await MEMORY.fit(conversation.append(request))
        conversation = conversation.append(evolve(pool[at + 1]))
        if number % 20 == 0:
            conversation = conversation.forget()
        if (number + 1) % (turns // 10) == 0:
            found.append(tracemalloc.get_traced_memory()[1])
            gc.collect()
            tracemalloc.reset_peak()
    tracemalloc.stop()
    return found[1], found[-1]


async def measure() -> list[Row]:
    found, per_turn = [], {}
    for size in (200, 2000, 20_000):
        first, per_turn[size] = map(min, zip(*[await turn(size) for _ in range(3)], strict=True))
        found.append(Row(f"First fit, {size:,} messages", first))
        found.append(Row(f"append and fit, {size:,} messages", per_turn[size]))
    found.append(
        Row("The same, 20,000 against 200", per_turn[20_000] / per_turn[200], "x", at_most=2)
    )

    for size in (2000, 20_000):
        history = chat(size, tools=True)
        conversation, ticket = Conversation(history), history[42].tool_calls[0].args["ticket"]
        queries = {"an identifier, first call": ticket, "an identifier": ticket}
        queries["common words"] = "when can the engineer visit to check my router"
        for name, query in queries.items():
            seconds = best(lambda c=conversation, q=query: c.recall(q), 1 if "first" in name else 3)
            found.append(Row(f"recall {name}, {size:,} messages", seconds, at_most=0.05))
        assert ticket in str(conversation.recall(ticket)[0])
        seconds = best(lambda h=history: Ledger.from_messages(h).render())
        found.append(Row(f"Build and render a ledger, {size:,} messages", seconds))
        seconds = best(lambda c=conversation: Conversation.from_json(c.to_json()), 3)
        found.append(Row(f"to_json and from_json, {size:,} messages", seconds))
        config = SummarizerConfig(triggers=[trigger_summary_on_token_count(4000)])
        summarizer = Summarizer(ScriptedModel(repeat("Notes.", 10_000)), config)
        seconds = await best_async(lambda s=summarizer, h=history: s.summarize(h), 2)
        found.append(Row(f"Summarize a backlog of {size:,} messages, instant model", seconds))

    text = " ".join(message.text for message in history) * 3
    for megabytes in (1, 10):
        exchange = [Assistant([ToolCall("c", "read")]), ToolResult(text[: megabytes * 10**6], "c")]
        seconds = await best_async(lambda e=exchange: MEMORY.fit(Conversation([User("Go"), *e])), 1)
        found.append(Row(f"fit a {megabytes} MB result", seconds))

    early, late = await peaks(100_000)
    found.append(Row("Peak memory with forget(), turns 10,001 to 20,000", early, "B"))
    found.append(Row("The same, turns 90,001 to 100,000", late, "B", at_most=1.1 * early))
    return found


def rows() -> Iterator[Row]:
    yield from anyio.run(measure)
