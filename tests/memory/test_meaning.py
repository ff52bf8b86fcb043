"""Memory with an embedder."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import anyio
import pytest
from attrs import evolve

from loom.agent import AgentState, agent_node, ask, build_agent
from loom.errors import ConfigError
from loom.graph import END, START, Builder
from loom.memory import Conversation, Memory, recall_blocks
from loom.message import Assistant, User
from loom.storage import SQLite
from loom.testing import ScriptedModel, SimulatedEmbedder
from tests.embedders import minilm
from tests.support import ROOT

FACT = "The flat has a dual-band router."
TOPICS = "bread tulips chess Lisbon taxes sailing opera puppies pottery soccer".split()  # noqa: SIM905


def simulated(**options):
    return SimulatedEmbedder([["wifi", "router"], ["equipment", "dual"]], **options)


def talk(turns, start=0):
    for n in range(start, start + turns):
        topic = TOPICS[n % len(TOPICS)]
        yield User(f"On day {n} we talked about {topic}, which my cousin enjoys very much.")
        yield Assistant(f"Noted for day {n}: {topic} can be a fine thing to share with family.")


def long_chat(first=FACT):
    return Conversation([User("Hello."), Assistant(first), *talk(150)])


class NoDigest:
    """Leaves it to the search to show an old message."""

    async def write(self, material):
        return ""


def shown(conversation):
    return "\n".join(message.text for message in conversation.window)


@pytest.mark.parametrize("request_", ["wifi equipment", "What wifi equipment is there?"])
@pytest.mark.parametrize("embedder", [simulated, minilm])
async def test_fit_brings_back_a_paraphrase_that_words_miss(embedder, request_):
    by_words = Memory(1500, digest_writer=NoDigest())
    asked = (await by_words.fit(long_chat())).append(User(request_))
    assert FACT not in shown(await by_words.fit(asked))
    memory = evolve(by_words, embedder=embedder(), embedder_timeout=60)
    fitted = await memory.fit(asked)
    assert FACT in shown(fitted) and memory.measure(fitted) <= 1500


class Choosy(SimulatedEmbedder):
    """Always refuses a text that holds "poison", and fails on its next `outage` calls."""

    outage = attempts = 0

    async def embed(self, texts, *, query=False):
        self.attempts += not query
        if not query and self.outage:
            self.outage -= 1
            raise RuntimeError("Down.")
        if any("poison" in text for text in texts):
            raise ValueError("Refused.")
        return await super().embed(texts, query=query)


@pytest.mark.parametrize("refused", [1, 40])
async def test_a_text_that_the_embedder_refuses_blocks_no_other(refused):
    memory = Memory(8000, embedder=(embedder := Choosy([["wifi", "router"]])))
    poisons = [User(f"Is poison {n} safe?") for n in range(refused)]
    conversation = Conversation([*poisons, *talk(50), User(FACT)])
    assert (await memory.recall(conversation, "wifi"))[0].text == FACT
    attempts = embedder.attempts
    assert (await memory.recall(conversation, "poison"))[0] in poisons
    assert embedder.attempts == attempts


@pytest.mark.parametrize("outage", [1, 2, 3, 6])
async def test_an_outage_is_not_taken_for_a_refusal(outage):
    memory = Memory(8000, embedder=(embedder := Choosy([["wifi", "router"]])))
    conversation, embedder.outage = Conversation([User(FACT)]), outage
    while embedder.outage:
        await memory.recall(conversation, "wifi")
    assert await memory.recall(conversation, "wifi") == (User(FACT),)


async def test_the_matching_passage_of_a_long_message_is_quoted():
    filler = "Rooms are painted. " * 150
    conversation = long_chat(f"{filler}{FACT} {filler}")
    (block,) = await recall_blocks(Memory(1500, embedder=simulated()), conversation, "wifi")
    assert "dual-band" in block.text


async def test_recall_finds_by_meaning_keeps_identifiers_first_and_embeds_once():
    memory = Memory(8000, embedder=(embedder := simulated()))
    conversation = long_chat().append(User("The order is ORD-5512."))
    assert (await memory.recall(conversation, "wifi equipment"))[0].text == FACT
    assert "ORD-5512" in (await memory.recall(conversation, "ORD-5512"))[0].text
    assert await memory.recall(conversation, "m1") == (conversation.messages[1],)
    assert len(embedder.texts) == len(conversation.messages) and len(embedder.queries) == 2
    assert len((await memory.fit(conversation)).vectors) == len(embedder.texts)


async def test_a_chat_that_never_compacts_makes_no_call():
    memory, conversation = Memory(8000, embedder=(embedder := simulated())), Conversation()
    for message in talk(20):
        conversation = await memory.fit(conversation.append(message))
    assert embedder.texts == embedder.queries == [] and "vectors" not in conversation.to_json()


async def test_nothing_is_embedded_again_after_json_and_another_name_starts_afresh():
    stored = (
        await Memory(1500, embedder=simulated(), digest_writer=NoDigest()).fit(long_chat())
    ).to_json()
    for name, embedded in [("simulated", 1), ("other", 303)]:
        asked = Conversation.from_json(stored).append(User("wifi equipment"))
        embedder = simulated(name=name)
        fitted = await Memory(1500, embedder=embedder, digest_writer=NoDigest()).fit(asked)
        assert FACT in shown(fitted) and len(embedder.texts) == embedded


async def test_redact_and_forget_drop_the_vectors_that_they_outdate():
    memory = Memory(1500, embedder=(embedder := simulated()))
    fitted = await memory.fit(long_chat())
    redacted = fitted.redact("dual-band router")
    assert len(set(fitted.vectors) - set(redacted.vectors)) == 1
    assert redacted.compacted_as(fitted).vectors == redacted.vectors
    found = await memory.recall(redacted, "wifi equipment")
    assert not any("flat" in message.text for message in found)
    assert embedder.texts[302:] == ["The flat has a [redacted]."]
    assert len(fitted.forget().vectors) == len(fitted.forget().messages) < 100


async def test_a_shorter_copy_neither_finds_nor_stores_what_a_longer_one_added():
    memory, short = Memory(8000, embedder=simulated()), Conversation(talk(10))
    assert await memory.recall(short.append(User(FACT)), "wifi equipment")
    assert FACT not in [message.text for message in await memory.recall(short, "wifi equipment")]
    assert len((await memory.fit(short)).vectors) == 20


class Unreliable(SimulatedEmbedder):
    fault, calls = None, 0

    async def embed(self, texts, *, query=False):
        self.calls += 1
        if self.fault == "hangs":
            await anyio.sleep_forever()
        if self.fault == "raises":
            raise RuntimeError("down")
        return [] if self.fault == "garbles" else await super().embed(texts, query=query)


@pytest.mark.parametrize("fault", ["raises", "garbles", "hangs"])
async def test_words_serve_when_the_embedder_does_not(fault, caplog):
    embedder = Unreliable([["wifi", "router"]])
    embedder.fault = fault
    memory = Memory(1500, embedder=embedder, embedder_timeout=0.05 if fault == "hangs" else 60)
    fitted = await memory.fit(long_chat().append(User("Is the router dual-band?")))
    assert FACT in shown(fitted) and "words serve" in caplog.text

    embedder.fault, calls = None, embedder.calls
    found = await memory.recall(fitted, "wifi")
    if fault == "hangs":
        assert embedder.calls == calls and not found
    else:
        assert FACT in [message.text for message in found[:2]]


def test_a_name_in_place_of_an_embedder_is_refused():
    with pytest.raises(ConfigError, match="connect_embedder"):
        Memory(1000, embedder="openai:text-embedding-3-small")


async def test_checkpoints_write_each_vector_once_and_a_restart_embeds_only_what_is_new(tmp_path):
    embedded = []
    for restart in range(2):
        memory = Memory(1500, embedder=(embedder := simulated()))
        async with SQLite(tmp_path / "app.db") as db:
            messages = list(talk(50, 50 * restart))
            model = ScriptedModel(messages[1::2])
            agent = build_agent(model, memory=memory, checkpointer=db.checkpointer)
            for request in messages[::2]:
                snapshot = await agent.execute(ask(request.text), thread="t")
        embedded += embedder.texts
    vectors = snapshot.state.conversation.vectors
    assert len(embedded) == len(set(embedded)) == len(vectors) == 199
    with closing(sqlite3.connect(tmp_path / "app.db")) as connection:
        rows = connection.execute("SELECT * FROM loom_checkpoints").fetchall()
    # The log of checkpoints holds a whole state now and then, but never one for each turn.
    assert 199 <= json.dumps(rows, default=repr).count("simulated") <= 3 * 199


async def test_parallel_agents_share_their_vectors():
    memory = Memory(1500, embedder=(embedder := simulated()))
    builder = Builder(AgentState)
    for name in "ab":
        builder.add_node(name, agent_node(ScriptedModel([f"{name} is done."]), memory=memory))
        builder.add_edge(START, name).add_edge(name, END)
    state = AgentState(conversation=long_chat().append(User("wifi equipment")))
    vectors = (await builder.build().execute(state)).state.conversation.vectors
    assert len(embedder.texts) == len(vectors) == len(set(vectors)) == 303


def test_the_example_finds_a_router_from_a_paraphrase_for_that_customer_alone(tmp_path):
    minilm()
    environment = {name: value for name, value in os.environ.items() if name != "LOOM_MODEL"}
    command = [sys.executable, ROOT / "examples" / "remember_a_customer.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    same_customer, other_customer = done.stdout.split("c7/friday")[1].split("c8/friday")
    assert "has a dual-band router" in same_customer and "router" not in other_customer
