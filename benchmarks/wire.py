"""The eight converters and whole requests, beside LangChain's converters and clients.

Both sides start from their own messages, and must give the same texts, calls and results.
"""

import asyncio
import gc
import json
from collections.abc import Callable, Iterator
from typing import Any

import httpx
import httpx2
from langchain_anthropic import ChatAnthropic
from langchain_anthropic.chat_models import _format_messages
from langchain_core.messages import convert_to_messages, convert_to_openai_messages
from langchain_google_genai.chat_models import _parse_chat_history
from langchain_openai import ChatOpenAI
from langchain_openai.chat_models.base import (
    _construct_responses_api_input,
    _convert_dict_to_message,
    _convert_message_to_dict,
)

from benchmarks.harness import Row, best
from loom import message as loom
from loom.llm import Anthropic, Gemini, OpenAI, OpenAIChat
from loom.llm._transport import encoded

Wire = dict[str, Any]
SHORTEST_JUDGED = 1e-3  # seconds. Noise can reverse a shorter row, so it is shown with no target.
REPLY = {"choices": [{"message": {"role": "assistant", "content": "Done."}}]}


def transcript(messages: int, last_result: int = 0) -> list[Wire]:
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
    if last_result:
        history[-1]["content"] = "One line of a log.\n" * (last_result // 19)
    return history


def gist(history: tuple[loom.Message, ...]) -> list[object]:
    return [
        (m.role, m.text, [(b.name, b.args) for b in m.content if isinstance(b, loom.ToolCall)])
        for m in history
    ]


def row(work: str, *sides: Callable[[], object], runs: int) -> Row:
    """Loom's side, then the peer's. They take turns, so that a slow spell hits both."""
    ours, *theirs = map(min, zip(*([best(s, 1) for s in sides] for _ in range(runs)), strict=True))
    if not theirs:
        return Row(work, ours)
    target = 1 if max(ours, min(theirs)) > SHORTEST_JUDGED else None
    return Row(work, ours, peers={"LangChain": min(theirs)}, at_least=target)


def converters(size: str, wire: list[Wire], runs: int) -> Iterator[Row]:
    ours, theirs = loom.from_openai(wire), convert_to_messages(wire)
    assert [m.text for m in ours] == [m.text for m in theirs]
    yield row(
        f"from_openai, {size}",
        lambda: loom.from_openai(wire),
        lambda: convert_to_messages(wire),
        lambda: [_convert_dict_to_message(m) for m in wire],
        runs=runs,
    )
    assert gist(loom.from_openai(convert_to_openai_messages(theirs))) == gist(ours)
    assert loom.to_openai(ours) == wire
    yield row(
        f"to_openai, {size}",
        lambda: loom.to_openai(ours),
        lambda: convert_to_openai_messages(theirs),
        lambda: [_convert_message_to_dict(m) for m in theirs],
        runs=runs,
    )
    formats: dict[str, tuple[Callable[..., Any], Callable[[Any], Any], Callable[[], Any]]] = {
        "openai_responses": (
            loom.to_openai_responses,
            loom.from_openai_responses,
            lambda: _construct_responses_api_input(theirs),
        ),
        "anthropic": (
            loom.to_anthropic,
            lambda body: loom.from_anthropic(body["messages"], body["system"]),
            lambda: dict(
                zip(("system", "messages"), _format_messages(theirs, model="m"), strict=True)
            ),
        ),
        "gemini": (
            loom.to_gemini,
            lambda body: loom.from_gemini(body["contents"], body["systemInstruction"]),
            lambda: dict(
                zip(("systemInstruction", "contents"), _parse_chat_history(theirs), strict=True)
            ),
        ),
    }
    for name, (write, read, peer) in formats.items():
        written = write(ours)
        assert read(written) == ours
        yield row(f"from_{name}, {size}", lambda r=read, w=written: r(w), runs=runs)
        if name == "gemini" and len(wire) > 2000:  # The peer's time grows with the square.
            yield row(f"to_{name}, {size}", lambda w=write: w(ours), runs=runs)
            continue
        assert gist(read(peer())) == gist(ours)
        yield row(f"to_{name}, {size}", lambda w=write: w(ours), peer, runs=runs)


def requests(size: str, wire: list[Wire], runs: int) -> Iterator[Row]:
    """From messages to the bytes of a request, and then a whole call to an instant mock."""
    ours, theirs = loom.from_openai(wire), convert_to_messages(wire)
    mock = httpx2.MockTransport(lambda request: httpx2.Response(200, json=REPLY))
    chat = ChatOpenAI(
        model="m", api_key="none", http_async_client=httpx2.AsyncClient(transport=mock)
    )
    for kind, peer, read in [
        (OpenAIChat, chat, lambda body: loom.from_openai(body["messages"])),
        (
            OpenAI,
            ChatOpenAI(model="m", api_key="none", use_responses_api=True),
            lambda body: loom.from_openai_responses(body["input"]),
        ),
        (
            Anthropic,
            ChatAnthropic(model="m", api_key="none"),
            lambda body: loom.from_anthropic(body["messages"], body["system"]),
        ),
        (Gemini, None, None),
    ]:
        model = kind("m", api_key="none")
        builders = [lambda m=model: encoded(m._body(ours, (), False))]
        if peer:
            builders.append(lambda p=peer: json.dumps(p._get_request_payload(theirs)).encode())
            assert all(gist(read(json.loads(build()))) == gist(ours) for build in builders)
        yield row(f"{kind.__name__} request body, {size}", *builders, runs=runs)

    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=REPLY))
    model = OpenAIChat("m", api_key="none", client=httpx.AsyncClient(transport=transport))
    with asyncio.Runner() as runner:
        calls = [lambda: runner.run(model.invoke(ours)), lambda: runner.run(chat.ainvoke(theirs))]
        assert [call().text for call in calls] == ["Done.", "Done."]
        yield row(f"OpenAIChat whole call, {size}", *calls, runs=runs)


def rows() -> Iterator[Row]:
    gc.freeze()  # Or each collection between runs walks all of the peers' modules.
    for size, wire, runs in [
        ("20 messages", transcript(20), 50),
        ("2,000 messages", transcript(2000), 5),
        ("20,000 messages", transcript(20_000), 3),
        ("a 10 MB result", transcript(4, last_result=10_000_000), 5),
    ]:
        yield from converters(size, wire, runs)
        yield from requests(size, wire, runs)
    gc.unfreeze()
