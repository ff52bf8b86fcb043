"""Whether a thread of 100,000 turns that calls `forget()` stays the same size in memory."""

import gc
import tracemalloc
from collections.abc import Iterator

import anyio
from attrs import evolve

from benchmarks.chats import chat
from benchmarks.harness import Row
from loom.memory import Conversation, Memory

MEMORY = Memory(8000)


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


def rows() -> Iterator[Row]:
    early, late = anyio.run(peaks, 100_000)
    yield Row("Peak memory with `forget()`, turns 10,001 to 20,000", early, "B")
    yield Row("The same, turns 90,001 to 100,000", late, "B", at_most=1.1 * early)
