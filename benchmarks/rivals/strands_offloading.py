"""Strands' context offloading: a real `Agent`, sent the events that its own loop would send."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NoReturn

from strands import Agent
from strands.context_manager import ContextManager, ContextStrategy, Offload
from strands.hooks import (
    AfterModelCallEvent,
    BeforeInvocationEvent,
    BeforeModelCallEvent,
    MessageAddedEvent,
)
from strands.models import Model
from strands.types.content import Message as StrandsMessage
from strands.types.exceptions import ContextWindowOverflowException

from benchmarks.rivals.policy import Setting, assistant, result, size, user
from loom.message import Assistant, Message, ToolResult

# It warns whenever it cannot make room. The replay counts the windows that are too large.
logging.getLogger("strands").setLevel(logging.ERROR)


class CountingModel(Model):
    """Gives Strands the size of its context window and exact counts. It writes no replies."""

    def __init__(self, room: int) -> None:
        self.config = {"context_window_limit": room}

    def get_config(self) -> dict[str, int]:
        return self.config

    async def count_tokens(self, messages: list[StrandsMessage], **_: object) -> int:
        return size(_read(messages))

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("The benchmark calls no model.")

    stream = structured_output = update_config = _refuse


class Offloading:
    """The archive is off: no model is there to read it, and its tool would add to the bill."""

    def __init__(self, strategies: Callable[[int], list[ContextStrategy]], room: int) -> None:
        self._room = room
        manager = ContextManager(strategies=strategies(room), archive=False)
        self._agent = Agent(CountingModel(room), context_manager=manager, callback_handler=None)

    async def step(
        self, history: Sequence[StrandsMessage], added: Sequence[Message]
    ) -> tuple[Sequence[StrandsMessage], Sequence[Message]]:
        agent, send = self._agent, self._agent.hooks.invoke_callbacks_async
        # Strands edits messages in place.
        agent.messages = [{**message, "content": list(message["content"])} for message in history]
        for message in _write(added):
            if message["role"] == "user" and "text" in message["content"][0]:
                request = BeforeInvocationEvent(agent=agent, messages=[message])
                await send(request)
                [message] = request.messages
            agent.messages.append(message)
            await send(MessageAddedEvent(agent=agent, message=message))
        while True:
            tokens = size(_read(agent.messages))
            await send(BeforeModelCallEvent(agent=agent, projected_input_tokens=tokens))
            window = list(_read(agent.messages))
            # A provider would reject a window that is too large, and Strands would then try again.
            error = ContextWindowOverflowException("full") if size(window) > self._room else None
            outcome = AfterModelCallEvent(agent=agent, exception=error)
            await send(outcome)
            if not outcome.retry:
                return agent.messages, window


def _write(messages: Sequence[Message]) -> list[StrandsMessage]:
    written: list[StrandsMessage] = []
    for message in messages:
        content = [{"text": message.text}]
        if type(message) is Assistant:
            calls = [
                {"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.args}}
                for call in message.tool_calls
            ]
            written.append({"role": "assistant", "content": [*content, *calls]})
        elif type(message) is ToolResult:
            # The results of parallel calls share one message.
            if written[-1]["role"] == "assistant":
                written.append({"role": "user", "content": []})
            block = {"toolUseId": message.call_id, "status": "success", "content": content}
            written[-1]["content"].append({"toolResult": block})
        else:
            written.append({"role": "user", "content": content})
    return written


def _read(messages: Sequence[StrandsMessage]) -> Iterator[Message]:
    for message in messages:
        blocks = message["content"]
        if message["role"] == "assistant":
            uses = [block["toolUse"] for block in blocks if "toolUse" in block]
            calls = [(use["toolUseId"], use["name"], json.dumps(use["input"])) for use in uses]
            yield assistant("\n".join(filter(None, (b.get("text") for b in blocks))), tuple(calls))
            continue
        for block in blocks:
            if given := block.get("toolResult"):
                text = "\n".join(item["text"] for item in given["content"])
                yield result(text, given["toolUseId"])
            else:
                yield user(block["text"])


def _drop(kept: str, room: int) -> list[ContextStrategy]:
    """Drop old messages when full. A result that then cannot fit is cut to a preview."""
    preview = Offload.truncate("tool_results", {"preview_tokens": room // 2})
    return [
        preview.when(block_threshold=3 * room // 4),
        Offload.drop("*").when(context_utilization="100%", preserve_recent=kept),
    ]


def _preview_then_drop(room: int) -> list[ContextStrategy]:
    """The default preset's previews, with a drop in place of its summary."""
    threshold = min(1500, room // 2)
    preview = Offload.truncate("tool_results", {"preview_tokens": threshold // 2})
    return [preview.when(block_threshold=threshold), _drop("50%", room)[-1]]


def _clear_then_drop(room: int) -> list[ContextStrategy]:
    preview, drop = _drop("50%", room)
    clear = Offload.drop("tool_results").when(context_utilization="100%", preserve_recent=3)
    return [preview, clear, drop]


SETTINGS: dict[str, Setting] = {
    "drop to half": partial(Offloading, partial(_drop, "50%")),
    "drop to a quarter": partial(Offloading, partial(_drop, "25%")),
    "preview, then drop": partial(Offloading, _preview_then_drop),
    "clear, then drop": partial(Offloading, _clear_then_drop),
}
