import pytest

from loom.message import Assistant, System, ToolCall, ToolResult, User
from loom.replay import Policy, Prices, replay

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
    result = await run(policy, 50)
    assert (result.missing, result.invalid, result.over_budget) == (0, 0, 0)
    assert (await run(policy, 15)).refused == 3
