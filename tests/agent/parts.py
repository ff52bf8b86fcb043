"""What the agent's tests share."""

from loom.message import Assistant, ToolCall, ToolResult


def calls(*names_and_args, **options):
    """A reply of calls, each given as a name or as (name, args)."""
    pairs = [(item, {}) if isinstance(item, str) else item for item in names_and_args]
    return Assistant([ToolCall(f"c{n}", *pair) for n, pair in enumerate(pairs)], **options)


def results(snapshot):
    return [m for m in snapshot.state.conversation.messages if isinstance(m, ToolResult)]
