"""A provider's whole response, read as one assistant message with its usage and stop reason."""

from collections.abc import Sequence

from attrs import evolve

from loom.message import Assistant, Message, StopReason, Usage, WireFormatError
from loom.wire._reading import Wire, optional_nested, token_count


def make_reply(
    read: Sequence[Message], stop: StopReason, usage: Usage | None, model: object = None
) -> Assistant:
    """Join the messages that were read from one response, which may be none, into a reply."""
    first = read[0] if read else Assistant(())
    if not isinstance(first, Assistant):
        raise WireFormatError(f"the reply has the role {first.role.value}")
    reply = evolve(first, content=[block for part in read for block in part.content], usage=usage)
    if stop in (StopReason.END, StopReason.TOOL_CALLS):  # Some servers report one for the other.
        stop = StopReason.TOOL_CALLS if reply.tool_calls else StopReason.END
    return evolve(reply, stop_reason=stop, model=model if isinstance(model, str) else None)


def read_openai_usage(response: Wire, input_key: str, output_key: str) -> Usage | None:
    """Read the usage of either of OpenAI's formats, which differ only in the two keys."""
    usage = optional_nested(response, "usage")
    if not usage:
        return None
    details = optional_nested(usage, f"{input_key}_details")
    cached = token_count(details, "cached_tokens") or token_count(usage, "prompt_cache_hit_tokens")
    return Usage(
        input_tokens=token_count(usage, input_key),
        output_tokens=token_count(usage, output_key),
        cache_read_tokens=cached,
        cache_write_tokens=token_count(details, "cache_write_tokens"),
    )
