"""Memory for a Pydantic AI agent."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, cast

from loom.errors import MissingExtraError

try:
    from pydantic_ai import AgentRunResult, FunctionToolset, RetryModelRequest, RunContext, Tool
    from pydantic_ai.capabilities import AbstractCapability, CapabilityState
    from pydantic_ai.messages import ModelMessage, ModelResponse, UserContent
    from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
    from pydantic_ai.settings import ModelSettings
except ImportError as error:
    raise MissingExtraError("The Pydantic AI adapter", "pydantic-ai") from error

from loom.codec import JsonObject
from loom.integrations._mirror import Fitted, Mirror
from loom.integrations._pydantic_ai_messages import (
    UNPROMPTED,
    FlatHistory,
    HostRun,
    files_in,
    flatten,
    from_pydantic_ai,
    read_entry,
    state_of,
    write_content,
    write_window,
)
from loom.integrations._record import RECORD_KEY
from loom.integrations._thinking import budget_off, has_lost_opening_thought
from loom.integrations._vectors import VECTORS_KEY
from loom.memory import RECALL_DESCRIPTION, Memory
from loom.message import ToolSpec
from loom.wire import Wire

__all__ = ["MemoryCapability", "from_pydantic_ai"]


@dataclass
class _Step:
    """One model request, which may take several attempts.

    Attributes:
        flat: The whole history.
        request: The history's last message, on which a compaction is stored.
        fitted: The window to send.
        recovered: Whether that window replaces one that was refused.
    """

    flat: FlatHistory
    request: ModelMessage
    fitted: Fitted
    recovered: bool = False


@dataclass
class _RunState:
    """A run's newest step, and the message that holds its newest compaction."""

    step: _Step | None = None
    holder: ModelMessage | None = None

    def store(self, record: JsonObject, on: ModelMessage) -> None:
        """Put `record` in the metadata of `on`, and remove the run's previous record."""
        if self.holder and self.holder.metadata:
            self.holder.metadata = {
                k: v for k, v in self.holder.metadata.items() if k != RECORD_KEY
            } or None
        on.metadata = {**(on.metadata or {}), RECORD_KEY: record}
        self.holder = on


@dataclass
class MemoryCapability(AbstractCapability[Any]):
    """A Pydantic AI capability that sends the model Memory's window, and leaves the history whole.

    After a refused file, an oversized request or a context overflow, it tries again with less.

    Attributes:
        memory: The budget, the token counter and any summarizer.
        read_only: The names of the tools that change nothing, whose results may leave first.
        recall: Whether the model gets a `recall` tool for what has left the window.
    """

    memory: Memory
    _: KW_ONLY
    read_only: Collection[str] = ()
    recall: bool = True

    _run: ClassVar[CapabilityState[_RunState]] = CapabilityState(_RunState)

    def __post_init__(self) -> None:
        self._mirror: Mirror[object] = Mirror(self.memory, read_entry, state_of)
        self._read_only = {*self.read_only, *(["recall"] if self.recall else [])}

    @classmethod
    def get_serialization_name(cls) -> None:
        """None: a Memory holds functions, so no agent spec can describe it."""
        return

    def get_toolset(self) -> FunctionToolset[Any] | None:
        """The toolset with `recall`, unless that is turned off."""

        async def recall(
            ctx: RunContext[Any], query: str, page: int = 1
        ) -> str | list[UserContent]:
            flat = _flatten(ctx, ctx.messages)
            blocks = await self._mirror.recall(_thread_key(flat), flat.entries, query, page)
            return write_content(blocks, files_in(flat.entries))

        return (
            FunctionToolset([Tool(recall, description=RECALL_DESCRIPTION)]) if self.recall else None
        )

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Pydantic AI's hook: replace the request's messages with the window."""
        flat = _flatten(ctx, request_context.messages)
        parameters = request_context.model_request_parameters
        fitted = await self._mirror.fit(
            _thread_key(flat),
            flat.entries,
            _stored_record(flat.history),
            tools=self._specs(parameters),
            instructions=_instructions(parameters, flat),
            vectors=_stored_vectors(flat.history) if self.memory.embedder else None,
        )
        # It goes on the request, since `run_stream` copies the response before a hook sees it.
        run = self._run(ctx)
        run.step = _Step(flat, ctx.messages[-1], fitted)
        if record := fitted.record():
            run.store(record, on=run.step.request)
        _add_vectors(run.step.request, fitted.new_vectors)
        return _windowed(request_context, run.step)

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        """Pydantic AI's hook: ask for another attempt if a smaller request may be accepted."""
        step = self._run(ctx).step
        if step is None or (recovered := await self._mirror.recover(step.fitted, error)) is None:
            raise error
        step.fitted, step.recovered = recovered, True
        raise RetryModelRequest

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Pydantic AI's hook: give a further attempt the smaller window."""
        step = self._run(ctx).step
        return _windowed(request_context, step) if step and step.recovered else request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        """Pydantic AI's hook: remember the smaller window, now that it has been accepted."""
        run = self._run(ctx)
        if run.step and run.step.recovered and (record := run.step.fitted.record()):
            self._mirror.keep(run.step.fitted)
            run.store(record, on=run.step.request)
        return response

    async def after_run(
        self, ctx: RunContext[Any], *, result: AgentRunResult[Any]
    ) -> AgentRunResult[Any]:
        """Pydantic AI's hook: leave in the history's metadata what the next run will need."""
        # A later run merges neighbouring requests and drops their metadata. If that will happen
        # to the request that holds the compaction, copy the compaction to the message after it.
        # Its vectors are moved there too.
        holder, history = self._run(ctx).holder, result.all_messages()
        for before, message, after in zip(history, history[1:], history[2:], strict=False):
            if message is holder and before.kind == "request":
                after.metadata = {**(after.metadata or {}), RECORD_KEY: _stored_record([message])}
            if before.kind == message.kind == "request" and message.metadata:
                _add_vectors(after, message.metadata.pop(VECTORS_KEY, ()))
        if ctx.prompt is None:
            for reply in [m for m in result.new_messages() if m.kind == "response"][:1]:
                reply.metadata = {**(reply.metadata or {}), UNPROMPTED: True}
        return result

    def _specs(self, parameters: ModelRequestParameters) -> list[ToolSpec]:
        specs = [
            ToolSpec(
                tool.name,
                tool.description or "",
                tool.parameters_json_schema,
                read_only=tool.name in self._read_only,
            )
            for tool in (*parameters.function_tools, *parameters.output_tools)
            if not tool.defer_loading or tool.name in parameters.revealed_tool_names
        ]
        if parameters.output_object and not parameters.output_tools:
            specs.append(ToolSpec("output", "", parameters.output_object.json_schema))
        return specs


def _flatten(ctx: RunContext[Any], history: Sequence[ModelMessage]) -> FlatHistory:
    return flatten(history, HostRun(ctx.run_id, has_prompt=ctx.prompt is not None))


def _windowed(request: ModelRequestContext, step: _Step) -> ModelRequestContext:
    """The request with the window in place of its messages."""
    window, settings = step.fitted.window(), request.model_settings
    if (off := _budget_off(request)) and has_lost_opening_thought(window):
        settings = cast(ModelSettings, {**(settings or {}), **off})
    return replace(request, messages=write_window(window, step.flat), model_settings=settings)


def _budget_off(request: ModelRequestContext) -> Wire:
    """The settings that turn off a manual thinking budget, if the request has one."""
    off: Wire = {}
    for model in getattr(request.model, "models", [request.model]):  # A FallbackModel has several.
        settings = {**(model.settings or {}), **(request.model_settings or {})}
        off |= budget_off(settings)
        is_claude = settings.get("thinking") and "claude" in model.model_name
        if is_claude and not model.profile.get("anthropic_supports_adaptive_thinking"):
            off["thinking"] = False  # Pydantic AI would turn this effort into a manual budget.
    return off


def _thread_key(flat: FlatHistory) -> Hashable:
    """A guess at which thread this is. A wrong guess only costs time."""
    return getattr(flat.entries[0], "timestamp", None) if flat.entries else None


def _stored_record(history: Sequence[ModelMessage]) -> object:
    """The newest compaction in the history's metadata, if any."""
    for message in reversed(history):
        if message.metadata and RECORD_KEY in message.metadata:
            return message.metadata[RECORD_KEY]
    return None


def _stored_vectors(history: Sequence[ModelMessage]) -> list[str]:
    """The vectors in the history's metadata."""
    return [vector for m in history if m.metadata for vector in m.metadata.get(VECTORS_KEY, ())]


def _add_vectors(message: ModelMessage, vectors: Sequence[str]) -> None:
    if vectors:
        held = _stored_vectors([message])
        message.metadata = {**(message.metadata or {}), VECTORS_KEY: [*held, *vectors]}


def _instructions(parameters: ModelRequestParameters, flat: FlatHistory) -> str:
    parts = [*(parameters.instruction_parts or ()), *(part for _, part in flat.standing)]
    texts = (getattr(part, "content", None) for part in parts)
    return "\n\n".join(dict.fromkeys(text for text in texts if isinstance(text, str)))
