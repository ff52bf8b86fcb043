"""Memory's operations on a short and a long conversation. No peer does the same work.

The model and the embedder are simulated, and take almost no time.
"""

from collections.abc import Iterator
from itertools import repeat

import anyio
import numpy

from benchmarks.chats import chat
from benchmarks.databases import empty_database
from benchmarks.harness import Row, best_async, cpu
from loom.memory import (
    CachedModel,
    Conversation,
    Memory,
    Summarizer,
    SummarizerConfig,
    trigger_summary_on_token_count,
)
from loom.message import Assistant, User
from loom.storage import SQLite
from loom.testing import ScriptedModel

MEMORY = Memory(8000)
SIZES = (200, 20_000)
TURNS = 100
QUESTION = "When can the engineer visit to check my router?"


class InstantEmbedder:
    name = "instant"
    draw = numpy.random.default_rng(0)

    async def embed(self, texts, *, query=False):
        return self.draw.normal(size=(len(texts), 384))


async def question(memory: Memory, fitted: Conversation) -> float:
    """A `fit` that searches for a new request and quotes what it finds, once the index is built."""
    asked = (await memory.fit(fitted.append(User(QUESTION)))).append(Assistant("On Friday."))
    return await cpu(lambda: memory.fit(asked.append(User("Why do the lights stay orange?"))), 3)


async def operations(size: int) -> dict[str, float]:
    messages = chat(size + 4 * TURNS + 1, tools=True)
    history, later = messages[: size + 1], messages[size + 1 :]
    ticket = history[42].tool_calls[0].args["ticket"]
    conversation = Conversation(history)

    async def fit(*messages) -> None:
        nonlocal conversation
        conversation = await MEMORY.fit(conversation.append(*messages))

    async def turns() -> None:
        for index in range(0, len(later), 4):
            request, call, result, reply = later[index : index + 4]
            await fit(request)
            await fit(call, result)
            await fit(reply)

    async def recall() -> None:
        assert ticket in str((await MEMORY.recall(conversation, ticket))[0].content)

    found = {"The first `fit`": await cpu(fit)}
    fitted = conversation
    found["The first `recall`, which builds the index"] = await cpu(recall)
    found["`recall` by identifier"] = await cpu(recall, 3)
    found["`recall` by common words"] = await cpu(lambda: MEMORY.recall(fitted, QUESTION), 3)
    found["`append` and `fit`, compactions included"] = await cpu(turns) / (3 * TURNS)
    found["`compact`"] = await cpu(lambda: MEMORY.compact(conversation))
    found["`fit` with a question"] = await question(MEMORY, conversation)
    by_meaning = Memory(8000, embedder=InstantEmbedder())
    found["`fit` with a question and an embedder"] = await question(
        by_meaning, await by_meaning.fit(fitted)
    )
    found["`redact`"] = await cpu(lambda: fitted.redact(ticket))
    found["`to_json` and `from_json`"] = await cpu(lambda: Conversation.from_json(fitted.to_json()))
    config = SummarizerConfig(triggers=[trigger_summary_on_token_count(4000)])
    summarizer = Summarizer(ScriptedModel(repeat("Notes.", 10_000)), config)
    summarizing = Memory(8000, summarizer=summarizer)
    backlog = Conversation(history)
    found["The first `fit` with a summarizer"] = await cpu(lambda: summarizing.fit(backlog))
    return found


async def cache_hit() -> Row:
    with empty_database("SQLite") as address:
        async with SQLite(address) as db:
            model = CachedModel(ScriptedModel(["Nine."]), db.store, namespace=("cache",))
            request = chat(20)
            seconds = await best_async(lambda: model.invoke(request))
    return Row("A hit in `CachedModel` on SQLite, in wall time", seconds)


def rows() -> Iterator[Row]:
    anyio.run(operations, 200)  # So that no row pays for an import.
    short, long = (anyio.run(operations, size) for size in SIZES)
    for work in short:
        yield Row(f"{work}, {SIZES[0]:,} messages", short[work])
        yield Row(f"… {SIZES[1]:,} messages", long[work])
    yield anyio.run(cache_hit)
