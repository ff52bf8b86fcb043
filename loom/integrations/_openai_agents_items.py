"""The OpenAI Agents SDK's input items as Loom's messages, and a window of them back again.

An entry is a list of items: one that the application wrote, or all those of one reply.
"""

from collections.abc import Iterable, Sequence

from attrs import evolve

from loom.integrations._mirror import Shown
from loom.message import Assistant, Message, Thinking, ToolResult
from loom.message.thinking import STALE
from loom.wire import Wire
from loom.wire.openai_responses import from_openai_responses, to_openai_responses

CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")


def group_items(items: Iterable[Wire]) -> list[list[Wire]]:
    """Split a history into entries, where `from_openai_responses` would split it into messages."""
    entries: list[list[Wire]] = []
    in_reply = answered = False
    for item in items:
        kind = item.get("type") or "message"
        is_input = kind in RESULTS or item.get("role") not in (None, "assistant")
        # A built-in tool that the application runs, such as a shell, ends a reply with its output.
        is_answer = kind.endswith(("_output", "_approval_response")) and (
            not item.get("id") or kind == "local_shell_call_output"
        )
        if in_reply and not is_input and (is_answer or not answered):
            entries[-1].append(item)
        else:
            entries.append([item])
        in_reply, answered = not is_input, is_answer
    return entries


def read_entry(entry: list[Wire], id: str) -> Message:
    """Convert one entry to a message with the given id."""
    (message,) = from_openai_responses(entry)
    return evolve(message, id=id)


def write_window(window: Iterable[Shown], entries: Sequence[list[Wire]]) -> list[Wire]:
    """The items to send. Those of a message that stands whole in the window are the SDK's own."""
    items: list[Wire] = []
    for message, position, intact in window:
        entry = [] if position is None else entries[position]
        if intact:
            items += entry
        elif isinstance(message, Assistant) and entry:
            items += _write_reply(message, entry)
        elif isinstance(message, ToolResult):
            items.append(_write_result(message, items))
        else:
            items += _written(message)
    return items


def _written(message: Message) -> list[Wire]:
    return [dict(item) for item in to_openai_responses([message])]


def _write_result(result: ToolResult, before: Sequence[Wire]) -> Wire:
    """A result, with the id and the kind of its call among the items `before` it."""
    call = next(item for item in reversed(before) if _is_call(item, result.call_id))
    (item,) = _written(result)
    return {**item, "type": f"{call['type']}_output", "call_id": result.call_id}


def _is_call(item: Wire, id: str) -> bool:
    return item.get("type") in CALLS and item["call_id"] == id


def _write_reply(reply: Assistant, entry: list[Wire]) -> list[Wire]:
    """A reply that was clipped, or whose thinking was written on a window that has changed."""
    items = entry
    if reply != read_entry(entry, str(reply.id)):
        items = _written(reply)
        # The writer shortens long ids, but the results that the SDK wrote still have them.
        calls = (item for item in items if item.get("type") in CALLS)
        for item, call in zip(calls, reply.tool_calls, strict=True):
            item["call_id"] = call.id
        while items and items[-1].get("type") == "reasoning":
            items.pop()  # The API rejects reasoning that leads to nothing.
    if any(isinstance(block, Thinking) and block.prefix == STALE for block in reply.content):
        return [item for item in items if not _is_claudes_thinking(item)]
    return items


def _is_claudes_thinking(item: Wire) -> bool:
    model = str((item.get("provider_data") or {}).get("model")).lower()
    return item.get("type") == "reasoning" and ("claude" in model or "anthropic" in model)
