"""The tool loop against a model that answers at once, beside LangChain and Pydantic AI."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

import anyio
import pydantic_ai
from langchain.agents import create_agent
from langchain_core import messages as lc
from pydantic_ai.models.function import FunctionModel

from benchmarks.harness import Row, cpu, race
from loom.agent import agent_tool, ask, build_agent
from loom.memory import Memory
from loom.message import Assistant, ToolCall
from loom.testing import ScriptedModel
from loom.tool import tool
from tests.integrations.hosts import ChatModel

TASK = "Look everyone up."


async def get_tenure(name: str) -> int:
    """Years that an employee has worked here."""
    return len(name)


def plain_get_tenure(name: str) -> int:
    """Years that an employee has worked here."""
    return len(name)


class Instant:
    def __init__(self, calls: int) -> None:
        self.calls, self.turns = calls, count()

    async def invoke(self, messages, *, tools=()) -> Assistant:
        if (n := next(self.turns) % (self.calls + 1)) == self.calls:
            return Assistant("Done.")
        return Assistant([ToolCall(f"c{n}", "get_tenure", {"name": f"employee {n}"})])


def loom(calls: int, **options):
    tools = [tool(get_tenure, cache=True)]
    agent = build_agent(
        Instant(calls), tools=tools, memory=Memory(8000), max_iterations=9999, **options
    )

    async def run() -> list[str]:
        log = (await agent.execute(ask(TASK))).state.conversation.messages
        return [message.text for message in log if message.role == "tool"]

    return run


def langchain(calls: int):
    def answer(messages: list) -> lc.AIMessage:
        if (n := len(messages) // 2) == calls:
            return lc.AIMessage("Done.")
        call = {"id": f"c{n}", "name": "plain_get_tenure", "args": {"name": f"employee {n}"}}
        return lc.AIMessage("", tool_calls=[call])

    agent = create_agent(ChatModel(answer=answer), [plain_get_tenure])

    # Its synchronous entry point is its faster one.
    async def run() -> list[str]:
        state = agent.invoke({"messages": [TASK]}, {"recursion_limit": 9999})
        return [message.text for message in state["messages"] if message.type == "tool"]

    return run


def pydantic(calls: int):
    async def answer(messages: list, _: object) -> pydantic_ai.ModelResponse:
        n = len(messages) // 2
        call = pydantic_ai.ToolCallPart("get_tenure", {"name": f"employee {n}"}, f"c{n}")
        part = pydantic_ai.TextPart("Done.") if n == calls else call
        # Without a usage, the test model would estimate one from the whole history.
        return pydantic_ai.ModelResponse([part], usage=pydantic_ai.RequestUsage(input_tokens=1))

    agent = pydantic_ai.Agent(FunctionModel(answer), tools=[get_tenure])

    async def run() -> list[str]:
        done = await agent.run(TASK, usage_limits=pydantic_ai.UsageLimits(request_limit=None))
        parts = [part for message in done.all_messages() for part in message.parts]
        return [str(part.content) for part in parts if part.part_kind == "tool-return"]

    return run


@dataclass
class Employee:
    name: str
    years: int


@dataclass
class Staff:
    employees: list[Employee]


class Repeating:
    def __init__(self, reply: Assistant) -> None:
        self.reply = reply

    async def invoke(self, messages, *, tools=()) -> Assistant:
        return self.reply


async def typed_answer(size: int) -> Row:
    args = {"employees": [{"name": f"employee {n}", "years": n % 40} for n in range(size)]}

    async def answer(messages: list, info) -> pydantic_ai.ModelResponse:
        call = pydantic_ai.ToolCallPart(info.output_tools[0].name, args, "c")
        return pydantic_ai.ModelResponse([call], usage=pydantic_ai.RequestUsage(input_tokens=1))

    model = Repeating(Assistant([ToolCall("c", "final_answer", args)]))
    ours = build_agent(model, output_type=Staff, memory=Memory(100_000))
    theirs = pydantic_ai.Agent(FunctionModel(answer), output_type=Staff)

    async def with_loom() -> None:
        assert len((await ours.execute(ask(TASK))).state.output(Staff).employees) == size

    async def with_pydantic() -> None:
        assert len((await theirs.run(TASK)).output.employees) == size

    sides = {"Loom": with_loom, "Pydantic AI": with_pydantic}
    return await race(f"A run with a typed answer of {size:,} records", sides)


async def sub_agent(calls: int) -> Row:
    helper = agent_tool(
        Instant(calls), name="helper", description="Looks up.", tools=[tool(get_tenure, cache=True)]
    )

    async def run() -> None:
        model = ScriptedModel([Assistant([ToolCall("h", "helper", {"request": TASK})]), "Done."])
        await build_agent(model, tools=[helper]).execute(ask(TASK))
        assert model.requests[-1][-1].text == "Done."

    return Row(f"A run that hands {calls} calls to a sub-agent", await cpu(run, 3))


async def measure() -> list[Row]:
    loops = {"Loom": loom(90), "LangChain": langchain(90), "Pydantic AI": pydantic(90)}
    expected = [str(len(f"employee {n}")) for n in range(90)]
    for name, run in loops.items():
        assert await run() == expected, name
    return [
        await race("A call, in a tool loop of 90", loops, rounds=5, per=90, at_least=8),
        Row("A call, in a loop of 2,000, which compacts", await cpu(loom(2000), 2) / 2000),
        *[
            Row(
                f'A call, in a loop of {calls} in the `"ledger"` scope',
                await cpu(loom(calls, context_scope="ledger")) / calls,
            )
            for calls in (30, 300)
        ],
        *[await typed_answer(size) for size in (3, 1000)],
        *[await sub_agent(calls) for calls in (2, 90)],
    ]


def rows() -> Iterable[Row]:
    return anyio.run(measure)
