"""A support bot: a thread per case, a refund that needs approval, facts, and a retention job.

python examples/support_bot.py                  # a whole case, in a temporary folder
python examples/support_bot.py say c7/1 "Refund order 4471, please."   # or step by step, in .
python examples/support_bot.py approve c7/1     # or: deny, resume
python examples/support_bot.py retention
"""

import argparse
import re
import tempfile
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import anyio
from attrs import frozen
from models import choose_model

from loom import LoomError
from loom.agent import AgentState, approve, ask, build_agent, deny, fact_tools
from loom.graph import Graph, Snapshot
from loom.llm import Model
from loom.memory import Memory
from loom.message import Assistant, Message, ToolCall, ToolResult
from loom.storage import SQLite
from loom.tool import ToolContext, tool


def clerk(window: Sequence[Message]) -> Assistant:
    last = window[-1]
    if isinstance(last, ToolResult):
        return Assistant(f"I could not confirm that. {last.text}" if last.is_error else last.text)
    if order := re.search(r"order (\d+)", last.text):
        return Assistant([ToolCall("c1", "refund", {"order": order[1]})])
    if router := re.search(r"My router is (.+)\.", last.text):
        return Assistant([ToolCall("c1", "save_fact", {"name": "router", "value": router[1]})])
    return Assistant([ToolCall("c1", "find_facts", {})])


@frozen
class Customer:
    """Who is asking. A real service takes this from the signed-in session."""

    id: str


def customer(context: ToolContext) -> tuple[str, str]:
    """The namespace of the facts that all of a customer's cases share."""
    return "customers", context.deps(Customer).id


def make_bot(model: Model, db: SQLite, folder: Path) -> Graph[AgentState]:
    @tool(approval=True)
    def refund(order: str) -> str:
        """Pay an order's price back to the customer."""
        with (folder / "refunds.txt").open("a", encoding="utf-8") as payments:
            payments.write(f"{order}\n")
        return f"Order {order} is refunded."

    return build_agent(
        model,
        tools=[refund, *fact_tools(db.store, customer)],
        instructions="You support an internet provider's customers. Save facts about their kit.",
        memory=Memory(budget=4000),
        checkpointer=db.checkpointer,
    )


async def act(bot: Graph[AgentState], action: str, case: str, text: str) -> Snapshot[AgentState]:
    deps = Customer(case.partition("/")[0])
    if action == "say":
        return await bot.execute(ask(text), thread=case, deps=deps)
    waiting = await bot.load(case)
    if action == "resume" or waiting is None or not waiting.interrupts:
        return await bot.resume(case, deps=deps)
    pause = waiting.interrupts[0]
    answer = approve(pause) if action == "approve" else deny(pause, text)
    return await bot.resume(case, answer, at=waiting.location, deps=deps)


async def main(folder: Path, steps: Sequence[tuple[str, str, str]]) -> None:
    async with SQLite(folder / "support.db") as db:
        bot = make_bot(choose_model(clerk), db, folder)
        for action, case, text in steps:
            print(f"> {action} {case} {text}".rstrip())
            if action == "retention":
                deleted = await db.checkpointer.prune(older_than=timedelta(days=90))
                print(f"Deleted {deleted} closed cases older than 90 days.")
                print(f"Spared {deleted.spared} that are as old, but unfinished.")
                continue
            snapshot = await act(bot, action, case, text)
            match [pause.value for pause in snapshot.interrupts]:
                case [{"tool": name, "args": args}]:
                    print(f"Waiting for approval: {name} {args}")
                case _:
                    print(snapshot.state.outputs["agent"])


WHOLE_CASE = [
    ("say", "c7/1", "My router is the dual-band RX-5400."),
    ("say", "c7/1", "Refund order 4471, please."),
    ("approve", "c7/1", ""),
    ("say", "c7/2", "What do you know about my equipment?"),
    ("retention", "", ""),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="A support bot that keeps its files in this folder."
    )
    parser.add_argument(
        "action", nargs="?", choices=["say", "approve", "deny", "resume", "retention"]
    )
    parser.add_argument("case", nargs="?", default="c7/1", help="customer/case")
    parser.add_argument("text", nargs="?", default="", help="a message, or the reason to deny")
    options = parser.parse_args()
    try:
        if options.action:
            anyio.run(main, Path(), [(options.action, options.case, options.text)])
        else:
            with tempfile.TemporaryDirectory() as scratch:
                anyio.run(main, Path(scratch), WHOLE_CASE)
    except LoomError as error:
        raise SystemExit(str(error)) from None
