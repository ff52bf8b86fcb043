"""An agent as a tool of another agent."""

from collections.abc import Iterable

from loom.agent._briefing import Instructions, written_out
from loom.agent._loop import Loop
from loom.agent._runner import EDITED, CallPaused, CallRunner, CompositeTool
from loom.agent._scopes import ContextScope
from loom.agent._settings import DEFAULT_MEMORY, Settings, offered_tools
from loom.agent._state import AgentState, StateT
from loom.agent._updates import inner_calls_of
from loom.agent._usage import Limits, Meter
from loom.agent._workspace import InnerHost, Workspace
from loom.codec import JsonObject
from loom.llm import Model
from loom.memory import Conversation, InnerCall, Memory
from loom.message import Assistant, BudgetError, StopReason, ToolCall, ToolResult, User
from loom.tool import Tool, ToolError

_PARAMETERS: JsonObject = {
    "type": "object",
    "properties": {
        "request": {
            "type": "string",
            "description": "The task, with all its details. This agent sees nothing else.",
        }
    },
    "required": ["request"],
}


def agent_tool(
    model: Model,
    *,
    name: str,
    description: str,
    tools: Iterable[Tool] = (),
    instructions: Instructions[StateT] = None,
    memory: Memory = DEFAULT_MEMORY,
    context_scope: ContextScope = "compact",
    output_type: object = None,
    limits: Limits | None = None,
    max_iterations: int = 100,
) -> Tool:
    """Make a tool that hands its one argument, `request`, to an agent with a window of its own.

    The result is that agent's answer. It runs with its caller's thread, deps and limits. Its
    progress is saved with the caller's, so its approvals pause the run and survive a restart.

    Args:
        name: The tool's name, which is also added to the path of the sub-agent's events.
        description: Tells the calling model what to ask this agent for.
        limits: Limits on one call of the tool, in addition to the caller's.

    The other arguments, and the errors, are those of `agent_node`.
    """
    settings = Settings(
        model=model,
        tools=offered_tools(tools, output_type),
        instructions=instructions,
        memory=memory,
        context_scope=context_scope,
        output_type=output_type,
        limits=limits or Limits(),
        max_iterations=max_iterations,
    )

    async def work(call: ToolCall, caller: CallRunner) -> ToolResult:
        host = InnerHost(caller.work, Conversation([User(_request_of(call))]))
        scope = settings.scope(await written_out(settings.instructions, caller.work.graph_state))
        own = Workspace(host, host.state, scope, Meter(settings.limits, caller.work.meter))
        try:
            answer = await Loop(name, settings, caller.inside(own)).run()
        except BudgetError as error:
            raise ToolError(f"the task is too large for it. {error}") from error
        if not isinstance(answer, str):
            raise CallPaused(answer)
        last = own.seen.messages[-1]
        if isinstance(last, Assistant) and last.stop_reason is StopReason.MAX_TOKENS:
            answer += "\n[This answer was cut off by the output limit.]"
        return ToolResult(answer, call.id, metadata=_record_of_changes(own.state))

    read_only = not any(tool.changes_things for tool in settings.tools)
    return CompositeTool(
        name, description, _PARAMETERS, read_only=read_only, validate=_request_of, work=work
    )


def _record_of_changes(inner: AgentState) -> JsonObject | None:
    """What the caller's log keeps of a sub-agent's work: the calls that change things."""
    changes = [call for call in inner_calls_of(inner) if call.changes_things]
    if not changes:
        return None
    record = InnerCall.as_metadata(changes)
    edited = any(EDITED in (message.metadata or {}) for message in inner.conversation.messages)
    if edited or any(call.is_error for call in changes):
        # A final answer that the caller's model wrote beside this call must not stand.
        return {**record, EDITED: "inside"}
    return record


def _request_of(call: ToolCall) -> str:
    request = call.args.get("request")
    if not isinstance(request, str) or not request.strip():
        raise ToolError(
            f"{call.name} did not run: it takes one argument, request, which is a text."
        )
    return request
