"""Whether a thread of 100,000 turns that calls `forget()` stays the same size in memory."""

import resource
import sys
from collections.abc import Iterator

import anyio
from attrs import evolve

from benchmarks.chats import chat
from benchmarks.harness import Row
from loom.memory import Conversation, Memory

MEMORY = Memory(8000)


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


async def peaks() -> list[Row]:
    conversation, found, pool = Conversation(), [], chat(2001)[1:]
    for number in range(1, 100_001):
        at = 2 * (number % 1000)
        request = evolve(pool[at], content=f"Ticket T-{number}: {pool[at].text}")
        conversation = await MEMORY.fit(conversation.append(request))
        conversation = conversation.append(evolve(pool[at + 1]))
        if number % 20 == 0:
            conversation = conversation.forget()
        if number in (1000, 50_000, 100_000):
            # Loom's caches have a limit, and take many turns to reach it.
            ceiling = 1.1 * found[-1].loom if number == 100_000 else None
            work = f"The process's peak memory after {number:,} turns"
            found.append(Row(work, peak_bytes(), "B", at_most=ceiling))
    return found


def rows() -> Iterator[Row]:
    yield from anyio.run(peaks)
