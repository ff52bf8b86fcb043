"""One program that makes many calls, beside the same calls as rounds of a model that is instant."""

from collections.abc import Iterable
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
from pydantic_monty import AsyncMonty

from benchmarks.harness import Row, best_async
from loom.agent import ask, build_agent, code_action
from loom.message import Assistant, ToolCall, ToolResult
from loom.storage import SQLite
from loom.tool import tool

IN_TURN = "sum([await get_tenure(str(n)) for n in range({})])"
TOGETHER = "import asyncio\nsum(await asyncio.gather(*[get_tenure(str(n)) for n in range({})]))"


async def get_tenure(name: str) -> int:
    """Years that an employee has worked here."""
    return len(name)


TOOLS = [tool(get_tenure, read_only=True)]


class Programmer:
    def __init__(self, code: str) -> None:
        self.code = code

    async def invoke(self, messages, *, tools=()) -> Assistant:
        if isinstance(messages[-1], ToolResult):
            assert not messages[-1].is_error, messages[-1].text
            return Assistant("Done.")
        return Assistant([ToolCall("c1", "run_code", {"code": self.code})])


class Caller:
    def __init__(self, calls: int) -> None:
        self.calls, self.turns = calls, count()

    async def invoke(self, messages, *, tools=()) -> Assistant:
        if (n := next(self.turns) % (self.calls + 1)) == self.calls:
            return Assistant("Done.")
        return Assistant([ToolCall(f"c{n}", "get_tenure", {"name": str(n)})])


async def timed(model, tools, checkpointer=None) -> float:
    agent = build_agent(model, tools=tools, max_iterations=9999, checkpointer=checkpointer)
    return await best_async(lambda: agent.execute(ask("Look everyone up.")), repeats=3)


async def monty_alone(code: str) -> float:
    """The same program and type check, with no validation, events or saved progress."""

    async def run() -> None:
        stubs = "async def get_tenure(name: str) -> int: ..."
        async with (
            AsyncMonty() as pool,
            pool.checkout(
                type_check=True, type_check_stubs=stubs, limits={"max_suspensions": 9999}
            ) as session,
        ):
            await session.feed_run(code, external_lookup={"get_tenure": get_tenure})

    return await best_async(run, repeats=3)


async def measure() -> list[Row]:
    rows, run_code = [], [code_action(TOOLS)]
    programs = {
        "A program of one call": IN_TURN.format(1),
        "1,000 calls, one after another": IN_TURN.format(1000),
        "1,000 calls in one `gather`": TOGETHER.format(1000),
    }
    for work, code in programs.items():
        peers = {"Monty alone": await monty_alone(code)}
        rows.append(Row(work, await timed(Programmer(code), run_code), peers=peers))
    with TemporaryDirectory() as folder:
        async with SQLite(Path(folder, "threads.db")) as db:
            seconds = await timed(Programmer(IN_TURN.format(300)), run_code, db.checkpointer)
            peers = {"Loom's tool loop": await timed(Caller(300), TOOLS, db.checkpointer)}
            rows.append(Row("300 calls, each saved to SQLite", seconds, peers=peers))
    return rows


def rows() -> Iterable[Row]:
    return anyio.run(measure)
