"""Strict fakes of the providers accept every window of a long, compacted run."""

import json
from functools import partial
from itertools import cycle, pairwise
from random import Random

import httpx
import pytest

from loom.agent import AgentState, agent_node, ask, build_agent
from loom.graph import END, START, Builder
from loom.memory import Conversation, Memory
from loom.message import Assistant, System, ToolCall, ToolResult, ToolSpec, User, trim_messages
from loom.tool import tool
from tests.llm import rules
from tests.llm.mocks import CLIENTS, Server

pytestmark = pytest.mark.parametrize("anyio_backend", ["asyncio"])
LOOKUP = ToolSpec("lookup", "Finds a record.", {"properties": {"n": {"type": "integer"}}})
OTHER = ToolSpec("other")


@tool(read_only=True)
async def lookup(n: int) -> str:
    """Finds a record."""
    return f"record {n} " * 60


class Fake:
    """Answers with thinking and zero to two calls, whose ids restart as some servers' do."""

    def __init__(self, api):
        self.api, self.random, self.turn = api, Random(7), 0
        self.followers, self.rejections, self.thinking_returned = {}, [], 0

    def __call__(self, request):
        body = json.loads(request.content)
        self.turn += 1
        self.thinking_returned += "I wonder" in request.content.decode()
        calls = [{"n": self.turn + i} for i in range(self.random.choice([0, 1, 1, 1, 1, 2]))]
        try:
            return getattr(self, self.api)(body, calls)
        except rules.Rejected as reason:
            self.rejections.append(reason)
            return httpx.Response(400, json={"error": {"message": str(reason)}})

    def openai_chat(self, body, calls):
        rules.check_chat(body, template=True)
        calls = [
            {"id": f"fn.lookup:{i}", "function": {"name": "lookup", "arguments": json.dumps(args)}}
            for i, args in enumerate(calls)
        ]
        message = {"content": "Noted.", "reasoning_content": "I wonder", "tool_calls": calls}
        return {"choices": [{"message": message, "finish_reason": "stop"}]}

    def openai_responses(self, body, calls):
        rules.check_responses(body, self.followers)
        assert body["store"] is False
        reasoning = {"type": "reasoning", "id": f"rs_{self.turn}", "encrypted_content": "I wonder"}
        text = [{"type": "output_text", "text": "Noted. " * self.random.choice([1, 1, 1, 900])}]
        output = [reasoning, {"id": f"msg_{self.turn}", "role": "assistant", "content": text}]
        for i, args in enumerate(calls):
            call = {"id": f"fc_{self.turn}_{i}", "call_id": f"call_{i}", "name": "lookup"}
            output.append({"type": "function_call", "arguments": json.dumps(args), **call})
        self.followers[reasoning["id"]] = output[1]["id"]
        return {"status": "completed", "output": output}

    def anthropic(self, body, calls):
        rules.check_anthropic(body)
        signature = rules.seal(body, rules.anthropic_turns(body))
        content = [{"type": "text", "text": "Noted."}]
        if "thinking" in body:
            content.insert(0, {"type": "thinking", "thinking": "I wonder", "signature": signature})
        for i, args in enumerate(calls):
            id = f"toolu_{self.turn}_{i}"
            content.append({"type": "tool_use", "id": id, "name": "lookup", "input": args})
        return {"content": content, "stop_reason": "tool_use" if calls else "end_turn"}

    def gemini(self, body, calls):
        rules.check_gemini(body)
        parts = [{"functionCall": {"name": "lookup", "args": args}} for args in calls]
        parts = parts or [{"text": "Noted."}]
        parts[0]["thoughtSignature"] = "I wonder"
        return {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]}


def connect_fake(api, **options):
    fake = Fake(api)
    server = Server(fake)
    return fake, server, server.model(api, base_url="https://fake.test", **options)


def answers(reply, turn):
    size = 3000 if turn % 37 == 36 else 30
    results = [ToolResult(f"record {turn} " * size, call_id=c.id) for c in reply.tool_calls]
    return results[::-1] or [User(f"Question {turn}", pinned=turn % 50 == 0)]


async def run_with_memory(models, turns=200):
    memory, conversation = Memory(budget=2500), Conversation([User("Question 0")])
    for turn, model in zip(range(turns), cycle(models)):
        tools = [LOOKUP, OTHER] if 90 < turn < 120 else [LOOKUP]
        instructions = f"Be brief. Release {turn // 70}."
        conversation = await memory.fit(conversation, tools=tools, instructions=instructions)
        reply = await model.invoke(conversation.window, tools=tools)
        conversation = conversation.append(reply, *answers(reply, turn))
        if turn % 40 == 0:
            conversation = Conversation.from_json(conversation.to_json())
    assert len(conversation.window) < len(conversation.messages) / 3


@pytest.mark.parametrize(
    ("api", "thinking"), [*((api, "low") for api in CLIENTS), ("anthropic", 1024)]
)
async def test_every_compacted_window_is_accepted(api, thinking, anyio_backend):
    fake, _, model = connect_fake(api, thinking=thinking)
    await run_with_memory([model])
    assert (fake.turn, fake.rejections) == (200, [])
    assert fake.thinking_returned > 60


@pytest.mark.parametrize(("api", "thinking"), [*((a, "low") for a in CLIENTS), ("anthropic", 1024)])
@pytest.mark.parametrize("scope", ["compact", "ledger", "scoped", "full"])
async def test_every_context_scope_is_accepted(api, thinking, scope, anyio_backend):
    fake, _, model = connect_fake(api, thinking=thinking)
    memory = Memory(budget=100_000 if scope == "full" else 3000)
    agent = build_agent(model, tools=[lookup], memory=memory, context_scope=scope)
    state = AgentState()
    for n in range(15):
        state = (await agent.execute(ask(f"Question {n}").apply(state))).state
    assert fake.turn > 20 and fake.rejections == []


@pytest.mark.parametrize(("api", "thinking"), [*((a, "low") for a in CLIENTS), ("anthropic", 1024)])
@pytest.mark.parametrize("first", ["compact", "ledger"])
async def test_a_scoped_node_after_another_is_accepted(api, thinking, first, anyio_backend):
    fake, _, model = connect_fake(api, thinking=thinking)
    node = partial(agent_node, model, tools=[lookup], memory=Memory(budget=3000))
    graph = (
        Builder(AgentState)
        .add_node("gather", node(instructions="Gather.", context_scope=first))
        .add_node("write", node(context_scope="scoped", inherit_context_from="gather"))
        .add_sequence(START, "gather", "write", END)
        .build()
    )
    state = AgentState()
    for n in range(8):
        state = (await graph.execute(ask(f"Question {n}").apply(state))).state
    assert fake.turn > 40 and fake.rejections == []


@pytest.mark.parametrize("api", CLIENTS)
async def test_a_window_may_open_with_a_pinned_exchange(api, anyio_backend):
    fake, _, model = connect_fake(api)
    pinned = [Assistant([ToolCall("c", "lookup")]), ToolResult("4", call_id="c", pinned=True)]
    history = [System("Be brief."), User("word " * 900), *pinned, User("And now?")]
    window = trim_messages(history, 200)
    assert window[1] == pinned[0]
    await model.invoke(window)
    assert fake.rejections == []


async def test_providers_can_take_turns(anyio_backend):
    fakes = [connect_fake(api, thinking="low") for api in CLIENTS]
    await run_with_memory([model for _, _, model in fakes])
    assert [fake.rejections for fake, _, _ in fakes] == [[]] * 4


@pytest.mark.parametrize(("api", "thinking"), [*((a, "low") for a in CLIENTS), ("anthropic", 1024)])
async def test_every_trimmed_window_is_accepted(api, thinking, anyio_backend):
    fake, _, model = connect_fake(api, thinking=thinking)
    history = [System("Be brief."), User("Question 0")]
    for turn in range(1, 36):
        reply = await model.invoke(trim_messages(history, 2200 if "resp" in api else 500))
        history += [reply, *answers(reply, turn)]
    assert fake.rejections == []


async def test_claude_requests_only_grow_between_compactions(anyio_backend):
    _, server, model = connect_fake("anthropic", thinking="low")
    await run_with_memory([model])
    bodies = [json.loads(request.content) for request in server.requests]
    grew = 0
    for before, after in pairwise(bodies):
        turns = rules.anthropic_turns(before)
        prefix = rules.anthropic_turns(after)[: len(turns)]
        if rules.seal(before, turns) == rules.seal(after, prefix):
            grew += 1
            assert "cache_control" in turns[-1][1][-1]
            assert "cache_control" in prefix[-1][1][-1]
    assert grew > 150
