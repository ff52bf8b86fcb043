from decimal import Decimal

import pytest
from attrs import evolve

from loom.agent import (
    AgentState,
    LimitError,
    Limits,
    UnknownPriceError,
    agent_node,
    agent_tool,
    ask,
    build_agent,
)
from loom.errors import ConfigError
from loom.graph import END, START, Builder
from loom.llm import Fallback, ServerError
from loom.memory import Memory, Summarizer, SummarizerConfig
from loom.message import Assistant, Usage
from loom.testing import ScriptedModel
from loom.tool import tool
from tests.agent.parts import calls
from tests.histories import prose

USED = Usage(1000, 100, 10, 1)
LOOK, DONE = calls("look", usage=USED), Assistant("Done.", usage=USED)
BILL = calls(("billing", {"request": "Go."}), usage=USED)


def times(count):
    return Usage(1000 * count, 100 * count, 10 * count, count)


@tool(read_only=True)
async def look():
    return prose(300)


def billing(model):
    return agent_tool(model, name="billing", description="Bills.", tools=[look])


async def test_the_state_totals_turns_summaries_and_sub_agents(db):
    summaries = ScriptedModel([DONE] * 50)
    model = ScriptedModel([BILL, DONE, *[calls("look")] * 12, ServerError()])
    agent = build_agent(
        model,
        tools=[look, billing(ScriptedModel([LOOK, DONE]))],
        memory=Memory(
            3000, summarizer=Summarizer(summaries, SummarizerConfig(triggers=[lambda _: False]))
        ),
        checkpointer=db.checkpointer,
    )
    assert (await agent.execute(ask("Go."), thread="t")).state.usage == times(4)
    with pytest.raises(ServerError):
        await agent.execute(ask("More."), thread="t")
    assert summaries.requests
    assert (await agent.load("t")).state.usage == times(4 + len(summaries.requests))


async def test_parallel_agents_add_to_one_total():
    builder = Builder(AgentState)
    for name in "ab":
        builder.add_node(name, agent_node(ScriptedModel([LOOK, DONE]), tools=[look]))
        builder.add_sequence(START, name, END)
    assert (await builder.build().execute(ask("Go."))).state.usage == times(4)


@pytest.mark.parametrize("limits", [Limits(tokens=3000), Limits(cost=Decimal("0.01"))])
async def test_a_limit_stops_a_sub_agent_before_its_next_call_and_the_run_resumes(db, limits):
    inner = ScriptedModel([LOOK, LOOK, DONE], name="gpt-4o")  # Each call costs $0.0035.
    model = ScriptedModel([BILL, DONE], name="gpt-4o")
    agent = build_agent(model, tools=[billing(inner)], limits=limits, checkpointer=db.checkpointer)
    with pytest.raises(LimitError):
        await agent.execute(ask("Go."), thread="t")
    assert len(inner.requests) == 2 and (await agent.load("t")).state.usage == times(3)
    done = await agent.resume("t")
    assert done.done and done.state.usage == times(5)


async def test_a_model_that_reports_no_usage_is_still_limited():
    model = ScriptedModel([calls("look")] * 50)
    with pytest.raises(LimitError):
        await build_agent(model, tools=[look], limits=Limits(tokens=5000)).execute(ask("Go."))
    assert len(model.requests) < 10


async def test_a_limit_on_cost_needs_a_price_for_every_model():
    limits, priced = Limits(cost=Decimal(1)), ScriptedModel([BILL, DONE], name="gpt-4o")
    with pytest.raises(UnknownPriceError, match="home-made"):
        build_agent(ScriptedModel([], name="home-made"), limits=limits)
    agent = build_agent(priced, tools=[billing(ScriptedModel([DONE]))], limits=limits)
    with pytest.raises(UnknownPriceError):
        await agent.execute(ask("Go."))
    either = Fallback(ScriptedModel([evolve(DONE, model="home-made")]), priced)
    with pytest.raises(UnknownPriceError, match="home-made"):
        await build_agent(either, limits=limits).execute(ask("Go."))


@pytest.mark.parametrize("limit", [{"tokens": 0}, {"cost": "1"}, {"cost": Decimal("nan")}])
def test_a_limit_is_a_number_above_zero(limit):
    with pytest.raises(ConfigError):
        Limits(**limit)
