"""Three clients against a real llama.cpp server, which .ci/live starts.

Its model is tiny. These tests judge the protocol, never the quality of an answer.
"""

import os

import httpx
import pytest

from loom.llm import Anthropic, ContextOverflowError, FileRefusedError, OpenAI, OpenAIChat
from loom.memory import Conversation, Memory
from loom.message import (
    Assistant,
    Image,
    StopReason,
    System,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
    User,
    trim_messages,
)
from loom.stream import TextDelta
from tests.llm.mocks import listen
from tests.support import require

pytestmark = pytest.mark.live
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])
WEATHER = ToolSpec(
    "get_weather",
    "The weather in a city.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)


@pytest.fixture(params=[OpenAIChat, OpenAI, Anthropic])
def connect(request, monkeypatch):
    if reason := os.environ.get("LOOM_LIVE_NO_MODEL"):
        pytest.skip(reason)
    url = os.environ.get("LOOM_LIVE_URL")
    require(url, os.environ.get("LOOM_LIVE_MISSING", "no server: run `make test-live`"))
    monkeypatch.setenv("no_proxy", httpx.URL(url).host)
    return lambda **options: request.param(
        "smol", base_url=url, api_key="none", temperature=0, **options
    )


async def test_a_streamed_reply_is_heard_piece_by_piece(connect):
    ask = [User("Count from one to twenty in words.")]
    reply, events = await listen(connect(max_tokens=8).invoke(ask))
    pieces = [event.text for event in events if isinstance(event, TextDelta)]
    assert len(pieces) > 3 and "".join(pieces) == reply.text
    assert (reply.stop_reason, reply.usage.output_tokens) == (StopReason.MAX_TOKENS, 8)
    assert (await connect(max_tokens=8).invoke(ask)).usage.input_tokens == reply.usage.input_tokens
    assert reply.model == events[-1].response_model == "smol"


@on_asyncio
@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_call_and_its_answer(connect, stream, anyio_backend):
    history = []
    for city, degrees in [("Paris", 18), ("Rome", 25)]:  # The model needs examples.
        history += [
            User(f"What is the weather in {city}?"),
            Assistant([ToolCall("call_0", "get_weather", {"city": city})]),
            ToolResult(f"{degrees} degrees", call_id="call_0"),
            Assistant(f"It is {degrees} degrees in {city}."),
        ]
    history.append(User("What is the weather in London?"))
    model = connect(max_tokens=60, stream=stream)
    reply = await model.invoke(history, tools=[WEATHER])
    [call] = reply.tool_calls
    assert (call.name, call.args) == ("get_weather", {"city": "London"})
    assert reply.stop_reason is StopReason.TOOL_CALLS
    history += [reply, ToolResult("7 degrees", call_id=call.id)]
    assert "7" in (await model.invoke(history, tools=[WEATHER])).text


@pytest.mark.parametrize("stream", [False, True])
async def test_overflow(connect, stream):
    with pytest.raises(ContextOverflowError, match="2048"):
        await connect(stream=stream).invoke([User("word " * 3000)])


@on_asyncio
async def test_a_model_that_cannot_see_refuses_an_image(connect, anyio_backend):
    image = Image(data="iVBORw0KGgo=", media_type="image/png")
    with pytest.raises(FileRefusedError):
        await connect().invoke([User([Text("What is this?"), image])])


@pytest.mark.parametrize("connect", [Anthropic], indirect=True)
async def test_count_tokens_agrees_with_the_bill(connect):
    model, ask = connect(max_tokens=1), [System("Be brief."), User("Hello")]
    assert await model.count_tokens(ask) == (await model.invoke(ask)).usage.input_tokens


@on_asyncio
async def test_memory_reuses_the_servers_prefix_and_a_sliding_trim_does_not(connect, anyio_backend):
    model, budget = connect(max_tokens=1), 500

    def turn(n):
        call = Assistant([ToolCall(f"c{n}", "get_weather", {"city": f"Town {n}"})])
        return call, ToolResult(f"Town {n} has {n % 30} degrees and light wind.", f"c{n}")

    async def cached_share(compacts):
        start = [System(f"{compacts}, {model!r}."), User("Check the weather in each town.")]
        conversation = Conversation([*start, *(m for n in range(30) for m in turn(n))])
        cached = total = 0
        for n in range(30, 35):
            if compacts:
                conversation = await Memory(budget=budget).fit(conversation)
            window = conversation.window if compacts else trim_messages(conversation.window, budget)
            usage = (await model.invoke(window)).usage
            if n > 30:  # The first request of a run finds nothing cached.
                cached, total = cached + usage.cache_read_tokens, total + usage.input_tokens
            conversation = conversation.append(*turn(n))
        return cached / total

    with_memory, sliding = await cached_share(True), await cached_share(False)
    print(f"{model!r}: {with_memory:.0%} of input cached with Memory, {sliding:.0%} when sliding")
    assert with_memory > 0.6 and sliding < 0.2
