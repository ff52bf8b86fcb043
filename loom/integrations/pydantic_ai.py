"""Memory for a Pydantic AI agent."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, cast

from loom.errors import MissingExtraError

try:
    from pydantic_ai import AgentRunResult, FunctionToolset, RunContext, Tool
    from pydantic_ai.capabilities import AbstractCapability, CapabilityState
    from pydantic_ai.messages import ModelMessage
    from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
    from pydantic_ai.settings import ModelSettings
except ImportError as error:
    raise MissingExtraError("The Pydantic AI adapter", "pydantic-ai") from error

from loom.codec import JsonObject
from loom.integrations.mirror import Mirror
from loom.integrations.pydantic_ai_messages import (
    UNPROMPTED,
    Flat,
    Run,
    flatten,
    read_entry,
    state_of,
    write_window,
)
from loom.integrations.thinking import budget_off, has_lost_opening_thought
from loom.memory import RECALL_DESCRIPTION, Memory
from loom.message import ToolSpec
from loom.wire import Wire

__all__ = ["MemoryCapability"]

_KEY = "loom_memory"


@dataclass
class _Run:
    """The request whose metadata holds the run's newest compaction."""

    holder: ModelMessage | None = None

    def store(self, record: JsonObject, on: ModelMessage) -> None:
        if self.holder and self.holder.metadata:
            self.holder.metadata = {
                k: v for k, v in self.holder.metadata.items() if k != _KEY
            } or None
        on.metadata = {**(on.metadata or {}), _KEY: record}
        self.holder = on


@dataclass
class MemoryCapability(AbstractCapability[Any]):
    """Sends the model Memory's window, and leaves the run's message history whole.

    Attributes:
        read_only: Names of the tools that change nothing, whose results may leave first.
        recall: Whether the model gets a `recall` tool for what has left the window.
    """

    memory: Memory
    _: KW_ONLY
    read_only: Collection[str] = ()
    recall: bool = True

    _run: ClassVar[CapabilityState[_Run]] = CapabilityState(_Run)

    def __post_init__(self) -> None:
        self._mirror: Mirror[object] = Mirror(self.memory, read_entry, state_of)
        self._read_only = {*self.read_only, *(["recall"] if self.recall else [])}

    @classmethod
    def get_serialization_name(cls) -> None:
        return None  # A Memory holds functions, so no agent spec can describe it.

    def get_toolset(self) -> FunctionToolset[Any] | None:
        async def recall(ctx: RunContext[Any], query: str, page: int = 1) -> str:
            flat = _flatten(ctx, ctx.messages)
            return self._mirror.recall(_key(flat), flat.entries, query, page)

        return (
            FunctionToolset([Tool(recall, description=RECALL_DESCRIPTION)]) if self.recall else None
        )

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        flat = _flatten(ctx, request_context.messages)
        parameters = request_context.model_request_parameters
        window, record = await self._mirror.fit(
            _key(flat),
            flat.entries,
            _stored(flat.history),
            tools=self._specs(parameters),
            instructions=_instructions(parameters, flat),
        )
        if record is not None:
            # Not on the response: `run_stream` stores a copy of that, made before any hook sees it.
            self._run(ctx).store(record, on=ctx.messages[-1])
        settings = request_context.model_settings
        if (off := _budget_off(request_context)) and has_lost_opening_thought(window):
            settings = cast(ModelSettings, {**(settings or {}), **off})
        return replace(
            request_context, messages=write_window(window, flat), model_settings=settings
        )

    async def after_run(
        self, ctx: RunContext[Any], *, result: AgentRunResult[Any]
    ) -> AgentRunResult[Any]:
        # A later run merges neighbouring requests, which drops their metadata.
        holder, history = self._run(ctx).holder, result.all_messages()
        for before, message, after in zip(history, history[1:], history[2:], strict=False):
            if message is holder and before.kind == "request":
                after.metadata = {**(after.metadata or {}), _KEY: _stored([message])}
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


def _flatten(ctx: RunContext[Any], history: Sequence[ModelMessage]) -> Flat:
    return flatten(history, Run(ctx.run_id, has_prompt=ctx.prompt is not None))


def _budget_off(request: ModelRequestContext) -> Wire:
    """The settings that turn off a manual thinking budget, if the request has one."""
    off: Wire = {}
    for model in getattr(request.model, "models", [request.model]):  # A FallbackModel has several.
        settings = {**(model.settings or {}), **(request.model_settings or {})}
        off |= budget_off(settings)
        is_claude = settings.get("thinking") and "claude" in model.model_name
        if is_claude and not model.profile.get("anthropic_supports_adaptive_thinking"):
            off["thinking"] = False  # The host would make a budget of this effort.
    return off


def _key(flat: Flat) -> Hashable:
    return getattr(flat.entries[0], "timestamp", None) if flat.entries else None


def _stored(history: Sequence[ModelMessage]) -> object:
    for message in reversed(history):
        if message.metadata and _KEY in message.metadata:
            return message.metadata[_KEY]
    return None


def _instructions(parameters: ModelRequestParameters, flat: Flat) -> str:
    parts = [*(parameters.instruction_parts or ()), *(part for _, part in flat.standing)]
    texts = (getattr(part, "content", None) for part in parts)
    return "\n\n".join(dict.fromkeys(text for text in texts if isinstance(text, str)))
