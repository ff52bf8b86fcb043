"""The response cache, on both databases."""

import random
from datetime import timedelta

import anyio
import httpx
import pytest
from attrs import define

from benchmarks.databases import POSTGRES, empty_database
from loom.errors import ConfigError
from loom.llm import Fallback, connect, model_fingerprint, observing_calls
from loom.memory import CachedModel, model_judge
from loom.message import (
    Assistant,
    Image,
    StopReason,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolSpec,
    Usage,
    User,
)
from loom.storage import SQLite, open_database
from loom.stream import TextDelta, writing_to
from loom.testing import ScriptedModel, SimulatedEmbedder
from tests.support import require

QUESTION = [System("Be brief."), User("When does the shop open?")]


@pytest.fixture
async def store(tmp_path, anyio_backend):
    async with SQLite(tmp_path / "cache.db", embedder=SimulatedEmbedder()) as db:
        yield db.store


def cached(store, *replies, **options):
    return CachedModel(ScriptedModel(replies), store, namespace=("cache", "a"), **options)


def has_pgvector(address):
    import psycopg

    with psycopg.connect(address) as connection:
        available = "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"
        return connection.execute(available).fetchone()


async def always(earlier, new):
    return True


async def test_a_hit_is_marked_streams_and_is_not_billed(store):
    first = await cached(store, Assistant("At nine.", usage=Usage(9, 3))).invoke(QUESTION)
    events, calls = [], []

    async def listen(event):
        events.append(event)

    with writing_to(listen), observing_calls(after=calls.append):
        hit = await cached(store).invoke([QUESTION[0], User(QUESTION[1].text, id="other")])
    assert first.usage and not first.metadata
    assert (hit.text, hit.usage, hit.metadata) == ("At nine.", None, {"cached": True})
    assert events == [TextDelta("At nine.")] and calls == []


@pytest.mark.parametrize(
    ("messages", "tools"),
    [
        ([System("Be long."), QUESTION[1]], ()),
        ([QUESTION[0], User("I am in York."), Assistant("Fine."), QUESTION[1]], ()),
        ([QUESTION[0], User([Text(QUESTION[1].text), Image(url="https://a.test/b.png")])], ()),
        (QUESTION, [ToolSpec("hours", "Gives the hours.", {"type": "object"})]),
    ],
)
async def test_no_judge_can_make_up_for_another_context(store, messages, tools):
    model = cached(store, "first", "second", judge=always)
    await model.invoke(QUESTION)
    assert (await model.invoke(messages, tools=tools)).text == "second"


@pytest.mark.parametrize(
    "reply",
    [
        Assistant([Text("Wait."), ToolCall("c1", "hours", {})]),
        Assistant("At ni", stop_reason=StopReason.MAX_TOKENS),
        Assistant("No.", stop_reason=StopReason.REFUSAL),
        Assistant(""),
    ],
)
async def test_an_unfinished_reply_is_not_stored(store, reply):
    assert await cached(store, reply).invoke(QUESTION) == reply
    assert await store.search(()) == []


async def test_only_a_judge_lets_another_question_hit(store):
    verdicts = ScriptedModel(["No.", "Yes, unless it is late.", RuntimeError("down"), "YES."])
    answer = Assistant([Thinking("Paris first."), Text("Two hours.")])
    await cached(store, answer, judge=always).invoke([User("How long is Paris to Rome?")])
    reversed_, reworded = User("How long is Rome to Paris?"), User("Paris to Rome: how long?")
    cut = Assistant("fresh", stop_reason=StopReason.MAX_TOKENS)
    assert await cached(store, cut).invoke([reversed_]) == cut
    model = cached(store, cut, cut, cut, cut, judge=model_judge(verdicts))
    for question in (User("Who wrote Emma?"), reversed_, reversed_, reversed_):
        assert await model.invoke([question]) == cut
    assert (await model.invoke([reworded])).content == (Text("Two hours."),)


async def test_a_reply_expires(store):
    model = cached(store, "first", "second", ttl=timedelta(milliseconds=20))
    await model.invoke(QUESTION)
    await anyio.sleep(0.05)
    assert (await model.invoke(QUESTION)).text == "second"


def test_models_differ_by_every_setting_that_shapes_a_reply():
    def client(name="openai-chat:m", **options):
        return connect(name, **{"api_key": "sk-first", **options})

    models = [
        client(),
        client("openai:m"),
        client("openai-chat:n"),
        client(temperature=0.5),
        client(max_tokens=9),
        client(extra={"seed": 1}),
        client(headers={"x-route": "b"}),
        client(base_url="https://api.openai.com/v2"),
        Fallback(client(), client()),
        Fallback(client(), client(temperature=1)),
        CachedModel(client(), None, namespace=("a",)),
        CachedModel(client(temperature=1), None, namespace=("a",)),
        ScriptedModel([], name="a"),
        ScriptedModel([], name="b"),
    ]
    assert len(set(map(model_fingerprint, models))) == len(models)
    assert model_fingerprint(client(api_key="sk-second", timeout=3)) == model_fingerprint(client())


class Echo:
    def __init__(self, word, **attributes):
        self._word, self.calls = word, 0
        vars(self).update(attributes)

    async def invoke(self, messages, *, tools=()):
        self.calls += 1
        return Assistant(self._word() if callable(self._word) else self._word)


@define
class Wrapper:
    inner: object

    async def invoke(self, messages, *, tools=()):
        return await self.inner.invoke(messages, tools=tools)


def closing_over(word):
    class Local:
        async def invoke(self, messages, *, tools=()):
            return Assistant(word)

    return Local()


def in_a_cycle(word):
    model = Echo(word)
    model.itself = model
    return model


@pytest.mark.parametrize(
    ("make", "is_known"),
    [
        (Echo, True),
        (lambda word: Echo(word, settings={"temperature": 0}), True),
        (lambda word: Echo(lambda: word, settings=word), True),
        (lambda word: Wrapper(Echo(word)), True),
        (lambda word: Wrapper(ScriptedModel([word], name=word)), True),
        (lambda word: Fallback(Echo(word), Echo("spare")), True),
        (lambda word: Echo(lambda: word), False),
        (closing_over, False),
        (in_a_cycle, False),
    ],
)
async def test_models_of_your_own_share_replies_only_if_known_to_be_alike(store, make, is_known):
    one, two, like_one = (
        CachedModel(make(word), store, namespace=("cache",)) for word in ("one", "two", "one")
    )
    replies = [await model.invoke(QUESTION) for model in (one, two, one, like_one)]
    assert [reply.text for reply in replies] == ["one", "two", "one", "one"]
    assert [bool(reply.metadata) for reply in replies] == [False, False, True, is_known]


async def test_no_key_reaches_the_store(store, tmp_path):
    body = {
        "choices": [{"message": {"role": "assistant", "content": "9"}, "finish_reason": "stop"}]
    }
    http = httpx.AsyncClient(
        transport=httpx.MockTransport(lambda _: httpx.Response(200, json=body))
    )
    client = connect("openai-chat:m", api_key="sk-secret-key", client=http)
    model = CachedModel(client, store, namespace=("cache",))
    await model.invoke(QUESTION)
    assert (await model.invoke(QUESTION)).metadata == {"cached": True}
    assert not any(b"sk-secret" in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize("namespace", [(), "cache", ("cache", None), ("cache", "")])
def test_a_namespace_is_required(namespace):
    with pytest.raises(ConfigError, match="namespace"):
        CachedModel(ScriptedModel([]), None, namespace=namespace)


@pytest.mark.parametrize("database", ["SQLite", "PostgreSQL"])
@pytest.mark.parametrize(("seed", "embedder"), [(0, None), (1, SimulatedEmbedder())])
async def test_no_reply_crosses_a_namespace(database, seed, embedder):
    require(database == "SQLite" or POSTGRES, "LOOM_TEST_POSTGRES names no server")
    draw, hits = random.Random(seed), 0
    segments = ["a", "ab", "a/b", 'a","a', "%", "A"]
    namespaces = [("a",), ("a", "a")]
    with empty_database(database) as address:
        require(database == "SQLite" or not embedder or has_pgvector(address), "no pgvector")
        async with open_database(address, embedder=embedder) as db:
            for _ in range(120):
                namespace = draw.choice(namespaces)
                inner = ScriptedModel([repr(namespace)])
                judge = draw.choice([None, always])
                model = CachedModel(inner, db.store, namespace=namespace, judge=judge)
                reply = await model.invoke([User(f"Where is order {draw.randrange(3)}?")])
                assert reply.text == repr(namespace)
                hits += not inner.requests
                if len(namespaces) < 16:
                    # Some tenants take the very namespace that the cache uses for another.
                    used = [item.namespace for item in await db.store.search(namespace)]
                    namespaces += [(*namespace[:-1], draw.choice(segments)), draw.choice(used)]
    assert hits > 30
