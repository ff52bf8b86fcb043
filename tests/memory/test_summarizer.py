import json
import re
from itertools import repeat

import pytest

from loom.errors import ConfigError
from loom.memory import SummaryError
from loom.memory._summarizer import Summarizer, SummarizerConfig
from loom.memory._summary import Summary
from loom.memory._triggers import (
    keep_fraction,
    keep_message_count,
    keep_token_count,
    trigger_summary_on_fraction,
    trigger_summary_on_message_count,
    trigger_summary_on_token_count,
)
from loom.message import (
    Assistant,
    StopReason,
    System,
    Thinking,
    ToolCall,
    ToolResult,
    User,
    trim_messages,
)
from loom.stream import TextDelta, writing_to
from loom.testing import ScriptedModel
from tests.histories import assert_paired, chat, exchange, prose, rounds, size, text_of

SYSTEM, TASK = System("Be brief."), User("Find the parcel.")


def summarizer(replies=None, **options):
    model = ScriptedModel(replies or (f"notes-{n}" for n in range(300)))
    options.setdefault("triggers", [trigger_summary_on_token_count(500)])
    return Summarizer(model, SummarizerConfig(**options))


def read_by(summarizer):
    return "\n".join(map(text_of, summarizer.model.requests))


@pytest.mark.parametrize(
    "trigger",
    [
        trigger_summary_on_token_count(size(chat(10))),
        trigger_summary_on_message_count(20),
        trigger_summary_on_fraction(size(chat(10)) / 8000),
        lambda context: len(context.messages) == 20 and context.context_limit == 8000,
    ],
)
async def test_each_trigger_fires_at_its_threshold_and_not_before(trigger):
    subject = summarizer(triggers=[trigger])
    assert await subject.summarize(chat(9)) == tuple(chat(9))
    assert subject.should_summarize(chat(10)) and not subject.model.requests


def test_the_instructions_count_towards_a_trigger():
    assert summarizer().should_summarize([System(prose(5000)), TASK])


@pytest.mark.parametrize(
    "keep",
    [
        keep_message_count(4),
        keep_token_count(size(chat(2)) + 3),
        keep_fraction(size(chat(2)) / 7900),
    ],
)
async def test_each_keep_rule_keeps_the_newest_beside_the_instructions_and_pins(keep):
    pin = User("Metric only.", pinned=True)
    history = [SYSTEM, pin, *chat(20)]
    system, summary, *rest = await summarizer(keep=keep).summarize(history)
    assert (system, rest) == (SYSTEM, [pin, *history[-4:]])
    assert summary.note == "summary" and "notes-0" in summary.text


async def test_one_long_turn_is_cut_between_exchanges_and_read_in_pieces():
    history = [SYSTEM, TASK, *rounds(50, words=330), exchange(99)[0]]
    subject = summarizer(keep=keep_message_count(4), context_limit=3000)
    result = await subject.summarize(history)
    assert result[2:] == (TASK, *history[-3:])
    requests = subject.model.requests
    assert len(requests) > 5 and all(size(request) <= 3000 for request in requests)
    assert all(f"notes-{n}" in text_of(request) for n, request in enumerate(requests[1:]))
    assert all(f"item-{n:04}" in read_by(subject) for n in range(49))


async def test_a_message_larger_than_the_limit_is_read_whole():
    words = [f"w{n}x" for n in range(3000)]
    subject = summarizer(context_limit=1000, keep=keep_message_count(1))
    await subject.summarize([User(" ".join(words)), Assistant("ok"), TASK])
    assert re.findall(r"w\d+x", read_by(subject)) == words
    assert all(size(request) <= 1000 for request in subject.model.requests)


async def test_a_parallel_batch_is_never_split():
    batch = [Assistant([ToolCall("a", "f"), ToolCall("b", "f")])]
    batch += [ToolResult(prose(600), "a"), ToolResult("tiny", "b")]
    subject = summarizer(keep=keep_message_count(2))
    result = await subject.summarize([TASK, *batch, Assistant("Done.")])
    assert result[1:] == (TASK, Assistant("Done.")) and "tiny" in read_by(subject)


async def test_every_marker_is_kept_or_read_over_two_summaries():
    subject = summarizer(keep=keep_message_count(4))
    once = await subject.summarize(chat(20))
    twice = await subject.summarize([*once, *chat(20, start=20)])
    seen = read_by(subject) + text_of(twice)
    assert all(f"{kind}-{n:04}" in seen for n in range(40) for kind in ("question", "answer"))
    assert "notes-0" in text_of(subject.model.requests[1])
    assert sum(Summary.of(message) is not None for message in twice) == 1


@pytest.mark.parametrize(
    "reply",
    [
        " ",
        Assistant([Thinking("Let me see.")]),
        Assistant("The fare is", stop_reason=StopReason.MAX_TOKENS),
        Assistant("I cannot.", stop_reason=StopReason.REFUSAL),
        lambda request: request[-1].text,
    ],
    ids=["empty", "thinking", "cut off", "refused", "no shorter"],
)
async def test_an_unusable_summary_raises(reply):
    with pytest.raises(SummaryError):
        await summarizer([reply]).summarize(chat(20))


async def test_a_failing_model_is_visible():
    with pytest.raises(TimeoutError):
        await summarizer([TimeoutError()]).summarize(chat(20))


async def test_a_summary_is_marked_as_derived_and_outlasts_a_trim():
    subject = summarizer(["The user wants all orders cancelled."], keep=keep_message_count(2))
    result = await subject.summarize([SYSTEM, TASK, *rounds(20)])
    assert "not the user's words" in result[1].text
    window = trim_messages([*result, *rounds(30, start=20)], 400)
    assert window[:3] == (SYSTEM, result[1], TASK)


async def test_an_aborted_call_in_the_kept_part_is_closed():
    history = [*chat(20), exchange(1)[0], TASK]
    assert_paired(await summarizer(keep=keep_message_count(4)).summarize(history))


async def test_a_trigger_that_cannot_be_met_stops_with_an_error_not_a_bill():
    subject = summarizer(keep=keep_message_count(2))
    once = await subject.summarize([System(prose(1000)), *chat(10)])
    assert await subject.summarize(once) == once
    with pytest.raises(SummaryError, match="Raise the trigger"):
        await subject.summarize([*once, *chat(1, start=10)])
    assert len(subject.model.requests) == 1


async def test_facts_outlast_later_summaries_and_invented_ones_are_dropped():
    def reply(**facts):
        return f"```json\n{json.dumps({'summary': 'notes', 'facts': facts})}\n```"

    replies = [
        reply(account="AC-4471", plan="gold", pin="447"),
        reply(account=None),
        '{"summary": ',
    ]
    subject = summarizer(replies, facts=dict.fromkeys(["account", "plan", "pin"], "what it says"))
    history = await subject.summarize([User("My account is AC-4471."), *chat(20)])
    history = await subject.summarize([*history, *chat(20)])
    assert Summary.of(history[0]) == Summary("notes", {"account": "AC-4471"})
    assert "account: AC-4471" in history[0].text
    with pytest.raises(SummaryError, match="not valid JSON"):
        await subject.summarize([*history, *chat(20)])


async def test_what_the_filter_withholds_is_not_read_and_stays():
    secret = User("My card is 4111.")
    subject = summarizer(filter=lambda message: "card" not in message.text, prompt="Take notes.")
    assert secret in await subject.summarize([secret, *chat(20)])
    assert "4111" not in read_by(subject) and subject.model.requests[0][0] == System("Take notes.")


async def test_a_summary_does_not_stream_as_the_reply():
    events = []

    async def listen(event):
        events.append(event)

    with writing_to(listen):
        assert len(await summarizer(repeat("notes", 1)).summarize(chat(20))) < 40
    assert not any(isinstance(event, TextDelta) for event in events)


@pytest.mark.parametrize(
    "make",
    [
        lambda: SummarizerConfig(triggers=[]),
        lambda: SummarizerConfig(triggers=[4000]),
        lambda: summarizer(keep=5),
        lambda: keep_fraction(30),
        lambda: trigger_summary_on_token_count(-1),
    ],
)
def test_bad_options_raise(make):
    with pytest.raises(ConfigError):
        make()


async def test_a_late_result_rejoins_its_call_after_a_summary():
    call, answer = exchange(1, "Approved.")
    history = await summarizer(keep=keep_message_count(2)).summarize([TASK, call, *chat(20)])
    window = trim_messages([*history, answer], 4000)
    assert window[window.index(call) + 1] == answer and "unknown" not in text_of(window)
