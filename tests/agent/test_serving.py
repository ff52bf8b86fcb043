"""What a service needs: deps, edited approvals, clients that go away, and editing a thread."""

import asyncio
import gc
import time

import anyio
import pytest
from attrs import frozen

from loom.agent import agent_tool, approve, ask, build_agent, redact
from loom.errors import ConfigError
from loom.graph import runtime
from loom.llm import FileRefusedError, ServerError
from loom.message import Assistant, Image, Text, ToolResult
from loom.storage import SQLite
from loom.testing import ScriptedModel
from loom.tool import ToolContext, tool
from tests.agent.parts import calls, results
from tests.histories import text_of
from tests.message.files import picture

CARD = "4111 1111 1111 1111"


@frozen
class Services:
    plan: str


async def test_tools_and_instructions_get_typed_deps_and_the_state(db):
    @tool(read_only=True)
    async def plan(context: ToolContext[object]):
        return f"{context.deps(Services).plan} {len(context.state.conversation.messages)}"

    async def instructions(state):
        return f"They are on {runtime().deps(Services).plan}."

    model = ScriptedModel([calls("plan"), "."])
    options = {"instructions": instructions, "checkpointer": db.checkpointer}
    agent = build_agent(model, tools=[plan], **options)
    assert results(await agent.execute(ask("Go."), deps=Services("gold")))[0].text == "gold 2"
    assert model.requests[0][0].text == "They are on gold."
    with pytest.raises(ConfigError, match="deps"):
        await build_agent(ScriptedModel([calls("plan")]), tools=[plan]).execute(ask("Go."))


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool(approval=True)
    async def refund(cents: int, card: str = ""):
        paid.append(cents)
        return "refunded"

    return refund


async def test_nobody_is_asked_to_approve_invalid_arguments(refund):
    model = ScriptedModel([calls(("refund", {"cents": "lots"})), "Sorry."])
    done = await build_agent(model, tools=[refund]).execute(ask("Go."))
    assert done.done and "cents" in results(done)[0].text


@pytest.mark.parametrize("scope", ["compact", "ledger", "scoped", "full"])
async def test_the_log_and_the_model_show_the_reviewers_arguments(db, refund, paid, scope):
    model = ScriptedModel([calls(*[("refund", {"cents": 5000})] * 2), "Done."])
    agent = build_agent(model, tools=[refund], context_scope=scope, checkpointer=db.checkpointer)
    first = await agent.execute(ask("Go."), thread="t")
    second = await agent.resume("t", approve(first.interrupts[0]))
    again = await agent.resume("t", approve(second.interrupts[0], args={"cents": "lots"}))
    assert paid == [5000] and "cents" in again.interrupts[0].value["problem"]
    await agent.resume("t", approve(again.interrupts[0], args={"cents": 2000}))
    db.checkpointer.cache.discard("t")
    done = await agent.load("t")
    for messages in (done.state.conversation.messages, model.requests[-1]):
        reply = next(message for message in messages if type(message) is Assistant)
        assert [call.args["cents"] for call in reply.tool_calls] == paid == [5000, 2000]
    assert ["reviewer" in result.text for result in results(done)] == [False, True]


@pytest.mark.parametrize("nested", [False, True])
async def test_a_payment_finishes_and_is_saved_when_the_listener_goes_away(db, nested):
    listener = anyio.CancelScope()

    @tool
    async def pay():
        listener.cancel()
        await anyio.sleep(0.05)
        return "paid"

    script, tools = [calls("pay"), lambda window: window[-1].text], [pay]
    if nested:
        tools = [agent_tool(ScriptedModel(script), name="billing", description=".", tools=tools)]
        script = [calls(("billing", {"request": "Pay."})), "Done."]
    agent = build_agent(ScriptedModel(script), tools=tools, checkpointer=db.checkpointer)
    with listener:
        async with agent.stream(ask("Go."), thread="t") as events:
            async for _ in events:
                pass
    assert not (await agent.load("t")).done
    assert results(await agent.resume("t"))[0].text == "paid"


def test_a_payment_outlasts_task_cancel(tmp_path):
    async def main():
        @tool
        async def pay():
            task.cancel()
            await asyncio.sleep(0.05)
            return "paid"

        async with SQLite(tmp_path / "a.db") as db:
            model = ScriptedModel([calls("pay"), "Yes."])
            agent = build_agent(model, tools=[pay], checkpointer=db.checkpointer)
            task = asyncio.create_task(agent.execute(ask("Go."), thread="t"))
            await asyncio.wait([task])
            assert task.cancelled()
            assert results(await agent.execute(ask("Paid?"), thread="t"))[0].text == "paid"

    asyncio.run(main())


def test_a_stream_in_a_dropped_generator_ends_quietly(caplog):
    async def body():
        async with build_agent(ScriptedModel(["a"])).stream(ask("Hi.")) as events:
            async for event in events:
                yield event

    async def main():
        async for _ in body():
            break
        gc.collect()
        await asyncio.sleep(0.05)
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())
    assert not caplog.records


async def test_after_a_provider_error_the_next_message_just_works(db):
    agent = build_agent(ScriptedModel([ServerError(), "Here."]), checkpointer=db.checkpointer)
    with pytest.raises(ServerError):
        await agent.execute(ask("Hello?"), thread="t")
    done = await agent.execute(ask("Anyone?"), thread="t")
    assert text_of(done.state.conversation.messages) == "Hello?\nAnyone?\nHere."


@pytest.mark.parametrize("scope", ["compact", "ledger", "scoped", "full"])
async def test_a_refused_file_is_left_out_and_the_next_turn_does_not_fail_first(db, scope):
    def answer(window):
        if any(type(block) is Image for message in window for block in message.content):
            raise FileRefusedError("bad image")
        return "Fine."

    model = ScriptedModel([answer] * 3)
    agent = build_agent(model, context_scope=scope, checkpointer=db.checkpointer)
    await agent.execute(ask([Text("Look."), picture()]), thread="t")
    db.checkpointer.cache.discard("t")
    done = await agent.execute(ask("And now?"), thread="t")
    assert len(model.requests) == 3
    assert type(done.state.conversation.messages[0].content[1]) is Image


async def test_waiting_for_a_thread_does_not_use_up_a_timeout(monkeypatch):
    monkeypatch.setattr("loom.tool._function._MAX_THREADS", 2)

    @tool(timeout=0.6)
    def charge():
        time.sleep(0.1)
        return "ok"

    class Model:
        async def invoke(self, messages, *, tools=()):
            last = messages[-1]
            return Assistant(last.text) if type(last) is ToolResult else calls("charge")

    agent, answers = build_agent(Model(), tools=[charge]), []

    async def customer():
        answers.append((await agent.execute(ask("Pay."))).state.outputs["agent"])

    async with anyio.create_task_group() as group:
        for _ in range(20):
            group.start_soon(customer)
    assert answers == ["ok"] * 20


@pytest.mark.parametrize("paused", [False, True])
async def test_a_redacted_card_number_is_gone_from_disk(db, tmp_path, refund, paused):
    def on_disk():
        return any(CARD.encode() in path.read_bytes() for path in tmp_path.iterdir())

    inner = ScriptedModel([calls(("refund", {"cents": 5, "card": CARD}))])
    billing = agent_tool(inner, name="billing", description="Bills.", tools=[refund])
    model = ScriptedModel([f"Noted {CARD}.", calls(("billing", {"request": CARD}))])
    agent = build_agent(model, tools=[billing], checkpointer=db.checkpointer)
    await agent.execute(ask(f"My card is {CARD}."), thread="t")
    if paused:
        await agent.execute(ask("Refund it."), thread="t")
    assert on_disk()
    pauses = (await agent.update("t", redact(CARD))).interrupts
    assert [pause.value["args"]["card"] for pause in pauses] == ["[redacted]"] * paused
    await db.checkpointer.prune_checkpoints("t")
    assert not on_disk()


async def test_a_fork_regenerates_or_edits_an_earlier_turn(db):
    model = ScriptedModel(["One.", "Two.", "Three.", "Two again.", "Edited."])
    agent = build_agent(model, checkpointer=db.checkpointer)
    turns = [await agent.execute(ask(text), thread="t") for text in "abc"]
    for thread, request, answer in [("again", "b", "Two again."), ("edited", "B", "Edited.")]:
        await agent.fork(turns[0].location, thread=thread)
        done = await agent.execute(ask(request), thread=thread)
        assert text_of(done.state.conversation.messages) == f"a\nOne.\n{request}\n{answer}"
    assert (await agent.load("t")).state == turns[-1].state
