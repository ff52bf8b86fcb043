"""Histories survive their own format exactly, and are valid in each of the others."""

import copy
import re
from random import Random

import pytest

from loom.memory import Conversation
from loom.message import (
    Assistant,
    InvalidHistoryError,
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
    repair,
    to_anthropic,
    to_gemini,
    to_openai,
    to_openai_responses,
    validate,
)
from tests.llm import rules
from tests.support import read_corpus

READ = {
    "openai_chat": lambda body: from_openai(body["messages"]),
    "openai_responses": lambda body: from_openai_responses(body["input"]),
    "anthropic": lambda body: from_anthropic(body["messages"], body.get("system")),
    "gemini": lambda body: from_gemini(body["contents"], body.get("systemInstruction")),
}
WRITE = {
    "openai_chat": lambda history: {"messages": to_openai(history)},
    "openai_responses": lambda history: {"input": to_openai_responses(history)},
    "anthropic": to_anthropic,
    "gemini": to_gemini,
}
CHECK = {
    "openai_chat": rules.check_chat,
    "openai_responses": rules.check_responses,
    "anthropic": rules.check_anthropic,
    "gemini": rules.check_gemini,
}
FIELDS = ("messages", "input", "system", "contents", "systemInstruction")
each_api = pytest.mark.parametrize("api", READ)


def recorded(api):
    for record in read_corpus(f"wire/{api}.jsonl"):
        body = {key: value for key, value in record["request"].items() if key in FIELDS}
        if isinstance(body.get("input"), str):
            body["input"] = [{"role": "user", "content": body["input"]}]
        yield record, body


def places(value):
    """Each (container, key) in a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@each_api
def test_recorded_requests_round_trip_even_through_storage(api):
    for record, body in recorded(api):
        history = READ[api](body)
        assert WRITE[api](history) == body, record["id"]
        stored = Conversation.from_json(Conversation(history).to_json())
        assert WRITE[api](stored.messages) == body, record["id"]


def test_recorded_conversations_round_trip(corpus):
    for conversation in corpus:
        assert to_openai(from_openai(conversation["messages"])) == conversation["messages"]


@each_api
def test_unknown_fields_pass_through(api):
    for record, body in recorded(api):
        for holder, key in list(places(body)):
            if isinstance(holder, list) and isinstance(holder[key], dict):
                holder[key]["x_new"] = {"a": [1, None]}
        assert WRITE[api](READ[api](body)) == body, record["id"]


@each_api
def test_messages_share_nothing_with_the_wire(api):
    for _, body in recorded(api):
        original = copy.deepcopy(body)
        history = READ[api](body)
        for holder, key in [*places(body), *places(WRITE[api](history))]:
            holder[key] = "changed"
        assert WRITE[api](history) == original


@each_api
def test_accepted_requests_are_valid_for_every_other_provider(api):
    for record, body in recorded(api):
        history = READ[api](body)
        try:
            validate(history)
        except InvalidHistoryError:
            on_server = record["request"].keys() & {"previous_response_id", "conversation"}
            assert record["status"] != 200 or on_server, record["id"]
        for other in READ.keys() - {api}:
            CHECK[other](WRITE[other](repair([*history, User("Go on")])))


@each_api
def test_recorded_conversations_are_valid_everywhere_and_keep_their_calls(api, corpus):
    def calls(history):
        return [(b.name, b.args) for m in history for b in m.content if isinstance(b, ToolCall)]

    for conversation in corpus:
        history = repair([*from_openai(conversation["messages"]), User("Go on")])
        CHECK[api](body := WRITE[api](history))
        assert calls(READ[api](body)) == calls(history)


@each_api
def test_a_history_made_by_hand_comes_back_equal(api):
    history = (
        System("Be brief."),
        User("Tenure?"),
        Assistant([Text("Checking."), ToolCall("c1", "f", {"é": [1]}), ToolCall("c2", "g")]),
        ToolResult("4", call_id="c1"),
        ToolResult("", call_id="c2"),
        User([Text("And"), Text("so?")]),
        Assistant("Four."),
    )
    assert READ[api](WRITE[api](history)) == history


@each_api
def test_awkward_ids_become_legal_and_stay_put_as_the_window_grows(api):
    history, earlier = [User("Go")], []
    for ids in (["call_0", "call_0"], ["call_0_2"], ["call_0"], ["a.b:0", "a_b_0"], ["x" * 99, ""]):
        history.append(Assistant([ToolCall(id, f"f{n}") for n, id in enumerate(ids)]))
        history += [ToolResult("ok", call_id=id) for id in ids]
        CHECK[api](body := WRITE[api](history))
        [items] = body.values()
        assert items[: len(earlier)] == earlier
        earlier = items


@each_api
def test_damaged_input_is_refused_with_its_index_or_can_be_written(api):
    random, refused = Random(2), 0
    for _, original in recorded(api):
        for _ in range(25):
            body = copy.deepcopy(original)
            holder, key = random.choice([p for p in places(body) if p[0] is not body])
            holder[key] = random.choice([None, 5, "", "x", [], [5], {}, {"a": 1}, True])
            try:
                history = READ[api](body)
            except WireFormatError as error:
                assert re.search(r" \d+: ", str(error))
                refused += 1
            else:
                for write in WRITE.values():
                    write(history)
    assert refused > 100
