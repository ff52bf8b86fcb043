"""How a tool of your own sends calls to other tools through the agent that runs it."""

import secrets
import time
from collections.abc import Iterable, Sequence

from attrs import evolve

from loom.agent._runner import CallPaused, CallRunner
from loom.agent._scopes import Scope
from loom.agent._usage import Limits, Meter
from loom.agent._workspace import InnerHost, Workspace
from loom.codec import Json, JsonObject
from loom.memory import Conversation
from loom.message import Assistant, Message, ToolCall, ToolResult, User
from loom.message.clip import compact_json
from loom.message.history import unit_end
from loom.tool import Tool, ToolError

_OTHER_CALLS = "when it was resumed, it asked for other calls than it had before."


class InnerCalls:
    """Runs a `CompositeTool`'s calls as an agent runs a model's, and replays the saved ones.

    Args:
        caller: What the tool's `work` was given.
        tools: What the inner calls may name.
    """

    def __init__(self, caller: CallRunner, tools: Iterable[Tool]) -> None:
        progress = caller.work.progress
        self._seed = progress.seed or {"random": secrets.randbits(48), "time": time.time()}
        caller.work.progress = evolve(progress, seed=self._seed)
        host = InnerHost(caller.work, Conversation([User("")]))
        scope = Scope("compact", caller.work.scope.memory, tuple(tools), None)
        self._work = Workspace(host, host.state, scope, Meter(Limits()))
        self._runner = caller.inside(self._work)
        self._position = 1  # A log opens with a request, which is empty here.

    @property
    def messages(self) -> Sequence[Message]:
        """The calls so far, those of earlier runs too: a reply for each `run`, then its results."""
        return self._work.seen.messages[1:]

    @property
    def seed(self) -> JsonObject:
        """A `random` integer and a Unix `time`, which every run of this call gets again."""
        return self._seed

    async def run(self, *calls: ToolCall) -> list[ToolResult]:
        """Return the result of each call. Await one `run` at a time.

        Read-only neighbours run together, and the others one at a time and at most once. If an
        earlier run got this far, its saved results are returned.

        Raises:
            CallPaused: A call needs approval. Let it pass.
            ToolError: An earlier run made other calls at this point.
        """
        if not calls:
            return []
        start, log, question = self._position, self._work.seen.messages, None
        if start == len(log):
            self._runner.append(self._reply_of(calls))
            question = await self._runner.run(calls)
        elif _asked_in(log[start]) != _described(calls):
            raise ToolError(_OTHER_CALLS)
        elif unit_end(log, start) == len(log):
            question = await self._runner.run_waiting()
        if question:
            raise CallPaused(question)
        log = self._work.seen.messages
        self._position = unit_end(log, start)
        return [m for m in log[start : self._position] if isinstance(m, ToolResult)]

    def finish(self) -> None:
        """Say that no more calls follow. Raises `ToolError` if an earlier run had made more."""
        if self._position < len(self._work.seen.messages):
            raise ToolError(_OTHER_CALLS)

    def _reply_of(self, calls: Sequence[ToolCall]) -> Assistant:
        names = {call.name for call in calls}
        called = [tool for tool in self._work.scope.tools if tool.name in names]
        if any(tool.approval for tool in called):
            # A reviewer may edit the calls, and a replay will still ask for the original ones.
            return Assistant(calls, metadata={"asked": _described(calls)})
        return Assistant(calls)


def _described(calls: Sequence[ToolCall]) -> str:
    return compact_json([[call.name, call.args] for call in calls])


def _asked_in(reply: Message) -> Json:
    assert isinstance(reply, Assistant)
    return (reply.metadata or {}).get("asked") or _described(reply.tool_calls)
