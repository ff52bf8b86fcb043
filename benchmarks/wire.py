"""Reading messages and writing whole requests, beside LangChain's converters and clients.

Both sides start from their own messages, and must give the same texts, calls and results.
"""

import gc
import json
from collections.abc import Iterable
from typing import Any

import anyio
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import convert_to_messages
from langchain_google_genai.chat_models import _parse_chat_history
from langchain_openai import ChatOpenAI
from langchain_openai.chat_models.base import _convert_dict_to_message

from benchmarks.harness import Row, race
from loom import message as loom
from loom.llm import Anthropic, OpenAI, OpenAIChat
from loom.llm._transport import encoded

Wire = dict[str, Any]
CLIENTS = {
    "Chat Completions": (
        OpenAIChat("m", api_key="none"),
        ChatOpenAI(model="m", api_key="none"),
        lambda body: loom.from_openai(body["messages"]),
    ),
    "Responses": (
        OpenAI("m", api_key="none"),
        ChatOpenAI(model="m", api_key="none", use_responses_api=True),
        lambda body: loom.from_openai_responses(body["input"]),
    ),
    "Anthropic": (
        Anthropic("m", api_key="none"),
        ChatAnthropic(model="m", api_key="none"),
        lambda body: loom.from_anthropic(body["messages"], body["system"]),
    ),
}


def transcript(messages: int) -> list[Wire]:
    """A support chat in OpenAI's format, with one call in each turn."""
    history: list[Wire] = [{"role": "system", "content": "Answer from the records. " * 20}]
    for n in range(messages // 4):
        arguments = json.dumps({"order": n, "fields": ["status", "total"]}, separators=(",", ":"))
        function = {"name": "find_order", "arguments": arguments}
        call = {"id": f"call_{n}", "type": "function", "function": function}
        history += [
            {"role": "user", "content": f"Where is order {n}? It was due last week."},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": f"call_{n}", "content": f"Order {n} shipped. " * 20},
            {"role": "assistant", "content": f"Order {n} is on its way, and should come tomorrow."},
        ]
    history.pop()
    return history


def gist(history: tuple[loom.Message, ...]) -> list[object]:
    return [
        (m.role, m.text, [(b.name, b.args) for b in m.content if isinstance(b, loom.ToolCall)])
        for m in history
    ]


async def reading(size: int) -> Row:
    wire = transcript(size)
    sides = {
        "Loom": lambda: loom.from_openai(wire),
        "LangChain": lambda: [_convert_dict_to_message(m) for m in wire],
    }
    assert [m.text for m in sides["Loom"]()] == [m.text for m in sides["LangChain"]()]
    return await race(f"`from_openai`, {size:,} messages", sides, rounds=5)


async def request(api: str, size: int) -> Row:
    """From messages to the bytes of a request."""
    ours, theirs = loom.from_openai(transcript(size)), convert_to_messages(transcript(size))
    model, peer, read = CLIENTS[api]
    sides = {
        "Loom": lambda: encoded(model._body(ours, (), False)),
        "LangChain": lambda: json.dumps(peer._get_request_payload(theirs)).encode(),
    }
    assert all(gist(read(json.loads(build()))) == gist(ours) for build in sides.values())
    return await race(f"A request body for {api}, {size:,} messages", sides, rounds=5)


async def gemini(size: int) -> Row:
    ours, theirs = loom.from_openai(transcript(size)), convert_to_messages(transcript(size))
    system, contents = _parse_chat_history(theirs)
    assert gist(loom.from_gemini(contents, system)) == gist(ours)
    sides = {"Loom": lambda: loom.to_gemini(ours), "LangChain": lambda: _parse_chat_history(theirs)}
    return await race(f"`to_gemini`, {size:,} messages", sides)


async def measure() -> list[Row]:
    return [
        await reading(2000),
        await request("Chat Completions", 20),
        *[await request(api, 2000) for api in CLIENTS],
        await gemini(2000),
    ]


def rows() -> Iterable[Row]:
    gc.freeze()  # Or each collection between runs walks all of the peers' modules.
    return anyio.run(measure)
