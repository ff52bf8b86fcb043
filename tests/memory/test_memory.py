import logging

import pytest

from loom.memory import (
    BudgetError,
    Conversation,
    Memory,
)
from loom.message import (
    Assistant,
    Opaque,
    System,
    Thinking,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    User,
    to_anthropic,
)
from loom.stream import Compacted, writing_to
from tests.histories import assert_paired, chat, exchange, prose, rounds, size

SYSTEM, TASK = System("Be brief."), User("Find the parcel.")
TOOLS = [ToolSpec("lookup", read_only=True), ToolSpec("refund")]


async def follow(memory, messages, conversation=None, **options):
    """Fit before every reply and at the end. Gives the conversation and each window."""
    conversation, windows = conversation or Conversation(), []
    for message in [*messages, None]:
        if message is None or isinstance(message, Assistant):
            conversation = await memory.fit(conversation, **options)
            windows.append(conversation.window)
        conversation = conversation.append(*filter(None, [message]))
    return conversation, windows


def cuts(windows):
    return sum(new[: len(old)] != old for old, new in zip(windows, windows[1:], strict=False))  # noqa: RUF007


def digest(conversation):
    (note,) = (m for m in conversation.window if getattr(m, "note", None) == "digest")
    return note.text


async def test_the_window_reads_instructions_digest_pins_request_and_newest():
    pin = User("Metric only.", pinned=True)
    history = [SYSTEM, User("Task A: find box 7."), pin, Assistant("A is done."), TASK, *rounds(60)]
    fitted = await Memory(3000).fit(Conversation(history), instructions="Today's rules.")
    window = fitted.window
    assert window[:2] == (System("Today's rules."), SYSTEM) and window[3:6] == tuple(history[2:5])
    assert window[6:] == tuple(history[6 - len(window) :])
    assert isinstance(window[2], User) and "Record of earlier events" in window[2].text
    assert "Task A" in digest(fitted)
    assert TASK.text not in digest(fitted)
    assert fitted.messages == tuple(history)


async def test_a_full_window_is_cut_rarely_and_the_cut_is_remembered():
    memory = Memory(3000)
    conversation, windows = await follow(memory, [SYSTEM, *chat(60), *chat(40, start=60)])
    assert 1 <= cuts(windows[-40:]) <= 2
    assert await memory.fit(conversation) is conversation


async def test_what_the_user_said_and_what_changed_things_are_the_last_to_go():
    history = [User("Never ship on a Friday."), *exchange(0, "Refund RF-77 sent.", "refund")]
    history += [User("And use the blue box."), Assistant("Yes."), TASK, *rounds(600, start=1)]
    text = digest((await follow(Memory(2500), history, tools=TOOLS))[0])
    assert "Never ship on a Friday." in text and "And use the blue box." in text
    assert "refund(n=0) = Refund RF-77 sent." in text and "lookup(n=5)" not in text


async def test_short_values_all_stay_while_half_the_window_holds_them():
    history = [TASK, *(m for n in range(150) for m in exchange(n, str(n * 7)))]
    history += exchange(150, prose(9000))
    text = digest(await Memory(5500).fit(Conversation(history), tools=TOOLS))
    assert all(f"lookup(n={n}) = {n * 7}" in text for n in range(50, 150))


async def test_an_oversized_result_is_clipped_and_its_mark_recalls_it_whole():
    result = f"START {prose(40_000)} needle-4471 {prose(40_000)} END"
    fitted = await Memory(1500).fit(Conversation([SYSTEM, TASK, *exchange(1, result)]))
    shown = fitted.window[-1].text
    assert shown.startswith("START") and shown.endswith("END") and "clipped; recall m3" in shown
    assert fitted.recall("m3")[0].text == fitted.recall("needle-4471")[0].text == result


async def test_unseen_results_stay_even_behind_a_new_request():
    calls = Assistant([ToolCall(f"c{n}", "lookup") for n in range(5)])
    results = [ToolResult(f"r{n} {prose(2000 if n else 3)}", f"c{n}") for n in range(5)]
    fitted = await Memory(2000).fit(Conversation([*chat(30), calls, *results, TASK]))
    assert [m.text[:2] for m in fitted.window[-6:-1]] == ["r0", "r1", "r2", "r3", "r4"]
    assert fitted.window[-6] == results[0] and size(fitted.window) <= 2000


@pytest.mark.parametrize(
    "newest",
    [
        [Assistant([ToolCall("c", "write", {"text": prose(9000)})]), ToolResult("ok", "c")],
        [Assistant([Thinking(prose(9000), "sig"), ToolCall("c", "f")]), ToolResult("ok", "c")],
        [Assistant([ToolCall("c", "f")] * 900), *[ToolResult("ok", "c")] * 900],
        [Assistant(prose(9000))],
        [ToolResult(prose(9000), "stray")],
    ],
    ids=["arguments", "thinking", "900 calls", "reply", "stray"],
)
async def test_nothing_that_a_model_or_tool_writes_wedges_a_thread(newest):
    window = (await Memory(600).fit(Conversation([SYSTEM, TASK, *newest]))).window
    assert_paired(window)
    assert TASK in window and size(window) <= 600


async def test_a_late_answer_reaches_the_model_after_its_call_has_left():
    call, answer = exchange(1, "Approved: RF-77")
    conversation, _ = await follow(Memory(1500), [TASK, call, *chat(60), answer])
    assert_paired(conversation.window)
    assert "late result of tool call c1" in conversation.window[-1].text
    assert "Approved: RF-77" in conversation.window[-1].text


async def test_only_the_fixed_part_raises_and_pins_can_be_lifted():
    pin = User(prose(900), pinned=True)
    conversation = Conversation([SYSTEM, pin, Assistant("ok"), TASK])
    with pytest.raises(BudgetError, match=r"instructions \d+, pins \d+, request \d+.*is 500"):
        await Memory(500).fit(conversation)
    fitted = await Memory(500).fit(conversation.unpin(pin))
    assert pin not in fitted.window and fitted.messages[1].pinned


async def test_tool_schemas_count_in_either_form():
    spec = ToolSpec("f", prose(600))
    as_dict = {"type": "function", "function": {"name": "f", "description": spec.description}}
    for tool in (spec, as_dict):
        with pytest.raises(BudgetError, match="tools"):
            await Memory(500).fit(Conversation([TASK]), tools=[tool])
        window = (await Memory(1500).fit(Conversation(chat(25)), tools=[tool])).window
        assert size(window) < 1500 - 600


async def test_reported_usage_corrects_the_count_until_the_next_compaction():
    memory = Memory(2000)
    fitted = await memory.fit(Conversation([*chat(20), TASK]))
    assert fitted.window == fitted.messages

    def replied(conversation, tokens):
        return conversation.append(Assistant("ok", usage=Usage(input_tokens=tokens)), TASK)

    compacted = await memory.fit(replied(fitted, 2100))
    assert len(compacted.window) < 20
    assert memory.measure(compacted) == size(compacted.window)
    lower = replied(fitted, size(fitted.window) - 300)
    assert memory.measure(lower) == size(lower.window) - 300


async def test_usage_that_is_not_about_this_window_is_ignored():
    memory, costly = Memory(2000), Assistant("ok", usage=Usage(input_tokens=90_000))
    fitted = await memory.fit(Conversation([*chat(5), TASK, costly]))
    for conversation in (
        fitted.append(TASK, costly),
        fitted.append(costly).remember(a="b"),
        fitted.append(Assistant("ok", usage=Usage(input_tokens=3))),
    ):
        assert memory.measure(conversation) == size(conversation.window)
    by_count = Memory(20, token_counter=lambda message: 1)
    assert by_count.measure((await by_count.fit(fitted)).append(costly)) == 13


async def test_a_budget_in_messages_still_bounds_the_digest():
    memory = Memory(12, token_counter=lambda message: 1)
    conversation, windows = await follow(memory, [SYSTEM, TASK, *rounds(300)])
    assert max(map(len, windows)) <= 12 and len(digest(conversation)) < 12_000


async def test_thinking_is_sent_only_while_its_prefix_stands():
    def signatures(conversation):
        return str(to_anthropic(conversation.window)).count("'signature'")

    memory = Memory(2000)
    thought = [Assistant([Thinking("hm", "sig"), ToolCall("c", "f")]), ToolResult("ok", "c")]
    fitted = await memory.fit((await memory.fit(Conversation([TASK]))).append(*thought))
    assert signatures(fitted) == 1
    assert signatures(await memory.fit(fitted, tools=TOOLS)) == 0
    assert signatures(await memory.fit(fitted, instructions="New.")) == 0
    assert signatures(await memory.fit(fitted.remember(a="b").append(*thought))) == 0
    compacted = await memory.fit(fitted.append(*rounds(40), *thought))
    assert signatures(compacted) == 0
    assert signatures(await memory.fit(compacted.append(*thought))) == 1


async def test_a_compaction_is_announced_and_logged(caplog):
    events = []

    async def listen(event):
        events.append(event)

    with writing_to(listen), caplog.at_level(logging.INFO, "loom.memory"):
        fitted = await Memory(1500).fit(Conversation([TASK, *rounds(40)]))
    (event,) = events
    assert isinstance(event, Compacted) and event.tokens_after == size(fitted.window)
    assert {*event.left} == {n for n, m in enumerate(fitted.messages) if m not in fitted.window}
    assert f"{len(event.left)} messages left" in caplog.text
    assert f"{event.tokens_freed} tokens freed" in caplog.text


async def test_an_undercount_is_assumed_of_new_messages_but_not_learned_from_hosted_tools():
    memory = Memory(10_000)
    fitted = await memory.fit(Conversation([*chat(20), TASK]))
    usage = Usage(input_tokens=size(fitted.window) * 3 // 2)
    longer = fitted.append(Assistant("ok", usage=usage), User(prose(1000)))
    assert memory.measure(longer) == pytest.approx(1.5 * size(longer.window), abs=3)
    hosted = fitted.append(Assistant([Opaque("anthropic", {"type": "search"})], usage=usage))
    assert memory.measure(hosted) == size(hosted.window)


async def test_an_unseen_late_result_stays_behind_a_new_request():
    call, answer = exchange(1, f"Approved: RF-77 {prose(200)}")
    fitted = await Memory(1500).fit(Conversation([TASK, call, *chat(60), answer, User("Well?")]))
    assert fitted.window[-2].text.endswith(answer.text)
