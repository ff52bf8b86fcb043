import re

import pytest
from attrs import evolve

from loom.agent import AgentState, agent_node, approve, ask, build_agent
from loom.errors import ConfigError
from loom.graph import END, START, Builder, Update, runtime
from loom.memory import BudgetError, Conversation, Memory, Summarizer, SummarizerConfig
from loom.message import Assistant, System, Text, Thinking, User, to_anthropic
from loom.testing import ScriptedModel
from loom.tool import tool
from tests.agent.parts import calls
from tests.histories import assert_paired, prose, size, text_of

PIN = User("Metric only.", pinned=True)
PAST = Conversation([PIN, User("Earlier question."), Assistant("Earlier answer.")])
STATE = AgentState(PAST.remember(seat="4A").append(User("Go.")))


@tool(cache=True)
async def look(n: int, words: int = 0) -> str:
    return f"v{n} {prose(words)}" if words else f"v{n}"


@tool
async def change() -> str:
    return "ok"


def looks(count, words=0):
    return [calls(("look", {"n": n, "words": words})) for n in range(count)]


@pytest.mark.parametrize("scope", ["compact", "ledger", "scoped"])
async def test_each_scope_fits_and_holds_the_instructions_pins_facts_and_request(scope):
    model = ScriptedModel([*looks(40, words=150), "."])
    options = {"instructions": "Rules.", "memory": Memory(1500), "context_scope": scope}
    snapshot = await build_agent(model, tools=[look], **options).execute(STATE)
    for window in model.requests:
        assert_paired(window)
        assert size(window) < 1500 and window[0] == System("Rules.")
        assert PIN in window and User("Go.") in window and "seat: 4A" in text_of(window)
    assert len(snapshot.state.conversation.messages) == 4 + 81


async def test_the_ledger_scope_ends_on_the_latest_exchange_and_the_ledger():
    model = ScriptedModel([*looks(2), calls("change"), "."])
    await build_agent(model, tools=[look, change], context_scope="ledger").execute(STATE)
    note, *opening, request, call, result, ledger = model.requests[-1]
    assert "Earlier question." in note.text
    assert Assistant("Earlier answer.") in opening
    assert (opening[0], request, call.tool_calls[0].name, result.text) == (
        PIN,
        User("Go."),
        "change",
        "ok",
    )
    assert ledger.note == "ledger"
    assert ledger.text.splitlines()[1:] == [
        "m5 look(n=0, words=0) = v0 [may be outdated]",
        "m7 look(n=1, words=0) = v1 [may be outdated]",
        "m9 change() = ok",
    ]


async def test_the_full_scope_sends_the_whole_log_or_raises():
    model = ScriptedModel([*looks(40, words=150), "."])
    agent = build_agent(model, tools=[look], memory=Memory(1500), context_scope="full")
    with pytest.raises(BudgetError, match="whole log"):
        await agent.execute(STATE)
    assert [len(window) for window in model.requests] == list(
        range(5, 5 + 2 * len(model.requests), 2)
    )
    assert "seat: 4A" in text_of(model.requests[-1])


def two_steps(gatherer, writer, **options):
    return (
        Builder(AgentState)
        .add_node("gather", agent_node(gatherer, tools=[look], context_scope="ledger"))
        .add_node("write", agent_node(writer, tools=[look], **options))
        .add_sequence(START, "gather", "write", END)
        .build()
    )


async def test_a_scoped_node_sees_the_named_output_and_its_own_loop_only():
    writer = ScriptedModel([calls(("recall", {"query": "Earlier"})), "Written."])
    options = {"context_scope": "scoped", "inherit_context_from": "gather"}
    graph = two_steps(ScriptedModel([*looks(2), "Found it."]), writer, **options)
    assert (await graph.execute(STATE)).state.outputs == {
        "gather": "Found it.",
        "write": "Written.",
    }
    _, pin, request, inherited, _, recalled = writer.requests[1]
    assert (pin, request) == (PIN, User("Go."))
    assert isinstance(inherited, User) and inherited.text.endswith("Found it.")
    assert recalled.text.startswith("Nothing")


async def test_an_inherited_output_too_large_is_clipped_and_can_be_recalled():
    def follow_the_mark(window):
        return calls(("recall", {"query": re.search(r"recall (m\d+)", window[-1].text)[1]}))

    writer = ScriptedModel([follow_the_mark, "."])
    options = {"context_scope": "scoped", "inherit_context_from": "gather", "memory": Memory(2000)}
    await two_steps(ScriptedModel([f"START {prose(9000)}"]), writer, **options).execute(STATE)
    assert all(size(window) < 2000 for window in writer.requests)
    page = writer.requests[1][-1].text
    assert "START" in page and int(re.search(r"Page 1 of (\d+)", page)[1]) > 20


async def test_a_node_after_another_is_not_sent_a_window_that_ends_on_a_reply():
    writer = ScriptedModel(["."])
    await two_steps(ScriptedModel(["Found it."]), writer).execute(ask("Go."))
    assert writer.requests[0][-2].text == "Found it." and writer.requests[0][-1].note == "context"


async def test_inheriting_from_a_node_that_has_not_answered_names_it():
    options = {"context_scope": "scoped", "inherit_context_from": "gathr"}
    with pytest.raises(ConfigError, match=r"'gathr'.*gather"):
        await two_steps(ScriptedModel(["."]), ScriptedModel([]), **options).execute(ask("Go."))


@pytest.mark.parametrize("scope", ["compact", "ledger", "scoped"])
async def test_a_lifted_pin_frees_its_room_in_each_scope(scope):
    pin = User(prose(3000), pinned=True)
    state = AgentState(Conversation([pin, Assistant("ok"), User("Go.")]).unpin())
    agent = build_agent(ScriptedModel(["Done."]), memory=Memory(1500), context_scope=scope)
    assert (await agent.execute(state)).state.outputs == {"agent": "Done."}


@pytest.mark.parametrize("first", ["compact", "ledger", "scoped", "full"])
@pytest.mark.parametrize("second", ["compact", "ledger", "full"])
async def test_one_nodes_thinking_is_not_sent_under_anothers_instructions(first, second):
    model = ScriptedModel([Assistant([Thinking("hm", "sig"), Text("One.")]), "Two."])
    builder = Builder(AgentState).add_sequence(START, "a", "b", END)
    for name, scope in (("a", first), ("b", second)):
        builder.add_node(name, agent_node(model, instructions=name, context_scope=scope))
    await builder.build().execute(ask("Go."))
    assert "One." in text_of(model.requests[1])
    assert "signature" not in str(to_anthropic(model.requests[1]))


@pytest.mark.parametrize("approval", [False, True])
async def test_parallel_nodes_keep_their_compaction_between_turns(db, approval):
    @tool(approval=approval)
    async def pay(name: str) -> str:
        def remember(state):
            return evolve(state, conversation=state.conversation.remember(**{name: "paid"}))

        await runtime().save(Update(remember))
        return prose(40)

    summaries = ScriptedModel(["notes"] * 2000)
    config = SummarizerConfig(triggers=[lambda context: False])
    memory = Memory(2500, summarizer=Summarizer(summaries, config))
    builder = Builder(AgentState).with_checkpointer(db.checkpointer)
    for name in "ab":
        model = ScriptedModel([calls(("pay", {"name": name})), prose(40)] * 40)
        node = agent_node(model, tools=[pay], memory=memory, instructions=name * 9)
        builder.add_node(name, node).add_sequence(START, name, END)
    graph = builder.build()
    for turn in range(40):
        snapshot = await graph.execute(ask(f"turn-{turn}."), thread="t")
        while not snapshot.done:
            snapshot = await graph.resume("t", approve(snapshot.interrupts[0]))
    cuts = {snapshot.state.conversation.view.layout.cut for snapshot in await graph.history("t")}
    assert snapshot.state.conversation.facts == {"a": "paid", "b": "paid"}
    # Each branch pays for a compaction once. One that was lost would be paid for on every turn.
    assert 5 <= len(cuts) <= 12 and len(summaries.requests) <= 2 * len(cuts)
