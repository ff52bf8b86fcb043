"""Claude's thinking is sent only under the prefix that it was written for."""

import re

import pytest
from attrs import evolve

from loom.memory import Conversation, Memory
from loom.message import (
    Assistant,
    System,
    Text,
    Thinking,
    ToolResult,
    ToolSpec,
    User,
    allows_thinking_budget,
    from_anthropic,
    from_gemini,
    to_anthropic,
    trim_messages,
)
from tests.llm import rules

TOOLS = [ToolSpec("f")]


def reply_to(body, n):
    signature = rules.seal(body, rules.anthropic_turns(body))
    thinking = {"type": "thinking", "thinking": f"thought {n}", "signature": signature}
    call = {"type": "tool_use", "id": f"t{n}", "name": "f", "input": {}}
    return {"role": "assistant", "content": [thinking, call]}


def tool_loop(rounds=3):
    history = [System("Be brief."), User("Go")]
    for n in range(rounds):
        reply = reply_to(to_anthropic(history), n)
        history += from_anthropic([reply], after=history, tools=TOOLS)
        history.append(ToolResult("result " * 20, call_id=f"t{n}"))
    return history


def thoughts(history, tools=None):
    return re.findall(r"thought (\d+)", str(to_anthropic(history, tools)))


def test_an_unchanged_history_keeps_its_thinking():
    history = tool_loop()
    assert thoughts(history) == thoughts(history, TOOLS) == ["0", "1", "2"]
    assert thoughts(trim_messages(history, 10_000)) == ["0", "1", "2"]
    rules.check_anthropic(to_anthropic(history))


def test_a_change_voids_the_thinking_after_it():
    history = tool_loop()
    assert thoughts([System("Be thorough."), *history[1:]]) == []
    assert thoughts(history, [ToolSpec("g")]) == []
    assert thoughts([*history[:5], evolve(history[5], content="edited"), *history[6:]], TOOLS) == [
        "0",
        "1",
    ]
    without_first = evolve(history[2], content=history[2].content[1:])
    assert thoughts([*history[:2], without_first, *history[3:]]) == []


def test_an_edit_keeps_earlier_thinking_though_tools_are_not_given():
    history = tool_loop()
    history[5] = evolve(history[5], content="edited")
    assert thoughts(history) == ["0", "1"]


def test_a_request_that_was_read_whole_is_bound_too():
    body = to_anthropic(tool_loop())
    history = from_anthropic(body["messages"], body["system"])
    assert thoughts(history, TOOLS) == ["0", "1", "2"]
    assert thoughts([history[0], User("Other"), *history[2:]]) == []


def test_a_cut_tool_turn_cannot_have_a_manual_budget():
    history = tool_loop(4)
    window = trim_messages(history, 120)
    assert len(window) < len(history) and thoughts(window) == []
    assert allows_thinking_budget(to_anthropic(history)["messages"])
    assert not allows_thinking_budget(to_anthropic(window)["messages"])
    assert allows_thinking_budget(to_anthropic([*window, Assistant("a"), User("b")])["messages"])


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.parametrize("compacts", [False, True])
async def test_the_rule_holds_with_the_callers_own_client(told, compacts):
    memory, conversation, kept = Memory(budget=900), Conversation([User("Go")]), 0
    for n in range(60):
        if compacts:
            conversation = await memory.fit(conversation, instructions=f"Release {n // 25}")
        window = conversation.window if compacts else trim_messages(conversation.messages, 900)
        rules.check_anthropic(body := to_anthropic(window))
        kept += bool(thoughts(window))
        reply = from_anthropic([reply_to(body, n)], after=window if told else ())
        conversation = conversation.append(*reply, ToolResult("result " * 20, call_id=f"t{n}"))
    assert kept > (30 if compacts else 5)


def test_only_claudes_signed_thinking_goes_to_claude():
    part = {"text": "thought 1", "thought": True, "thoughtSignature": "x"}
    foreign = from_gemini([{"role": "model", "parts": [part, {"text": "a"}]}])
    unsigned = Assistant([Thinking("thought 2"), Text("b")])
    assert thoughts([User("Go"), *foreign, User("More"), unsigned]) == []


def test_a_history_without_thinking_is_not_hashed(monkeypatch):
    monkeypatch.setattr("loom.wire.anthropic._fingerprint", None)
    assert from_anthropic(to_anthropic([User("a")], TOOLS)["messages"]) == (User("a"),)
