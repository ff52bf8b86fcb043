"""A call that may change things runs at most once, and only with its own approval."""

from contextlib import suppress

import anyio
import pytest
from attrs import evolve

from loom.agent import AgentState, agent_node, agent_tool, approve, ask, build_agent, deny
from loom.graph import END, START, Builder, ThreadMovedError, ThreadPendingError, Update
from loom.llm import ServerError
from loom.memory import Conversation
from loom.message import Assistant, ToolResult, User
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


def appending(message):
    return Update(lambda s: evolve(s, conversation=s.conversation.append(message)))


@pytest.mark.parametrize("scope", ["compact", "ledger", "scoped", "full"])
@pytest.mark.parametrize("late", [User("News?"), User("News?", note="context"), Assistant("News?")])
async def test_a_message_added_during_a_pause_follows_the_approved_calls(db, scope, late):
    bank = Bank()
    model = ScriptedModel([calls("refund", "bump", "refund"), calls("refund"), "Done."])
    agent = build_agent(model, tools=bank.tools, context_scope=scope, checkpointer=db.checkpointer)
    first = await agent.execute(ask("Go."), thread="t")
    assert (await agent.update("t", appending(late))).interrupts == first.interrupts
    assert (await agent.resume("t")).interrupts == first.interrupts
    snapshot = first
    for order in (1, 2, 3):
        db.checkpointer.cache.discard("t")
        snapshot = await agent.resume("t", approve(snapshot.interrupts[0], args={"order": order}))
        assert late in snapshot.state.conversation.messages
    log = snapshot.state.conversation.messages
    assert snapshot.done and bank.done == [1, "bump", 2, 3] and log[5] == late
    assert_paired(log)
    sent = "".join(message.text for message in model.requests[1])
    assert "Go." in sent and sent.count("News?") == 1 and "Outcome unknown" not in sent


@pytest.mark.parametrize("late", [User("News?"), User("News?", note="context"), Assistant("News?")])
async def test_a_read_from_before_a_pause_is_not_reused_after_a_message_and_a_change(db, late):
    bank = Bank()

    @tool(cache=True)
    async def count():
        return len(bank.done)

    bank.tools.append(count)
    agent = bank.agent(db, calls("count"), calls("refund", "count"), calls("count"), "Done.")
    [pause] = (await agent.execute(ask("Go."), thread="t")).interrupts
    await agent.update("t", appending(late))
    done = await agent.resume("t", approve(pause))
    assert [result.text for result in results(done)] == ["0", "refunded", "1", "1"]


async def test_a_sub_agent_goes_on_after_a_message_added_during_its_pause(db):
    bank = Bank()
    inner = ScriptedModel([calls("refund"), ServerError(), "Refunded."])
    bank.tools = [agent_tool(inner, name="billing", description="Bills.", tools=bank.tools)]
    agent = bank.agent(db, calls(("billing", {"request": "Refund."})), "Done.")
    [pause] = (await agent.execute(ask("Go."), thread="t")).interrupts
    await agent.update("t", appending(User("News?")))
    with pytest.raises(ServerError):
        await agent.resume("t", approve(pause))
    log = (await agent.resume("t")).state.conversation.messages
    assert bank.done == [1] and [m.text for m in log[2:]] == ["Refunded.", "News?", "Done."]


@pytest.mark.parametrize("shape", ["parallel", "own state"])
async def test_an_agent_inside_a_graph_goes_on_after_a_message_added_during_its_pause(db, shape):
    bank = Bank()
    agent = build_agent(ScriptedModel([calls("refund"), "Done."]), tools=bank.tools)
    builder = Builder(AgentState).with_checkpointer(db.checkpointer)
    if shape == "parallel":
        builder.add_node("a", agent).add_node("b", agent_node(ScriptedModel(["B."])))
        builder.add_sequence(START, "b", END)
    else:
        builder.add_subgraph(
            "a", agent, enter=lambda s: AgentState(s.conversation), leave=lambda _, inner: inner
        )
    graph = builder.add_sequence(START, "a", END).build()
    [pause] = (await graph.execute(ask("Go."), thread="t")).interrupts
    await graph.update("t", appending(User("News?")))
    answer = approve(pause) if shape == "parallel" else approve(pause).inside("a")
    log = (await graph.resume("t", answer)).state.conversation.messages
    assert bank.done == [1] and log.count(User("News?")) == 1
    assert_paired(log)


@pytest.mark.parametrize("go_on", ["deny", "ask"])
async def test_a_call_that_a_message_follows_can_still_be_closed(db, go_on):
    bank = Bank()
    agent = bank.agent(db, calls("refund"), "Fine.")
    [pause] = (await agent.execute(ask("Go."), thread="t")).interrupts
    await agent.update("t", appending(User("News?")))
    done = await agent.resume("t", deny(pause) if go_on == "deny" else ask("Never mind."))
    assert not bank.done and "did not run" in done.state.conversation.messages[2].text


async def test_an_approval_does_not_pass_to_the_next_call_when_an_update_gives_the_result(db):
    bank = Bank()
    agent = bank.agent(db, calls("refund", ("refund", {"order": 2})))
    [pause] = (await agent.execute(ask("Go."), thread="t")).interrupts
    await agent.update("t", appending(ToolResult("Paid in cash.", "c0")))
    [second] = (await agent.resume("t", approve(pause))).interrupts
    assert not bank.done and second.value["call_id"] == "c1"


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
