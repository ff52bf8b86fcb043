"""A call that may change things runs at most once, and only with its own approval."""

from contextlib import suppress

import anyio
import pytest

from loom.agent import AgentState, agent_node, approve, ask, build_agent, deny
from loom.graph import END, START, Builder, ThreadMovedError, ThreadPendingError
from loom.memory import Conversation
from loom.message import User
from loom.testing import ScriptedModel
from loom.tool import tool
from tests.agent.parts import calls, results
from tests.histories import assert_paired


class Bank:
    def __init__(self):
        self.done = []

        @tool(approval=True)
        async def refund(order: int = 1):
            self.done.append(order)
            return "refunded"

        @tool
        async def bump():
            self.done.append("bump")

        self.tools = [refund, bump]

    def agent(self, db, *script):
        model = ScriptedModel(script)
        return build_agent(model, tools=self.tools, checkpointer=db.checkpointer, grace=0.2)


async def test_an_approval_covers_one_call_once(db):
    bank = Bank()
    agent = bank.agent(db, calls("bump", "refund", "refund"), calls("refund"), "Done.")
    first = await agent.execute(ask("Go."), thread="t")
    assert bank.done == ["bump"] and first.interrupts[0].value["tool"] == "refund"
    assert (await agent.resume("t")).interrupts == first.interrupts
    second = await agent.resume("t", approve(first.interrupts[0]))
    with pytest.raises(ThreadMovedError):
        await agent.resume("t", approve(first.interrupts[0]), at=first.location)
    again = await agent.resume("t", approve(first.interrupts[0]))
    assert again.interrupts == second.interrupts and bank.done == ["bump", 1]
    third = await agent.resume("t", deny(second.interrupts[0], "One is enough."))
    assert "denied. One is enough." in results(third)[2].text
    last = await agent.resume("t", approve(third.interrupts[0]), at=third.location)
    assert last.done and bank.done == ["bump", 1, 1]


async def test_an_approval_from_another_thread_covers_nothing(db):
    bank = Bank()
    agent = bank.agent(db, calls("refund"), calls("refund"))
    other = await agent.execute(ask("Go."), thread="a")
    await agent.execute(ask("Go."), thread="b")
    assert (await agent.resume("b", approve(other.interrupts[0]))).interrupts and not bank.done


async def test_a_new_request_closes_a_waiting_call_without_running_it(db):
    bank = Bank()
    agent = bank.agent(db, calls("refund", "bump"), "Fine.")
    await agent.execute(ask("Go."), thread="t")
    with pytest.raises(ThreadPendingError):
        await agent.execute(ask("Never mind."), thread="t")
    snapshot = await agent.execute(ask("Never mind."), thread="t", restart=True)
    assert not bank.done and ["did not run" in r.text for r in results(snapshot)] == [True, True]
    assert_paired(snapshot.state.conversation.messages)


@pytest.mark.parametrize("go_on", ["resume", "ask"])
async def test_a_cancelled_call_is_reported_as_unknown_and_not_run_again(db, go_on):
    bank, scope = Bank(), anyio.CancelScope()

    @tool
    async def slow():
        bank.done.append("slow")
        scope.cancel()
        await anyio.sleep_forever()

    bank.tools.append(slow)
    agent = bank.agent(db, calls("bump", "slow"), "Sorry.")
    with scope:
        await agent.execute(ask("Go."), thread="t")
    snapshot = await agent.resume("t", None if go_on == "resume" else ask("Well?"))
    finished, cancelled = results(snapshot)
    assert bank.done == ["bump", "slow"] and not finished.is_error
    assert cancelled.is_error and "Outcome unknown" in cancelled.text


async def test_a_call_that_ends_as_its_run_is_cancelled_keeps_its_result(db):
    bank, scope = Bank(), anyio.CancelScope()

    @tool
    async def pay():
        scope.cancel()
        return "paid"

    bank.tools.append(pay)
    agent = bank.agent(db, calls("pay"), ".", ".")
    with scope:
        await agent.execute(ask("Go."), thread="t")
    assert [r.text for r in results(await agent.resume("t"))] == ["paid"]


async def test_an_open_call_from_elsewhere_is_not_run():
    bank = Bank()
    state = AgentState(Conversation([User("Go."), calls("bump")]))
    snapshot = await build_agent(ScriptedModel(["."]), tools=bank.tools).execute(state)
    assert not bank.done and "Outcome unknown" in results(snapshot)[0].text


async def test_middleware_that_retries_with_the_old_state_repeats_no_call():
    def again(node):
        async def retrying(state):
            with suppress(ConnectionError):
                return await node(state)
            return await node(state)

        return retrying

    bank = Bank()
    model = ScriptedModel([calls("bump"), ConnectionError(), "Done."])
    builder = Builder(AgentState).add_node("a", agent_node(model, tools=bank.tools))
    graph = builder.with_middleware(again).add_sequence(START, "a", END).build()
    assert len(results(await graph.execute(ask("Go.")))) == 1 and bank.done == ["bump"]


async def test_parallel_agents_pause_apart_and_join_one_valid_log(db):
    bank, builder = Bank(), Builder(AgentState).with_checkpointer(db.checkpointer)
    for order, name in enumerate("ab"):
        model = ScriptedModel([calls("bump", ("refund", {"order": order})), f"{name} is done."])
        builder.add_node(name, agent_node(model, tools=bank.tools)).add_sequence(START, name, END)
    graph = builder.build()
    snapshot = await graph.execute(ask("Go."), thread="t")
    for pause in snapshot.interrupts[::-1]:
        snapshot = await graph.resume("t", approve(pause))
    assert bank.done == ["bump", "bump", 1, 0]
    assert snapshot.done and snapshot.state.outputs == {"a": "a is done.", "b": "b is done."}
    assert len(snapshot.state.conversation.messages) == 9
    assert_paired(snapshot.state.conversation.messages)
