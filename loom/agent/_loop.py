"""One run of an agent node: the model and its tools in turn, saved at each step."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from attrs import evolve

from loom.agent.calls import (
    announce_end,
    announce_start,
    next_batch,
    reason_not_to_run,
    run_call,
    run_together,
    runs_alone,
)
from loom.agent.errors import MaxIterationsError
from loom.agent.state import AgentState, Progress, live_calls, refusal
from loom.agent.tools import Sight, recall
from loom.codec import JsonObject, Log
from loom.graph import Command, Interrupt, Update, runtime
from loom.llm import ContextOverflowError, call_model
from loom.memory import Ledger
from loom.message import Assistant, Message, StopReason, ToolCall, ToolResult, User
from loom.message.history import exchange_start, find_request, unknown_outcome
from loom.message.thinking import after_changed_prefix
from loom.stream import current_writer
from loom.tool import Tool, ToolContext

if TYPE_CHECKING:
    from loom.agent.node import AgentNode

# Providers reject a request that ends on a finished reply, such as another node's.
_HANDOVER = User("[The step above has ended. Go on as your instructions say.]", note="context")


class Loop:
    """`shared` is the thread's conversation. `seen` is the model's, which may be the same."""

    def __init__(self, node: "AgentNode", state: AgentState) -> None:
        self.runtime = runtime()
        # Middleware that retries may pass the state from before this node's saves.
        if self.runtime.node in self.runtime.state.progress:
            state = self.runtime.state
        self.node, self.scope, self.state = node, node.scope, state
        self.watched = current_writer() is not None
        shared = state.conversation
        progress = state.progress.get(self.runtime.node)
        if progress and progress.apart is not None:
            progress = evolve(progress, start=len(shared.messages))
            shared = shared.append(*progress.apart or ())
        elif progress and find_request(shared.messages, progress.start) is not None:
            progress = None
        # Nothing says whether the open calls of a history from elsewhere have run.
        self.unaccounted = progress is None
        apart: Log[Message] | None = Log() if self.runtime.parallel else None
        self.progress = progress or Progress(len(shared.messages), apart=apart)
        self.shared = shared
        self.at_start = state.conversation  # as compacted before a parallel branch added to it
        self.seen = self.scope.open(shared, self.progress.start, node.inherited(state))
        self.ledger: Ledger | None = None
        if any(tool.cache for tool in self.scope.tools):
            log = self.seen.messages
            self.ledger = Ledger.from_messages(log[find_request(log) or 0 :], self.scope.tools)

    async def run(self) -> Command[AgentState]:
        if pause := await self._run_calls(live_calls(self.seen)):
            return Interrupt(pause)
        self.unaccounted = False
        last = self.seen.messages[-1] if self.seen.messages else None
        if type(last) is Assistant and last.stop_reason is not StopReason.PAUSE:
            self._append(_HANDOVER)
        for _ in range(self.node.max_iterations):
            reply = await self._ask_model()
            self._append(reply)
            calls = reply.tool_calls
            if not calls and reply.stop_reason is not StopReason.PAUSE:
                return self._finish(reply.text)
            await self._save()
            if pause := await self._run_calls(calls):
                return Interrupt(pause)
        raise MaxIterationsError(
            f"The model gave no answer in {self.node.max_iterations} calls. Resume the thread to "
            "allow as many again, or raise max_iterations."
        )

    async def _ask_model(self) -> Assistant:
        model, scope = self.node.model, self.scope
        seen, window = await scope.window(self.seen)
        try:
            reply = await call_model(model, window, scope.tools)
        except ContextOverflowError:
            if (tighter := scope.tighter(seen, window)) is None:
                raise
            seen, window = await tighter.window(seen)
            reply = await call_model(model, window, scope.tools)
            self.scope = tighter
        self.seen = seen
        if not (self.progress.apart or scope.is_private):
            self.at_start = seen
        return reply

    async def _run_calls(self, calls: Sequence[ToolCall]) -> JsonObject | None:
        """Give each call its result, in order. Stops with the question where one needs approval."""
        log, tools = self.seen.messages, self.node.tools
        reply = log[exchange_start(log, len(log) - 1)] if calls else None
        while calls:
            assert type(reply) is Assistant
            batch = next_batch(calls, tools)
            call, tool = batch[0], tools.get(batch[0].name)
            if not (tool and runs_alone(tool)) or reason_not_to_run(call, reply, tools):
                await self._run_reads(batch, reply)
            elif question := await self._run_alone(tool, call):
                return question
            calls = calls[len(batch) :]
        return None

    async def _run_reads(self, batch: list[ToolCall], reply: Assistant) -> None:
        tools = self.node.tools
        results: dict[int, ToolResult] = {}
        jobs, reused = {}, []
        for index, call in enumerate(batch):
            if why := reason_not_to_run(call, reply, tools):
                results[index] = refusal(call, why)
            elif self.ledger is not None and (earlier := self.ledger.reusable(call)):
                results[index] = ToolResult(earlier.content, call_id=call.id)
                reused.append(index)
            else:
                jobs[index] = (tools[call.name], call, self._context(call))
        if self.watched:
            await announce_start(batch)
        results |= await run_together(jobs, self.node.max_concurrency)
        await self._record(batch, [results[index] for index in range(len(batch))], reused)

    async def _run_alone(self, tool: Tool, call: ToolCall) -> JsonObject | None:
        progress = self.progress
        lost = progress.started or self.unaccounted
        if tool.approval and progress.approved is None and not lost and not call.malformed_args:
            if progress.question is None:
                self.progress = progress = evolve(progress, question=os.urandom(8).hex())
                await self._save()
            question = progress.question
            return {"approval": question, "tool": call.name, "args": call.args, "call_id": call.id}
        if self.watched:
            await announce_start([call])
        if lost:
            result = unknown_outcome(call)
        elif progress.approved is False:
            result = refusal(call, f"approval was denied. {progress.reason or ''}".strip())
        else:
            self.progress = Progress(progress.start, started=True, apart=progress.apart)
            await self._save()
            result = await run_call(tool, call, self._context(call))
        await self._record([call], [result])
        return None

    def _context(self, call: ToolCall) -> ToolContext:
        state = Sight(self.scope, self.seen) if call.name == recall.name else self.state
        return ToolContext(call.id, self.runtime.thread, self.shared.messages, state)

    async def _record(
        self, calls: Sequence[ToolCall], results: Sequence[ToolResult], reused: Sequence[int] = ()
    ) -> None:
        progress = self.progress
        if progress.started or progress.question:
            self.progress = Progress(progress.start, apart=progress.apart)
        saved = self.runtime.state.conversation
        if saved is not self.state.conversation and progress.apart is None:
            # A tool has saved an update of its own, such as a fact to remember.
            self.shared = saved
            self.seen = self.seen.remember(**saved.facts) if self.scope.is_private else saved
        self._append(*results)
        await self._save()
        if self.watched:
            await announce_end(calls, results, reused)

    def _append(self, *messages: Message) -> None:
        if self.scope.name == "ledger":
            # The ledger that these were written after is in no later window.
            messages = tuple(map(after_changed_prefix, messages))
        self.seen = self.seen.append(*messages)
        if self.ledger is not None:
            self.ledger = self.ledger.add(*messages)
        apart = self.progress.apart
        if self.scope.is_private or apart is not None:
            # Other nodes will see these after a prefix that they were not written after.
            trust = self.scope.name == "full"
            messages = tuple(after_changed_prefix(m, trust_fingerprints=trust) for m in messages)
        if apart is not None:
            self.progress = evolve(self.progress, apart=apart.extended(messages))
        if not self.scope.is_private:
            self.shared = self.seen
        else:
            self.shared = self.shared.append(*messages)

    async def _save(self) -> None:
        name, progress, shared = self.runtime.node, self.progress, self.shared

        def apply(state: AgentState) -> AgentState:
            conversation = shared if progress.apart is None else state.conversation
            same = state.progress.get(name) is progress
            nodes = state.progress if same else {**state.progress, name: progress}
            return evolve(state, conversation=conversation, progress=nodes)

        self.state = await self.runtime.save(Update(apply))

    def _finish(self, answer: str) -> Update[AgentState]:
        name, apart = self.runtime.node, self.progress.apart
        shared, at_start = self.shared, self.at_start

        def apply(state: AgentState) -> AgentState:
            conversation = shared
            if apart is not None:
                conversation = state.conversation.compacted_as(at_start).append(*apart)
            return evolve(
                state,
                conversation=conversation,
                outputs={**state.outputs, name.rpartition("/")[2]: answer},
                progress={node: at for node, at in state.progress.items() if node != name},
            )

        return Update(apply)
