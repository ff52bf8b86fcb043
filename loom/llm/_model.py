"""What Loom needs of a model, and how a call to one is reported."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Protocol

from attrs import define, frozen

from loom import tracing
from loom.message import Assistant, Message, ToolSpec, Usage
from loom.stream import (
    Event,
    ModelFinished,
    ModelStarted,
    ReplyDiscarded,
    TextDelta,
    ThinkingDelta,
    current_writer,
    emit,
    wants_text,
    writing_to,
)


class Model(Protocol):
    """Anything that can answer a history: one of Loom's clients, or a class of your own.

    `call_model` also reads these attributes, where a model has them: `name`, `provider`,
    `server` (a host and a port), and `delegates`. A model that sets `delegates = True` passes its
    requests to other models through `call_model`, and only those calls are reported.
    """

    async def invoke(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = ()
    ) -> Assistant:
        """Return the reply to `messages`, which may call `tools`. A failure is a ModelError."""


@frozen
class ModelCall:
    """What one answer from a model used, as `observing_calls` reports it.

    Attributes:
        model: The name that the reply gave, or else the one that was asked for.
        provider: Such as "anthropic" or "gcp.gemini", as OpenTelemetry names them.
        usage: None if the model reported none.
    """

    model: str
    provider: str | None
    usage: Usage | None


@frozen
class _Observer:
    before: Callable[[], object] | None
    after: Callable[[ModelCall], object] | None


@define
class _OpenCall:
    """A call in progress. `counted` says that a call inside it has been given to the observers."""

    outer: "_OpenCall | None"
    counted: bool = False


_observers: ContextVar[tuple[_Observer, ...]] = ContextVar("loom_model_observers", default=())
_open_call: ContextVar[_OpenCall | None] = ContextVar("loom_open_model_call", default=None)


@contextmanager
def observing_calls(
    *,
    before: Callable[[], object] | None = None,
    after: Callable[[ModelCall], object] | None = None,
) -> Iterator[None]:
    """Watch every model call of this block and of the tasks that it starts, muted ones too.

    Blocks nest, and the outer observers see the inner block's calls.

    Args:
        before: Runs before each call, perhaps more than once. It may raise `CallStoppedError`,
            which Loom never retries or takes for the failure of a model.
        after: Runs once for each answer, even one that was billed and then discarded.
    """
    token = _observers.set((*_observers.get(), _Observer(before, after)))
    try:
        yield
    finally:
        _observers.reset(token)


async def call_model(
    model: Model, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()
) -> Assistant:
    """Invoke any model, and report the call to listeners, observers and the tracer.

    Loom's clients do this themselves, and are not reported twice. The model's errors pass through.
    """
    if getattr(model, "delegates", False) is True:
        return await model.invoke(messages, tools=tools)
    return await _announced(model, lambda: model.invoke(messages, tools=tools))


async def reported(model: Model, call: Callable[[], Awaitable[Assistant]]) -> Assistant:
    """Report a client's call. Inside `call_model` it needs no events or span of its own."""
    if _open_call.get() is None:
        return await _announced(model, call)
    return await _counted(model, call)


@asynccontextmanager
async def discarding_on_failure(name: str) -> AsyncIterator[None]:
    """Emit `ReplyDiscarded` if the block fails after the listener has seen part of a reply."""
    outer, has_shown = current_writer(), False
    if outer is None or not wants_text():
        yield
        return

    async def write(event: Event) -> None:
        nonlocal has_shown
        if isinstance(event, TextDelta | ThinkingDelta | ReplyDiscarded):
            has_shown = not isinstance(event, ReplyDiscarded)
        await outer(event)

    try:
        with writing_to(write):
            yield
    except Exception:
        if has_shown:
            await outer(ReplyDiscarded(name))
        raise


def check_with_observers() -> None:
    """Give each observer its chance to stop the call that is about to be made."""
    for observer in _observers.get():
        if observer.before:
            observer.before()


def tell_observers(model: Model, reply: Assistant) -> None:
    """Report what `reply` used."""
    call = ModelCall(reply.model or name_of(model), _provider_of(model), reply.usage)
    for observer in _observers.get():
        if observer.after:
            observer.after(call)


def name_of(model: Model) -> str:
    """Give a model's `name`, or else the name of its class."""
    name = getattr(model, "name", None)
    return name if isinstance(name, str) else type(model).__name__


def _provider_of(model: Model) -> str | None:
    provider = getattr(model, "provider", None)
    return provider if isinstance(provider, str) else None


async def _counted(model: Model, call: Callable[[], Awaitable[Assistant]]) -> Assistant:
    """Make the call. Of calls that nest, only the innermost are counted: they know the provider."""
    this = _OpenCall(_open_call.get())
    token = _open_call.set(this)
    try:
        reply = await call()
    finally:
        _open_call.reset(token)
    if this.outer:
        this.outer.counted = True
    if not this.counted:
        tell_observers(model, reply)
    return reply


async def _announced(model: Model, call: Callable[[], Awaitable[Assistant]]) -> Assistant:
    check_with_observers()
    name = name_of(model)
    await emit(ModelStarted(name))
    with tracing.span(f"chat {name}", _request_attributes(model), client=True) as attributes:
        async with discarding_on_failure(name):
            reply = await _counted(model, call)
        attributes |= _reply_attributes(reply)
    usage = reply.usage
    await emit(
        ModelFinished(
            name,
            reply.stop_reason and reply.stop_reason.value,
            usage.input_tokens if usage else None,
            usage.output_tokens if usage else None,
            cache_read_tokens=usage.cache_read_tokens if usage else 0,
            cache_write_tokens=usage.cache_write_tokens if usage else 0,
            response_model=reply.model,
        )
    )
    return reply


def _request_attributes(model: Model) -> tracing.Attributes:
    attributes: tracing.Attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": name_of(model),
    }
    if provider := _provider_of(model):
        attributes["gen_ai.provider.name"] = provider
    match getattr(model, "server", None):
        case (str(host), int(port)):
            attributes |= {"server.address": host, "server.port": port}
    return attributes


def _reply_attributes(reply: Assistant) -> tracing.Attributes:
    attributes: tracing.Attributes = {}
    if reply.model:
        attributes["gen_ai.response.model"] = reply.model
    if reply.stop_reason:
        attributes["gen_ai.response.finish_reasons"] = (reply.stop_reason.value,)
    if usage := reply.usage:
        attributes["gen_ai.usage.input_tokens"] = usage.input_tokens
        attributes["gen_ai.usage.output_tokens"] = usage.output_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cache_read_tokens
        attributes["gen_ai.usage.cache_creation.input_tokens"] = usage.cache_write_tokens
    return attributes
