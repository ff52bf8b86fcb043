"""The example's app with a model and a payment that a test can hold up, through files."""

import os
from pathlib import Path

import anyio
from simulated_support import SimulatedSupport
from support_service import create_app

from loom.llm import Fallback, ModelError
from loom.message import Assistant, Text, ToolCall, Usage
from loom.stream import TextDelta, emit, wants_text

FOLDER = Path(os.environ["STAGE"])


def record(name, line):
    with (FOLDER / name).open("a") as file:
        file.write(f"{line}\n")


async def wait_while_held(name):
    record(f"{name}.reached", os.getpid())
    while (FOLDER / f"{name}.held").exists():  # noqa: ASYNC110 (another process removes it)
        await anyio.sleep(0.01)


async def pay(tenant, order, cents):
    await wait_while_held(order)
    record(f"{order}.paid", f"{tenant} {cents}")


class Staged:
    """The example's simulated model, with a few more rules for requests that go wrong."""

    name, provider = SimulatedSupport().name, SimulatedSupport().provider

    def __init__(self, fails_on):
        self.fails_on = fails_on

    async def invoke(self, messages, *, tools=()):
        text = messages[-1].text
        if text in self.fails_on:
            await emit(TextDelta("Half a "))
            raise ModelError("The provider's private words.")
        if not wants_text():  # Only the summarizer is muted.
            record("summaries", "one")
            await emit(TextDelta("Internal summary."))
            return Assistant("Internal summary.", usage=Usage(1, 1), model=self.name)
        if text == "Stumble.":
            await emit(TextDelta("Let me look. "))
            return Assistant([Text("Let me look. "), ToolCall("c1", "find_facts", {})])
        if text.startswith("Hold "):
            await emit(TextDelta("One moment. "))
            await wait_while_held(text.split()[1])
        reply = await SimulatedSupport().invoke(messages, tools=tools)
        if "costly" in text and any(tool.name == "refund" for tool in tools):
            return Assistant(reply.content, usage=Usage(10_000_000, 1), model=self.name)
        return reply


def staged_app():
    primary, secondary = Staged({"Fail.", "No saved fact matches."}), Staged({"Fail."})
    app = create_app(Fallback(primary, secondary), pay)
    app.get("/worker")(lambda: os.getpid())

    async def recording_ends(scope, receive, send):
        await app(scope, receive, send)
        if scope.get("path", "").endswith("/review"):
            record(f"{scope['path'].split('/')[2]}.reviewed", "once")

    return recording_ends
