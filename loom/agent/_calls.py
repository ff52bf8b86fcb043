"""Running the tool calls of one reply."""

from collections.abc import Mapping, Sequence

import anyio

from loom import tracing
from loom.message import Assistant, StopReason, ToolCall, ToolResult
from loom.stream import ToolFinished, ToolStarted, emit
from loom.tool import Tool, ToolContext


def reason_not_to_run(call: ToolCall, reply: Assistant, tools: Mapping[str, Tool]) -> str | None:
    if reply.stop_reason is StopReason.MAX_TOKENS and call is reply.tool_calls[-1]:
        return "the reply was cut off, so the call may be incomplete. Make it again, shorter."
    if reply.stop_reason is StopReason.REFUSAL:
        return "the reply was stopped as a refusal."
    if call.name not in tools:
        return f"there is no such tool. The tools are: {', '.join(tools)}."
    return None


def runs_alone(tool: Tool) -> bool:
    return tool.changes_things or tool.approval


def next_batch(calls: Sequence[ToolCall], tools: Mapping[str, Tool]) -> list[ToolCall]:
    """The first calls, as far as they can run together. A repeat waits, so as to be reused."""
    if len(calls) == 1:
        return list(calls)
    batch: list[ToolCall] = []
    cached = set()
    for call in calls:
        tool = tools.get(call.name)
        if tool and runs_alone(tool):
            return batch or [call]
        if tool and tool.cache:
            if (identity := (call.name, repr(sorted(call.args.items())))) in cached:
                break
            cached.add(identity)
        batch.append(call)
    return batch


async def run_call(tool: Tool, call: ToolCall, context: ToolContext) -> ToolResult:
    if tracing.tracer is None:
        return await tool.run(call, context)
    attributes: tracing.Attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool.name,
        "gen_ai.tool.call.id": call.id,
        "gen_ai.tool.type": "function",
    }
    with tracing.span(f"execute_tool {tool.name}", attributes):
        result = await tool.run(call, context)
        if result.is_error:
            attributes["error.type"] = "tool_error"
        return result


async def run_together(
    jobs: Mapping[int, tuple[Tool, ToolCall, ToolContext]], limit: int
) -> dict[int, ToolResult]:
    """Each job's result under its key. At most `limit` run at a time."""
    results = {}
    waiting = iter(jobs.items())

    async def work() -> None:
        for key, job in waiting:
            results[key] = await run_call(*job)

    if len(jobs) <= 1 or limit == 1:
        await work()
    else:
        async with anyio.create_task_group() as group:
            for _ in range(min(limit, len(jobs))):
                group.start_soon(work)
    return results


async def announce_start(calls: Sequence[ToolCall]) -> None:
    for call in calls:
        await emit(ToolStarted(call.name, call.id))


async def announce_end(
    calls: Sequence[ToolCall], results: Sequence[ToolResult], reused: Sequence[int] = ()
) -> None:
    for index, (call, result) in enumerate(zip(calls, results, strict=True)):
        await emit(ToolFinished(call.name, call.id, result.is_error, index in reused))
