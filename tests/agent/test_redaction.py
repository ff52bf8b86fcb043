"""A redaction reaches the copies that answers and pauses keep."""

import re

import pytest
from attrs import evolve

from loom.agent import AgentState, agent_node, approve, ask, build_agent, code_action, redact
from loom.graph import END, START, Builder, Interrupt, Update
from loom.message import User
from loom.testing import ScriptedModel
from loom.tool import tool
from tests.agent.parts import calls, results

CARD = "4111111111111111"
BY_HAND = Update(lambda s: evolve(s, conversation=s.conversation.redact(CARD)))
either_way = pytest.mark.parametrize("update", [redact(CARD), BY_HAND], ids=["redact", "by hand"])


@tool(approval=True)
def refund(card: str, cents: int = 5):
    return f"Paid {cents} to {card}."


@pytest.fixture
def erased(db, tmp_path):
    async def erase(graph, update):
        def on_disk():
            return any(CARD.encode() in path.read_bytes() for path in tmp_path.iterdir())

        assert on_disk()
        await graph.update("t", update)
        await db.checkpointer.prune_checkpoints("t")
        assert not on_disk()
        return await graph.load("t")

    return erase


@either_way
async def test_an_answer_that_repeats_the_secret_loses_it(db, erased, update):
    agent = build_agent(ScriptedModel(["Hello.", f"Noted {CARD}."]), checkpointer=db.checkpointer)
    await agent.execute(ask("Hi."), thread="t")
    await agent.execute(ask(CARD), thread="t")
    assert (await erased(agent, update)).state.outputs == {"agent": "Noted [redacted]."}


@either_way
async def test_a_typed_answer_can_still_be_read(db, erased, update):
    kind = list[int | str]
    model = ScriptedModel([calls(("final_answer", {"value": [1, int(CARD)]}))])
    agent = build_agent(model, output_type=kind, checkpointer=db.checkpointer)
    await agent.execute(ask(CARD), thread="t")
    assert (await erased(agent, update)).state.output(kind) == [1, "[redacted]"]


@either_way
async def test_a_pause_stays_and_shows_what_an_approval_would_run(db, erased, update):
    model = ScriptedModel([calls(("refund", {"card": CARD})), "Done."])
    agent = build_agent(model, tools=[refund], checkpointer=db.checkpointer)
    [before] = (await agent.execute(ask(CARD), thread="t")).interrupts
    [after] = (await erased(agent, update)).interrupts
    assert after == evolve(before, value={**before.value, "args": {"card": "[redacted]"}})
    assert results(await agent.resume("t", approve(after)))[0].text == "Paid 5 to [redacted]."


async def test_the_problem_with_a_reviewers_arguments_is_redacted(db, erased):
    model = ScriptedModel([calls(("refund", {"card": "on file"}))])
    agent = build_agent(model, tools=[refund], checkpointer=db.checkpointer)
    [pause] = (await agent.execute(ask("Refund it."), thread="t")).interrupts
    await agent.resume("t", approve(pause, args={"card": "on file", "cents": f"card {CARD}"}))
    assert "card [redacted]" in (await erased(agent, redact(CARD))).interrupts[0].value["problem"]


async def test_pauses_in_parallel_branches_subgraphs_and_programs_are_redacted(db, erased):
    async def own_pause(state):
        return Interrupt({"approval": "mine", "args": 1})

    direct = ScriptedModel([calls(("refund", {"card": CARD, "cents": 1}))])
    coder = ScriptedModel([calls(("run_code", {"code": f"await refund('{CARD}', 2)"}))])
    builder = Builder(AgentState).with_checkpointer(db.checkpointer)
    for name, node in {
        "direct": agent_node(direct, tools=[refund]),
        "coder": build_agent(coder, tools=[code_action([refund])]),
        "own": own_pause,
    }.items():
        builder = builder.add_node(name, node).add_sequence(START, name, END)
    graph = builder.build()
    await graph.execute(ask(CARD), thread="t")
    assert [pause.value["args"] for pause in (await erased(graph, redact(CARD))).interrupts] == [
        {"card": "[redacted]", "cents": 1},
        {"card": "[redacted]", "cents": 2},
        1,
    ]


async def test_a_pattern_for_card_numbers_leaves_a_programs_random_numbers_alone(db, erased):
    code = "import random\nawait refund('on file', random.randint(1, 10**9))"
    model = ScriptedModel([calls(("run_code", {"code": code})), "Done."])
    agent = build_agent(model, tools=[code_action([refund])], checkpointer=db.checkpointer)
    await agent.execute(ask(CARD), thread="t")
    [pause] = (await erased(agent, redact(re.compile(r"\d{13,19}")))).interrupts
    done = await agent.resume("t", approve(pause))
    assert results(done)[0].text == f"Paid {pause.value['args']['cents']} to on file."


async def test_a_pause_is_unchanged_by_a_message_added_after_its_call(db):
    model = ScriptedModel([calls(("refund", {"card": CARD}))])
    agent = build_agent(model, tools=[refund], checkpointer=db.checkpointer)
    paused = await agent.execute(ask("Refund it."), thread="t")
    add = Update(lambda s: evolve(s, conversation=s.conversation.append(User("Any news?"))))
    assert (await agent.update("t", add)).interrupts == paused.interrupts
