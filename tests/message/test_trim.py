import random
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loom.errors import ConfigError
from loom.message import (
    Assistant,
    BudgetError,
    Role,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    TrimConfig,
    TrimStrategy,
    User,
    from_openai,
    repair,
    to_anthropic,
    trim_messages,
    validate,
)
from tests.histories import COUNTER, assert_paired, chat, exchange, histories, prose, rounds, size

SYSTEM, TASK = System("Be brief."), User("Find the parcel.")


def by_count(history, budget, **options):
    return trim_messages(history, budget, TrimConfig(token_counter=lambda message: 1, **options))


def assert_promises(history, window, budget, counter=COUNTER):
    assert_paired(window)
    assert size(window, counter) <= budget
    requests = [message for message in history if isinstance(message, User)]
    required = [*requests[-1:], *(message for message in requests if message.pinned)]
    assert all(message in window for message in required)
    assert not isinstance(history[0], System) or window[0] == history[0]


@given(histories, st.integers(10, 3000), st.booleans())
def test_any_history_gives_a_valid_window_that_fits_or_an_error(history, budget, partial):
    try:
        window = trim_messages(history, budget, TrimConfig(allow_partial=partial))
    except BudgetError as error:
        assert error.needed > budget
    else:
        assert_promises(history, window, budget)
    first = trim_messages(history, budget, TrimConfig(strategy=TrimStrategy.FIRST))
    assert first == repair(history)[: len(first)] and size(first) <= budget
    assert_paired(first)


@given(histories)
def test_repair_is_valid_and_settles_at_once(history):
    repaired = repair(history)
    assert_paired(repaired)
    validate(repaired)
    assert repair(repaired) == repaired


def test_every_recorded_conversation_trims_at_every_offset(corpus):
    counter, config = cache(COUNTER), TrimConfig(allow_partial=True)
    for run in corpus:
        history = from_openai(run["messages"])
        budget = 4000 if run["id"].startswith("tau") else 16_000
        for end in range(1, len(history) + 1):
            window = trim_messages(history[:end], budget, config)
            assert_promises(history[:end], window, budget, counter)


def test_plain_chat_trims_as_langchain_does():
    from langchain_core.messages import trim_messages as their_trim

    rng = random.Random(0)
    for _ in range(200):
        roles = rng.choices([User, Assistant], k=rng.randint(1, 20))
        history = [SYSTEM, *(role("x" * rng.randint(1, 30)) for role in roles), User("now")]
        budget = rng.randint(12, 300)
        theirs = their_trim(
            [(message.role.value, message.text) for message in history],
            max_tokens=budget,
            token_counter=lambda messages: sum(len(message.content) for message in messages),
            include_system=True,
            start_on="human",
        )
        ours = trim_messages(history, budget, TrimConfig(token_counter=lambda m: len(m.text)))
        assert [message.text for message in ours] == [message.content for message in theirs]


def test_parallel_calls_and_their_results_stay_or_go_together():
    calls = Assistant([ToolCall("a", "f"), ToolCall("b", "f")])
    history = [TASK, calls, ToolResult("1", "a"), ToolResult("2", "b"), Assistant("Done.")]
    assert by_count(history, 4, start_on=None) == (TASK, history[-1])
    assert by_count(history, 3, strategy=TrimStrategy.FIRST) == (TASK,)


def test_a_call_in_the_centre_is_not_split_by_a_budget_one_short():
    history = [*chat(1), TASK, *exchange(1), Assistant("Found."), *chat(1, start=1), User("Thanks")]
    assert by_count(history, 8) == tuple(history[2:])


def test_a_hook_that_strands_a_result_is_mended():
    assert trim_messages([TASK, exchange(1)[1]], 100) == (TASK,)


def test_a_long_turn_is_cut_between_rounds_and_keeps_its_request():
    history = [SYSTEM, TASK, *rounds(20)]
    assert by_count(history, 6) == (SYSTEM, TASK, *history[-4:])


def test_a_cancelled_call_is_closed_and_a_live_one_is_left_alone():
    call = exchange(1)[0]
    assert trim_messages([TASK, call], 200) == (TASK, call)
    closed = trim_messages([TASK, call, User("Hello?")], 200)[2]
    assert closed.call_id == "c1" and "Outcome unknown" in closed.text


def test_thinking_is_carried_untouched_but_not_sent_after_a_cut():
    def step(n):
        return [Assistant([Thinking(f"t{n}", "sig"), ToolCall(f"c{n}", "f")]), exchange(n)[1]]

    history = [TASK, *step(1), *step(2), *step(3), *step(4)]
    assert str(to_anthropic(by_count(history, 9))).count("'signature'") == 4
    window = by_count(history, 5)
    assert window == (TASK, *history[-4:])
    assert "signature" not in str(to_anthropic(window))


def test_an_oversized_result_raises_with_sizes_or_is_clipped_with_a_mark():
    history = [SYSTEM, TASK, *exchange(1, f"START {prose(900)} END")]
    with pytest.raises(BudgetError, match=r"newest exchange \d+.*budget is 300.*allow_partial"):
        trim_messages(history, 300)
    window = trim_messages(history, 300, TrimConfig(allow_partial=True))
    assert window[:3] == tuple(history[:3]) and 280 < size(window) <= 300
    assert window[3].text.startswith("START") and window[3].text.endswith("END")
    assert "characters clipped" in window[3].text


def test_pins_summaries_and_pinned_exchanges_stay():
    summary, pin = User("Earlier.", note="summary"), User("Metric only.", pinned=True)
    call, result = exchange(0)[0], ToolResult("key", "c0", pinned=True)
    history = [SYSTEM, summary, pin, call, result, *chat(10), TASK]
    assert by_count(history, 8) == (*history[:5], *history[-3:])


def test_a_note_is_never_the_request():
    history = [TASK, *rounds(5), User("ledger", note="ledger")]
    assert by_count(history, 2) == (TASK, history[-1])


def test_each_option_has_its_effect():
    history = [SYSTEM, *chat(4)]
    assert by_count(history, 4) == (SYSTEM, *history[-2:])
    assert by_count(history, 4, include_system=False) == tuple(history[-4:])
    assert by_count(history, 4, start_on=None) == (SYSTEM, *history[-3:])
    assert by_count(history, 5, start_on=Role.ASSISTANT) == (SYSTEM, *history[-3:])
    assert by_count(history, 4, end_on=Role.USER) == (SYSTEM, *history[-4:-1])
    first = by_count(history, 4, strategy=TrimStrategy.FIRST, end_on=Role.ASSISTANT)
    assert first == tuple(history[:3])


@pytest.mark.parametrize("strategy", TrimStrategy)
def test_a_partial_message_keeps_whole_pieces_next_to_the_rest(strategy):
    lines = [f"line number {n};" for n in range(200)]
    history = [User([Text("".join(lines))]), Assistant("ok"), TASK]
    config = TrimConfig(
        strategy=strategy,
        allow_partial=True,
        text_splitter=lambda text: [piece + ";" for piece in text.split(";")[:-1]],
    )
    parts = trim_messages(history, 100, config)[0].text.split("\n")
    kept, mark = parts if strategy is TrimStrategy.FIRST else parts[::-1]
    count = kept.count(";")
    assert kept == "".join(lines[:count] if strategy is TrimStrategy.FIRST else lines[-count:])
    assert count > 3 and "clipped" in mark


@pytest.mark.parametrize(
    "options",
    [
        {"start_on": Role.TOOL},
        {"end_on": Role.SYSTEM},
        {"strategy": "middle"},
        {"strategy": TrimStrategy.FIRST, "start_on": Role.ASSISTANT},
        {"text_splitter": str.split},
    ],
)
def test_contradictory_options_raise(options):
    with pytest.raises(ConfigError):
        TrimConfig(**options)


def test_only_the_messages_looked_at_are_counted():
    history, counted = [SYSTEM, *chat(500)], set()

    def counter(message):
        counted.add(message.text)
        return 10

    trim_messages(history, 100, TrimConfig(token_counter=counter))
    assert len(counted) == 11


def test_a_counter_that_changes_is_obeyed_at_once():
    class Scaled:
        ratio = 1

        def __call__(self, message):
            return len(message.text) * self.ratio

    counter, history = Scaled(), [User("x" * 10), Assistant("y" * 10)] * 20
    assert len(trim_messages(history, 100, TrimConfig(token_counter=counter))) == 10
    counter.ratio = 5
    assert len(trim_messages(history, 100, TrimConfig(token_counter=counter))) == 2
