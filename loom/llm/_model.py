"""What Loom needs of a model, and how a call to one is reported."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Protocol

from loom import tracing
from loom.message import Assistant, Message, ToolSpec
from loom.stream import ModelFinished, ModelStarted, current_writer, emit


class Model(Protocol):
    """Anything that can answer a history: one of Loom's clients, or a class of your own."""

    async def invoke(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = ()
    ) -> Assistant:
        """Return the reply to `messages`, which may call `tools`. A failure is a ModelError."""


_reporting: ContextVar[bool] = ContextVar("loom_reporting_model_call", default=False)


async def call_model(
    model: Model, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()
) -> Assistant:
    """Invoke any model, emitting `ModelStarted` and `ModelFinished` inside a tracing span.

    Loom's clients do this themselves, and are not reported twice. The events and the span carry
    the model's `name` and `provider` attributes, if it has them. Its errors pass through.
    """
    if tracing.tracer is None and current_writer() is None:
        return await model.invoke(messages, tools=tools)
    return await _report(model, lambda: model.invoke(messages, tools=tools))


async def reported(model: Model, call: Callable[[], Awaitable[Assistant]]) -> Assistant:
    """Report a client's call, unless `call_model` is doing so already."""
    return await (call() if _reporting.get() else _report(model, call))


async def _report(model: Model, call: Callable[[], Awaitable[Assistant]]) -> Assistant:
    name = getattr(model, "name", None)
    name = name if isinstance(name, str) else type(model).__name__
    attributes: tracing.Attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": name}
    if isinstance(provider := getattr(model, "provider", None), str):
        attributes["gen_ai.provider.name"] = provider
    await emit(ModelStarted(name))
    with tracing.span(f"chat {name}", attributes, client=True):
        token = _reporting.set(True)
        try:
            reply = await call()
        finally:
            _reporting.reset(token)
        stop, usage = reply.stop_reason and reply.stop_reason.value, reply.usage
        if stop:
            attributes["gen_ai.response.finish_reasons"] = (stop,)
        if usage:
            attributes["gen_ai.usage.input_tokens"] = usage.input_tokens
            attributes["gen_ai.usage.output_tokens"] = usage.output_tokens
            attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cache_read_tokens
            attributes["gen_ai.usage.cache_creation.input_tokens"] = usage.cache_write_tokens
    tokens = (usage.input_tokens, usage.output_tokens) if usage else (None, None)
    await emit(ModelFinished(name, stop, *tokens))
    return reply
