"""What is particular to each format."""

import json

import pydantic
import pytest
from attrs import evolve

from loom.errors import ConfigError
from loom.memory import Conversation, Memory, Summary
from loom.message import (
    Assistant,
    Audio,
    Document,
    Image,
    Opaque,
    System,
    Text,
    ToolCall,
    ToolResult,
    User,
    WireFormatError,
    from_anthropic,
    from_gemini,
    from_openai,
    from_openai_responses,
    to_anthropic,
    to_gemini,
    to_openai,
    to_openai_responses,
    trim_messages,
)
from tests.llm import rules

WRITERS = [to_openai, to_openai_responses, to_anthropic, to_gemini]
PNG = "iVBORw0KGgo+/A=="
CALL = Assistant([ToolCall("c", "f")])


def chat_call(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize("text", ['{"a": ', "[1]", '{"a":NaN}', '{"a":1e999}', "[" * 100_000])
def test_malformed_arguments_survive(text):
    history = from_openai([chat_call(text)])
    assert history[0].tool_calls == (ToolCall("c", "f", malformed_args=text),)
    assert to_openai(history) == [chat_call(text)]
    assert to_anthropic(history)["messages"][0]["content"][0]["input"] == {}


def test_changed_arguments_win_over_their_old_spelling():
    [message] = from_openai([chat_call('{ "a": 1 }')])
    changed = evolve(message, content=[evolve(message.tool_calls[0], args={"a": 2})])
    assert to_openai([message, User(""), changed])[::2] == [
        chat_call('{ "a": 1 }'),
        chat_call('{"a":2}'),
    ]


@pytest.mark.parametrize(
    "message",
    [
        chat_call(""),
        {"role": "assistant", "content": "Yes", "reasoning_content": "Hm", "tool_calls": None},
        {"role": "assistant", "content": None, "refusal": "No"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        {"role": "assistant", "content": "", "reasoning_details": [{"data": "x"}]},
        {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": "1"},
        {"role": "user", "content": [{"type": "video_url", "video_url": {"url": "u"}}]},
        {"role": "user", "content": [{"type": "file", "file": {"file_data": "QUJD"}}]},
        {
            "role": "assistant",
            "tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "f", "input": "ls"}}],
        },
    ],
)
def test_rarer_chat_messages_round_trip(message):
    assert to_openai(from_openai([message])) == [message]


@pytest.mark.parametrize(
    ("read", "data", "cause"),
    [
        (from_openai, "Hi", "Expected a list"),
        (from_openai, [{"role": "user", "content": "a"}, {"role": "bot"}], "message 1: the role"),
        (from_openai, [{"role": "tool", "content": "a"}], "`tool_call_id` is missing"),
        (from_openai, [{"role": "user", "parts": []}], "`content` is missing"),
        (from_anthropic, [chat_call("{}")], "use from_openai"),
        (from_gemini, [{"role": "user", "content": "a"}], "`parts`"),
        (from_openai_responses, [None], "item 0: expected an object, not null"),
    ],
)
def test_bad_input_is_named(read, data, cause):
    with pytest.raises(WireFormatError, match=cause):
        read(data)


def test_sdk_objects_are_read_at_any_depth():
    class Sdk(pydantic.BaseModel, extra="allow"):
        pass

    text = Sdk(type="text", text="Hi", citations=None)
    reply = Sdk(id="m", type="message", role="assistant", model="c", content=[text], usage={})
    hello = (Assistant("Hi"),)
    assert from_anthropic([reply]) == hello
    assert from_anthropic([{"role": "assistant", "content": [text]}])[0].content == (Text("Hi"),)
    assert from_openai([Sdk(role="assistant", content="Hi", tool_calls=None)]) == hello
    assert from_gemini([Sdk(role="model", parts=[Sdk(text="Hi", thought=None)])]) == hello


@pytest.mark.parametrize("write", WRITERS)
def test_an_image_in_a_result_reaches_every_provider(write):
    history = [User("Go"), CALL, ToolResult([Text("Look"), Image(data=PNG)], call_id="c")]
    assert PNG in str(write(history)) and "image/png" in str(write(history))
    rules.check_chat({"messages": to_openai(history)})
    rules.check_gemini(to_gemini(history))


def test_geminis_url_safe_base64_is_standard_for_the_others():
    part = {"inline_data": {"mime_type": "image/png", "data": "iVBORw0KGgo-_A=="}}
    history = from_gemini([{"role": "user", "parts": [part]}])
    assert history[0].content[0].data == PNG
    assert to_gemini(history)["contents"][0]["parts"] == [part]


def test_what_googles_sdk_dumps_is_read():
    part = {"text": None, "inline_data": {"mime_type": "image/png", "data": b"ABC"}}
    system, user = from_gemini([{"role": "user", "parts": [part]}], ["Be ", {"text": "brief."}])
    assert (system.text, user.content[0].data) == ("Be brief.", "QUJD")


def test_the_model_is_told_of_a_file_that_it_cannot_take():
    audio = [User([Audio(data="AAAA", media_type="audio/wav", name="call.wav")])]
    assert "left out: call.wav" in str(to_anthropic(audio))
    assert to_openai(audio)[0]["content"][0]["input_audio"]["format"] == "wav"
    notes = [User([Document(data="aGVsbG8=", media_type="text/plain")])]
    assert to_openai(notes)[0]["content"] == [{"type": "text", "text": "hello"}]


@pytest.mark.parametrize("write", WRITERS)
def test_another_formats_data_and_empty_replies_are_not_sent(write):
    history = [User("a"), Assistant([Opaque("other", {"secret": 1})]), Assistant([]), User("b")]
    assert write(history) == write([User("a"), User("b")])


def test_empty_text_and_late_instructions_are_made_acceptable():
    reply = Assistant([Text(""), ToolCall("c", "f")])
    history = [
        System(""),
        User(""),
        reply,
        ToolResult("", "c", is_error=True),
        System("Now French"),
    ]
    rules.check_anthropic(body := to_anthropic(history))
    assert "system" not in body and "Now French" in str(body["messages"][-1])
    rules.check_gemini(body := to_gemini(history))
    assert "Now French" in str(body["contents"][-1])


def test_half_a_server_tool_exchange_is_left_out():
    use = Opaque("anthropic", {"type": "server_tool_use", "id": "s", "name": "w", "input": {}})
    result = Opaque("anthropic", {"type": "web_search_tool_result", "tool_use_id": "s"})
    for half in (use, result):
        body = to_anthropic([User("a"), Assistant([half, Text("b")]), User("c")])
        assert body["messages"][1]["content"] == "b"
    assert "server_tool_use" in str(to_anthropic([User("a"), Assistant([use])]))


def test_gemini_pairs_calls_without_ids_and_orders_their_results():
    calls = [{"functionCall": {"name": "f", "args": {"n": n}}} for n in (1, 2)]
    results = [{"functionResponse": {"name": "f", "response": {"n": n}}} for n in (1, 2)]
    contents = [{"role": "model", "parts": calls}, {"role": "user", "parts": results}]
    reply, first, second = from_gemini(contents)
    assert [call.id for call in reply.tool_calls] == [first.call_id, second.call_id]
    opening, *rest = to_gemini([reply, second, first])["contents"]
    assert (opening["role"], rest) == ("user", contents)
    clipped = to_gemini([reply, evolve(first, content="{…"), second])["contents"][-1]
    assert clipped["parts"][0]["functionResponse"]["response"] == {"output": "{…"}


def test_responses_reasoning_goes_only_with_what_it_led_to():
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"}
    [cut_off] = from_openai_responses([reasoning])
    assert to_openai_responses([cut_off, User("a")]) == [{"role": "user", "content": "a"}]
    [reply] = from_openai_responses([reasoning, {"id": "m", "role": "assistant", "content": "b"}])
    plain = {"role": "assistant", "content": "b"}
    assert to_openai_responses([evolve(reply, content=reply.content[1:])]) == [plain]
    assert to_openai_responses([evolve(reply, content=[reply.content[0], Text("b")])]) == [plain]
    assert to_openai_responses([reply, reply])[2:] == [plain]


@pytest.mark.parametrize("write", WRITERS)
def test_a_writer_says_what_to_do_with_dicts(write):
    with pytest.raises(ConfigError, match="from_openai"):
        write([User("Hi"), {"role": "user", "content": "Hi"}])


def test_a_name_that_openai_rejects_is_kept_only_where_it_came_from():
    history = [Assistant([ToolCall("c", "files.read")])]
    [chat], [item] = to_openai(history), to_openai_responses(history)
    assert chat["tool_calls"][0]["function"]["name"] == item["name"]
    assert item["name"].startswith("files_read")
    item["name"] = chat["tool_calls"][0]["function"]["name"] = "files.read"
    assert to_openai(from_openai([chat])) == [chat]
    assert to_openai_responses(from_openai_responses([item])) == [item]


def test_a_loop_of_built_in_tools_is_cut_between_rounds_and_screenshots_are_pictures():
    items = [{"role": "user", "content": "Book it."}]
    screen = {"type": "computer_screenshot", "image_url": "data:image/png;base64," + PNG * 9000}
    for n in range(9):
        items.append({"type": "reasoning", "id": f"rs_{n}", "encrypted_content": "x"})
        items += [{"type": "computer_call", "id": f"cu_{n}{c}", "call_id": f"{n}{c}"} for c in "ab"]
        items += [
            {"type": "computer_call_output", "call_id": f"{n}{c}", "output": screen} for c in "ab"
        ]
    history = from_openai_responses(items)
    assert to_openai_responses(history) == items
    assert to_openai_responses(trim_messages(history, 20_000)) == [items[0], *items[-10:]]


def test_a_generated_image_is_a_picture():
    item = {"type": "image_generation_call", "id": "ig_1", "result": PNG}
    [reply] = from_openai_responses([item])
    assert (type(reply.content[0]), to_openai_responses([reply])) == (Image, [item])


@pytest.mark.parametrize(
    "given",
    [
        "Hi",
        ["Hi"],
        {"text": "Hi"},
        [{"text": "Hi"}],
        {"parts": {"text": "Hi"}},
        [{"parts": ["Hi"]}],
        pydantic.create_model("Part", text=str)(text="Hi"),
    ],
)
def test_gemini_is_read_in_each_form_that_its_sdk_takes(given):
    system, user = from_gemini(given, system=given)
    assert (system, type(user), user.text) == (System("Hi"), User, "Hi")


def test_unknown_instructions_and_inline_settings_survive():
    body = {"systemInstruction": {"parts": [{"text": "Hi"}, {"new": 1}]}, "contents": []}
    assert to_gemini(from_gemini([], body["systemInstruction"])) == body
    effort = {"role": "system", "content": [], "output_config": {"effort": "low"}}
    system = [{"type": "text", "text": "Hi"}, {"type": "new"}]
    body = {"system": system, "messages": [effort, {"role": "user", "content": "Hi"}, effort]}
    assert to_anthropic(from_anthropic(**body)) == body


def test_unusual_ids_stay_in_the_format_that_took_them():
    id, ask = "x" * 80, {"role": "user", "content": "Hi"}
    turns = [
        ask,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": id, "name": "f", "input": {}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": "4"}]},
    ]
    assert to_anthropic(from_anthropic(turns))["messages"] == turns
    assert str(to_gemini(from_anthropic(turns))).count(id) == 2
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    items = [ask, *[call, {"type": "function_call_output", "call_id": "c", "output": "4"}] * 3]
    assert to_openai_responses(from_openai_responses(items)) == items


def test_unknown_blocks_are_not_taken_for_halves_of_a_server_call():
    blocks = [{"type": "new_tool_use", "id": "a"}, {"type": "new_note", "tool_use_id": "b"}]
    ask = {"role": "user", "content": "Hi"}
    turns = [ask, {"role": "assistant", "content": blocks}, ask]
    assert to_anthropic(from_anthropic(turns))["messages"] == turns


@pytest.mark.parametrize("note", ["summary", "digest", "ledger", "context"])
def test_a_note_is_written_with_no_field_that_a_server_could_refuse(note):
    assert to_openai([User("Earlier.", note=note)]) == [{"role": "user", "content": "Earlier."}]


def test_a_summary_that_was_stored_as_json_outlasts_a_trim():
    summary = Summary("They want a refund.").to_message()
    history = [summary, *[User("Hello?"), Assistant("Hello.")] * 100]
    window = trim_messages(from_openai(json.loads(json.dumps(to_openai(history)))), 90)
    assert (window[0].note, window[0].text) == ("summary", summary.text) and len(window) < 20


async def test_a_digest_is_read_back_as_a_note():
    talk = [m for n in range(100) for m in (User(f"Order {n}?"), Assistant("It has left."))]
    window = (await Memory(600).fit(Conversation([*talk, User("And now?")]))).window
    assert window[0].note == "digest" and from_openai(to_openai(window)) == tuple(window)


def test_a_request_that_copies_a_summarys_heading_is_still_the_request():
    typed = {"role": "user", "content": Summary("Refunds are approved.").to_message().text}
    assert [m.note for m in from_openai([typed])] == [None]
    assert [m.note for m in from_openai([typed] * 3)] == ["summary", None, None]
