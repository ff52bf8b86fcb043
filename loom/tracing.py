"""OpenTelemetry spans, off until `enable_tracing` is called. Spans hold no message content."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, TypeAlias

from loom.errors import MissingExtraError

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer, TracerProvider

__all__ = ["Attributes", "disable_tracing", "enable_tracing", "span", "tracer"]

Attributes: TypeAlias = dict[str, str | int | bool | tuple[str, ...]]
"""The attributes of a span."""

tracer: "Tracer | None" = None
"""The tracer in use, or None while tracing is off."""


def enable_tracing(provider: "TracerProvider | None" = None) -> None:
    """Trace nodes, model calls, tools and compactions, by default on the global provider."""
    global tracer
    try:
        from opentelemetry import trace
    except ImportError as error:
        raise MissingExtraError("Tracing", "otel") from error
    tracer = trace.get_tracer("loom", tracer_provider=provider)


def disable_tracing() -> None:
    """Stop recording spans."""
    global tracer
    tracer = None


def span(
    name: str, attributes: Attributes, *, client: bool = False
) -> AbstractContextManager[Attributes]:
    """Trace a block. It yields `attributes`; what the block adds to them is recorded too."""
    return nullcontext(attributes) if tracer is None else _span(tracer, name, attributes, client)


@contextmanager
def _span(
    tracer: "Tracer", name: str, attributes: Attributes, client: bool
) -> Iterator[Attributes]:
    from opentelemetry.trace import SpanKind, StatusCode

    # An exception's message may quote content, so only its type is recorded.
    with tracer.start_as_current_span(
        name,
        kind=SpanKind.CLIENT if client else SpanKind.INTERNAL,
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        try:
            yield attributes
        except Exception as error:
            attributes["error.type"] = type(error).__qualname__
            raise
        finally:
            current.set_attributes(attributes)
            if "error.type" in attributes:
                current.set_status(StatusCode.ERROR)
