"""Seeded conversations for the benchmarks."""

import json
import random
from collections.abc import Iterator
from itertools import islice

from loom.message import Assistant, Message, System, ToolCall, ToolResult, User

TEXT = (
    "the line drops again after I restart my router and the lights stay orange for several minutes "
    "please check whether your engineer can visit before Friday because we work from home"
)
WORDS = TEXT.split()


def sentence(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words)).capitalize() + "."


def _endless(tools: bool) -> Iterator[Message]:
    rng = random.Random(0)
    yield System("You support the customers of an internet provider.")
    while True:
        yield User(sentence(rng, rng.randint(8, 40)))
        if tools:
            ticket = f"T-{rng.randrange(10**6):06}"
            record = {"ticket": ticket, "speed": rng.randint(5, 300), "notes": sentence(rng, 60)}
            yield Assistant([ToolCall("c1", "test_line", {"ticket": ticket})])
            yield ToolResult(json.dumps(record), "c1")
        yield Assistant(sentence(rng, rng.randint(20, 80)))


def chat(size: int, *, tools: bool = False) -> list[Message]:
    """New messages, which no counter has seen. A turn is two messages, or four with tools."""
    return list(islice(_endless(tools), size))
