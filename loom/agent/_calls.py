"""Which of a reply's tool calls may run, which may run together, and running them."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import anyio
from attrs import evolve

from loom import tracing
from loom.memory import Conversation
from loom.message import Assistant, Message, StopReason, ToolCall, ToolResult
from loom.message.history import exchange_start, mend, unit_end
from loom.tool import Tool


def waiting_calls(log: Sequence[Message], late: int = 0) -> list[ToolCall]:
    """The calls that have no result yet, at the end of the log or before its `late` messages."""
    end = len(log) - late
    if not end:
        return []
    _, _, waiting = mend(log[exchange_start(log, end - 1) : end], live=True)
    return waiting


def count_late(log: Sequence[Message]) -> int:
    """How many messages are *late*: added after the newest calls, while those were waiting."""
    for position in reversed(range(len(log))):
        reply = log[position]
        if isinstance(reply, Assistant) and reply.tool_calls:
            late = len(log) - unit_end(log, position)
            return late if waiting_calls(log, late) else 0
    return 0


def inserted(conversation: Conversation, messages: Sequence[Message], late: int) -> Conversation:
    """`conversation` with `messages` at its end, or before its `late` messages."""
    if not late:
        return conversation.append(*messages)
    log = conversation.messages
    return evolve(conversation, messages=[*log[:-late], *messages, *log[-late:]])


def reason_not_to_run(call: ToolCall, reply: Assistant, tools: Mapping[str, Tool]) -> str | None:
    """What to tell the model about a call of `reply` that must not run, or None if it may."""
    if reply.stop_reason is StopReason.MAX_TOKENS and call is reply.tool_calls[-1]:
        return "the reply was cut off, so the call may be incomplete. Make it again, shorter."
    if reply.stop_reason is StopReason.REFUSAL:
        return "the reply was stopped as a refusal."
    if call.name not in tools:
        return f"there is no such tool. The tools are: {', '.join(tools)}."
    return None


def not_run(call: ToolCall, reason: str) -> ToolResult:
    """The error result of a call that did not run."""
    return ToolResult(f"{call.name} did not run: {reason}", call_id=call.id, is_error=True)


def runs_alone(tool: Tool) -> bool:
    """Whether a call to `tool` waits for the calls before it, and holds up those after it."""
    return not tool.repeatable or tool.approval


def next_batch(calls: Sequence[ToolCall], tools: Mapping[str, Tool]) -> list[ToolCall]:
    """The leading calls that can run at the same time. There is always at least one.

    A repeat of a cached call is left for the next batch, where it can reuse the first one's result.
    """
    batch: list[ToolCall] = []
    cached = set()
    for call in calls:
        tool = tools.get(call.name)
        if tool and runs_alone(tool):
            return batch or [call]
        if tool and tool.cache:
            identity = call.name, repr(sorted(call.args.items()))
            if identity in cached:
                break
            cached.add(identity)
        batch.append(call)
    return batch


def tool_span(call: ToolCall) -> AbstractContextManager[tracing.Attributes]:
    """The tracing span to run a call in."""
    attributes: tracing.Attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.call.id": call.id,
        "gen_ai.tool.type": "function",
    }
    return tracing.span(f"execute_tool {call.name}", attributes)


async def run_together(
    run: Callable[[ToolCall], Awaitable[ToolResult]], calls: Sequence[ToolCall], limit: int
) -> list[ToolResult]:
    """The results of `run` on each call, in the calls' order. At most `limit` run at a time."""
    if len(calls) <= 1 or limit == 1:
        return [await run(call) for call in calls]
    results: dict[int, ToolResult] = {}
    queue = enumerate(calls)

    async def worker() -> None:
        for index, call in queue:
            results[index] = await run(call)

    async with anyio.create_task_group() as group:
        for _ in range(min(limit, len(calls))):
            group.start_soon(worker)
    return [results[index] for index in range(len(calls))]
