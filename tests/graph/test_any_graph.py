"""Seeded nestings of chains, fans and subgraphs, whose nodes save, pause and fail."""

import random
from contextlib import suppress

import anyio
import pytest
from attrs import evolve

from loom.graph import END, START, Builder, Interrupt, NodeError, runtime
from tests.graph.parts import State, add, chain, fan


class Maker:
    def __init__(self, seed):
        self.chance, self.entries, self.finished = random.Random(seed), [], []

    def leaf(self):
        name, chance = str(len(self.entries)), self.chance
        self.entries += [f"{name} saved", name]
        troubles = chance.choices(["pause", "fail"], k=chance.choice([0, 0, 1, 2]))
        delay = chance.choice([0, 0, 0.002])

        async def node(state):
            if f"{name} saved" not in state.log:
                await runtime().save(add(f"{name} saved"))
            await anyio.sleep(delay)
            if not troubles:
                self.finished.append(name)
                return add(name)
            if troubles.pop() == "pause":
                return Interrupt(name)
            raise OSError

        return node

    def graph(self, depth, db=None):
        if depth == 0:
            return self.leaf()
        count = self.chance.randint(1, 3)
        nodes = {f"n{i}": self.graph(self.chance.randrange(depth)) for i in range(count)}
        inner = self.chance.choice([chain, fan])(db, **nodes)
        if db or self.chance.random() < 0.5:
            return inner
        builder = Builder(State).add_sequence(START, "own", END)
        return builder.add_subgraph("own", inner, enter=enter, leave=leave).build()


def enter(outer):
    return State(outer.log, count=len(outer.log))


def leave(outer, inner):
    return evolve(outer, log=outer.log + inner.log[inner.count :])


@pytest.mark.parametrize("seed", range(30))
async def test_every_update_counts_once_and_storage_agrees(db, seed):
    maker = Maker(seed)
    graph = maker.graph(4, db)
    with suppress(NodeError):
        await graph.execute(State(), thread="t")
    while not (snapshot := await graph.load("t")).done:
        if maker.chance.random() < 0.5:
            db.checkpointer.cache.discard("t")
            assert await graph.load("t") == snapshot == (await graph.history("t"))[0]
        if maker.chance.random() < 0.2:
            await db.checkpointer.prune_checkpoints("t", keep=2)
        with suppress(NodeError):
            assert await graph.resume("t") == await graph.load("t")
    assert list(snapshot.state.log) == maker.entries
    assert len(maker.finished) == len(set(maker.finished))
