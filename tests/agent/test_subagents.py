"""Tools that run other tools: sub-agents, and those that users write."""

import pytest
from attrs import frozen

from loom.agent import (
    CompositeTool,
    InnerCalls,
    agent_tool,
    approve,
    ask,
    build_agent,
    deny,
)
from loom.graph import runtime
from loom.llm import ServerError, call_model
from loom.memory import InnerCall
from loom.message import ToolCall, ToolResult, User
from loom.storage import SQLite
from loom.stream import Paused, TextDelta, ToolStarted
from loom.testing import ScriptedModel
from loom.tool import ToolContext, tool
from tests.agent.parts import calls, results
from tests.histories import assert_paired, text_of

BILL = calls(("billing", {"request": "Refund 50."}))
REFUND = ("refund", {"cents": 50})


class Desk:
    def __init__(self):
        self.done = []

        @tool(approval=True)
        async def refund(cents: int):
            self.done.append(cents)
            return "refunded"

        @tool
        async def flag():
            self.done.append("flag")
            return "flagged"

        self.tools = [refund, flag]

    def agent(self, db, outer, inner):
        self.outer, self.inner = ScriptedModel(outer), ScriptedModel(inner)
        billing = agent_tool(self.inner, name="billing", description="Bills.", tools=self.tools)
        return build_agent(self.outer, tools=[billing], checkpointer=db.checkpointer)


async def test_a_sub_agents_approval_reaches_the_caller_and_survives_a_restart(tmp_path):
    desk = Desk()
    async with SQLite(tmp_path / "a.db") as db:
        agent = desk.agent(db, [BILL], [calls("flag", REFUND)])
        async with agent.stream(ask("My secret."), thread="t") as events:
            seen = [event async for event in events]
    assert type(seen[-1]) is Paused and sum(type(event) is Paused for event in seen) == 1
    assert [(e.tool, e.node) for e in seen if type(e) is ToolStarted] == [
        ("billing", "agent"),
        ("flag", "agent/billing"),
    ]
    assert desk.inner.requests == [(User("Refund 50."),)]
    async with SQLite(tmp_path / "a.db") as db:
        agent = desk.agent(db, ["Done."], ["Paid 20."])
        (pause,) = (await agent.load("t")).interrupts
        assert (pause.value["tool"], pause.value["inside"]) == ("refund", "billing")
        assert (await agent.resume("t")).interrupts == (pause,)
        done = await agent.resume("t", approve(pause, args={"cents": 20}))
    assert desk.done == ["flag", 20] and done.done and not done.state.progress
    assert [result.text for result in results(done)] == ["Paid 20."]
    assert desk.inner.requests[0][1].tool_calls[1].args == {"cents": 20}


async def test_an_approval_passes_through_two_sub_agents(db):
    desk, model = Desk(), ScriptedModel([calls(REFUND), lambda window: window[-1].text])
    billing = agent_tool(model, name="billing", description="Bills.", tools=desk.tools)
    middle = ScriptedModel([BILL, lambda window: window[-1].text])
    office = agent_tool(middle, name="office", description="Helps.", tools=[billing])
    outer = ScriptedModel([calls(("office", {"request": "Help."})), "Done."])
    agent = build_agent(outer, tools=[office], checkpointer=db.checkpointer)
    (pause,) = (await agent.execute(ask("Go."), thread="t")).interrupts
    assert pause.value["inside"] == "office/billing"
    done = await agent.resume("t", deny(pause, "Too much."))
    assert "Too much." in results(done)[0].text and not desk.done


@pytest.mark.parametrize("go_on", ["resume", "ask"])
async def test_a_sub_agent_that_fails_neither_repeats_nor_hides_its_changes(db, go_on):
    desk = Desk()
    agent = desk.agent(db, [BILL, "Done."], [calls("flag"), ServerError("down"), "Flagged."])
    with pytest.raises(ServerError):
        await agent.execute(ask("Go."), thread="t")
    if go_on == "resume":
        assert results(await agent.resume("t"))[0].text == "Flagged."
    else:
        assert "flagged" in results(await agent.execute(ask("Well?"), thread="t"))[0].text
    assert desk.done == ["flag"]
    assert_paired(desk.outer.requests[-1])


async def test_a_sub_agent_is_not_started_without_a_request(db):
    agent = Desk().agent(db, [calls(("billing", {"task": "x"})), "."], [])
    assert "request" in results(await agent.execute(ask("Go.")))[0].text


@frozen
class Customer:
    id: str


@pytest.mark.parametrize("nesting", ["agent_tool", "execute"])
async def test_a_nested_run_inherits_the_thread_and_deps(db, nesting):
    @tool(read_only=True)
    async def whose(context: ToolContext):
        return f"{context.thread} {context.deps(Customer).id}"

    def echo(window):
        return window[-1].text

    inner = ScriptedModel([calls("whose"), echo] * 2)
    options = {"tools": [whose], "instructions": lambda _: runtime().deps(Customer).id}
    billing = agent_tool(inner, name="billing", description="Bills.", **options)
    if nesting == "execute":

        @tool
        async def billing(request: str):
            return (await build_agent(inner, **options).execute(ask(request))).state.outputs[
                "agent"
            ]

    outer = ScriptedModel([BILL, echo] * 2)
    agent = build_agent(outer, tools=[billing], checkpointer=db.checkpointer)
    for who in ("alice", "bob"):
        done = await agent.execute(ask("Hi."), thread=f"{who}/1", deps=Customer(who))
        assert done.state.outputs == {"agent": f"{who}/1 {who}"}
        assert inner.requests[-1][0].text == who


async def test_text_from_inside_a_tool_does_not_carry_the_agents_path():
    @tool
    async def classify():
        return (await call_model(ScriptedModel(["internal"]), [User("?")])).text

    billing = agent_tool(ScriptedModel(["inner"]), name="billing", description="Bills.")
    model = ScriptedModel([calls("classify"), BILL, "Done."])
    agent = build_agent(model, name="support", tools=[classify, billing])
    async with agent.stream(ask("Go.")) as events:
        texts = {e.node: e.text async for e in events if type(e) is TextDelta}
    assert texts == {"support/classify": "internal", "support/billing": "inner", "support": "Done."}


@pytest.mark.parametrize("second_plan", [["flag", "refund"], ["refund"]])
async def test_a_composite_tool_replays_its_saved_calls_or_stops_if_they_differ(db, second_plan):
    desk, plans, seeds = Desk(), [["flag", "refund"], second_plan], []

    async def work(call, caller):
        inner, found = InnerCalls(caller, desk.tools), []
        seeds.append(inner.seed)
        for name in plans.pop(0):
            found += await inner.run(ToolCall("i", name, {"cents": 50} if name == "refund" else {}))
        return ToolResult(text_of(found), call.id)

    model = ScriptedModel([calls("batch"), "Done."])
    agent = build_agent(
        model, tools=[CompositeTool("batch", work=work)], checkpointer=db.checkpointer
    )
    (pause,) = (await agent.execute(ask("Go."), thread="t")).interrupts
    db.checkpointer.cache.discard("t")
    (result,) = results(await agent.resume("t", approve(pause, args={"cents": 20})))
    assert seeds[0] == seeds[1] and "flagged" in result.text
    if len(second_plan) == 2:
        assert desk.done == ["flag", 20] and "refunded" in result.text
    else:
        assert desk.done == ["flag"] and result.is_error and "other calls" in result.text


@tool(read_only=True)
def look_up():
    return "Order 7."


@tool(approval=True)
def pay_back(cents: int):
    return f"Paid {cents}."


def paying_subagent(*last_replies):
    model = ScriptedModel([calls("look_up", ("pay_back", {"cents": 50})), *last_replies])
    return agent_tool(model, name="billing", description="Bills.", tools=[look_up, pay_back])


async def test_an_edit_inside_a_subagent_is_logged_and_voids_an_answer_written_beside_it(db):
    hasty = calls(("billing", {"request": "Refund."}), ("final_answer", {"value": 50}))
    model = ScriptedModel([hasty, calls(("final_answer", {"value": 20}))])
    tools = [paying_subagent("Paid 20.")]
    agent = build_agent(model, tools=tools, output_type=int, checkpointer=db.checkpointer)
    [pause] = (await agent.execute(ask("Go."), thread="t")).interrupts
    done = await agent.resume("t", approve(pause, args={"cents": 20}))
    assert done.state.output(int) == 20
    [change] = InnerCall.all_in(results(done)[0])
    assert (change.name, change.args) == ("pay_back", {"cents": 20})


async def test_a_subagent_that_is_cut_short_does_not_list_its_reads_as_changes(db):
    model = ScriptedModel([calls(("billing", {"request": "Refund."})), "Hello."])
    tools = [paying_subagent(ServerError("Down."))]
    agent = build_agent(model, tools=tools, checkpointer=db.checkpointer)
    [pause] = (await agent.execute(ask("Go."), thread="t")).interrupts
    with pytest.raises(ServerError):
        await agent.resume("t", approve(pause))
    told = results(await agent.execute(ask("Well?"), thread="t"))[0].text
    assert "Paid 50." in told
    assert "look_up" not in told
