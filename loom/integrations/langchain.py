"""Memory for LangChain's `create_agent`."""

import atexit
import os
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Annotated, Any, NotRequired, cast

from anyio.from_thread import BlockingPortal, start_blocking_portal

from loom.errors import MissingExtraError

try:
    from langchain.agents.middleware.types import (
        AgentMiddleware,
        AgentState,
        ExtendedModelResponse,
        ModelRequest,
        ModelResponse,
        PrivateStateAttr,
    )
    from langchain.tools import ToolRuntime
    from langchain_core.messages import AIMessage, AnyMessage, BaseMessage
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.types import Command
except ImportError as error:
    raise MissingExtraError("The LangChain adapter", "langchain") from error

from loom.codec import JsonObject
from loom.integrations.langchain_blocks import write_content
from loom.integrations.langchain_messages import from_langchain, read_message, to_langchain
from loom.integrations.mirror import Fitted, Mirror, Recent, Shown
from loom.integrations.thinking import budget_off, has_lost_opening_thought
from loom.memory import RECALL_DESCRIPTION, Memory
from loom.message import ToolSpec
from loom.stream import writing_to
from loom.wire import Wire

__all__ = ["MemoryMiddleware", "from_langchain", "to_langchain"]

_Reply = ModelResponse[Any] | ExtendedModelResponse[Any]
_TOOLS_KEPT = 1024


class MemoryState(AgentState[Any]):
    loom_memory: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]


class MemoryMiddleware(AgentMiddleware[MemoryState, Any, Any]):
    """Sends the model Memory's window, and leaves the agent's `messages` whole.

    Args:
        read_only: Names of the tools that change nothing, whose results may leave first.
        recall: Whether the model gets a `recall` tool for what has left the window.
    """

    state_schema = MemoryState

    def __init__(
        self, memory: Memory, *, read_only: Collection[str] = (), recall: bool = True
    ) -> None:
        self._mirror: Mirror[BaseMessage] = Mirror(memory, read_message, vars)
        self._needs_loop = memory.summarizer is not None
        self._read_only = frozenset(read_only)
        self._specs: Recent[int, tuple[BaseTool, ToolSpec]] = Recent(_TOOLS_KEPT)
        self.tools = [self._recall_tool()] if recall else []

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> _Reply:
        fitted = self._fit_now(request)
        return _with_record(handler(_windowed(request, fitted)), fitted)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> _Reply:
        fitted = await self._fit(request)
        return _with_record(await handler(_windowed(request, fitted)), fitted)

    async def _fit(self, request: ModelRequest[Any]) -> Fitted:
        return await self._mirror.fit(
            _key(request.messages),
            request.messages,
            request.state.get("loom_memory"),
            tools=[*map(self._spec, request.tools), *_output_schemas(request)],
            instructions=request.system_prompt and str(request.system_prompt),
        )

    def _fit_now(self, request: ModelRequest[Any]) -> Fitted:
        with writing_to(None):
            if self._needs_loop:
                return cast(Fitted, _portal(os.getpid()).call(self._fit, request))
            try:
                # With no summarizer and no listener, a fit never waits, so it needs no event loop.
                self._fit(request).send(None)
            except StopIteration as done:
                return cast(Fitted, done.value)
        raise AssertionError("A fit without a summarizer has waited.")

    def _spec(self, tool: BaseTool | dict[str, Any]) -> ToolSpec | JsonObject:
        if isinstance(tool, dict):
            return tool
        # The entry holds the tool, so that no other object can take its id.
        if not (known := self._specs.get(id(tool))):
            schema = convert_to_openai_tool(tool)
            parameters = schema.get("function", schema).get("parameters", {})
            read_only = tool.name in self._read_only or any(tool is own for own in self.tools)
            known = tool, ToolSpec(tool.name, tool.description, parameters, read_only=read_only)
            self._specs.put(id(tool), known)
        return known[1]

    def _recall_tool(self) -> BaseTool:
        def recall(query: str, runtime: ToolRuntime[Any, Any], page: int = 1) -> str:
            messages = runtime.state["messages"]
            return self._mirror.recall(_key(messages), messages, query, page)

        return StructuredTool.from_function(recall, description=RECALL_DESCRIPTION)


def _key(messages: Sequence[BaseMessage]) -> str | None:
    return messages[0].id if messages else None


def _output_schemas(request: ModelRequest[Any]) -> Iterator[ToolSpec]:
    """The schemas of a structured response, which LangChain adds to the request later."""
    strategy = request.response_format
    specs = getattr(strategy, "schema_specs", None) or [getattr(strategy, "schema_spec", None)]
    for spec in filter(None, specs):
        yield ToolSpec(spec.name, spec.description, spec.json_schema)


@cache
def _portal(process: int) -> BlockingPortal:
    """One lasting event loop for sync callers, since a model's connections belong to a loop."""
    stack = ExitStack()
    atexit.register(lambda: stack.close() if os.getpid() == process else None)
    return stack.enter_context(start_blocking_portal())


def _windowed(request: ModelRequest[Any], fitted: Fitted) -> ModelRequest[Any]:
    changes: Wire = {"messages": [_to_send(shown, request.messages) for shown in fitted.window]}
    in_model, in_settings = budget_off(vars(request.model)), budget_off(request.model_settings)
    if (in_model or in_settings) and has_lost_opening_thought(fitted.window):
        changes["model"] = request.model.model_copy(update=in_model)
        changes["model_settings"] = request.model_settings | in_settings
    return request.override(**changes)


def _to_send(shown: Shown, messages: Sequence[AnyMessage]) -> AnyMessage:
    message, position, intact = shown
    if position is None:
        return to_langchain([message])[0]
    original = messages[position]
    if intact:
        return original
    fields = write_content(message)
    if isinstance(original, AIMessage):
        fields = {"tool_calls": [], "invalid_tool_calls": [], **fields}
    return original.model_copy(update=fields)


def _with_record(response: ModelResponse[Any], fitted: Fitted) -> _Reply:
    if fitted.record is None:
        return response
    return ExtendedModelResponse(response, Command(update={"loom_memory": fitted.record}))
