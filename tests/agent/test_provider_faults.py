"""A stored thread goes through random faults of a simulated provider, and is never left stuck."""

from random import Random

import httpx
import pytest

from loom.agent import ask, build_agent
from loom.llm import ModelError
from loom.memory import BudgetError, Memory
from loom.message import Media, Text
from loom.storage import SQLite
from loom.tool import tool
from tests.llm.conftest import no_real_keys, waits  # noqa: F401
from tests.llm.fakes import FAULTS, FakeProvider, cut_stream, files_in
from tests.message.files import pdf, picture

pytestmark = [
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.usefixtures("waits", "anyio_backend"),
]
APIS = ["openai_chat", "openai_responses", "anthropic", "gemini"]


def calls(name, arguments="{}"):
    """A reply that calls a tool. Only OpenAI's formats can carry arguments that are no JSON."""

    def reply(fake):
        named, id = {"name": name, "arguments": arguments}, f"call_{len(fake.requests)}"
        call = {"id": id, "type": "function", "function": named}
        bodies = {
            "openai_chat": {
                "choices": [{"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]
            },
            "openai_responses": {
                "status": "completed",
                "output": [{"type": "function_call", "call_id": id, **named}],
            },
            "anthropic": {
                "content": [{"type": "tool_use", "id": id, "name": name, "input": {}}],
                "stop_reason": "tool_use",
            },
            "gemini": {
                "candidates": [
                    {
                        "content": {"parts": [{"functionCall": {"name": name, "args": {}}}]},
                        "finishReason": "STOP",
                    }
                ]
            },
        }
        return httpx.Response(200, json=bodies[fake.api])

    return reply


class Thread:
    """One stored thread. Each turn gets a new agent and connection, as after a restart."""

    def __init__(self, path, fake, scope="compact"):
        self.path, self.fake, self.scope, self.seen_by_tool = path, fake, scope, None

    async def turn(self, content, *, streamed=False):
        @tool(read_only=True)
        async def look() -> object:
            return self.seen_by_tool

        async with SQLite(self.path) as db:
            agent = build_agent(
                self.fake.model(max_retries=1),
                tools=[look],
                memory=Memory(32_000),
                context_scope=self.scope,
                checkpointer=db.checkpointer,
            )
            if not streamed:
                return (await agent.execute(ask(content), thread="t")).state
            async with agent.stream(ask(content), thread="t") as events:
                async for _ in events:
                    pass
            return (await agent.load("t")).state


def is_bad(file):
    return b"bad-" in file.content or rb"bad\055" in file.content  # The second is a PDF's spelling.


def random_file(random, name):
    name = random.choice(["good-", "good-", "bad-"]) + name
    if random.random() < 0.25:
        return pdf(random.randint(1, 2), name)
    return picture(name, padding=random.choice([0, 0, 20_000, 40_000, 120_000]))


@pytest.mark.parametrize(
    ("api", "scope"), [*((api, "compact") for api in APIS), ("anthropic", "ledger")]
)
async def test_after_any_fault_the_next_plain_turn_is_answered(api, scope, tmp_path):
    random = Random(f"{api} {scope}")
    fake = FakeProvider(api, refuses=is_bad, max_bytes=150_000, max_tokens=9000, max_images=6)
    thread, kept = Thread(tmp_path / "threads.db", fake, scope), []
    malformed = [calls("look", '{"a": '), calls("no_such_tool")]
    due = random.sample([*FAULTS, *malformed], len(FAULTS) + len(malformed))

    for number, fault in enumerate(due):
        files = [random_file(random, f"{number}-{n}") for n in range(random.choice([0, 1, 1, 3]))]
        fake.faults = [fault] * random.randint(1, 3)
        streamed = fault is cut_stream or (fault not in malformed and random.random() < 0.3)
        content = [Text(f"Case {number}. " + "Parcel PX-7 is late. " * random.choice([1, 300]))]
        if files and not streamed and random.random() < 0.4:
            thread.seen_by_tool = files
            fake.faults.insert(random.randint(0, 1), calls("look"))
        else:
            content += files
            kept += files
        try:
            state = await thread.turn(content, streamed=streamed)
        except ModelError:
            answered = False
        else:
            answered = True
            assert state.conversation.messages[-1].text == "Hello"

        fake.faults, before = [], len(fake.requests)
        state = await thread.turn("Are you there?")
        assert state.conversation.messages[-1].text == "Hello"
        assert len(fake.requests) - before <= (1 if answered else 10)

    logged = [b for m in state.conversation.messages for b in m.content if isinstance(b, Media)]
    assert all(file in logged for file in kept)


@pytest.mark.parametrize("scope", ["compact", "ledger", "scoped", "full"])
@pytest.mark.parametrize("api", APIS)
async def test_a_refused_file_is_remembered_and_the_good_one_is_sent(api, scope, tmp_path):
    fake = FakeProvider(api, refuses=is_bad)
    thread = Thread(tmp_path / "threads.db", fake, scope)
    await thread.turn([Text("Compare these."), picture("good-1"), picture("bad-1")])
    assert [b"good-1" in file.content for file in files_in(fake.accepted[-1])] == [True]
    assert "the provider refused it" in str(fake.accepted[-1])

    before = len(fake.requests)
    await thread.turn("Are you there?")
    assert len(fake.requests) == before + 1


async def test_a_file_refused_in_unknown_words_fails_only_its_own_turn(tmp_path):
    class Curt(FakeProvider):
        def _refusal(self, body, size):
            return self.error(400, "Nope.") if any(map(is_bad, files_in(body))) else None

    thread = Thread(tmp_path / "threads.db", Curt("openai_chat"))
    with pytest.raises(ModelError, match="Nope"):
        await thread.turn([Text("See?"), picture("good-1"), picture("bad-1")])
    state = await thread.turn("Are you there?")
    assert state.conversation.messages[-1].text == "Hello"
    assert len(list(files_in(thread.fake.accepted[-1]))) == 1


async def test_a_file_that_can_never_fit_is_refused_before_it_is_saved(tmp_path):
    thread = Thread(tmp_path / "threads.db", FakeProvider("anthropic"))
    await thread.turn("Hello?")
    with pytest.raises(BudgetError, match=r"lease\.pdf.*60 pages"):
        await thread.turn([Text("Read this."), pdf(60)])
    state = await thread.turn("Are you there?")
    assert len(state.conversation.messages) == 4 and len(thread.fake.requests) == 2
