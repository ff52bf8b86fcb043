"""One run of an agent node: the model and its tools in turn, saved at each step."""

import os
from collections.abc import Collection, Mapping, Sequence

from attrs import evolve, frozen

from loom.agent._calls import (
    next_batch,
    not_run,
    reason_not_to_run,
    run_together,
    run_traced,
    runs_alone,
    waiting_calls,
)
from loom.agent._errors import MaxIterationsError
from loom.agent._recall import RECALL, RecallSource
from loom.agent._scopes import Scope
from loom.agent._state import AgentState
from loom.agent._workspace import Workspace
from loom.codec import JsonObject
from loom.errors import ConfigError
from loom.graph import Command, Interrupt, runtime
from loom.llm import ContextOverflowError, Model, call_model
from loom.memory import Ledger
from loom.message import Assistant, Message, StopReason, ToolCall, ToolResult, User
from loom.message.history import exchange_start, find_request, unknown_outcome
from loom.stream import ToolFinished, ToolStarted, emit
from loom.tool import Tool, ToolContext

# Providers reject a request that ends on a finished reply, such as another node's.
_HANDOVER = User("[The step above has ended. Go on as your instructions say.]", note="context")


@frozen
class Settings:
    """The checked arguments of `agent_node`. `tools` holds each tool, `recall` too, by name."""

    model: Model
    scope: Scope
    tools: Mapping[str, Tool]
    inherit_context_from: str | None
    max_iterations: int
    max_concurrency: int


class Loop:
    """Calls the model, and the tools that it asks for, until it answers or a call must wait."""

    def __init__(self, settings: Settings, state: AgentState) -> None:
        self._runtime = runtime()
        if self._runtime.node in self._runtime.state.progress:
            # Middleware that retries may pass the state from before this node's saves.
            state = self._runtime.state
        self._settings = settings
        self._scope = settings.scope  # It gets a smaller budget after a context overflow.
        self._work = Workspace(state, settings.scope, _inherited_answer(settings, state))
        # The results since the user's request, from which repeats of cached calls are served.
        self._ledger: Ledger | None = None
        if any(tool.cache for tool in self._scope.tools):
            log = self._work.seen.messages
            self._ledger = Ledger.from_messages(log[find_request(log) or 0 :], self._scope.tools)

    async def run(self) -> Command[AgentState]:
        """Returns the update that holds the answer, or an interrupt that asks for approval."""
        work, limit = self._work, self._settings.max_iterations
        # Without saved progress, as in an imported history, waiting calls may have run already.
        calls = waiting_calls(work.seen.messages)
        if question := await self._run_calls(calls, may_have_run=not work.resumed):
            return Interrupt(question)
        if work.seen.messages and _is_answer(work.seen.messages[-1]):
            self._append(_HANDOVER)
        for _ in range(limit):
            reply = await self._ask_model()
            self._append(reply)
            if _is_answer(reply):
                return work.finish(reply.text)
            await work.save()
            if question := await self._run_calls(reply.tool_calls):
                return Interrupt(question)
        raise MaxIterationsError(
            f"The model gave no answer in {limit} calls. Resume the thread to allow as many "
            "again, or raise max_iterations."
        )

    async def _ask_model(self) -> Assistant:
        """Fit the conversation and send it. After an overflow, try once more in half the room."""
        model, scope = self._settings.model, self._scope
        fitted, window = await scope.window(self._work.seen)
        try:
            reply = await call_model(model, window, scope.tools)
        except ContextOverflowError:
            if (tighter := scope.tighter(fitted, window)) is None:
                raise
            fitted, window = await tighter.window(fitted)
            reply = await call_model(model, window, scope.tools)
            self._scope = tighter
        self._work.keep_fitted(fitted)
        return reply

    async def _run_calls(
        self, calls: Sequence[ToolCall], *, may_have_run: bool = False
    ) -> JsonObject | None:
        """Give each call of the newest reply its result, in order.

        Stops at the first call that needs approval, and returns the question to ask.
        """
        if not calls:
            return None
        log, tools = self._work.seen.messages, self._settings.tools
        reply = log[exchange_start(log, len(log) - 1)]
        assert isinstance(reply, Assistant)
        while calls:
            batch = next_batch(calls, tools)
            call = batch[0]
            if reason_not_to_run(call, reply, tools) or not runs_alone(tools[call.name]):
                await self._run_reads(batch, reply)
            elif may_have_run or self._work.progress.started:
                await self._skip(call, unknown_outcome(call))
            elif self._needs_approval(call):
                return await self._request_approval(call)
            else:
                await self._run_alone(call)
            calls = calls[len(batch) :]
        return None

    async def _run_reads(self, batch: Sequence[ToolCall], reply: Assistant) -> None:
        """Answer calls that change nothing: refuse some, reuse some, and run the rest together."""
        known: dict[int, ToolResult] = {}
        reused = []
        for index, call in enumerate(batch):
            await emit(ToolStarted(call.name, call.id))
            if reason := reason_not_to_run(call, reply, self._settings.tools):
                known[index] = not_run(call, reason)
            elif self._ledger is not None and (earlier := self._ledger.reusable(call)):
                known[index] = ToolResult(earlier.content, call_id=call.id)
                reused.append(index)
        to_run = [call for index, call in enumerate(batch) if index not in known]
        fresh = iter(await run_together(self._run_tool, to_run, self._settings.max_concurrency))
        results = [known[index] if index in known else next(fresh) for index in range(len(batch))]
        await self._record(batch, results, reused)

    def _needs_approval(self, call: ToolCall) -> bool:
        unanswered = self._work.progress.approved is None
        return self._settings.tools[call.name].approval and unanswered and not call.malformed_args

    async def _request_approval(self, call: ToolCall) -> JsonObject:
        """The value of the pause. Its id is saved, so that an answer fits this call only."""
        work = self._work
        if work.progress.question is None:
            work.progress = evolve(work.progress, question=os.urandom(8).hex())
            await work.save()
        question = work.progress.question
        return {"approval": question, "tool": call.name, "args": call.args, "call_id": call.id}

    async def _run_alone(self, call: ToolCall) -> None:
        """Run a call unless it was denied. Its start is saved first, so it never runs twice."""
        work = self._work
        if work.progress.approved is False:
            reason = f"approval was denied. {work.progress.reason or ''}".strip()
            await self._skip(call, not_run(call, reason))
            return
        await emit(ToolStarted(call.name, call.id))
        work.progress = evolve(work.progress.without_call_status(), started=True)
        await work.save()
        await self._record([call], [await self._run_tool(call)])

    async def _skip(self, call: ToolCall, result: ToolResult) -> None:
        """Give a call `result` without running it. Listeners still see it start and finish."""
        await emit(ToolStarted(call.name, call.id))
        await self._record([call], [result])

    async def _run_tool(self, call: ToolCall) -> ToolResult:
        work, tool = self._work, self._settings.tools[call.name]
        state = RecallSource(self._scope, work.seen) if tool is RECALL else work.state
        context = ToolContext(call.id, self._runtime.thread, work.shared.messages, state)
        return await run_traced(tool, call, context)

    async def _record(
        self, calls: Sequence[ToolCall], results: Sequence[ToolResult], reused: Collection[int] = ()
    ) -> None:
        """Save the results, then announce them. `reused` has the indices of the cached ones."""
        work = self._work
        work.progress = work.progress.without_call_status()
        work.take_saves_of_tools()
        self._append(*results)
        await work.save()
        for index, (call, result) in enumerate(zip(calls, results, strict=True)):
            await emit(ToolFinished(call.name, call.id, result.is_error, index in reused))

    def _append(self, *messages: Message) -> None:
        self._work.append(*messages)
        if self._ledger is not None:
            self._ledger = self._ledger.add(*messages)


def _is_answer(message: Message) -> bool:
    """Whether `message` is a reply with which the model has ended its turn."""
    return (
        isinstance(message, Assistant)
        and not message.tool_calls
        and message.stop_reason is not StopReason.PAUSE
    )


def _inherited_answer(settings: Settings, state: AgentState) -> str | None:
    """The answer of the node that `inherit_context_from` names, under a heading."""
    source = settings.inherit_context_from
    if source is None:
        return None
    if source not in state.outputs:
        raise ConfigError(
            f"inherit_context_from names {source!r}, but no node of that name has put an "
            f"answer in outputs. Those that have: {', '.join(state.outputs) or 'none'}."
        )
    return f"[Output of the step {source!r}.]\n{state.outputs[source]}"
