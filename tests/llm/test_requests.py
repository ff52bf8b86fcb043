"""What each client sends, and how it reads the less usual replies."""

import json
import subprocess
import sys
from contextlib import nullcontext

import httpx
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from loom import tracing
from loom.errors import ConfigError
from loom.graph import END, START, Builder
from loom.llm import ContextOverflowError, Ollama, call_model, connect
from loom.memory import Summarizer, SummarizerConfig, keep_message_count
from loom.memory import trigger_summary_on_message_count as on_count
from loom.message import (
    Assistant,
    Opaque,
    StopReason,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    User,
    from_anthropic,
    from_gemini,
    from_openai_responses,
)
from loom.stream import ModelFinished, ModelStarted, TextDelta, ThinkingDelta
from loom.testing import ScriptedModel
from tests.llm import rules
from tests.llm.mocks import CLIENTS, HELLO, Server, failure, listen, sse, streamed

ASK = [User("Hi")]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = ToolSpec("weather", "Forecast.", SCHEMA)
NAMED = {"name": "weather", "description": "Forecast."}
REQUESTS = {
    "openai_chat": (
        "https://api.openai.com/v1/chat/completions",
        {
            "tools": [{"type": "function", "function": {**NAMED, "parameters": SCHEMA}}],
            "max_completion_tokens": 50,
            "temperature": 0,
            "reasoning_effort": "low",
        },
    ),
    "openai_responses": (
        "https://api.openai.com/v1/responses",
        {
            "tools": [{"type": "function", **NAMED, "parameters": SCHEMA, "strict": False}],
            "max_output_tokens": 50,
            "temperature": 0,
            "reasoning": {"effort": "low"},
            "store": False,
        },
    ),
    "anthropic": (
        "https://api.anthropic.com/v1/messages",
        {
            "tools": [{**NAMED, "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
            "max_tokens": 50,
            "temperature": 0,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "low"},
        },
    ),
    "gemini": (
        "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent",
        {
            "tools": [{"functionDeclarations": [{**NAMED, "parametersJsonSchema": SCHEMA}]}],
            "generationConfig": {
                "maxOutputTokens": 50,
                "temperature": 0,
                "thinkingConfig": {"thinkingLevel": "low", "includeThoughts": True},
            },
        },
    ),
}


async def sent(api, messages, name="m", **options):
    server = Server(HELLO[api])
    await server.model(api, name, **options).invoke(messages)
    return server.body


@pytest.mark.parametrize("api", CLIENTS)
async def test_settings_reach_the_providers_fields(api):
    server = Server(HELLO[api])
    model = server.model(api, max_tokens=50, temperature=0, thinking="low", extra={"seed": 3})
    reply = await model.invoke(ASK, tools=[TOOL])
    url, fields = REQUESTS[api]
    assert str(server.requests[0].url) == url
    assert {key: server.body[key] for key in [*fields, "seed"]} == {**fields, "seed": 3}
    assert server.requests[0].extensions["timeout"]["read"] == 600
    assert (reply.text, reply.stop_reason) == ("Hello", StopReason.END)


async def test_extra_fields_merge_add_tools_and_remove():
    server = Server(HELLO["openai_responses"])
    extra = {"reasoning": {"summary": "auto"}, "tools": [{"type": "web_search"}], "store": None}
    model = server.model("openai_responses", thinking="low", extra=extra)
    for _ in range(2):
        await model.invoke(ASK, tools=[TOOL])
        assert server.body["reasoning"] == {"effort": "low", "summary": "auto"}
        assert [tool["type"] for tool in server.body["tools"]] == ["function", "web_search"]
        assert "store" not in server.body


@pytest.mark.parametrize(
    ("api", "base_url", "path"),
    [
        ("openai_chat", "http://h.test", "/v1/chat/completions"),
        ("openai_chat", "http://h.test/ai/?v=1", "/ai/chat/completions?v=1"),
        ("anthropic", "http://h.test/v1/", "/v1/messages"),
        ("gemini", "http://h.test/v1", "/v1/models/m:generateContent"),
    ],
)
async def test_base_urls_as_people_write_them(api, base_url, path):
    server = Server(HELLO[api])
    await server.model(api, base_url=base_url).invoke(ASK)
    assert str(server.requests[0].url) == f"http://h.test{path}"


@pytest.mark.parametrize(
    ("api", "path"),
    [
        ("openai_responses", "/v1/responses/input_tokens"),
        ("anthropic", "/v1/messages/count_tokens"),
        ("gemini", "/v1beta/models/m:countTokens"),
    ],
)
async def test_count_tokens_sends_the_whole_request(api, path):
    server = Server({"input_tokens": 12, "totalTokens": 12})
    assert await server.model(api).count_tokens([System("Be brief"), *ASK], tools=[TOOL]) == 12
    assert server.requests[0].url.path == path
    assert "Be brief" in str(server.body) and "weather" in str(server.body)
    assert not server.body.keys() & {"stream", "store", "max_tokens"}


async def test_chat_completions_cannot_count():
    with pytest.raises(ConfigError, match="no endpoint"):
        await Server({}).model("openai_chat").count_tokens(ASK)


@pytest.mark.parametrize("api", CLIENTS)
async def test_a_lone_surrogate_does_not_stop_a_request(api):
    assert "a?b" in str(await sent(api, [User("a\ud800b")]))


async def test_a_compatible_server_gets_what_its_template_takes():
    call = Assistant([ToolCall("call_long_id_1", "f")])
    history = [System("A"), System("B"), User("C"), System("D"), User("E"), Assistant("F"), call]
    history.append(ToolResult("G", call_id="call_long_id_1"))
    body = await sent("openai_chat", history, "devstral", base_url="http://h.test", max_tokens=9)
    rules.check_chat(body, template=True)
    assert [m["content"] for m in body["messages"]] == ["A\n\nB", "C\n\nD\n\nE", "F", "G"]
    assert len(body["messages"][-1]["tool_call_id"]) == body["max_tokens"] == 9


@pytest.mark.parametrize("history", [[System("Go")], [User("Hi"), Assistant("Hello")]])
async def test_a_request_ends_with_the_user_where_it_must(history):
    rules.check_anthropic(await sent("anthropic", history))
    rules.check_gemini(await sent("gemini", history))


async def test_a_paused_turn_is_sent_back_as_it_is():
    body = await sent("anthropic", [*ASK, Assistant("Searching", stop_reason=StopReason.PAUSE)])
    assert body["messages"][-1]["role"] == "assistant"


async def test_reasoning_that_the_server_did_not_keep_is_left_out():
    call = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "f", "arguments": "{}"}
    reply = from_openai_responses([{"type": "reasoning", "id": "rs_1", "summary": []}, call])
    body = await sent("openai_responses", [*ASK, *reply, ToolResult("1", call_id="c")])
    rules.check_responses(body, {"rs_1": "fc_1"})


async def test_an_older_geminis_call_is_signed_for_a_newer_one():
    reply = from_gemini([{"role": "model", "parts": [{"functionCall": {"name": "f"}}]}])
    history = [*ASK, *reply, ToolResult("1", call_id=reply[0].tool_calls[0].id)]
    rules.check_gemini(await sent("gemini", history, "gemini-3-flash"))
    assert "thoughtSignature" not in str(await sent("gemini", history, "gemini-2.0-flash"))


def marked(body):
    blocks = [*body["system"], *(block for m in body["messages"] for block in m["content"])]
    return {block["text"]: block["cache_control"] for block in blocks if "cache_control" in block}


async def test_cache_breakpoints():
    window = [System("S"), User("A"), Assistant("a"), User("B"), Assistant("b"), User("C")]
    assert list(marked(await sent("anthropic", window))) == ["S", "B", "C"]
    assert marked(await sent("anthropic", window, cache="1h"))["C"]["ttl"] == "1h"
    assert "cache_control" not in str(await sent("anthropic", window, cache=False))
    ledger_last = [*window[:3], User("L", note="ledger")]
    assert list(marked(await sent("anthropic", ledger_last))) == ["S", "A"]


async def test_the_callers_own_breakpoints_count_towards_the_four():
    block = {"type": "text", "cache_control": {"type": "ephemeral"}}
    own = from_anthropic([], [{**block, "text": text} for text in "123"])
    body = await sent("anthropic", [*own, User("A"), Assistant("a"), User("B")])
    assert list(marked(body)) == ["1", "2", "3", "B"]


async def test_thinking_of_unknown_origin_is_dropped_once_claude_refuses_it():
    thought = {"type": "thinking", "thinking": "Hm", "signature": "new"}
    refusal = failure(400, {"message": "The block is bound to a different conversation"})
    server = Server(refusal, {"content": [thought, {"type": "text", "text": "Hello"}]})
    history = [*ASK, Assistant([Thinking("Hm", "old"), Text("Yes?")]), User("Well")]
    reply = await server.model("anthropic").invoke(history)
    await server.model("anthropic").invoke([*history, reply, User("More")])
    seen = [(b'"old"' in r.content, b'"new"' in r.content) for r in server.requests]
    assert seen == [(True, False), (False, False), (False, True)]


@pytest.mark.parametrize(
    ("api", "body", "stop"),
    [
        ("openai_chat", {"choices": [{"message": {}, "finish_reason": "length"}]}, "max_tokens"),
        ("openai_chat", {"choices": [{"message": {"refusal": "No"}}]}, "refusal"),
        ("anthropic", {"content": [], "stop_reason": "pause_turn"}, "pause"),
        ("anthropic", {"content": [], "stop_reason": "refusal"}, "refusal"),
        ("anthropic", {**HELLO["anthropic"], "stop_reason": "something_new"}, "other"),
        ("gemini", {"candidates": [{"finishReason": "MAX_TOKENS"}]}, "max_tokens"),
        ("gemini", {"candidates": [{"finishReason": "SAFETY"}]}, "refusal"),
        ("gemini", {"promptFeedback": {"blockReason": "OTHER"}}, "refusal"),
        (
            "openai_responses",
            {
                "output": [],
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
            },
            "max_tokens",
        ),
    ],
)
async def test_stop_reasons_are_normalized(api, body, stop):
    assert (await Server(body).model(api).invoke(ASK)).stop_reason == stop


async def test_streamed_calls_without_ids_or_indexes_stay_apart():
    def delta(**fields):
        return {"choices": [{"delta": fields}]}

    text = sse(
        delta(reasoning_content="Hm"),
        delta(tool_calls=[{"index": 0, "function": {"name": "a", "arguments": '{"x"'}}]),
        delta(tool_calls=[{"index": 0, "function": {"arguments": ":1}"}}]),
        delta(tool_calls=[{"id": "b", "function": {"name": "b", "arguments": "{}"}}]),
        delta(tool_calls=[{"id": "c", "function": {"name": "c", "arguments": "{oops"}}]),
        '{"choices":[{"delta":{"content":"é\u2028😀"},"finish_reason":"stop"}]}',
        "[DONE]",
    )
    reply, events = await listen(Server(streamed(text, 1)).model("openai_chat").invoke(ASK))
    assert [call.args_json for call in reply.tool_calls] == ['{"x":1}', "{}", "{oops"]
    assert all(call.id for call in reply.tool_calls)
    assert events[1:-1] == [ThinkingDelta("Hm"), TextDelta("é\u2028😀")]


async def test_claudes_cut_off_arguments_are_malformed_and_a_void_block_is_dropped():
    call = {"type": "tool_use", "id": "t", "name": "f", "input": {}}
    piece = {"type": "input_json_delta", "partial_json": '{"path": "/ho'}
    text = sse(
        {"type": "message_start", "message": {"usage": {"input_tokens": 5}}},
        {"type": "content_block_start", "index": 0, "content_block": call},
        {"type": "content_block_stop", "index": 0, "incomplete": True},
        {"type": "content_block_start", "index": 1, "content_block": call},
        {"type": "content_block_delta", "index": 1, "delta": piece},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "max_tokens"},
            "usage": {"input_tokens": None, "output_tokens": 9},
        },
        {"type": "message_stop"},
    )
    assert await Server(streamed(text)).model("anthropic").invoke(ASK) == Assistant(
        [ToolCall("t", "f", malformed_args='{"path": "/ho')],
        stop_reason=StopReason.MAX_TOKENS,
        usage=Usage(5, 9),
    )


@pytest.mark.parametrize(
    ("words", "read", "window", "is_cut"),
    [
        (100, 5, None, False),
        (3000, 3010, None, False),
        (30_000, 4096, None, True),
        (6500, 4096, None, True),
        (4500, 3900, 4096, True),
        (4500, 3900, 8192, False),
    ],
)
async def test_ollama_does_not_truncate_in_silence(words, read, window, is_cut):
    def answer(request):
        if request.url.path == "/v1/chat/completions":
            assert json.loads(request.content)["max_tokens"] == 5
            return {**HELLO["openai_chat"], "usage": {"prompt_tokens": read}}
        loaded = {"models": [{"name": "m:latest", "context_length": window}]}
        return loaded if window else httpx.Response(404)

    call = Ollama("m", client=Server(answer).client, max_tokens=5).invoke([User(" the" * words)])
    if is_cut:
        with pytest.raises(ContextOverflowError, match="OLLAMA_CONTEXT_LENGTH"):
            await call
    else:
        assert (await call).text == "Hello"


@pytest.mark.parametrize(("read", "is_cut"), [(1602, False), (2040, True)])
async def test_ollama_may_drop_messages_though_the_estimate_fits(read, is_cut):
    reply = {**HELLO["openai_chat"], "usage": {"prompt_tokens": read}}
    server = Server(reply, {"models": [{"name": "m", "context_length": 2048}]})
    history = [User(" the" * 10), Assistant(" the" * 10)] * 60 + ASK
    with pytest.raises(ContextOverflowError) if is_cut else nullcontext():
        assert (await Ollama("m", client=server.client).invoke(history)).text == "Hello"


async def test_ollama_host_may_be_a_bare_host(monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", "box.test")
    server = Server(HELLO["openai_chat"])
    await connect("ollama:qwen3:8b", client=server.client).invoke(ASK)
    assert str(server.requests[0].url) == "http://box.test:11434/v1/chat/completions"
    assert server.body["model"] == "qwen3:8b"


async def test_a_graph_hears_the_reply_and_not_the_summary():
    def says(text):
        return streamed(
            sse({"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]}, "[DONE]")
        )

    server = Server(says("They talked."), says("Hello"))
    model = server.model("openai_chat")
    config = SummarizerConfig(triggers=[on_count(4)], keep=keep_message_count(1))
    history = [User("Hi there " * 50), Assistant("Hello there " * 50)] * 3 + ASK

    async def chat(state):
        await model.invoke(await Summarizer(model, config).summarize(history))

    graph = Builder(int).add_node("chat", chat).add_sequence(START, "chat", END).build()
    async with graph.stream(0) as events:
        deltas = [event.text async for event in events if isinstance(event, TextDelta)]
    assert deltas == ["Hello"]
    assert [json.loads(request.content)["stream"] for request in server.requests] == [False, True]


async def test_each_call_is_reported_once(monkeypatch):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(tracing, "tracer", provider.get_tracer("test"))
    usage = {"input_tokens": 1, "cache_read_input_tokens": 6, "output_tokens": 2}
    model = Server({**HELLO["anthropic"], "usage": usage}).model("anthropic")
    finished = ModelFinished("m", "end", 7, 2, cache_read_tokens=6)
    expected = [ModelStarted("m"), TextDelta("Hello"), finished]
    assert (await listen(model.invoke(ASK)))[1] == expected
    assert (await listen(call_model(model, ASK)))[1] == expected
    await call_model(ScriptedModel(["Hello"]), ASK)
    first, _, _ = finished = spans.get_finished_spans()
    assert [span.name for span in finished] == ["chat m", "chat m", "chat ScriptedModel"]
    assert first.attributes["gen_ai.provider.name"] == "anthropic"
    assert first.attributes["gen_ai.usage.input_tokens"] == 7
    assert "Hello" not in first.to_json()


def test_httpx_is_imported_when_a_client_is_built():
    code = """
import sys, loom.llm, loom.memory
assert not {"httpx", "tiktoken"} & sys.modules.keys()
loom.llm.connect("ollama:m")
assert {"httpx", "httpcore", "httpx_sse"} <= sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_the_mark_of_a_note_is_not_sent():
    server = Server(HELLO["openai_chat"])
    await server.model("openai_chat").invoke([User("Earlier.", note="summary"), User("Hi")])
    assert server.body["messages"][0] == {"role": "user", "content": "Earlier."}


async def test_mistral_streams_parts_and_then_text():
    def thought(*texts):
        return {"type": "thinking", "thinking": [{"type": "text", "text": t} for t in texts]}

    pieces = ["", [thought("H")], [thought("m"), {"type": "text", "text": "Hel"}], "lo"]
    events = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
    server = Server(streamed(sse(*events, {"choices": [{"finish_reason": "stop"}]}, "[DONE]")))
    reply = await server.model("openai_chat").invoke([User("Hi")])
    assert reply.content == (Opaque("openai", thought("H", "m")), Text("Hello"))


async def test_mistral_gets_a_reply_between_a_result_and_the_user():
    server = Server(HELLO["openai_chat"])
    history = [User("Hi"), Assistant([ToolCall("c", "f")]), ToolResult("4", "c"), User("So?")]
    await server.model("openai_chat", "mistral-small", base_url="https://m.test").invoke(history)
    assert [m["role"] for m in server.body["messages"]][2:] == ["tool", "assistant", "user"]
