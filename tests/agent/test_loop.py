import re

import anyio
import pytest
from attrs import evolve, frozen

from loom import tracing
from loom.agent import AgentState, MaxIterationsError, agent_node, ask, build_agent
from loom.errors import ConfigError
from loom.graph import END, START, Builder, Update, runtime
from loom.llm import ContextOverflowError
from loom.memory import BudgetError, Memory
from loom.message import Assistant, StopReason, ToolCall
from loom.stream import Compacted, ModelFinished, ModelStarted, TextDelta, ToolFinished, ToolStarted
from loom.testing import ScriptedModel
from loom.tool import tool
from tests.agent.parts import calls, results
from tests.histories import assert_paired, prose, size, text_of


@tool(read_only=True)
async def fetch(n: int = 0, words: int = 100) -> str:
    """Fetch a page."""
    return f"page-{n} {prose(words)} secret-{n} {prose(words)}"


def fetches(count):
    return [calls(("fetch", {"n": n})) for n in range(count)]


async def test_every_call_gets_one_result_however_it_fails():
    @tool(timeout=0.01)
    async def hang():
        await anyio.sleep_forever()

    @tool
    def broken():
        raise ValueError("no disk")

    reply = calls("missing", ("fetch", {"n": "many"}), "broken", "hang", "fetch")
    reply = evolve(reply, content=[*reply.content, ToolCall("c0", "broken", malformed_args="{")])
    model = ScriptedModel([reply, "Done."])
    snapshot = await build_agent(model, tools=[fetch, hang, broken]).execute(ask("Go."))
    found = results(snapshot)
    assert [r.call_id for r in found] == ["c0", "c1", "c2", "c3", "c4", "c0"]
    assert [r.is_error for r in found] == [True, True, True, True, False, True]
    assert "fetch, hang, broken" in found[0].text and "no disk" in found[2].text
    assert snapshot.state.outputs == {"agent": "Done."} and not snapshot.state.progress


async def test_reads_overlap_up_to_the_limit_and_changes_run_alone_in_order():
    running, log = [], []

    async def work(name):
        running.append(name)
        log.append((name, len(running)))
        await anyio.sleep(0.01)
        running.remove(name)

    @tool(read_only=True)
    async def read():
        await work("read")

    @tool
    async def write(n: int):
        await work(f"write {n}")

    model = ScriptedModel(
        [calls(*["read"] * 5, ("write", {"n": 1}), ("write", {"n": 2}), "read"), "."]
    )
    await build_agent(model, tools=[read, write], max_concurrency=3).execute(ask("Go."))
    assert max(together for _, together in log[:5]) == 3
    assert log[5:] == [("write 1", 1), ("write 2", 1), ("read", 1)]


async def test_a_repeat_is_reused_until_a_change_or_a_user_message():
    runs = []

    @tool(cache=True)
    async def look():
        runs.append(1)
        return len(runs)

    @tool
    async def change():
        return "ok"

    script = [calls("look", "look"), calls("look", "change", "look"), ".", calls("look"), "."]
    agent = build_agent(ScriptedModel(script), tools=[look, change])
    state = (await agent.execute(ask("Go."))).state
    snapshot = await agent.execute(ask("Again.").apply(state))
    assert [r.text for r in results(snapshot)] == ["1", "1", "1", "ok", "2", "3"]


async def test_a_reused_result_is_the_real_value_after_the_first_copy_has_left():
    runs = []

    @tool(cache=True)
    async def read():
        runs.append(1)
        return prose(200)

    model = ScriptedModel([calls("read"), *fetches(30), calls("read"), "."])
    await build_agent(model, tools=[read, fetch], memory=Memory(2000)).execute(ask("Go."))
    assert prose(200) not in [m.text for m in model.requests[-2]]
    assert model.requests[-1][-1].text == prose(200) and len(runs) == 1


async def test_a_call_that_was_cut_off_does_not_run():
    cut = calls(("fetch", {"n": 1}), "fetch", stop_reason=StopReason.MAX_TOKENS)
    snapshot = await build_agent(ScriptedModel([cut, "."]), tools=[fetch]).execute(ask("Go."))
    whole, refused = results(snapshot)
    assert whole.text.startswith("page-1") and refused.is_error and "cut off" in refused.text


async def test_a_paused_reply_is_sent_back_to_be_continued():
    paused = Assistant("Searching.", stop_reason=StopReason.PAUSE)
    model = ScriptedModel([paused, "Found."])
    assert (await build_agent(model).execute(ask("Go."))).state.outputs["agent"] == "Found."
    assert model.requests[1][-1] == paused


async def test_max_iterations_ends_with_a_resumable_thread(db):
    model = ScriptedModel([*fetches(3), "Done."])
    agent = build_agent(model, tools=[fetch], max_iterations=2, checkpointer=db.checkpointer)
    with pytest.raises(MaxIterationsError, match="in 2 calls"):
        await agent.execute(ask("Go."), thread="t")
    snapshot = await agent.resume("t")
    assert snapshot.done and len(results(snapshot)) == 3


async def test_recall_is_always_offered_and_pages_through_a_clipped_result():
    def follow_the_mark(window):
        return calls(
            ("recall", {"query": re.search(r"recall (m\d+)", window[-1].text)[1], "page": 2})
        )

    huge = calls(("fetch", {"words": 20_000}))
    model = ScriptedModel([huge, follow_the_mark, calls(("recall", {"query": "secret-0"})), "."])
    await build_agent(model, tools=[fetch], memory=Memory(2000)).execute(ask("Go."))
    assert {tuple(t.name for t in tools) for tools in model.tools} == {("fetch", "recall")}
    page, match = model.requests[2][-1].text, model.requests[3][-1].text
    assert "[Page 2 of" in page and "clipped" not in page and "secret-0" in match


@pytest.mark.parametrize("scope", ["compact", "ledger", "scoped"])
async def test_an_overflow_is_retried_with_a_smaller_window(scope):
    overflow = ContextOverflowError("too long")
    model = ScriptedModel([*fetches(12), overflow, "Done."])
    await build_agent(model, tools=[fetch], context_scope=scope).execute(ask("Go."))
    assert size(model.requests[-1]) < 0.6 * size(model.requests[-2])
    assert_paired(model.requests[-1])
    model = ScriptedModel([*fetches(12), *[overflow] * 20])
    with pytest.raises(ContextOverflowError):
        await build_agent(model, tools=[fetch], context_scope=scope).execute(ask("Go."))


@pytest.mark.parametrize("scope", ["compact", "ledger", "scoped", "full"])
async def test_a_request_that_cannot_fit_is_refused_before_it_is_saved(db, scope):
    options = {"memory": Memory(1000), "context_scope": scope, "checkpointer": db.checkpointer}
    agent = build_agent(ScriptedModel(["One.", "Two."]), **options)
    await agent.execute(ask("Hi."), thread="t")
    with pytest.raises(BudgetError):
        await agent.execute(ask(prose(5000)), thread="t")
    log = (await agent.execute(ask("Short."), thread="t")).state.conversation.messages
    assert text_of(log) == "Hi.\nOne.\nShort.\nTwo."


async def test_a_tool_can_save_an_update_to_a_state_of_the_users_own():
    @frozen
    class State(AgentState):
        notes: int = 0

    @tool
    async def note():
        def apply(s):
            return evolve(s, notes=s.notes + 1, conversation=s.conversation.remember(seat="4A"))

        await runtime().save(Update(apply))

    model = ScriptedModel([calls("note"), "."])
    builder = Builder(State).add_node("a", agent_node(model, tools=[note]))
    state = (await builder.add_sequence(START, "a", END).build().execute(ask("Go."))).state
    assert state.notes == 1 and state.conversation.facts == {"seat": "4A"}
    assert "seat: 4A" in text_of(model.requests[1])


async def test_model_tool_and_compaction_events_reach_the_stream():
    model = ScriptedModel([calls(("fetch", {"words": 5000})), "Done."])
    agent = build_agent(model, tools=[fetch], memory=Memory(1000))
    async with agent.stream(ask("Go.")) as events:
        kinds = [type(event) async for event in events][1:-1]
    assert kinds == [
        *(ModelStarted, ModelFinished, ToolStarted, ToolFinished),
        *(Compacted, ModelStarted, TextDelta, ModelFinished),
    ]


async def test_spans_follow_the_conventions_and_hold_no_content():
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    model = ScriptedModel([calls(("fetch", {"words": 5000})), RuntimeError("parcel")])
    tracing.enable_tracing(provider)
    try:
        with pytest.raises(Exception, match="parcel"):
            await build_agent(model, tools=[fetch], memory=Memory(1000)).execute(ask("My parcel."))
    finally:
        tracing.disable_tracing()
    spans = {span.name: span for span in exporter.get_finished_spans()}
    names = {
        "node agent",
        "invoke_agent agent",
        "chat ScriptedModel",
        "execute_tool fetch",
        "compact",
    }
    assert spans.keys() == names
    assert spans["execute_tool fetch"].attributes["gen_ai.tool.call.id"] == "c0"
    assert spans["chat ScriptedModel"].attributes["error.type"] == "RuntimeError"
    assert spans["compact"].parent.span_id == spans["invoke_agent agent"].context.span_id
    assert not any("parcel" in span.to_json() for span in spans.values())


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [print]},
        {"tools": [fetch, fetch]},
        {"context_scope": "all"},
        {"inherit_context_from": "gather"},
        {"max_iterations": 0},
    ],
)
def test_bad_options_raise(options):
    with pytest.raises(ConfigError):
        agent_node(ScriptedModel([]), **options)
