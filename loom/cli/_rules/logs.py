"""What is wrong in a log, whichever provider it was sent to.

An agent tidies its log before it sends it, so only the pairing of calls and results is checked.
"""

from collections.abc import Iterator

from attrs import evolve

from loom.cli._logs.log import Log, LogFormat
from loom.cli._rules.finding import Finding, OpenCalls
from loom.message import Assistant, ToolResult

# These are written while the agent runs, so the newest calls may not have returned yet.
_WRITTEN_LIVE = (LogFormat.CLAUDE_CODE, LogFormat.CODEX, LogFormat.OTEL)


def pairs(log: Log) -> Iterator[Finding]:
    """The calls and results that lack their partner. An index is one of `log.entries`."""
    may_be_late = log.format is LogFormat.CODEX  # The Responses API allows that.
    calls = OpenCalls("after the call" if may_be_late else "directly after the call")
    newest_reply = None
    for index, message in enumerate(log.messages()):
        if type(message) is ToolResult:
            yield from calls.answer(index, message.call_id)
            continue
        if not may_be_late:
            yield from calls.close()
        newest_reply = index
        for call in message.tool_calls if type(message) is Assistant else ():
            calls.add(index, call.id, call.name)
    for finding in calls.close():
        if finding.index == newest_reply and log.format in _WRITTEN_LIVE:
            yield evolve(
                finding, reason=f"{finding.reason}, but may still be running", certain=False
            )
        else:
            yield finding
