"""How a run ends: with a typed answer, a cut-off one, or an error. Never with an empty success."""

from dataclasses import dataclass, field
from typing import Literal

import pytest
from attrs import frozen
from pydantic import BaseModel
from typing_extensions import TypedDict

from loom.agent import AgentState, NoAnswerError, agent_node, approve, ask, build_agent
from loom.errors import ConfigError
from loom.graph import END, START, Builder, Update
from loom.llm import ServerError
from loom.message import Assistant, StopReason, Thinking
from loom.testing import ScriptedModel
from loom.tool import ToolError, tool
from tests.agent.parts import calls
from tests.histories import assert_paired


@frozen
class Verdict:
    cents: int


@dataclass
class Plain:
    cents: int


class Checked(BaseModel):
    cents: int


class Keyed(TypedDict):
    cents: int


@frozen
class Tree:
    children: "list[Tree]"


def final(**args):
    return calls(("final_answer", args))


@pytest.mark.parametrize(
    ("kind", "args", "expected"),
    [
        *((kind, {"cents": 5}, kind(cents=5)) for kind in (Verdict, Plain, Checked, Keyed)),
        (Tree, {"children": [{"children": []}]}, Tree([Tree([])])),
        (list[Verdict], {"value": [{"cents": 5}]}, [Verdict(5)]),
        (Literal["yes", "no"], {"value": "no"}, "no"),
        (int, {"value": 0}, 0),
    ],
)
async def test_a_typed_answer_is_any_type_that_a_tool_takes(db, kind, args, expected):
    model = ScriptedModel([final(**args)])
    agent = build_agent(model, output_type=kind, checkpointer=db.checkpointer)
    await agent.execute(ask("Go."), thread="t")
    db.checkpointer.cache.discard("t")
    assert (await agent.load("t")).state.output(kind) == expected
    schema = model.tools[0][-1].parameters
    assert schema["type"] == "object" and schema["properties"].keys() == args.keys()


async def test_an_invalid_answer_goes_back_to_the_model():
    model = ScriptedModel([final(cents="lots"), "Five cents.", final(cents=5)])
    state = (await build_agent(model, output_type=Verdict).execute(ask("Go."))).state
    assert state.output(Verdict) == Verdict(5)
    assert "cents" in model.requests[1][-1].text and "final_answer" in model.requests[2][-1].text
    assert_paired(state.conversation.messages)


@pytest.mark.parametrize("reply", [final(cents="lots"), "Five cents.", Assistant([])])
async def test_corrections_are_bounded(reply):
    model = ScriptedModel([reply] * 10)
    with pytest.raises(NoAnswerError, match="4 tries"):
        await build_agent(model, output_type=Verdict).execute(ask("Go."))
    assert len(model.requests) == 4


async def test_an_answer_written_beside_a_call_that_failed_is_asked_for_again():
    @tool
    async def refund():
        raise ToolError("Declined.")

    model = ScriptedModel([calls("refund", ("final_answer", {"cents": 5})), final(cents=0)])
    agent = build_agent(model, tools=[refund], output_type=Verdict)
    assert (await agent.execute(ask("Go."))).state.output(Verdict) == Verdict(0)


async def test_the_last_requests_answer_is_not_taken_for_this_ones(db):
    @tool(approval=True)
    async def refund():
        return "ok"

    model = ScriptedModel([final(cents=1), ServerError(), calls("refund"), final(cents=2)])
    agent = build_agent(model, tools=[refund], output_type=Verdict, checkpointer=db.checkpointer)
    await agent.execute(ask("One."), thread="t")
    with pytest.raises(ServerError):
        await agent.execute(ask("Two."), thread="t")
    failed, paused = await agent.load("t"), await agent.resume("t")
    for snapshot in (failed, paused):
        with pytest.raises(ConfigError, match="no answer"):
            snapshot.state.output(Verdict)
    done = await agent.resume("t", approve(paused.interrupts[0]))
    assert done.state.output(Verdict) == Verdict(2)


async def test_an_empty_reply_is_asked_for_again_and_stays_out_of_the_log():
    model = ScriptedModel([Assistant(" ", stop_reason=StopReason.END), "Here."])
    state = (await build_agent(model).execute(ask("Go."))).state
    assert state.outputs == {"agent": "Here."}
    assert sum(type(message) is Assistant for message in state.conversation.messages) == 1


@pytest.mark.parametrize("reason", [StopReason.MAX_TOKENS, StopReason.REFUSAL])
async def test_a_reply_that_was_stopped_is_marked_or_if_empty_raises(reason):
    model = ScriptedModel([Assistant(t, stop_reason=reason) for t in ("Half", [Thinking("hm")])])
    agent = build_agent(model)
    assert (await agent.execute(ask("Go."))).state.stop_reason is reason
    with pytest.raises(NoAnswerError) as caught:
        await agent.execute(ask("Go."))
    assert caught.value.code == reason.value


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("parallel", [False, True])
async def test_two_agent_graphs_as_nodes_each_keep_their_answer(named, parallel):
    builder = Builder(AgentState)
    for name in "ab":
        options = {"name": name} if named else {}
        builder.add_node(name, build_agent(ScriptedModel([name.upper()]), **options))
    for nodes in ("a", "b") if parallel else ("ab",):
        builder.add_sequence(START, *nodes, END)
    outputs = (await builder.build().execute(ask("Go."))).state.outputs
    assert (outputs["a"], outputs["b"]) == ("A", "B")


async def test_an_answer_to_an_earlier_request_is_not_taken_for_the_latest(db):
    judge = ScriptedModel([calls(("final_answer", {"value": 1})), ServerError("Down.")])
    graph = (
        Builder(AgentState)
        .add_node("write", agent_node(ScriptedModel(["One.", "Two."])))
        .add_node("judge", agent_node(judge, output_type=int))
        .add_sequence(START, "write", "judge", END)
        .with_checkpointer(db.checkpointer)
        .build()
    )
    assert (await graph.execute(ask("First."), thread="t")).state.output(int) == 1
    with pytest.raises(ServerError):
        await graph.execute(ask("Second."), thread="t")
    state = (await graph.load("t")).state
    for name in (None, "judge"):
        with pytest.raises(ConfigError, match="no answer"):
            state.output(int, name)


async def test_a_node_that_was_not_asked_has_no_answer_even_if_another_gave_the_same():
    def node(*values):
        replies = [calls(("final_answer", {"value": value})) for value in values]
        return agent_node(ScriptedModel(replies), output_type=int)

    async def asked(state, name, value):
        builder = Builder(AgentState).add_node(name, node(value)).add_sequence(START, name, END)
        return (await builder.build().execute(Update(lambda _: ask("Go.").apply(state)))).state

    first = await asked(AgentState(), "a", 1)
    same, other = await asked(first, "b", 1), await asked(first, "b", 2)
    stored_without_numbers = AgentState(other.conversation, other.outputs)
    for state, value in ((same, 1), (other, 2), (stored_without_numbers, 2)):
        assert state.output(int) == state.output(int, "b") == value
        with pytest.raises(ConfigError, match="no answer"):
            state.output(int, "a")


@frozen
class Line:
    cents: int


@dataclass
class Invoice:
    lines: list[Line]
    currency: str = "USD"
    parts: "list[Invoice]" = field(default_factory=list)


async def test_a_dataclass_may_hold_attrs_classes():
    valid = {"lines": [{"cents": 5}], "parts": [{"lines": [], "currency": "EUR"}]}
    model = ScriptedModel([calls(("final_answer", args)) for args in ({"lines": [{}]}, valid)])
    done = await build_agent(model, output_type=Invoice).execute(ask("Bill them."))
    assert done.state.output(Invoice) == Invoice([Line(5)], parts=[Invoice([], "EUR")])
