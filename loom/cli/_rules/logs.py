"""What is wrong in a log, whichever provider it was sent to.

An agent tidies its log before it sends it, so only the pairing of calls and results is checked.
"""

from collections.abc import Iterator
from itertools import dropwhile

from attrs import evolve

from loom.cli._logs.log import Log, LogFormat
from loom.cli._rules.finding import Finding, OpenCalls
from loom.message import Assistant, Message, ToolCall, ToolResult

# These are written while the agent runs, so the newest calls may not have returned yet.
_WRITTEN_LIVE = (LogFormat.CLAUDE_CODE, LogFormat.CODEX, LogFormat.OTEL)


def pairs(log: Log) -> Iterator[Finding]:
    """The calls and results that lack their partner. An index is one of `log.entries`."""
    may_be_late = log.format is LogFormat.CODEX  # The Responses API allows that.
    calls = OpenCalls("after the call" if may_be_late else "directly after the call")
    may_be_running = None
    for index, message in enumerate(log.messages()):
        if type(message) is ToolResult:
            yield from calls.answer(index, message.call_id)
            continue
        if not may_be_late:
            yield from calls.close()
        may_be_running = index if _ends_with_its_calls(message) else None
        for call in message.tool_calls if type(message) is Assistant else ():
            calls.add(index, call.id, call.name)
    for finding in calls.close():
        if finding.index == may_be_running and log.format in _WRITTEN_LIVE:
            yield evolve(
                finding, reason=f"{finding.reason}, but may still be running", certain=False
            )
        else:
            yield finding


def _ends_with_its_calls(message: Message) -> bool:
    """Codex marks no end of a reply, so text after a call shows that the model has gone on."""
    is_call = (type(block) is ToolCall for block in message.content)
    return all(dropwhile(lambda found: not found, is_call))
