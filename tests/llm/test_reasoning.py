"""Reasoning and tool calls, as each compatible server streams them and wants them back."""

import json

import pytest

from loom.errors import ConfigError
from loom.message import ToolResult, User
from tests.llm import rules
from tests.llm.mocks import HELLO, Server, sse, streamed

ASK = [User("Hi")]
CHAT = "openai_chat"
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def stream_of(*deltas):
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    return streamed(sse(*events, {"choices": [{"finish_reason": "stop"}]}, "[DONE]"))


def whole(message):
    return {"choices": [{"message": message, "finish_reason": "stop"}]}


async def sent_back(answer, name="m", **options):
    """The reply in `answer`, as the next request to the model `name` holds it."""
    server = Server(answer, HELLO[CHAT])
    reply = await server.model(CHAT).invoke(ASK)
    following = [ToolResult("1", call.id) for call in reply.tool_calls] or ASK
    await server.model(CHAT, name, **options).invoke([*ASK, reply, *following])
    rules.check_chat(server.body)
    return server.body["messages"][1]


async def test_streamed_reasoning_details_are_merged_by_type_and_index():
    def text(index, **fields):
        return {"type": "reasoning.text", "index": index, **fields}

    sealed = [{"type": "reasoning.encrypted", "index": 0, "data": data} for data in "AB"]
    pieces = [*[text(0, text="a ")] * 1000, text(1, text="b"), text(0, signature="S"), *sealed]
    deltas = [{"reasoning_details": [piece]} for piece in pieces]
    message = await sent_back(stream_of(*deltas, {"tool_calls": [CALL]}))
    merged = [text(0, text="a " * 1000, signature="S"), text(1, text="b"), *sealed]
    assert message["reasoning_details"] == merged


@pytest.mark.parametrize("form", [whole, stream_of])
async def test_deepseek_gets_its_empty_reasoning_back(form):
    message = await sent_back(form({"reasoning_content": "", "tool_calls": [CALL]}))
    assert message["reasoning_content"] == ""


async def test_deepseek_gets_the_field_on_another_models_call():
    message = await sent_back(whole({"tool_calls": [CALL]}), "deepseek-v4-pro")
    assert message["reasoning_content"] == ""


@pytest.mark.parametrize(
    ("name", "url"), [("mistral-large-latest", None), ("m", "https://api.groq.com/openai/v1")]
)
async def test_strict_servers_get_no_other_models_reasoning(name, url):
    details = [{"type": "reasoning.text", "text": "Hm"}]
    answer = whole({"content": "Hi", "reasoning_content": "Hm", "reasoning_details": details})
    assert await sent_back(answer, name, base_url=url) == {"role": "assistant", "content": "Hi"}


async def test_mistrals_thinking_goes_back_only_to_mistral():
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Hi"}]
    assert (await sent_back(whole({"content": parts}), "magistral-small"))["content"] == parts
    assert (await sent_back(whole({"content": parts})))["content"] == parts[1:]


def piece(arguments, id=None, name="weather"):
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": 0, "id": id, "function": function}]}


@pytest.mark.parametrize("ids", ["ab", "aa", [None, None]])
@pytest.mark.parametrize("form", ["whole", "in pieces", "named in each piece", "echoed"])
async def test_two_streamed_calls_at_one_index_stay_two(ids, form):
    towns, deltas = [{"town": "Ayr", "when": {"day": 1}}, {"town": "Ely"}], []
    for id, text in zip(ids, map(json.dumps, towns), strict=True):
        deltas += {
            "whole": [piece(text, id)],
            "in pieces": [piece("", id), *(piece(letter, name=None) for letter in text)],
            "named in each piece": [piece(letter, id) for letter in text],
            "echoed": [piece(text, id)] + [piece("", id)] * ("Ely" in text),
        }[form]
    reply = await Server(stream_of(*deltas)).model(CHAT).invoke(ASK)
    assert [call.args for call in reply.tool_calls] == towns
    assert len({call.id for call in reply.tool_calls}) == 2


async def test_a_call_that_a_stream_repeats_under_its_id_is_one_call():
    reply = await Server(stream_of(*[piece('{"a": 1}', "x")] * 2)).model(CHAT).invoke(ASK)
    assert [call.args for call in reply.tool_calls] == [{"a": 1}]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("claude-haiku-4-5", {"thinking": "low"}, 2048),
        ("claude-sonnet-4-20250514", {"thinking": "high", "max_tokens": 4000}, 2000),
        ("claude-3-7-sonnet-latest", {"thinking": "medium"}, 8192),
        ("claude-opus-4-6", {"thinking": "low"}, "adaptive"),
        ("claude-haiku-5-5", {"thinking": "none"}, "disabled"),
        ("claude-sonnet-5-5", {"thinking": "none"}, "between_tools"),
    ],
)
async def test_claude_gets_thinking_in_the_form_that_it_takes(name, options, expected):
    server = Server(HELLO["anthropic"])
    await server.model("anthropic", name, **options).invoke(ASK)
    body = server.body
    assert body["thinking"].get("budget_tokens", body["thinking"]["type"]) == expected
    assert ("output_config" in body) == (expected == "adaptive")
    assert body["max_tokens"] > body["thinking"].get("budget_tokens", 0)


async def test_gemini_2_5_gets_a_budget_for_an_effort():
    server = Server(HELLO["gemini"])
    await server.model("gemini", "gemini-2.5-pro", thinking="low").invoke(ASK)
    assert server.body["generationConfig"]["thinkingConfig"]["thinkingBudget"] == 2048


@pytest.mark.parametrize(
    ("api", "name", "thinking", "cause"),
    [
        ("anthropic", "claude-opus-5-6", "none", "always thinks"),
        ("gemini", "gemini-3.1-pro-preview", 0, "always thinks"),
        ("openai_responses", "gpt-5-mini", "none", "always thinks"),
        ("anthropic", "claude-opus-4-8", 2000, "effort"),
        ("anthropic", "claude-haiku-4-5", 100, "at least 1024"),
        ("anthropic", "claude-haiku-4-5", "lots", "one of none"),
        ("anthropic", "claude-3-5-haiku-latest", "low", "cannot think"),
    ],
)
def test_thinking_that_a_model_would_refuse_is_an_error_at_once(api, name, thinking, cause):
    with pytest.raises(ConfigError, match=cause):
        Server(HELLO[api]).model(api, name, thinking=thinking)
