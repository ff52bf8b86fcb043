"""Memory for the OpenAI Agents SDK."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextvars import ContextVar
from threading import Lock
from typing import Any, Generic, cast

from attrs import define
from cachetools import LRUCache, cached
from typing_extensions import TypeVar

from loom.errors import ConfigError, MissingExtraError

try:
    from agents import (
        Agent,
        AgentOutputSchema,
        AgentOutputSchemaBase,
        FunctionTool,
        Handoff,
        RetryDecision,
        RetryPolicyContext,
        RunContextWrapper,
        ToolOutputFileContent,
        ToolOutputImage,
        ToolOutputText,
        TResponseInputItem,
        function_tool,
    )
    from agents.models.fake_id import FAKE_RESPONSES_ID
    from agents.run_config import CallModelData, ModelInputData
except ImportError as error:
    raise MissingExtraError("The OpenAI Agents SDK adapter", "openai-agents") from error

from loom.integrations._mirror import Fitted, Mirror
from loom.integrations._openai_agents_items import RESULTS, group_items, read_entry, write_window
from loom.integrations._openai_agents_store import ThreadStore
from loom.integrations._recalled_files import with_files_after_results
from loom.memory import RECALL_DESCRIPTION, Memory
from loom.message import Block, ToolSpec, User
from loom.storage import Store
from loom.wire import Wire
from loom.wire.openai_responses import to_openai_responses

__all__ = ["MemoryFilter"]

Context = TypeVar("Context", default=Any)
_Output = ToolOutputText | ToolOutputImage | ToolOutputFileContent


@define
class _Request:
    """The newest model request of a run.

    Attributes:
        owner: The filter that made it.
        data: What the SDK gave the filter.
        entries: The whole history.
        first: The request as it was first fitted.
        newest: The request after any recoveries.
        sent: What the filter returned. The SDK reads it again for a retry.
    """

    owner: "MemoryFilter[Any]"
    data: CallModelData[Any]
    entries: list[list[Wire]]
    first: Fitted
    newest: Fitted
    sent: ModelInputData


# The SDK shows the history to neither tools nor retry policies, but runs both in the filter's
# context or in a copy of it.
_request: ContextVar[_Request | None] = ContextVar("loom_agents_request", default=None)


class MemoryFilter(Generic[Context]):
    """A `call_model_input_filter` that sends the model Memory's window, and leaves sessions whole.

    Args:
        memory: The budget, the token counter and any summarizer.
        read_only: The names of the tools that change nothing, whose results may leave first.
        store: Where to keep compactions and vectors for other processes. The SDK has no such place.
        namespace: Gives a thread's own namespace in `store`, from the context of its run.

    Attributes:
        recall_tool: Lets the model read what has left the window. Add it to each agent's `tools`.

    Raises:
        ConfigError: if only one of `store` and `namespace` is given.
    """

    def __init__(
        self,
        memory: Memory,
        *,
        read_only: Collection[str] = (),
        store: Store | None = None,
        namespace: Callable[[Context], tuple[str, ...]] | None = None,
    ) -> None:
        if (store is None) != (namespace is None):
            raise ConfigError("MemoryFilter takes `store` and `namespace` together, or neither.")
        self._mirror: Mirror[list[Wire]] = Mirror(memory, read_entry, lambda entry: entry)
        self._read_only = {*read_only, "recall"}
        self._store, self._namespace = store, namespace
        self._embeds = memory.embedder is not None
        self.recall_tool: FunctionTool = self._recall_tool()

    async def __call__(self, data: CallModelData[Context]) -> ModelInputData:
        """The SDK's hook: the request with the window in place of the history.

        Raises:
            ConfigError: if the history is kept on the provider's server.
        """
        items = cast("list[Wire]", data.model_data.input)
        if items and all(item.get("type") in RESULTS for item in items):
            raise ConfigError(
                "MemoryFilter needs the whole history, but was given only tools' results. "
                "Use a session in place of `previous_response_id` or `conversation_id`."
            )
        entries, instructions = group_items(items), data.model_data.instructions
        key, stored = _thread_key(items), self._thread_store(data)
        # Within a turn nobody else adds vectors, so they are not read again for each round.
        last = _request.get()
        in_turn = (
            last
            and last.owner is self
            and last.first.key == key
            and items
            and items[-1].get("role") != "user"
        )
        fitted = await self._mirror.fit(
            key,
            entries,
            await stored.record() if stored else None,
            tools=await self._specs(data),
            instructions=instructions,
            vectors=await stored.vectors() if stored and self._embeds and not in_turn else None,
        )
        if stored and fitted.thread.compaction and not fitted.is_stored:
            await stored.replace_record(fitted.thread.compaction)
        if stored and fitted.new_vectors:
            await stored.add_vectors(fitted.new_vectors)
        sent = ModelInputData(_items_to_send(fitted, entries), instructions)
        _request.set(_Request(self, data, entries, fitted, fitted, sent))
        return sent

    @staticmethod  # The SDK copies its settings, and a bound method would take the filter along.
    async def retry_policy(context: RetryPolicyContext) -> RetryDecision:
        """A policy for `ModelRetrySettings`, which retries with less after a refusal.

        It acts on a refused file, an oversized request and a context overflow.
        """
        request = _request.get()
        if request is None:
            return RetryDecision(retry=False)
        recovered = await request.owner._mirror.recover(request.newest, context.error)
        # The SDK does not say when a request succeeds. So each recovery is kept at once, and is
        # taken back when the next attempt fails beyond recovery.
        newest = recovered or request.first
        if newest is not request.newest:
            request.newest = newest
            request.sent.input[:] = _items_to_send(newest, request.entries)
            request.owner._mirror.keep(newest)
            if stored := request.owner._thread_store(request.data):
                await stored.replace_record(newest.thread.compaction)
        return RetryDecision(retry=recovered is not None, delay=0 if recovered else None)

    def _thread_store(self, data: CallModelData[Context]) -> ThreadStore | None:
        if self._store is None or self._namespace is None:
            return None
        namespace = self._namespace(cast(Context, data.context))
        if isinstance(namespace, str):
            raise ConfigError(f"`namespace` must give a tuple of strings, not {namespace!r}.")
        return ThreadStore.of(self._store, namespace, data.model_data.input[:1])

    async def _specs(self, data: CallModelData[Context]) -> list[ToolSpec]:
        """The schemas in the request. The SDK does not give a filter those that it has chosen."""
        agent, tools = data.agent, data.agent.tools
        if agent.mcp_servers:
            tools = [*tools, *await agent.get_mcp_tools(RunContextWrapper(data.context))]
        specs = [
            ToolSpec(
                tool.name,
                tool.description,
                tool.params_json_schema,
                read_only=tool.name in self._read_only,
            )
            for tool in tools
            if isinstance(tool, FunctionTool) and tool.is_enabled
        ]
        specs += map(_handoff_spec, agent.handoffs)
        if agent.output_type not in (None, str):
            specs += _output_specs(agent.output_type)[1]
        return specs

    def _recall_tool(self) -> FunctionTool:
        async def recall(
            context: RunContextWrapper[Any], query: str, page: int = 1
        ) -> str | list[_Output]:
            request = _request.get()
            if request is None or request.owner is not self or not _is_of_run(request, context):
                return "Earlier messages could not be read in this step. Try once more."
            blocks = await self._mirror.recall(request.first.key, request.entries, query, page)
            return _tool_output(blocks)

        return function_tool(recall, description_override=RECALL_DESCRIPTION)


def _is_of_run(request: _Request, run: RunContextWrapper[Any]) -> bool:
    """Whether this run made the request, and not an earlier one in the same task, or its caller."""
    given = [item.get("content") for item in run.turn_input]
    seen = [item.get("content") for item in request.data.model_data.input[: len(given)]]
    return request.data.context is run.context and given == seen


def _thread_key(items: Sequence[Wire]) -> Hashable:
    """The first id in the history, or its opening items while it has none."""
    ids = (item.get("call_id") or item.get("id") for item in items)
    return next((id for id in ids if id and id != FAKE_RESPONSES_ID), None) or repr(items[:3])


def _items_to_send(fitted: Fitted, entries: Sequence[list[Wire]]) -> list[TResponseInputItem]:
    items = write_window(with_files_after_results(fitted.window()), entries)
    return cast("list[TResponseInputItem]", items)


def _handoff_spec(handoff: Agent[Any] | Handoff[Any, Any]) -> ToolSpec:
    if isinstance(handoff, Handoff):
        return ToolSpec(handoff.tool_name, handoff.tool_description, handoff.input_json_schema)
    return ToolSpec(
        Handoff.default_tool_name(handoff), Handoff.default_tool_description(handoff), {}
    )


@cached(LRUCache(256), key=id, lock=Lock())
def _output_specs(output: Any) -> tuple[object, list[ToolSpec]]:
    """The output type and its schema, which is slow to make. Caching the type keeps its id."""
    if isinstance(output, AgentOutputSchemaBase):
        schema = output
    else:
        schema = AgentOutputSchema(output, strict_json_schema=False)
    return output, [] if schema.is_plain_text() else [ToolSpec("output", "", schema.json_schema())]


def _tool_output(blocks: Sequence[Block]) -> str | list[_Output]:
    """What a function tool returns to give the model these blocks."""
    content = dict(to_openai_responses([User(blocks)])[0])["content"]
    return content if isinstance(content, str) else [*map(_output_part, content)]


def _output_part(part: Wire) -> _Output:
    fields = {name: value for name, value in part.items() if name != "type"}
    if part["type"] == "input_text":
        return ToolOutputText(**fields)
    if part["type"] == "input_image":
        return ToolOutputImage(**fields)
    return ToolOutputFileContent(**fields)
