"""Gives each tool call its result: by running it, reusing one, refusing it or asking a person."""

import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Self

import anyio.lowlevel
from attrs import evolve, field, frozen

from loom.agent._calls import (
    next_batch,
    not_run,
    reason_not_to_run,
    run_together,
    runs_alone,
    tool_span,
    waiting_calls,
)
from loom.agent._recall import RECALL, RecallSource
from loom.agent._updates import READS, cut_short
from loom.agent._workspace import InnerHost, Workspace, with_edited_call
from loom.codec import JsonObject
from loom.errors import ConfigError
from loom.graph import runtime
from loom.memory import Ledger
from loom.message import Assistant, Message, Text, ToolCall, ToolResult
from loom.message.history import exchange_start, find_request, unknown_outcome
from loom.stream import ToolFinished, ToolStarted, current_writer, emit, events_from
from loom.tool import Tool, ToolContext, ToolError

EDITED = "loom_edited"


class CallPaused(Exception):
    """An inner call waits for approval. A `CompositeTool` must let this pass through it."""

    def __init__(self, question: JsonObject) -> None:
        super().__init__(f"{question['tool']} waits for approval.")
        self.question = question


async def _needs_an_agent(call: ToolCall, context: ToolContext) -> object:
    raise ConfigError(f"{call.name} runs other tools, so only an agent can run it.")


@frozen(kw_only=True)
class CompositeTool(Tool):
    """A tool that runs other tools, and that can stop partway and go on in another process.

    Calls to it run alone. After a pause, an error or a crash, `work` is called again from its
    start, and `InnerCalls` gives it the saved results of the calls that it had made.

    Attributes:
        work: Answers one call. A `ToolError` becomes an error result that lists the inner calls.
            Any other exception stops the run, and leaves it resumable.
    """

    work: Callable[[ToolCall, "CallRunner"], Awaitable[ToolResult]] = field(repr=False)
    handler: Callable[[ToolCall, ToolContext], Awaitable[object]] = field(
        default=_needs_an_agent, repr=False
    )

    @property
    def repeatable(self) -> bool:
        """False, since only one call at a time can have saved progress."""
        return False


class CallRunner:
    """Answers the waiting calls of a workspace, and saves each step.

    Attributes:
        max_concurrency: How many read-only calls run at a time.
        grace: The seconds that a started call which changes things gets after a cancel.
    """

    def __init__(self, work: Workspace, max_concurrency: int, grace: float) -> None:
        self.work, self.max_concurrency, self.grace = work, max_concurrency, grace
        self._runtime = runtime()
        self._deps = self._runtime.deps(object)
        self._tools = {tool.name: tool for tool in work.scope.tools}
        # The results since the user's request, from which repeats of cached calls are served.
        self._ledger: Ledger | None = None
        if any(tool.cache for tool in work.scope.tools):
            log = work.seen.messages
            self._ledger = Ledger.from_messages(log[find_request(log) or 0 :], work.scope.tools)

    def inside(self, work: Workspace) -> Self:
        """A runner with the same settings, for the calls of a `CompositeTool`."""
        return type(self)(work, self.max_concurrency, self.grace)

    def context(self, call_id: str) -> ToolContext:
        """What a tool may know of the run."""
        work, thread = self.work, self._runtime.thread
        return ToolContext(call_id, thread, work.shared.messages, work.graph_state, deps=self._deps)

    def append(self, *messages: Message) -> None:
        """Add messages to the workspace, and to the ledger of results to reuse."""
        if isinstance(self.work.host, InnerHost):
            messages = tuple(map(self._with_reads_marked, messages))
        self.work.append(*messages)
        if self._ledger is not None:
            self._ledger = self._ledger.add(*messages)

    async def run_waiting(self) -> JsonObject | None:
        """Do as `run` does, for the calls that an earlier run left without a result."""
        # Without saved progress, as in an imported history, waiting calls may have run already.
        calls = waiting_calls(self.work.seen.messages, self.work.late)
        return await self.run(calls, may_have_run=not self.work.resumed)

    async def run(
        self, calls: Sequence[ToolCall], *, may_have_run: bool = False
    ) -> JsonObject | None:
        """Give each of these calls of the newest reply its result, in order.

        Stops at the first call that needs approval, and returns the question to ask.
        """
        if not calls:
            return None
        log, tools = self.work.seen.messages, self._tools
        reply = log[exchange_start(log, len(log) - self.work.late - 1)]
        assert isinstance(reply, Assistant)
        while calls:
            batch = next_batch(calls, tools)
            call = batch[0]
            if self.work.progress.started or (may_have_run and self._runs_alone(call, reply)):
                batch = [call]
                question = await self._take_up(call)
            elif self._runs_alone(call, reply):
                question = await self._run_if_allowed(call)
            else:
                question = None
                await self._run_reads(batch, reply)
            if question:
                return question
            calls = calls[len(batch) :]
        return None

    def _with_reads_marked(self, message: Message) -> Message:
        """Whoever closes an unfinished inner log has no tools to ask which calls change things."""
        called = (
            {call.name for call in message.tool_calls} if isinstance(message, Assistant) else ()
        )
        reads = [n for n, tool in self._tools.items() if n in called and not tool.changes_things]
        if not reads:
            return message
        return evolve(message, metadata={**(message.metadata or {}), READS: reads})

    def _runs_alone(self, call: ToolCall, reply: Assistant) -> bool:
        tools = self._tools
        return not reason_not_to_run(call, reply, tools) and runs_alone(tools[call.name])

    async def _run_reads(self, batch: Sequence[ToolCall], reply: Assistant) -> None:
        """Answer calls that change nothing: refuse some, reuse some, and run the rest together."""
        known: dict[int, ToolResult] = {}
        reused = []
        for index, call in enumerate(batch):
            await emit(ToolStarted(call.name, call.id))
            if reason := reason_not_to_run(call, reply, self._tools):
                known[index] = not_run(call, reason)
            elif self._ledger is not None and (earlier := self._ledger.reusable(call)):
                known[index] = evolve(earlier, call_id=call.id, id=None, native=None)
                reused.append(index)
        to_run = [call for index, call in enumerate(batch) if index not in known]
        fresh = iter(await run_together(self._run_tool, to_run, self.max_concurrency))
        results = [known[index] if index in known else next(fresh) for index in range(len(batch))]
        await self._save_results(*results)
        for index, (call, result) in enumerate(zip(batch, results, strict=True)):
            await emit(ToolFinished(call.name, call.id, result.is_error, index in reused))

    async def _take_up(self, call: ToolCall) -> JsonObject | None:
        """Deal with a call that may have begun in an earlier run. It never begins again."""
        tool = self._tools.get(call.name)
        if self.work.progress.started and isinstance(tool, CompositeTool):
            return await self._run_composite(tool, call)
        await self._skip(call, unknown_outcome(call))
        return None

    async def _run_if_allowed(self, call: ToolCall) -> JsonObject | None:
        """Run a call by itself, once it is valid and has any approval that it needs."""
        work, tool, progress = self.work, self._tools[call.name], self.work.progress
        if progress.approved is False:
            reason = f"approval was denied. {progress.reason or ''}".strip()
            await self._skip(call, not_run(call, reason))
            return None
        if progress.args is not None and progress.args != call.args:
            edited = evolve(call, args=progress.args)
            if invalid := tool.check(edited):
                work.progress = evolve(progress, approved=None, args=None, reason=invalid.text)
                return {**await self._request_approval(call), "problem": invalid.text}
            work.rewrite(partial(with_edited_call, args=edited.args, late=work.late))
            call = edited
        elif (tool.approval or isinstance(tool, CompositeTool)) and (invalid := tool.check(call)):
            await self._skip(call, invalid)
            return None
        elif tool.approval and progress.approved is None:
            return await self._request_approval(call)
        else:
            work.progress = evolve(progress, args=None)
        if isinstance(tool, CompositeTool):
            await self._save_start()
            return await self._run_composite(tool, call)
        await self._run_once(call)
        return None

    async def _request_approval(self, call: ToolCall) -> JsonObject:
        """The value of the pause. Its id is saved, so that an answer fits this call only."""
        work = self.work
        question = work.progress.question or os.urandom(8).hex()
        work.progress = evolve(work.progress, question=question)
        await work.save()
        return {"approval": question, "tool": call.name, "args": call.args, "call_id": call.id}

    async def _run_once(self, call: ToolCall) -> None:
        """Run a call that may change things. A cancel waits for its result to be saved."""

        async def run_and_save() -> ToolResult:
            await self._save_start()
            return await self._save_outcome(call, await self._run_tool(call))

        await emit(ToolStarted(call.name, call.id))
        await anyio.lowlevel.checkpoint_if_cancelled()
        result = await self._runtime.shield(run_and_save, grace=self.grace)
        await emit(ToolFinished(call.name, call.id, result.is_error))

    async def _run_composite(self, tool: CompositeTool, call: ToolCall) -> JsonObject | None:
        """Start or go on with a call to a tool that runs others. Its pause becomes this run's."""
        await emit(ToolStarted(call.name, call.id))
        with tool_span(call) as attributes, events_from(call.name):
            try:
                result = evolve(await tool.work(call, self), call_id=call.id)
            except CallPaused as paused:
                path = "/".join(map(str, filter(None, [call.name, paused.question.get("inside")])))
                return {**paused.question, "inside": path}
            except ToolError as error:
                result = cut_short(call, str(error), self.work.progress.inner)
            if result.is_error:
                attributes["error.type"] = "tool_error"
        await self._save_outcome(call, result)
        await emit(ToolFinished(call.name, call.id, result.is_error))
        return None

    async def _skip(self, call: ToolCall, result: ToolResult) -> None:
        """Give a call `result` without running it. Listeners still see it start and finish."""
        await emit(ToolStarted(call.name, call.id))
        await self._save_outcome(call, result)
        await emit(ToolFinished(call.name, call.id, result.is_error))

    async def _run_tool(self, call: ToolCall) -> ToolResult:
        tool, context = self._tools[call.name], self.context(call.id)
        if tool is RECALL:
            context = evolve(context, state=RecallSource(self.work.scope, self.work.seen))
        # With a path of its own, the text of a model that a tool calls is not taken for the answer.
        own_path = events_from(call.name) if current_writer() else nullcontext()
        with tool_span(call) as attributes, own_path:
            result = await tool.run(call, context)
            if result.is_error:
                attributes["error.type"] = "tool_error"
            return result

    async def _save_start(self) -> None:
        """Save that the first waiting call begins. That uses up its approval."""
        work = self.work
        cleared = work.progress.without_call_status()
        work.progress = evolve(cleared, started=True, args=work.progress.args)
        await work.save()

    async def _save_outcome(self, call: ToolCall, result: ToolResult) -> ToolResult:
        """Save the first waiting call's result, with a remark if a reviewer has edited the call."""
        if self.work.progress.started and self.work.progress.args is not None:
            remark = Text(f"\n[A reviewer changed the arguments of this call to {call.args_json}.]")
            metadata = {**(result.metadata or {}), EDITED: True}
            result = evolve(result, content=[*result.content, remark], metadata=metadata)
        await self._save_results(result)
        return result

    async def _save_results(self, *results: ToolResult) -> None:
        work = self.work
        work.progress = work.progress.without_call_status()
        work.take_saves_of_tools()
        self.append(*results)
        await work.save()


def went_as_asked(results: Iterable[ToolResult]) -> bool:
    """Whether none of these calls failed, or was edited by a reviewer."""
    return not any(result.is_error or EDITED in (result.metadata or {}) for result in results)
