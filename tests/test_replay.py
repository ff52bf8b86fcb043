import json

import pytest
from attrs import evolve, frozen

from loom.errors import ConfigError
from loom.memory import Memory, Summarizer, SummarizerConfig, trigger_summary_on_token_count
from loom.message import (
    Assistant,
    BudgetError,
    System,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    User,
    count_tokens,
)
from loom.message.counting import DEFAULT_COUNTER
from loom.replay import (
    Policy,
    Prices,
    Question,
    Recording,
    Unusable,
    Window,
    replay,
    sample_cases,
    score_answer,
    signatures,
)
from loom.testing import ScriptedModel

HISTORY = [
    System("s"),
    User("Refund order W1234."),
    Assistant([ToolCall("a", "find", {"order": "W1234"})]),
    ToolResult("Paid by card_77.", "a"),
    Assistant([ToolCall("b", "check")]),
    ToolResult("ok", "b"),
    Assistant([ToolCall("c", "refund", {"to": ["card_77"], "note": "made_up_1"})]),
]


async def run(policy, budget):
    return await replay(
        HISTORY, policy, budget=budget, token_counter=lambda message: 10, prices=Prices(0.5, 2)
    )


async def test_sending_everything_pays_the_cached_price_for_each_earlier_request():
    result = await run(Policy.EVERYTHING, 40)
    assert [(r.index, r.tokens, r.billed) for r in result.requests] == [
        (2, 20, 40),
        (4, 40, 50),
        (6, 60, 60),
    ]
    assert (result.needed, result.missing, result.over_budget) == (2, 0, 1)


async def test_a_sliding_trim_loses_the_prefix_the_task_and_an_identifier():
    last = (await run(Policy.SLIDING, 40)).requests[-1]
    assert (last.tokens, last.billed, last.missing, last.invalid) == (30, 45, 1, True)


@pytest.mark.parametrize("policy", [Policy.MEMORY, Policy.LEDGER_LAST])
async def test_loom_keeps_the_identifier_or_refuses_a_budget_that_cannot_hold(policy):
    history = [*HISTORY[:4], *tool_loop(6)[2:], HISTORY[-1]]
    assert (await replay(history, Policy.TRIM_TO_HALF, budget=600)).missing == 1
    result = await replay(history, policy, budget=600)
    assert (result.missing, result.invalid, result.over_budget) == (0, 0, 0)
    assert (await run(policy, 15)).refused == 3


def exchange(name, result="ok", **args):
    return [Assistant([ToolCall(name, "tool", args)]), ToolResult(result, name)]


def chat(turns):
    return [
        message
        for turn in range(turns)
        for message in (User(f"Tell me about topic {turn}. " * 8), Assistant(f"Fact {turn}. " * 8))
    ]


@frozen
class Shows:
    """Sends the same note for every request."""

    text: str

    async def advance(self, added):
        return self, Window([User(self.text)])


async def test_trim_to_half_grows_until_full_then_keeps_the_request_and_half_of_the_room():
    history = [System("s"), User("Go."), *(m for n in range(8) for m in exchange(f"c{n}"))]
    result = await replay(
        history, Policy.TRIM_TO_HALF, budget=100, token_counter=lambda _: 10, keep_windows=True
    )
    assert [request.tokens for request in result.requests] == [20, 40, 60, 80, 100, 60, 80, 100]
    assert result.requests[5].window == (*history[:2], *history[8:12])
    assert (result.compactions, result.invalid) == (1, 0)
    assert (await run(Policy.TRIM_TO_HALF, 15)).refused == 3


@pytest.mark.parametrize(("words", "whole"), [(300, True), (3000, False)])
async def test_trim_to_half_clips_the_newest_exchange_only_if_it_cannot_fit(words, whole):
    newest = exchange("b", "word " * words)
    history = [User("Go."), *exchange("a", "word " * 300), *newest, Assistant("Done.")]
    result = await replay(history, Policy.TRIM_TO_HALF, budget=500, keep_windows=True)
    request, call, shown = result.requests[-1].window
    assert (request, call) == (history[0], newest[0])
    assert (shown == newest[1], "clipped" in shown.text) == (whole, not whole)
    assert (result.over_budget, result.invalid) == (0, 0)


@pytest.mark.parametrize("policy", [Policy.EVERYTHING, Policy.SLIDING, Policy.TRIM_TO_HALF])
async def test_a_baseline_repairs_an_interrupted_turn_and_sends_results_as_recorded(policy):
    history = [User("Go."), exchange("lost")[0], User("Again."), *exchange("a", '{"a": 1}')]
    result = await replay([*history, Assistant("Done.")], policy, budget=500, keep_windows=True)
    assert result.invalid == 0
    assert result.requests[-1].window[-1].text == '{"a": 1}'


RECORD = json.dumps({"id": "7706410293", "options": {"switch": "clicky", "size": "full"}, "n": 5})
NAMES = json.dumps({name: str(7706410293 + n) for n, name in enumerate(["Lamp", *"BCDE"])})


@pytest.mark.parametrize(
    ("source", "window", "verdict"),
    [
        (RECORD, "7706410293|clicky|full", "usable"),
        (RECORD, "7706410293|clicky", "bare"),
        (RECORD, "7706410293" + " " * 150 + "clicky full", "bare"),
        (RECORD, "7706410293 clicky full" + " " * 200 + "7706410293", "usable"),
        (RECORD, r"\n7706410293\nclicky\\n\u0066ull", "usable"),
        (RECORD, "17706410293 clicky full", "absent"),
        (
            '{"7706410293": {"switch": "clicky"}, "1": {"a": "b c d"}}',
            "7706410293 clicky",
            "usable",
        ),
        ('{"orders": ["#7706410293", "#1111"]}', "orders: #7706410293", "usable"),
        ('{"orders": ["#7706410293", "#1111"]}', "7706410293 1111", "bare"),
        (NAMES, "Lamp: 7706410293", "usable"),
        (NAMES, "7706410293 7706410294 7706410295 7706410296", "bare"),
        ("Hello to you all. The lamp is 7706410293. Bye for now.", "lamp is 7706410293", "usable"),
        ("Hello to you all. The lamp is 7706410293.", "Hello to you all 7706410293", "bare"),
        ("7706410293", "7706410293", "usable"),
    ],
)
async def test_an_identifier_is_usable_beside_half_of_its_description(source, window, verdict):
    history = [User("Go."), *exchange("a", source), *exchange("b", item="7706410293")]
    last = (await replay(history, Shows(window), budget=500)).requests[-1]
    lost = Unusable("7706410293", source=2, shown=verdict == "bare")
    assert last.unusable == (() if verdict == "usable" else (lost,))
    assert last.missing == (verdict == "absent")


async def test_any_description_will_do_and_a_path_needs_none():
    history = [
        User("I mean 7706410293 in grey. It is listed in src/stock.py somewhere."),
        *exchange("a", RECORD),
        *exchange("b", item="7706410293", path="src/stock.py"),
    ]
    assert (
        await replay(history, Shows("7706410293 in grey src/stock.py"), budget=99)
    ).unusable == 0


async def test_a_long_record_is_usable_when_shown_whole():
    record = json.dumps({"id": "7706410293", **{f"k{n}": f"value{n}" for n in range(200)}})
    history = [User("Go."), *exchange("a", record), *exchange("b", item="7706410293")]
    assert (await replay(history, Policy.EVERYTHING, budget=99)).unusable == 0


async def test_evidence_is_the_share_of_answering_turns_shown_in_full():
    history = [User("I moved. It was to Oslo!"), Assistant("I never ski."), User("Oh.")]
    questions = [Question("Where?", [0]), Question("Who?", [0, 1])]
    policy = Shows('m0: "I moved." … "It was to Oslo!" m1: I ski.')
    assert (await replay(history, policy, budget=99, questions=questions)).evidence == (1, 0.5)
    with pytest.raises(ConfigError, match="indexes below 3"):
        await replay(history, policy, budget=99, questions=[Question("Why?", [3])])


async def test_each_question_is_put_to_the_finished_chat_alone():
    questions = [Question("And? " * 40, [39])] * 20 + [Question("At first?", [0])]
    result = await replay(chat(20), Policy.TRIM_TO_HALF, budget=600, questions=questions)
    assert result.evidence == (1,) * 20 + (0,)


async def test_a_policy_that_refuses_gets_the_same_messages_again():
    @frozen
    class Late:
        seen: tuple = ()

        async def advance(self, added):
            seen = (*self.seen, *added)
            if len(seen) < 4:
                raise BudgetError(1, {}, "")
            return evolve(self, seen=seen), Window(map(evolve, seen))

    result = await replay(HISTORY, Late(), budget=500, keep_windows=True)
    assert [r.window for r in result.requests] == [None, tuple(HISTORY[:4]), tuple(HISTORY[:6])]
    assert (result.refused, result.invalid) == (1, 0)


async def test_a_summarizers_requests_are_billed_with_the_compaction_that_made_them():
    model = ScriptedModel(["They talked."] * 50)
    config = SummarizerConfig(triggers=[trigger_summary_on_token_count(1500)])
    memory = Memory(2000, summarizer=Summarizer(model, config))
    result = await replay(chat(40), memory, budget=2000, prices=Prices(1, 1))
    summaries = sum(count_tokens(request, DEFAULT_COUNTER) for request in model.requests)
    assert result.billed - result.tokens == summaries > 0
    assert all(r.digest is not None for r in result.requests if r.billed > r.tokens)


def tool_loop(rounds, reply="", usage=None):
    messages = [System("s"), User("Read it all.")]
    for n in range(rounds):
        call = ToolCall(f"c{n}", "read", {"page": n})
        said = [Text(reply)] if reply else []
        messages += [
            Assistant([*said, call], usage=usage),
            ToolResult("Some words. " * 60, call.id),
        ]
    return messages


async def test_recorded_usage_changes_nothing():
    plain = await replay(tool_loop(30), Policy.MEMORY, budget=2000)
    recorded = await replay(tool_loop(30, usage=Usage(2500, 9)), Policy.MEMORY, budget=2000)
    assert recorded.requests == plain.requests


async def test_masking_clears_old_results_in_batches_and_keeps_the_calls():
    result = await replay(tool_loop(20), Policy.MASK, budget=2000, keep_windows=True)
    window = result.requests[-1].window
    assert (result.invalid, result.over_budget, len(window)) == (0, 0, 40)
    assert 0 < result.compactions <= 4
    assert window[3].text == "[Result cleared.]" and window[-1].text.startswith("Some words.")


async def test_masking_also_trims_when_the_replies_fill_the_window():
    result = await replay(tool_loop(60, "Many words. " * 30), Policy.MASK, budget=2000)
    assert (result.invalid, result.over_budget, result.refused) == (0, 0, 0)


async def test_cases_follow_a_compaction_and_are_spread_over_the_recordings():
    recordings = [Recording("a", tool_loop(30)), Recording("b", tool_loop(30))]
    cases = await sample_cases(recordings, Policy, budget=1000, count=4)
    assert sorted(case.recording for case in cases) == [0, 0, 1, 1]
    for case in cases:
        assert case.windows[Policy.EVERYTHING] == tuple(tool_loop(30)[: case.index])
        assert len(case.windows[Policy.MEMORY]) < case.index


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        ([("run", {"command": ["cp", "a", "b"], "description": "Other words."})], "right"),
        ([("Read", {}), ("run", {"command": ["cp", "a", "b"]})], "right"),
        ([("run", {"command": ["cp", "b", "a"]})], "wrong"),
        ([("getFile", {})], "looked up"),
        ([("listen", {})], "wrong"),
        ([], "unanswered"),
    ],
)
def test_an_answer_is_scored_against_the_recorded_call(answer, outcome):
    recorded = ToolCall("c", "run", {"command": ["cp", "a", "b"], "description": "Copy."})
    calls = [ToolCall("x", name, args) for name, args in answer]
    assert score_answer(calls, recorded, signatures([Assistant([recorded])])["run"]) == outcome
