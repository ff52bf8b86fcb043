import json
import os
import sys
import time
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

import anyio
import attrs
import pydantic
import pytest

from loom.agent import agent_tool, approve, ask, build_agent, code_action, deny
from loom.errors import ConfigError, MissingExtraError
from loom.memory import Conversation, InnerCall, Memory, recall_page
from loom.message import Assistant, ToolCall, ToolResult, User
from loom.storage import SQLite
from loom.stream import ToolFinished
from loom.testing import ScriptedModel
from loom.tool import StdioServer, Tool, ToolContext, ToolError, mcp_tools, tool


def writes(code):
    return ScriptedModel([Assistant([ToolCall("c1", "run_code", {"code": code})]), "Done."])


def result_of(snapshot):
    return next(m for m in snapshot.state.conversation.messages if isinstance(m, ToolResult))


async def run(code, *tools, **limits):
    agent = build_agent(writes(code), tools=[code_action(tools, **limits)])
    return result_of(await agent.execute(ask("Go.")))


@pytest.fixture
async def saved(tmp_path):
    """Builds agents that share one database, as the processes of a service do."""
    async with SQLite(tmp_path / "threads.db") as db:
        yield lambda model, *tools: build_agent(
            model, tools=[code_action(tools)], checkpointer=db.checkpointer
        )


class Bank:
    def __init__(self, **options):
        self.paid, self.reads = [], 0

        @tool(**options)
        async def pay(to: str, cents: int) -> dict[str, int]:
            if to == "nobody":
                raise ToolError("There is no such account.")
            self.paid.append((to, cents))
            return {"receipt": 7000 + len(self.paid), "cents": cents}

        @tool(read_only=True)
        async def owed(to: str) -> int:
            self.reads += 1
            return 100 * len(to)

        self.tools = pay, owed


@dataclass
class Line:
    sku: str
    parts: "list[Line]"


@attrs.frozen
class Order:
    placed: date
    status: Literal["open", "sent"]
    lines: list[Line]


class Customer(pydantic.BaseModel):
    name: str

    @pydantic.computed_field
    @property
    def initial(self) -> str:
        return self.name[0]


class Address(TypedDict):
    city: str
    previous: NotRequired["Address"]


async def test_programs_get_structured_values_of_the_declared_types():
    def order() -> Order:
        return Order(date(2025, 1, 2), "open", [Line("A", [Line("B", [])])])

    def customer() -> Customer | None:
        return Customer(name="Ada")

    def address() -> Address:
        return {"city": "York"}

    tools = [tool(order), tool(customer), tool(address)]
    described = code_action(tools).description
    for declaration in (
        "order() -> Order",
        "-> Customer | None",
        "previous: NotRequired[Address]",
        "parts: list[Line]",
    ):
        assert declaration in described
    code = """o, c = await order(), await customer()
[o["placed"], o["lines"][0]["parts"][0]["sku"], c and c["initial"], (await address())["city"]]"""
    assert json.loads((await run(code, *tools)).text) == ["2025-01-02", "B", "A", "York"]


@pytest.mark.parametrize("value", ["12", 12, "null", None, '{"a":1}', {"a": 1}, "", 1.5, True, []])
async def test_a_value_arrives_as_it_was_returned_also_from_the_cache(value):
    calls = []
    get = tool(lambda: calls.append(1) or value, name="get", cache=True)
    assert json.loads((await run("[await get(), await get()]", get)).text) == [value, value]
    assert len(calls) == 1


async def test_names_that_are_not_python_get_distinct_ones():
    def echo(name):
        async def handle(call, context):
            return [name, call.args]

        inner = {"title": "Exception", "properties": {"x-y": {"type": "integer"}}}
        properties = {"page-size": inner, "from": {"type": "string"}}
        schema = {"type": "object", "properties": properties, "required": ["from"]}
        return Tool(name, 'Ends """ with \\ \ud800 "', schema, handler=handle)

    names = ["get-x", "get_x", "import", "list", "2fa", "sum"]
    code = """[await get_x_("a", page_size={"x-y": 1}), await get_x(from_="b"), await import_("c"),
await list_("d"), await x2fa("e"), await sum("f")] if Exception("e").args else 0"""
    answers = json.loads((await run(code, *map(echo, names))).text)
    assert [name for name, _ in answers] == names
    assert answers[0][1] == {"from": "a", "page-size": {"x-y": 1}}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_mcp_tools_are_typed_and_structured(anyio_backend):
    server = StdioServer(sys.executable, [Path(__file__).parents[2] / "examples/company_server.py"])
    async with mcp_tools(server) as tools:
        assert "async def list_teams() -> list[str]:" in code_action(tools).description
        code = "t = (await list_teams())[0]\n[t, await get_tenure((await list_members(t))[0])]"
        assert json.loads((await run(code, *tools)).text) == ["billing", 11]


async def test_a_type_error_names_its_line_and_nothing_runs():
    bank = Bank()
    result = await run('await pay("ada", 1)\nawait pay("bo", "much")', *bank.tools)
    assert result.is_error and "line 2" in result.text and "`int`" in result.text
    assert bank.paid == []


@pytest.mark.parametrize(
    "failing", ["1 // (await owed(''))", "await asyncio.gather(pay('nobody', 1), owed('x'))"]
)
async def test_a_failure_names_its_line_and_the_changes_before_it(failing):
    code = f"import asyncio\nawait pay('ada', 5)\n[await owed('a') for _ in range(60)]\n{failing}"
    result = await run(code, *Bank().tools)
    assert result.is_error and "line 4" in result.text
    assert '"ada"' in result.text and "7001" in result.text and "- owed" not in result.text


async def test_a_failed_change_is_reported_though_the_program_hides_it():
    code = "try:\n    await pay('nobody', 1)\nexcept RuntimeError:\n    pass\n'All paid.'"
    result = await run(code, *Bank().tools)
    assert not result.is_error and "no such account" in result.text


async def test_a_call_that_is_never_awaited_is_never_made():
    bank = Bank()
    assert (await run("later = pay('ada', 1)\nawait owed('bo')", *bank.tools)).text == "200"
    assert bank.paid == []


@pytest.mark.parametrize(
    ("code", "limits", "said"),
    [
        ("while True: pass", {"max_seconds": 0.1}, "time limit"),
        ("[0] * 10**9", {}, "MemoryError"),
        ("while True: await owed('a')", {"max_calls": 3}, "limit of 3 calls"),
        ("a: list = [1]\nfor _ in range(40): a = [a, a]\na", {}, "characters long"),
        ("import asyncio\nawait asyncio.gather(*map(owed, 'a' * 9999))", {}, "limit of 1000 calls"),
        ("import socket", {}, "line 1"),
        ("import os\nos.environ['PATH']", {}, "line 2"),
        (f"open({__file__!r}).read()", {}, "PermissionError"),
        ("def (", {}, "line 1"),
        ("await owed(eval('float(\"nan\")'))", {}, "Not JSON"),
        ("await owed(*eval('[1, 2]'))", {}, "too many arguments"),
        (" ", {}, "one argument, code"),
    ],
)
async def test_what_a_program_may_not_do_is_an_error_result(code, limits, said):
    result = await run(code, *Bank().tools, **limits)
    assert result.is_error and said in result.text


async def test_output_is_cut_off_with_a_mark():
    result = await run("print('a' * 10**6)\n'b' * 10**6", max_output=50)
    assert result.text.count("Cut off") == 2 and "b" * 50 in result.text and len(result.text) < 300


async def test_the_time_that_tools_take_does_not_count():
    slow = tool(lambda: time.sleep(0.4) or "late", name="slow")
    assert (await run("await slow()", slow, max_seconds=0.2)).text == "late"


async def test_reads_run_together_and_changes_alone():
    running, seen = [], []

    async def step(n: int) -> None:
        running.append(n)
        await anyio.sleep(0.02)
        seen.append(sorted(running))
        running.remove(n)

    tools = tool(step, name="read", read_only=True), tool(step, name="write")
    await run("import asyncio\nawait asyncio.gather(read(1), read(2), write(3), write(4))", *tools)
    assert seen[0] == [1, 2] and seen[2:] == [[3], [4]]


async def test_inner_calls_get_deps_and_emit_events():
    def whose(context: ToolContext) -> str:
        return context.deps(str)

    agent = build_agent(writes("await whose()"), tools=[code_action([tool(whose)])])
    async with agent.stream(ask("Go."), deps="mine") as stream:
        finished = [event.tool async for event in stream if isinstance(event, ToolFinished)]
    assert finished == ["whose", "run_code"]
    agent = build_agent(writes("await whose()"), tools=[code_action([tool(whose)])])
    assert result_of(await agent.execute(ask("Go."), deps="mine")).text == "mine"


async def test_a_retry_loop_cannot_repeat_a_change_that_timed_out():
    starts = []

    @tool(timeout=0.02)
    async def send() -> None:
        starts.append(1)
        await anyio.sleep(10)

    code = "for _ in range(3):\n  try:\n    await send()\n  except BaseException:\n    pass"
    result = await run(code, send)
    assert starts == [1] and result.is_error and "unknown" in result.text


async def test_a_pause_replays_the_clock_randomness_and_reads(saved):
    bank = Bank(approval=True)
    code = """import asyncio, random, time
async def settle(to):
    return await pay(to + str(time.time()), await owed(to) + random.randrange(10**9))
len(await asyncio.gather(settle("ada"), settle("bo")))"""
    snapshot = await saved(writes(code), *bank.tools).execute(ask("Go."), thread="t")
    asked = []
    while snapshot.interrupts:
        asked.append(tuple(snapshot.interrupts[0].value["args"].values()))
        agent = saved(ScriptedModel(["Done."]), *bank.tools)
        snapshot = await agent.resume("t", approve(snapshot.interrupts[0]))
    assert result_of(snapshot).text == "2" and bank.paid == asked and bank.reads == 2


async def test_edited_arguments_run_and_the_model_is_told(saved):
    bank = Bank(approval=True)
    agent = saved(writes("[(await pay(to, 9))['cents'] for to in 'ab']"), *bank.tools)
    [pause] = (await agent.execute(ask("Go."), thread="t")).interrupts
    [pause] = (await agent.resume("t", approve(pause, args={"to": "a", "cents": 2}))).interrupts
    result = result_of(await agent.resume("t", approve(pause)))
    assert bank.paid == [("a", 2), ("b", 9)]
    assert result.text.startswith("[2,9]") and "reviewer" in result.text


async def test_a_denial_raises_in_the_program(saved):
    bank = Bank(approval=True)
    agent = saved(writes("await pay('a', 1)\nawait pay('b', 1)"), *bank.tools)
    [pause] = (await agent.execute(ask("Go."), thread="t")).interrupts
    result = result_of(await agent.resume("t", deny(pause, "Too soon.")))
    assert result.is_error and "Too soon." in result.text and bank.paid == []


@pytest.mark.parametrize("renamed", ["a-b", None])
async def test_a_replay_that_asks_for_other_calls_stops(saved, renamed):
    bank = Bank(approval=True)
    before = tool(lambda: 1, name="a_b")
    after = [tool(lambda: 1, name=renamed)] if renamed else []
    agent = saved(writes("await pay('a', await a_b())"), before, *bank.tools)
    [pause] = (await agent.execute(ask("Go."), thread="t")).interrupts
    agent = saved(ScriptedModel(["Done."]), *after, *bank.tools)
    result = result_of(await agent.resume("t", approve(pause)))
    assert result.is_error and bank.paid == [] and "- a_b" in result.text


async def test_a_program_that_the_user_leaves_still_tells_of_its_changes(saved):
    bank, confirm = Bank(), tool(lambda: None, name="confirm", approval=True)
    code = "await pay('ada', 5)\n[await owed('zed') for _ in range(60)]\nawait confirm()"
    agent = saved(writes(code), confirm, *bank.tools)
    await agent.execute(ask("Go."), thread="t")
    snapshot = await agent.execute(ask("Never mind."), thread="t", restart=True)
    assert "7001" in result_of(snapshot).text
    assert "= 300" in recall_page(snapshot.state.conversation, "zed")


async def test_a_sub_agent_can_pause_inside_a_program(saved):
    bank = Bank(approval=True)
    model = ScriptedModel([Assistant([ToolCall("s", "pay", {"to": "a", "cents": 1})]), "Paid."])
    clerk = agent_tool(model, name="clerk", description="Pays.", tools=bank.tools)
    agent = saved(writes("await clerk('Pay a.')"), clerk)
    [pause] = (await agent.execute(ask("Go."), thread="t")).interrupts
    assert result_of(await agent.resume("t", approve(pause))).text == "Paid."
    assert bank.paid == [("a", 1)]


async def test_inner_results_are_recalled_digested_and_redacted_but_never_shown():
    card = tool(lambda n: f"Card ZX-{4400 + n} is valid.", name="card", read_only=True)
    code = "[await card(n) for n in range(40)]\nawait pay('ada', 5)\n'ok'"
    run_code = code_action([card, *Bank().tools])
    agent = build_agent(writes(code), tools=[run_code])
    conversation = (await agent.execute(ask("Go."))).state.conversation
    assert "ZX-" not in "".join(message.text for message in conversation.window)

    for n in range(30):
        conversation = conversation.append(User(f"And {n}?"), Assistant("Nothing new. " * 40))
    conversation = await Memory(budget=2500).fit(conversation, tools=[run_code])
    conversation = Conversation.from_json(conversation.to_json())
    shown = "".join(message.text for message in conversation.window)
    assert 'm2 pay(cents=5, to="ada") =' in shown and "7001" in shown and "ZX-" not in shown
    assert "card(n=37) = Card ZX-4437 is valid." in recall_page(conversation, "card ZX-4437")
    assert "ZX-4400" in recall_page(conversation, "m2")

    redacted = conversation.redact("ZX-4437")
    assert "ZX-4437" not in redacted.to_json() + recall_page(redacted, "card ZX-4437")
    assert len(InnerCall.all_in(redacted.messages[2])) == 41


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
async def test_a_cancel_leaves_no_process_and_no_busy_thread():
    def children():
        threads = Path(f"/proc/{os.getpid()}/task").iterdir()
        return {pid for thread in threads for pid in (thread / "children").read_text().split()}

    before = children()
    with anyio.move_on_after(0.5) as scope:
        await run("while True: pass", max_seconds=1000)
    assert scope.cancelled_caught and children() <= before
    frames = sys._current_frames().values()
    assert not any("_sandbox" in frame.f_code.co_filename for frame in frames)


def test_bad_options_and_a_missing_extra_are_explained(monkeypatch):
    pay, _ = Bank().tools
    for tools, limits in [([len], {}), ([pay, pay], {}), ([], {"max_seconds": None})]:
        with pytest.raises(ConfigError):
            code_action(tools, **limits)
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    with pytest.raises(MissingExtraError, match="`code` extra"):
        code_action([pay])
