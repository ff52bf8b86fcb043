"""The promises, over arbitrary and recorded histories. True is tested in test_digest.py."""

from statistics import fmean

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.bill import broken_promises, compare
from benchmarks.corpus import read_recordings
from loom.memory import BudgetError, Conversation, Memory, ledger_last
from loom.message import (
    Assistant,
    System,
    ToolCall,
    ToolResult,
    ToolSpec,
    User,
)
from loom.message.clip import full_text
from loom.stream import writing_to
from tests.histories import COUNTER, assert_paired, chat, exchange, histories, prose, rounds, size
from tests.support import SHARED, require

TOOLS = [ToolSpec("read", read_only=True), ToolSpec("write")]


def assert_valid_and_fitting(window, log, budget):
    assert_paired(window)
    assert size(window) <= budget
    said = [message for message in log if isinstance(message, User)]
    assert all(m in window for m in [*said[-1:], *(m for m in said if m.pinned)])
    assert not isinstance(log[0], System) or window[0] == log[0]


async def check_promises(history, budget, forgets):
    memory, conversation, previous, events = Memory(budget), Conversation(), (), []

    async def listen(event):
        events.append(event)

    for number, message in enumerate(history):
        conversation, log = conversation.append(message), history[: number + 1]
        events.clear()
        try:
            with writing_to(listen):
                conversation = await memory.fit(conversation, tools=TOOLS)
        except BudgetError as error:
            assert error.needed > budget
            assert error.sizes.keys() <= {"instructions", "tools", "pins", "request"}
            previous = ()
            continue
        window = conversation.window
        assert_valid_and_fitting(window, log, budget)
        assert memory.measure(conversation, tools=TOOLS) <= budget
        if not events and not any("Outcome unknown" in m.text for m in previous[-5:]):
            assert window[: len(previous)] == previous
        previous = window
        if forgets:
            conversation = conversation.forget()
        else:
            assert conversation.messages == log
            for left in (n for event in events for n in (*event.left, *event.clipped)):
                assert conversation.recall(f"m{left}")[0] is history[left]
        assert Conversation(conversation.messages, view=conversation.view).window == window
    assert Conversation.from_json(conversation.to_json()) == conversation
    if previous and not any(message.pinned for message in history[-3:]):
        _, window = await ledger_last(memory, conversation, tools=TOOLS)
        assert_valid_and_fitting(window, history, budget)


@settings(max_examples=150)
@given(histories, st.integers(150, 2500), st.booleans())
def test_windows_are_valid_fit_lose_nothing_and_grow_at_their_end(history, budget, forgets):
    anyio.run(check_promises, history, budget, forgets)


async def test_late_results_that_forget_puts_beside_a_pinned_exchange_can_still_leave():
    pinned = [exchange(1)[0], ToolResult("key", "c1", pinned=True)]
    too_wide = Assistant([ToolCall("c", "read")] * 40)
    late = [ToolResult(prose(300), "c")] * 2
    await check_promises([*pinned, too_wide, *late, *chat(9)], 400, forgets=True)


@pytest.mark.parametrize("turn", [chat, rounds])
async def test_a_turn_costs_the_same_however_long_the_history(turn):
    async def counted_over_200_turns(past):
        counted = []

        def counter(message):
            counted.append(len(full_text(message)))
            return COUNTER(message)

        memory = Memory(2000, token_counter=counter)
        conversation = await memory.fit(Conversation([User("Go."), *turn(past)]))
        counted.clear()
        for n in range(200):
            conversation = await memory.fit(conversation.append(*turn(1, start=n)))
        return sum(counted), len(conversation.forget().to_json())

    short, long = await counted_over_200_turns(600), await counted_over_200_turns(6000)
    assert long[0] < 1.5 * short[0] and long[1] < 1.5 * short[1]


@pytest.mark.parametrize(
    ("corpus", "budget", "most_billed"),
    [("support", 4000, 1.15), ("tools", 8000, 1.1), ("coding", 16_000, 1.0)],
)
def test_recorded_runs_lose_far_less_than_a_trim_to_half(vocabulary, corpus, budget, most_billed):
    require((SHARED / "corpus").is_dir(), "../shared/corpus is absent")
    result = compare(corpus, read_recordings(corpus), budget)
    assert result.memory.billed <= most_billed * result.baseline.billed
    assert result.memory.unusable <= result.baseline.unusable / 6
    assert not broken_promises(result.memory)


def test_questions_about_recorded_chats_bring_back_their_evidence(vocabulary):
    require((SHARED / "corpus").is_dir(), "../shared/corpus is absent")
    result = compare("chat", read_recordings("chat"), 4000)
    assert fmean(result.memory.evidence) >= 0.55
    assert result.memory.billed <= 1.35 * result.baseline.billed
