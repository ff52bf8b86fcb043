"""Claude's manual thinking budget, which it rejects in a tool turn that opens without thinking.

A compaction can cut that opening block. The budget is then off until the user's next message.
"""

from collections.abc import Iterable, Mapping
from itertools import groupby

from loom.integrations._mirror import Shown
from loom.message import Assistant, Message, Thinking, ToolResult, allows_thinking_budget
from loom.message.thinking import STALE
from loom.wire import Wire


def budget_off(settings: Mapping[str, object]) -> Wire:
    """The replacements for `settings` that turn off a manual thinking budget, if it has one.

    Frameworks nest the budget under many names, so this looks for it by its shape.
    """
    off: Wire = {}
    for name, value in settings.items():
        if not isinstance(value, dict):
            continue
        if value.get("type") == "enabled" and "budget_tokens" in value:
            off[name] = {"type": "disabled"}
        elif inner := budget_off(value):
            off[name] = value | inner
    return off


def has_lost_opening_thought(window: Iterable[Shown]) -> bool:
    """Whether the window ends in a tool turn that does not open with a thinking block."""
    sides = groupby((shown.message for shown in window), lambda m: type(m) is Assistant)
    turns = [
        {"role": "assistant" if is_reply else "user", "content": [*map(_outline, messages)]}
        for is_reply, messages in sides
    ]
    return not allows_thinking_budget(turns)


def _outline(message: Message) -> Wire:
    """The kind of block that the message opens with, as Anthropic would name it."""
    match message:
        case ToolResult():
            return {"type": "tool_result"}
        case Assistant(content=(Thinking() as opening, *_)) if opening.prefix != STALE:
            return {"type": "thinking"}
    return {"type": "text"}
