"""LangChain's context editing, which clears old tool results from a copy of the history.

The edits are applied as `ContextEditingMiddleware` applies them, but without its deep copy of the
whole history for each request, which costs time and changes nothing.
"""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from attrs import frozen
from langchain.agents.middleware import ClearToolUsesEdit
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage

from benchmarks.rivals.policy import Setting, result, size, text_tokens
from loom.message import Assistant, Message, ToolResult

Pair = tuple[Message, AnyMessage]


@frozen
class ContextEditing:
    """With `batch`, a share of the room, results are cleared in steps of that size.

    LangChain edits afresh for each request, so by default it clears one more result each time and
    the cache misses from there. A chain of edits with `clear_at_least` holds the prefix still.
    """

    room: int
    keep: int
    batch: float = 0

    async def step(
        self, history: Sequence[Pair], added: Sequence[Message]
    ) -> tuple[Sequence[Pair], Sequence[Message]]:
        history = [*history, *((message, _write(message)) for message in added)]
        edited = [theirs for _, theirs in history]
        whole = size(ours for ours, _ in history)
        calls_and_framing = whole - _content_tokens(edited)

        def count(messages: Sequence[AnyMessage]) -> int:
            return calls_and_framing + _content_tokens(messages)

        at_least = int(self.batch * self.room)
        edit = ClearToolUsesEdit(trigger=self.room, keep=self.keep, clear_at_least=at_least)
        for _ in range(whole // at_least if at_least else 1):
            edit.apply(edited, count_tokens=count)
        return history, [
            ours if now is before else result(now.content, now.tool_call_id)
            for (ours, before), now in zip(history, edited, strict=True)
        ]


def _content_tokens(messages: Sequence[AnyMessage]) -> int:
    return sum(map(text_tokens, map(attrgetter("content"), messages)))


def _write(message: Message) -> AnyMessage:
    if type(message) is Assistant:
        calls = [{"id": c.id, "name": c.name, "args": c.args} for c in message.tool_calls]
        return AIMessage(message.text, tool_calls=calls)
    if type(message) is ToolResult:
        return ToolMessage(message.text, tool_call_id=message.call_id)
    return HumanMessage(message.text)


SETTINGS: dict[str, Setting] = {
    "keep 3 results": partial(ContextEditing, keep=3),
    "keep 1 result": partial(ContextEditing, keep=1),
    "clear in halves": partial(ContextEditing, keep=1, batch=0.5),
}
