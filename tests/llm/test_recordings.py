"""Every recorded reply gives the right message, usage or error."""

import json
from random import Random

import httpx
import pytest

from loom.llm import BrokenReplyError, ContextOverflowError, InvalidRequestError
from loom.message import (
    StopReason,
    Usage,
    User,
    to_anthropic,
    to_gemini,
    to_openai_responses,
)
from loom.stream import TextDelta
from tests.llm.mocks import CLIENTS, Server, listen, streamed
from tests.support import read_corpus

pytestmark = pytest.mark.parametrize("api", CLIENTS)
ASK = [User("Hi")]


def events_of(record):
    lines = record["sse"].split("\n")
    return [json.loads(x[5:]) for x in lines if x.startswith("data:") and "[DONE]" not in x]


def expected_chat(bodies):
    parts = [c.get("message") or c["delta"] for body in bodies for c in body["choices"]]
    calls = [call["function"] for part in parts for call in part.get("tool_calls") or ()]
    usage = next(body["usage"] for body in bodies if body.get("usage"))
    cache = usage.get("prompt_tokens_details", {})
    return (
        "".join(part.get("content") or "" for part in parts),
        [call["name"] for call in calls if call.get("name")],
        Usage(
            usage["prompt_tokens"],
            usage["completion_tokens"],
            cache.get("cached_tokens", 0),
            cache.get("cache_write_tokens", 0),
        ),
    )


def expected_responses(bodies):
    body = bodies[-1].get("response", bodies[-1])
    items, usage = body["output"], body["usage"]
    cache = usage and usage["input_tokens_details"]
    return (
        "".join(p["text"] for item in items if item["type"] == "message" for p in item["content"]),
        [item["name"] for item in items if item["type"] == "function_call"],
        usage
        and Usage(
            usage["input_tokens"],
            usage["output_tokens"],
            cache["cached_tokens"],
            cache.get("cache_write_tokens", 0),
        ),
    )


def expected_anthropic(bodies):
    blocks, usage = [], {}
    for body in bodies:
        blocks += body.get("content") or [body.get("content_block") or body.get("delta") or {}]
        usage |= body.get("message", body).get("usage", {})
    read, written = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
    return (
        "".join(block.get("text", "") for block in blocks),
        [block["name"] for block in blocks if block.get("type") == "tool_use"],
        Usage(usage["input_tokens"] + read + written, usage["output_tokens"], read, written),
    )


def expected_gemini(bodies):
    candidates = [candidate for body in bodies for candidate in body.get("candidates", ())]
    parts = [part for c in candidates for part in c.get("content", {}).get("parts", ())]
    usage = bodies[-1]["usageMetadata"]
    output = usage.get("candidatesTokenCount", 0) + usage.get("thoughtsTokenCount", 0)
    return (
        "".join(part.get("text", "") for part in parts if not part.get("thought")),
        [part["functionCall"]["name"] for part in parts if "functionCall" in part],
        Usage(usage["promptTokenCount"], output, usage.get("cachedContentTokenCount", 0))
        if "promptTokenCount" in usage
        else None,
    )


EXPECTED = {
    "openai_chat": expected_chat,
    "openai_responses": expected_responses,
    "anthropic": expected_anthropic,
    "gemini": expected_gemini,
}


async def test_replies_have_the_recorded_text_calls_and_usage(api):
    for record in read_corpus(f"wire/{api}.jsonl"):
        if record["status"] != 200:
            continue
        is_stream = "sse" in record
        server = Server(streamed(record["sse"]) if is_stream else record["response"])
        reply, events = await listen(server.model(api).invoke(ASK))
        text, names, usage = EXPECTED[api](events_of(record) if is_stream else [record["response"]])
        assert (reply.text, [call.name for call in reply.tool_calls]) == (text, names), record["id"]
        assert reply.usage == usage, record["id"]
        assert "".join(event.text for event in events if isinstance(event, TextDelta)) == text
        assert (reply.stop_reason is StopReason.TOOL_CALLS) == bool(names)
        assert all(call.id and call.malformed_args is None for call in reply.tool_calls)


async def test_where_a_stream_is_split_makes_no_difference(api):
    random = Random(5)
    for record in read_corpus(f"wire/{api}.jsonl"):
        if "sse" in record:
            text = record["sse"]
            size = 1 if len(text) < 2000 else random.randrange(7, 300)
            whole = await Server(streamed(text)).model(api).invoke(ASK)
            split = await Server(streamed(text, size)).model(api).invoke(ASK)
            if api == "gemini":  # Its calls get random ids.
                assert to_gemini([split]) == to_gemini([whole])
            else:
                assert split == whole


async def test_a_stream_cut_short_is_an_error(api, waits):
    random = Random(5)
    ends = ("[DONE]", "message_stop", "response.completed", "finishReason", '"usage":{')
    for record in read_corpus(f"wire/{api}.jsonl"):
        if "sse" in record:
            text = record["sse"]
            end = min(text.rindex(e) for e in ends if e in text)
            for cut in (0, random.randrange(end), text.rfind("\n\n", 0, end) + 1, end):
                with pytest.raises(BrokenReplyError):
                    await Server(streamed(text[:cut])).model(api).invoke(ASK)


async def test_errors_are_typed_and_carry_the_message(api):
    for record in read_corpus(f"wire/{api}.jsonl"):
        if record["status"] != 200:
            server = Server(httpx.Response(record["status"], json=record["response"]))
            with pytest.raises(InvalidRequestError) as raised:
                await server.model(api).invoke(ASK)
            assert record["response"]["error"]["message"] in str(raised.value)
            is_overflow = "context_length_exceeded" in record["id"]
            assert isinstance(raised.value, ContextOverflowError) == is_overflow
            assert (raised.value.status, len(server.requests)) == (record["status"], 1)


async def test_a_reply_goes_back_as_it_came(api):
    for record in read_corpus(f"wire/{api}.jsonl"):
        if record["status"] != 200 or "response" not in record:
            continue
        body = record["response"]
        reply = await Server(body).model(api).invoke(ASK)
        if api == "anthropic":
            content = to_anthropic([*ASK, reply])["messages"][1]["content"]
            assert content in (body["content"], body["content"][0].get("text"))
        elif api == "openai_responses":
            assert to_openai_responses([reply]) == body["output"]
        elif api == "gemini" and reply.content:
            assert to_gemini([reply])["contents"] == [body["candidates"][0]["content"]]
        elif api == "openai_chat":
            sent = body["choices"][0]["message"].get("tool_calls", ())
            arguments = [json.loads(call["function"]["arguments"]) for call in sent]
            assert [call.args for call in reply.tool_calls] == arguments
