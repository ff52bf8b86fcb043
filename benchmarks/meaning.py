"""What search by meaning and the response cache cost, apart from the embedder's own time.

Run it with `python -m benchmarks.meaning`. The embedder and the model are simulated.
"""

from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import anyio
import numpy

from benchmarks.chats import chat
from loom.memory import CachedModel, Conversation, Memory
from loom.message import Assistant, User
from loom.storage import SQLite
from loom.testing import ScriptedModel

TURNS = 50


class InstantEmbedder:
    name = "instant"
    draw = numpy.random.default_rng(0)

    async def embed(self, texts, *, query=False):
        return self.draw.normal(size=(len(texts), 384))


async def turn_milliseconds(memory: Memory, length: int) -> tuple[float, Conversation]:
    conversation, times = await memory.fit(Conversation(chat(length))), []
    for turn in range(TURNS):
        asked = conversation.append(User(f"Where is my order number {turn}?"))
        start = perf_counter()
        conversation = (await memory.fit(asked)).append(Assistant("On its way."))
        times.append(perf_counter() - start)
    return 1000 * median(times), conversation


async def cache_milliseconds(folder: Path) -> list[float]:
    async with SQLite(folder / "cache.db") as db:
        model = CachedModel(ScriptedModel(["Nine."] * TURNS), db.store, namespace=("cache",))
        history, times = list(chat(20)), []
        for question in [*range(TURNS)] * 2:
            start = perf_counter()
            await model.invoke([*history, User(f"When does shop {question} open?")])
            times.append(perf_counter() - start)
    return [1000 * median(times[:TURNS]), 1000 * median(times[TURNS:])]


async def main(folder: Path) -> None:
    for length in (1000, 10_000):
        words, _ = await turn_milliseconds(Memory(8000), length)
        both, grown = await turn_milliseconds(Memory(8000, embedder=InstantEmbedder()), length)
        bare = Conversation(grown.messages, view=grown.view)
        size = (len(grown.to_json()) - len(bare.to_json())) / len(grown.vectors)
        print(
            f"{len(grown.messages):,} messages: a turn takes {words:.1f} ms by words and "
            f"{both:.1f} ms with meaning; {size:.0f} bytes stored for each vector"
        )
    print(
        "Cache on SQLite: {:.1f} ms a miss, {:.1f} ms a hit".format(
            *await cache_milliseconds(folder)
        )
    )


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        anyio.run(main, Path(temporary))
