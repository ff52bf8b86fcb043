"""The tool loop against a model that answers at once, beside LangChain and Pydantic AI."""

from collections.abc import Iterable
from itertools import count

import anyio
import pydantic_ai
from langchain.agents import create_agent
from langchain_core import messages as lc
from pydantic_ai.models.function import FunctionModel

from benchmarks.harness import Row, best_async
from loom.agent import ask, build_agent
from loom.memory import Memory
from loom.message import Assistant, ToolCall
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


async def measure() -> list[Row]:
    ours, peers = loom(90), {"LangChain": langchain(90), "Pydantic AI": pydantic(90)}
    expected, times = await ours(), {}
    for name, run in peers.items():
        assert await run() == expected and len(expected) == 90, name
        times[name] = await best_async(run, 3) / 90
    found = [Row("Tool loop, 90 calls: a call", await best_async(ours) / 90, "s", times, 10)]
    short, long = await best_async(loom(200)) / 200, await best_async(loom(2000), 3) / 2000
    found += [
        Row("The same, 200 calls", short),
        Row("The same, 2,000 calls", long, at_most=2 * short),
    ]
    for calls in (90, 900):
        seconds = await best_async(loom(calls, context_scope="ledger"), 1) / calls
        found.append(Row(f"The same in the ledger scope, {calls} calls", seconds))
    return found


def rows() -> Iterable[Row]:
    return anyio.run(measure)
