"""Turns for tests that watch one message age in a window."""

import json

from loom.memory import Conversation, Memory
from loom.message import Assistant, ToolCall, ToolResult, ToolSpec
from loom.message.clip import full_text

TOOLS = [ToolSpec("lookup", read_only=True), ToolSpec("act")]
PROSE = [
    f"Our {team} team reviews each request under the {kind} policy before anything else happens."
    for team in ["billing", "risk", "fraud", "support", "legal", "audit"]
    for kind in ["retail", "wholesale", "partner"]
]


def text_of(window):
    return "\n".join(map(full_text, window))


def call(tool, result, **args):
    return [Assistant([ToolCall("c", tool, args)]), ToolResult(result, "c")]


def lookups(count):
    note = "Stored in the main warehouse on the upper shelf. " * 5
    for n in range(count):
        record = {"sku": f"SK-{1000 + n}", "name": "Desk lamp", "stock": n, "note": note}
        yield call("lookup", json.dumps(record), sku=record["sku"])


async def after_each(turns, opening, budget, tools=TOOLS):
    """The conversation after each turn."""
    memory, fitted = Memory(budget), [Conversation(opening)]
    for turn in turns:
        fitted.append(await memory.fit(fitted[-1].append(*turn), tools=tools))
    return fitted[1:]
