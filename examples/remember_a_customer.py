"""Remembers a customer's router in one thread, and finds it from a paraphrase in the next.

The embedder runs on this machine and needs no key. It needs the `local` extra, and the first run
downloads 90 MB.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
from models import choose_model

from loom.agent import ask, build_agent, fact_tools
from loom.llm import connect_embedder
from loom.memory import Memory
from loom.message import Assistant, Message, ToolCall, ToolResult
from loom.storage import SQLite
from loom.tool import ToolContext

KNOWN_ALREADY = {
    "billing": "pays by direct debit on the first of the month",
    "contact": "prefers a text message to a call",
    "visits": "keeps a large dog, so engineers should ring ahead",
}
TURNS = [
    ("c7/monday", "Please note that my flat has a dual-band router."),
    ("c7/friday", "What wifi equipment do I own?"),
    ("c8/friday", "What wifi equipment do I own?"),
]


def clerk(window: Sequence[Message]) -> Assistant:
    """It knows no synonyms: it searches for the customer's words, and reads out the best match."""
    last = window[-1]
    if isinstance(last, ToolResult):
        return Assistant(last.text.splitlines()[0])
    request = next(m.text for m in reversed(window) if re.match("Please note|What", m.text))
    if told := re.search(r"my flat (.+)\.", request):
        return Assistant([ToolCall("c1", "save_fact", {"name": "flat", "value": told[1]})])
    return Assistant([ToolCall("c1", "find_facts", {"query": request})])


def customer(context: ToolContext) -> tuple[str, str]:
    """Threads are named customer/case, so a customer's cases share their facts."""
    return "customers", str(context.thread).partition("/")[0]


async def main(folder: Path) -> None:
    embedder = connect_embedder("local:Xenova/all-MiniLM-L6-v2")
    async with SQLite(folder / "support.db", embedder=embedder) as db:
        for name, value in KNOWN_ALREADY.items():
            await db.store.put(("customers", "c7"), name, value)
        agent = build_agent(
            choose_model(clerk),
            tools=fact_tools(db.store, customer),
            instructions="You support an internet provider's customers. Save what they tell you.",
            memory=Memory(budget=4000, embedder=embedder),
            checkpointer=db.checkpointer,
        )
        for thread, text in TURNS:
            snapshot = await agent.execute(ask(text), thread=thread)
            print(f"{thread} > {text}\n{snapshot.state.conversation.messages[-1].text}")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        anyio.run(main, Path(temporary))
