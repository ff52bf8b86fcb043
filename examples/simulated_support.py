"""The support service's model: the one that LOOM_MODEL names, or else a simulated one."""

import os
import re
import uuid
from collections.abc import Sequence

import anyio
from attrs import evolve, frozen

from loom.codec import JsonObject
from loom.llm import Model, connect
from loom.message import Assistant, Message, System, ToolCall, ToolResult, ToolSpec, Usage, User
from loom.stream import TextDelta, emit

GREETING = "Thank you for writing. I can refund an order, or keep a note of your equipment."


@frozen
class SimulatedSupport:
    """A few rules in place of a model, which stream their reply a word at a time.

    It poses as a real model, so that a spend cap has prices to work with.

    Attributes:
        first_word: The seconds before the first word.
        next_word: The seconds after each word.
    """

    first_word: float = 0.0
    next_word: float = 0.0
    name: str = "gpt-4o-mini"
    provider: str = "openai"

    async def invoke(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = ()
    ) -> Assistant:
        last = next((m for m in reversed(messages) if not _is_given(m)), messages[-1])
        is_billing = any(tool.name == "refund" for tool in tools)
        reply = _billing(last) if is_billing else _support(last, messages)
        await anyio.sleep(self.first_word)
        words = re.findall(r"\S+\s*", reply.text)
        for word in words:
            await emit(TextDelta(word))
            await anyio.sleep(self.next_word)
        usage = Usage(sum(len(message.text) for message in messages) // 4, len(words))
        return evolve(reply, usage=usage, model=self.name)


def _is_given(message: Message) -> bool:
    """Whether a message is the instructions or one of Loom's notes, where saved facts appear."""
    return isinstance(message, System) or (isinstance(message, User) and message.note == "context")


def _support(last: Message, window: Sequence[Message]) -> Assistant:
    if isinstance(last, ToolResult):
        outcome = last.text.removeprefix("Internal note: ")
        return Assistant(f"I could not confirm that. {outcome}" if last.is_error else outcome)
    if last.text.startswith("Refund"):
        return _call("billing", {"request": last.text})
    if router := re.match(r"My router is (.+)\.", last.text):
        return _call("save_fact", {"name": "router", "value": router[1]})
    if last.text.startswith("What is my router"):
        saved = re.search(r"router: (.+)", "\n".join(m.text for m in window if _is_given(m)))
        return Assistant(f"Your router: {saved[1]}" if saved else "I have no note of it.")
    return Assistant(GREETING)


def _billing(last: Message) -> Assistant:
    if isinstance(last, ToolResult):
        return Assistant(f"Internal note: {last.text}")
    if order := re.search(r"order (\d+)", last.text):
        return _call("refund", {"order": order[1], "cents": 4900})
    return Assistant("Internal note: I need the order's number.")


def _call(tool: str, args: JsonObject) -> Assistant:
    return Assistant([ToolCall(f"call_{uuid.uuid4().hex[:12]}", tool, args)])


def support_model() -> Model:
    if name := os.environ.get("LOOM_MODEL"):
        print(f"Model: {name}", flush=True)
        return connect(name)
    print("Model: simulated. Set LOOM_MODEL=provider:model for a real one.", flush=True)
    return SimulatedSupport()
