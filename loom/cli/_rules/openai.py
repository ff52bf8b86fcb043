"""What OpenAI's Chat Completions and Responses reject."""

from collections.abc import Iterator, Sequence
from functools import partial

from loom.cli._formats import parts_of
from loom.cli._rules.finding import Finding, OpenCalls, quoted
from loom.message.clip import compact_json
from loom.wire import MAX_ID_LENGTH, Wire

_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


def chat(items: Sequence[Wire], body: Wire) -> Iterator[Finding]:
    """The faults in a Chat Completions request."""
    calls = OpenCalls("directly after the assistant message that made the call")
    for index, item in enumerate(items):
        role = item.get("role")
        if role == "tool":
            yield from calls.answer(index, item.get("tool_call_id"))
            content = item.get("content")
            if _is_data(content):
                mend = partial(item.update, content=compact_json(content))
                yield Finding(index, "a tool's data must be written as a JSON string", mend)
            elif any(part.get("type") != "text" for part in parts_of(item)):
                yield Finding(index, "a tool message can hold only text")
        else:
            yield from calls.close()
        if role == "assistant":
            yield from _assistant(index, item, calls)
        elif role in ("user", "system", "developer", "tool") and item.get("content") is None:
            yield Finding(index, "the message has no content", partial(item.update, content=""))
    yield from calls.close()


def _is_data(content: object) -> bool:
    """Whether this is a tool's return value, where text or a list of parts should stand."""
    if isinstance(content, list):
        return not all(isinstance(part, dict) and "type" in part for part in content)
    return not isinstance(content, str | None)


def _assistant(index: int, item: Wire, calls: OpenCalls) -> Iterator[Finding]:
    if item.get("tool_calls") == []:
        yield Finding(index, "`tool_calls` is an empty list", partial(item.pop, "tool_calls", None))
    if item.get("content") is None and not any(
        map(item.get, ("tool_calls", "function_call", "audio"))
    ):
        refusal = item.get("refusal")
        mend = partial(item.update, content=refusal) if refusal else item.clear
        yield Finding(index, "an assistant message needs `content` or `tool_calls`", mend)
    for call in parts_of(item, "tool_calls"):
        function = call.get("function") or call.get("custom")
        if isinstance(function, dict):
            calls.add(index, call.get("id"), function.get("name"))
            yield from _call(index, call.get("id"), function)


def _call(index: int, id: object, function: Wire) -> Iterator[Finding]:
    if len(str(id)) > MAX_ID_LENGTH:
        yield Finding(index, f"the call id {quoted(id)} is longer than {MAX_ID_LENGTH} characters")
    if "input" not in function and not isinstance(function.get("arguments"), str):
        yield Finding(index, f"the arguments of the call {quoted(id)} must be a JSON string")


def continues_on_server(body: Wire) -> bool:
    """Whether the request goes on from earlier items that only OpenAI's server holds."""
    return bool(body.get("previous_response_id") or body.get("conversation"))


def responses(items: Sequence[Wire], body: Wire) -> Iterator[Finding]:
    """The faults in a Responses request."""
    calls = OpenCalls("after the call")
    called: set[str] = set()
    first_uses: dict[str, int] = {}
    # The server may hold calls that the file does not.
    partial_view = continues_on_server(body) or any(
        item.get("type") == "item_reference" for item in items
    )
    for index, item in enumerate(items):
        kind, id, call_id = item.get("type"), item.get("id"), str(item.get("call_id"))
        if kind in _CALLS:
            called.add(call_id)
            calls.add(index, call_id, item.get("name"))
            yield from _call(index, call_id, item)
        elif kind in _OUTPUTS and (call_id in called or not partial_view):
            yield from calls.answer(index, call_id)
        elif kind == "reasoning":
            yield from _reasoning(index, items, body)
        if not isinstance(id, str):
            continue
        forget_id = item.clear if kind == "reasoning" else partial(item.pop, "id", None)
        if kind == "function_call" and not id.startswith("fc"):
            yield Finding(
                index, f"a call's item id must start with fc, not {quoted(id)}", forget_id
            )
        if (first := first_uses.setdefault(id, index)) != index:
            yield Finding(index, f"the item id {quoted(id)} repeats message {first}'s", forget_id)
    yield from calls.close()


def _reasoning(index: int, items: Sequence[Wire], body: Wire) -> Iterator[Finding]:
    item = items[index]
    if not item.get("id"):
        return
    following = items[index + 1] if index + 1 < len(items) else {"role": "user"}
    if following.get("role", "assistant") != "assistant" or following.get("type") in _OUTPUTS:
        yield Finding(index, "a reasoning item needs the item that followed it", item.clear)
    elif following.get("role") == "assistant" and not following.get("id"):
        reason = "a reasoning item needs the message that followed it, with that message's id"
        yield Finding(index, reason, item.clear, certain=body.get("store") is not False)
    elif not item.get("encrypted_content"):
        reason = "reasoning with no `encrypted_content` is found only if its response was stored"
        yield Finding(index, reason, item.clear, certain=body.get("store") is False)
