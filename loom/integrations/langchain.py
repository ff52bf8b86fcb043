"""Memory for LangChain's `create_agent`."""

import atexit
import os
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from threading import Lock
from typing import Annotated, Any, NotRequired, TypeVar, cast

from anyio.from_thread import BlockingPortal, start_blocking_portal
from cachetools import LRUCache, cached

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
    from langgraph.channels import DeltaChannel
    from langgraph.types import Command
except ImportError as error:
    raise MissingExtraError("The LangChain adapter", "langchain") from error

from loom.codec import JsonObject
from loom.integrations._langchain_messages import (
    REASONING,
    from_langchain,
    read_message,
    to_langchain,
    write_content,
)
from loom.integrations._mirror import Fitted, Mirror, Shown
from loom.integrations._recalled_files import with_files_after_results
from loom.integrations._record import RECORD_KEY
from loom.integrations._thinking import budget_off, has_lost_opening_thought
from loom.integrations._vectors import VECTORS_KEY
from loom.memory import RECALL_DESCRIPTION, Memory
from loom.message import Thinking, ToolSpec, User
from loom.stream import writing_to
from loom.wire import Wire

__all__ = ["MemoryMiddleware", "from_langchain", "to_langchain"]

T = TypeVar("T")
_Reply = ModelResponse[Any] | ExtendedModelResponse[Any]


class _MemoryState(AgentState[Any]):
    loom_memory: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]


def _appended(vectors: list[str], updates: Sequence[list[str]]) -> list[str]:
    return [*vectors, *(vector for update in updates for vector in update)]


class _EmbeddingState(_MemoryState):
    # A checkpoint holds only the additions to a DeltaChannel, but the whole of any other key.
    loom_vectors: NotRequired[Annotated[list[str], PrivateStateAttr, DeltaChannel(_appended)]]


class MemoryMiddleware(AgentMiddleware[_MemoryState, Any, Any]):
    """LangChain middleware that sends the model Memory's window, and leaves `messages` whole.

    Put it last in `middleware`, so that it measures the request as the others leave it. After a
    refused file, an oversized request or a context overflow, it calls the model again with less.

    Args:
        memory: The budget, the token counter and any summarizer.
        read_only: The names of the tools that change nothing, whose results may leave first.
        recall: Whether the model gets a `recall` tool for what has left the window.
    """

    state_schema = _MemoryState

    def __init__(
        self, memory: Memory, *, read_only: Collection[str] = (), recall: bool = True
    ) -> None:
        self._mirror: Mirror[BaseMessage] = Mirror(memory, read_message, vars)
        self._read_only = {*read_only, *(["recall"] if recall else [])}
        if memory.embedder is not None:
            self.state_schema = _EmbeddingState
        self.tools = [self._recall_tool()] if recall else []

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> _Reply:
        """LangChain's hook: call the model on the window, and store any new compaction."""
        fitted = _wait_for(self._fit, request)
        while True:
            try:
                return self._accepted(handler(_windowed(request, fitted)), fitted)
            except Exception as error:
                if (recovered := _wait_for(self._mirror.recover, fitted, error)) is None:
                    raise
                fitted = recovered

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> _Reply:
        """The same hook, for `ainvoke` and `astream`."""
        fitted = await self._fit(request)
        while True:
            try:
                return self._accepted(await handler(_windowed(request, fitted)), fitted)
            except Exception as error:
                if (recovered := await self._mirror.recover(fitted, error)) is None:
                    raise
                fitted = recovered

    def _accepted(self, response: ModelResponse[Any], fitted: Fitted) -> _Reply:
        """The response, with an update that stores any new compaction and vectors."""
        self._mirror.keep(fitted)
        stored = {RECORD_KEY: fitted.record(), VECTORS_KEY: fitted.new_vectors}
        update = {key: value for key, value in stored.items() if value}
        return ExtendedModelResponse(response, Command(update=update)) if update else response

    async def _fit(self, request: ModelRequest[Any]) -> Fitted:
        return await self._mirror.fit(
            _thread_key(request.messages),
            request.messages,
            request.state.get(RECORD_KEY),
            tools=[*map(self._spec, request.tools), *_output_schemas(request)],
            instructions=request.system_prompt and str(request.system_prompt),
            vectors=cast(list[str], request.state.get(VECTORS_KEY, [])),
        )

    def _spec(self, tool: BaseTool | dict[str, Any]) -> ToolSpec | JsonObject:
        return tool if isinstance(tool, dict) else _tool_spec(tool, tool.name in self._read_only)[1]

    def _recall_tool(self) -> BaseTool:
        async def recall_async(query: str, runtime: ToolRuntime[Any, Any], page: int = 1) -> object:
            messages = runtime.state["messages"]
            blocks = await self._mirror.recall(_thread_key(messages), messages, query, page)
            return write_content(User(blocks))["content"]

        def recall(query: str, runtime: ToolRuntime[Any, Any], page: int = 1) -> object:
            return _wait_for(recall_async, query, runtime, page)

        return StructuredTool.from_function(recall, recall_async, description=RECALL_DESCRIPTION)


@cached(LRUCache(1024), key=lambda tool, read_only: (id(tool), read_only), lock=Lock())
def _tool_spec(tool: BaseTool, read_only: bool) -> tuple[BaseTool, ToolSpec]:
    """The tool and its spec, which is slow to make. Caching the tool keeps its id from reuse."""
    schema = convert_to_openai_tool(tool)
    parameters = schema.get("function", schema).get("parameters", {})
    return tool, ToolSpec(tool.name, tool.description, parameters, read_only=read_only)


def _thread_key(messages: Sequence[BaseMessage]) -> str | None:
    """A guess at which thread this is. A wrong guess only costs time."""
    return messages[0].id if messages else None


def _output_schemas(request: ModelRequest[Any]) -> Iterator[ToolSpec]:
    """The schemas of a structured response, which LangChain adds to the request later."""
    strategy = request.response_format
    specs = getattr(strategy, "schema_specs", None) or [getattr(strategy, "schema_spec", None)]
    for spec in filter(None, specs):
        yield ToolSpec(spec.name, spec.description, spec.json_schema)


def _wait_for(function: Callable[..., Awaitable[T]], *args: object) -> T:
    """Run an async function for a sync caller."""
    with writing_to(None):  # A graph's listener belongs to another event loop.
        return _portal(os.getpid()).call(function, *args)


@cache
def _portal(process: int) -> BlockingPortal:
    """The event loop on which sync callers run Memory. A forked process gets its own.

    It lasts until the process ends, since a summarizer's connections belong to one loop.
    """
    stack = ExitStack()
    atexit.register(lambda: stack.close() if os.getpid() == process else None)
    return stack.enter_context(start_blocking_portal())


def _windowed(request: ModelRequest[Any], fitted: Fitted) -> ModelRequest[Any]:
    """The request with the window in place of the history."""
    window = [*with_files_after_results(fitted.window())]
    changes: Wire = {"messages": [_to_send(shown, request.messages) for shown in window]}
    in_model, in_settings = budget_off(vars(request.model)), budget_off(request.model_settings)
    if (in_model or in_settings) and has_lost_opening_thought(window):
        changes["model"] = request.model.model_copy(update=in_model)
        changes["model_settings"] = request.model_settings | in_settings
    return request.override(**changes)


def _to_send(shown: Shown, messages: Sequence[AnyMessage]) -> AnyMessage:
    """LangChain's own message where the window shows it whole, or else a shortened copy."""
    message, position, intact = shown
    if position is None:
        return to_langchain([message])[0]
    original = messages[position]
    if intact:
        return original
    fields = write_content(message)
    if isinstance(original, AIMessage):
        fields = {"tool_calls": [], "invalid_tool_calls": [], **fields}
        if REASONING in original.additional_kwargs and not any(
            isinstance(block, Thinking) for block in message.content
        ):
            # It was clipped away. DeepSeek wants the field on a reply with calls, even if empty.
            fields["additional_kwargs"] = {**original.additional_kwargs, REASONING: ""}
    return original.model_copy(update=fields)
