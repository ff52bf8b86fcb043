"""Pydantic AI Harness's compaction, run by a real `Agent` whenever the history outgrows the room.

That is when a `CompactionThreshold` at the budget would ask for it, given an exact count.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from uuid import uuid4

from pydantic_ai import Agent, ExternalToolset, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models.test import TestModel
from pydantic_ai_harness.compaction import (
    ClearToolResults,
    ResetCompaction,
    SlidingWindowCompaction,
    TieredCompaction,
)
from pydantic_ai_harness.work_log import InMemoryWorkLogStore, WorkLog

from benchmarks.rivals.policy import Setting, assistant, result, size, text_tokens, user
from loom.message import Assistant, Message, ToolResult

Capabilities = list[AbstractCapability]

# It warns whenever it cannot reach its target. The replay counts the windows that are too large.
logging.getLogger("pydantic_ai_harness").setLevel(logging.ERROR)

_MODEL = TestModel()  # never asked for a reply
_LAST_RESORT = Agent(_MODEL, capabilities=[SlidingWindowCompaction(keep_messages=2)])


class Compaction:
    """The given strategy, and then the shortest sliding window if that was not enough."""

    def __init__(self, strategy: Callable[[int], Capabilities], room: int) -> None:
        self._room = room
        self._agents = Agent(_MODEL, capabilities=strategy(room)), _LAST_RESORT

    async def step(
        self, history: Sequence[ModelMessage], added: Sequence[Message]
    ) -> tuple[Sequence[ModelMessage], Sequence[Message]]:
        history = list(history)
        for message in added:
            _append(history, message)
        window = list(_read(history))
        for agent in self._agents:
            if size(window) > self._room:
                with agent.override(toolsets=[_tools_called(history)]):
                    compacted = await agent.compact_history(history, reason="threshold")
                history = compacted.all_messages()
                window = list(_read(history))
        return history, window


def _tools_called(history: list[ModelMessage]) -> ExternalToolset:
    """An agent that lacked these tools would add a note to say that they are gone."""
    replies = [message for message in history if isinstance(message, ModelResponse)]
    names = {call.tool_name for reply in replies for call in reply.tool_calls}
    return ExternalToolset([ToolDefinition(name=name) for name in sorted(names)])


def _append(history: list[ModelMessage], message: Message) -> None:
    if type(message) is Assistant:
        calls = [ToolCallPart(c.name, c.args_json, c.id) for c in message.tool_calls]
        parts = [TextPart(message.text), *calls] if message.text else calls
        history.append(ModelResponse(parts, run_id=_run_id(history)))
    elif type(message) is ToolResult:
        # The results of parallel calls share one request.
        earlier = history.pop().parts if isinstance(history[-1], ModelRequest) else []
        names = {call.tool_call_id: call.tool_name for call in history[-1].tool_calls}
        part = ToolReturnPart(names[message.call_id], message.text, message.call_id)
        history.append(ModelRequest([*earlier, part]))
    else:
        history.append(ModelRequest([UserPromptPart(message.text)]))


def _run_id(history: list[ModelMessage]) -> str | None:
    """Each of the user's messages starts a run. That is how the library finds the user's turns."""
    if any(isinstance(part, UserPromptPart) for part in history[-1].parts):
        return str(uuid4())
    return next((m.run_id for m in reversed(history) if isinstance(m, ModelResponse)), None)


def _read(history: list[ModelMessage]) -> Iterator[Message]:
    """What a model would be sent, with the library's own wording of its notes."""
    for message in _MODEL.prepare_messages(history):
        if isinstance(message, ModelResponse):
            calls = [(c.tool_call_id, c.tool_name, c.args) for c in message.tool_calls]
            yield assistant(message.text or "", tuple(calls))
            continue
        for part in message.parts:
            if isinstance(part, ToolReturnPart):
                yield result(part.model_response_str(), part.tool_call_id)
            elif isinstance(part.content, str):
                yield user(part.content)
            else:
                yield user("".join(getattr(item, "content", item) for item in part.content))


def _slide(share: float, room: int) -> Capabilities:
    return [SlidingWindowCompaction(keep_tokens=int(share * room), tokenizer=text_tokens)]


def _clear_then_slide(room: int) -> Capabilities:
    tiers = [ClearToolResults(keep_pairs=3, tokenizer=text_tokens), *_slide(0.5, room)]
    return [TieredCompaction(tiers, target_tokens=int(0.75 * room), tokenizer=text_tokens)]


def _reset(room: int) -> Capabilities:
    work_log = WorkLog(InMemoryWorkLogStore())
    return [work_log, ResetCompaction(work_log)]


SETTINGS: dict[str, Setting] = {
    "slide to half": partial(Compaction, partial(_slide, 0.5)),
    "slide to a quarter": partial(Compaction, partial(_slide, 0.25)),
    "clear, then slide": partial(Compaction, _clear_then_slide),
    "reset": partial(Compaction, _reset),
}
