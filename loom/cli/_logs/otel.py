"""OpenTelemetry spans that record model calls by the GenAI conventions.

Each span holds one request and its reply. The next request repeats that reply, which is how the
spans of a conversation are found and joined.
"""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import accumulate
from typing import Any

from attrs import define, frozen

from loom.cli._errors import CommandError
from loom.cli._files import TopLevelValue
from loom.cli._formats import describe, tool_specs
from loom.cli._logs.log import (
    Entry,
    Log,
    LogFormat,
    Reading,
    as_text,
    file_block,
    objects,
    reading_at,
    string,
)
from loom.cli._terminal import counted
from loom.message import (
    Assistant,
    Block,
    Message,
    Opaque,
    System,
    Text,
    Thinking,
    ToolResult,
    ToolSpec,
    User,
    WireFormatError,
    from_openai,
)
from loom.message.history import instructions_end
from loom.wire import Wire, read_call

_FORMAT = "otel"
_INPUT = "gen_ai.input.messages"
_OUTPUT = "gen_ai.output.messages"
_OPERATION = "gen_ai.operation.name"
_MODEL_CALLS = ("chat", "generate_content", "text_completion", None)
_CONTAINERS = ("resourceSpans", "scopeSpans", "resource_spans", "scope_spans", "spans")
_ID_KEYS = ("span_id", "spanId")
_START_KEYS = ("startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime")
_CLASSES: dict[str, type[System | User | Assistant]] = {
    "system": System,
    "developer": System,
    "user": User,
    "tool": User,
    "assistant": Assistant,
    "model": Assistant,
}


@frozen
class _Span:
    """One model call. `scope` is the id of its conversation, or else of its trace."""

    where: str
    scope: str
    start: float
    instructions: list[Message]
    request: list[Message]
    reply: list[Message]
    tools: list[ToolSpec]


@define
class _Conversation:
    """The spans joined so far. `answered` is the number of entries up to the newest reply."""

    newest: _Span
    entries: list[Entry]
    answered: int = 0


def is_record(data: object) -> bool:
    """Whether `data` is a span, or holds some."""
    return next(_spans_in(data), None) is not None


def _spans_in(data: object) -> Iterator[Wire]:
    if isinstance(data, list):
        for item in data:
            yield from _spans_in(item)
    elif isinstance(data, dict) and "role" not in data and "messages" not in data:
        if "attributes" in data and data.keys() & {*_ID_KEYS, *_START_KEYS, "context"}:
            yield data
        for key in _CONTAINERS:
            yield from _spans_in(data.get(key))


def read(name: str, values: Sequence[TopLevelValue]) -> Reading:
    """Join the model calls into conversations. Spans of tools and agents repeat what they hold."""
    spans, unrecorded = [], 0
    found = (data for value in values for data in _spans_in(value.data))
    for index, data in enumerate(found):
        with reading_at(f"{name}: span {index}"):
            attributes = _attributes(data)
            if attributes.get(_OPERATION) in _MODEL_CALLS and attributes.get(_INPUT):
                spans.append(_span(f"span {index}", data, attributes))
            elif _OPERATION in attributes and attributes[_OPERATION] in _MODEL_CALLS:
                unrecorded += 1
    if not spans:
        raise CommandError(
            f"{name} holds OpenTelemetry spans, but no model call among them has `{_INPUT}`. "
            "Turn on the capture of message content where they are recorded."
        )
    reading = Reading()
    conversations = _joined(sorted(spans, key=lambda span: span.start))
    for conversation in conversations:
        span = conversation.newest
        entries = [*(Entry(span.where, m) for m in span.instructions), *conversation.entries]
        title = f"ending in {span.where}" if len(conversations) > 1 else None
        reading.logs.append(Log(name, LogFormat.OTEL, entries, title, span.tools))
    if unrecorded:
        reading.notes.append(f"Left out {counted(unrecorded, 'model call')} with no `{_INPUT}`.")
    return reading


def _attributes(span: Wire) -> Wire:
    """The attributes of a span and of its events, where some exporters put the messages."""
    merged: Wire = {}
    for holder in (*objects(span.get("events") or [], "events"), span):
        given = holder.get("attributes") or {}
        merged |= given if isinstance(given, dict) else _from_pairs(given)
    return merged


def _from_pairs(pairs: object) -> Wire:
    return {string(p, "key"): _from_otlp(p.get("value")) for p in objects(pairs, "attributes")}


def _from_otlp(value: Any) -> Any:
    """Unwrap a value that OTLP has tagged with its type."""
    match value:
        case {"arrayValue": dict(array)}:
            return [_from_otlp(item) for item in objects(array.get("values", []), "values")]
        case {"kvlistValue": dict(pairs)}:
            return _from_pairs(pairs.get("values", []))
        case {"intValue": str(digits)} if digits.removeprefix("-").isdecimal() and len(digits) < 21:
            return int(digits)
        case dict():
            return next(iter(value.values()), None)
    return value


def _span(where: str, data: Wire, attributes: Wire) -> _Span:
    request = [m for item in _listed(attributes, _INPUT) for m in _messages(item)]
    # Several outputs are alternative replies.
    reply = [m for item in _listed(attributes, _OUTPUT)[:1] for m in _messages(item)]
    first = instructions_end(request)
    instructions = request[:first]
    if not instructions and (given := attributes.get("gen_ai.system_instructions")):
        is_plain = isinstance(given, str) and not given.startswith("[")
        parts = [] if is_plain else _listed(attributes, "gen_ai.system_instructions")
        instructions = [System(given if is_plain else map(_block, parts))]
    context = data["context"] if isinstance(data.get("context"), dict) else data
    trace = context.get("trace_id") or context.get("traceId")
    scope = str(attributes.get("gen_ai.conversation.id") or trace)
    tools = tool_specs(_listed(attributes, "gen_ai.tool.definitions"))
    return _Span(where, scope, _start(data), instructions, request[first:], reply, tools)


def _start(span: Wire) -> float:
    start = next((span[key] for key in _START_KEYS if key in span), None) or 0
    try:
        if isinstance(start, str) and ":" in start:
            return datetime.fromisoformat(start).timestamp()
        return float(start)
    except (TypeError, ValueError, OverflowError):
        raise WireFormatError(f"its start, {describe(start)}, is not a time") from None


def _listed(attributes: Wire, key: str) -> list[Wire]:
    """An attribute that holds a list of objects, or that list as JSON text."""
    value = attributes.get(key) or []
    try:
        return objects(json.loads(value) if isinstance(value, str) else value, key)
    except (json.JSONDecodeError, RecursionError):
        raise WireFormatError(
            f"`{key}` is not valid JSON. Did a limit on the length of attributes cut it short?"
        ) from None


def _messages(item: Wire) -> Sequence[Message]:
    if "parts" not in item and item.keys() & {"content", "tool_calls"}:
        return from_openai([item])  # Some libraries record what they sent, unconverted.
    role = string(item, "role")
    if role not in _CLASSES:
        raise WireFormatError(f"Loom has no message for the role {role[:60]!r}")
    results, blocks = [], []
    for part in objects(item.get("parts"), "parts"):
        if part.get("type") == "tool_call_response" and _CLASSES[role] is User:
            value = part.get("response", part.get("result", ""))
            results.append(ToolResult([as_text(value)], str(part.get("id") or "")))
        elif not (part.get("builtin") or (block := _block(part)) == Text("")):
            blocks.append(block)
    return [*results, _CLASSES[role](blocks)] if blocks or not results else results


def _block(part: Wire) -> Block:
    match kind := string(part, "type"):
        case "text":
            return Text(string(part, "content"))
        case "reasoning" | "thinking":
            return Thinking(str(part.get("content") or ""))
        case "tool_call":
            id = str(part.get("id") or "")
            return read_call(_FORMAT, id, string(part, "name"), part.get("arguments"))
        case "blob" | "binary" | "uri" | "image-url" | "audio-url" | "video-url" | "document-url":
            media_type = part.get("mime_type") or part.get("media_type")
            url = part.get("uri") or part.get("url")
            return file_block(
                part, part.get("modality", kind), media_type, url, part.get("content")
            )
    return Opaque(_FORMAT, part)


def _gist(message: Message) -> object:
    """What stays the same when a reply is recorded again as part of a later request."""
    calls = message.tool_calls if type(message) is Assistant else ()
    return message.role, message.text, tuple((call.id, call.name) for call in calls)


def _joined(spans: Sequence[_Span]) -> list[_Conversation]:
    """Add each span to the conversation whose newest reply it repeats, or else start a new one.

    The whole history up to that reply must match. Within one scope the reply alone is enough,
    since an application may trim its requests, or record only their new messages.
    """
    conversations = []
    ends: dict[object, tuple[_Conversation, int]] = {}
    seen: set[object] = set()
    for span in spans:
        messages = [*span.request, *span.reply]
        histories = list(accumulate(map(_gist, messages), lambda *pair: hash(pair), initial=0))
        if (span.scope, histories[-1]) in seen:  # Two layers of instrumentation saw the call.
            continue
        seen.add((span.scope, histories[-1]))
        for key, repeated in _ways_to_continue(span, histories):
            conversation, length = ends.get(key, (None, 0))
            if conversation and conversation.answered == length:
                messages = messages[repeated:]
                break
        else:
            conversations.append(conversation := _Conversation(span, []))
        # This also drops the input of a failed call, which the span then repeats.
        conversation.entries[conversation.answered :] = [Entry(span.where, m) for m in messages]
        conversation.newest = span
        if span.reply and type(reply := span.reply[-1]) is Assistant:
            conversation.answered = len(conversation.entries)
            marks = [histories[-1], _gist(reply), *(call.id for call in reply.tool_calls)]
            for key in (histories[-1], *((span.scope, mark) for mark in marks)):
                ends[key] = conversation, conversation.answered
    return conversations


def _ways_to_continue(span: _Span, histories: Sequence[object]) -> Iterator[tuple[object, int]]:
    """Keys of conversations that `span` may continue, each with how many messages it repeats."""
    for length in range(len(span.request), 0, -1):
        if type(reply := span.request[length - 1]) is Assistant:
            yield (span.scope, histories[length]), length
            yield (span.scope, _gist(reply)), length
            yield histories[length], length
    if span.request and type(first := span.request[0]) is ToolResult:
        yield (span.scope, first.call_id), 0
