"""The structure of a history, and checking and repairing it.

An *exchange* is a reply together with the results of its calls. A *unit* is what a trim keeps or
drops as a whole: an exchange, or any other single message.
"""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TypeAlias

from loom.errors import ConfigError
from loom.message._errors import InvalidHistoryError, Problem
from loom.message._messages import (
    Assistant,
    Message,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    User,
)

__all__ = [
    "OUTCOME_UNKNOWN",
    "Unit",
    "check_message",
    "checked_messages",
    "exchange_start",
    "find_request",
    "instructions_end",
    "is_empty",
    "is_request",
    "is_stand_in",
    "mend",
    "repair",
    "take_call",
    "unit_end",
    "units_newest_first",
    "unknown_outcome",
    "validate",
]

Unit: TypeAlias = tuple[int, tuple[Message, ...]]
"""The index at which a unit starts, and its messages."""

OUTCOME_UNKNOWN = (
    "Outcome unknown: this call was interrupted and no result was recorded. "
    "It may or may not have taken effect; check before repeating it."
)
"""The text of the result that stands in for one that was never recorded."""


def check_message(message: object) -> None:
    """Raise ConfigError unless `message` is one of Loom's messages."""
    if not isinstance(message, Message):
        raise ConfigError(
            f"A history holds Loom's messages, not a {type(message).__name__}. "
            "Pass a list such as [User(text)], or convert dicts with from_openai."
        )


def checked_messages(history: Iterable[Message]) -> list[Message]:
    """Copy `history` to a list. Raises ConfigError if it holds anything but Loom's messages."""
    messages = list(history)
    if not {System, User, Assistant, ToolResult}.issuperset(map(type, messages)):
        for message in messages:
            check_message(message)
    return messages


def instructions_end(history: Sequence[Message]) -> int:
    """Count the system messages that open the history. Those are its instructions."""
    for index, message in enumerate(history):
        if type(message) is not System:
            return index
    return len(history)


def is_request(message: Message) -> bool:
    """Whether the user wrote this message, rather than Loom."""
    return type(message) is User and message.note is None


def find_request(history: Sequence[Message], start: int = 0) -> int | None:
    """Find the index of the newest message that the user wrote, looking no earlier than `start`."""
    for index in range(len(history) - 1, start - 1, -1):
        if is_request(history[index]):
            return index
    return None


def is_empty(message: Assistant) -> bool:
    """Whether a reply holds nothing but thinking and blank text, as an aborted one does."""
    for block in message.content:
        if type(block) is Text:
            if block.text and not block.text.isspace():
                return False
        elif type(block) is not Thinking:
            return False
    return True


def take_call(waiting: list[ToolCall], result: ToolResult) -> ToolCall | None:
    """Remove and return the call that `result` answers. Calls with one id are answered in order."""
    for index, call in enumerate(waiting):
        if call.id == result.call_id:
            return waiting.pop(index)
    return None


def unknown_outcome(call: ToolCall) -> ToolResult:
    """Make the stand-in result for a call whose real result was never recorded."""
    return ToolResult(OUTCOME_UNKNOWN, call_id=call.id, is_error=True)


def is_stand_in(message: Message) -> bool:
    """Whether `message` is a result that `unknown_outcome` made."""
    return type(message) is ToolResult and message.text == OUTCOME_UNKNOWN


def unit_end(history: Sequence[Message], start: int) -> int:
    """Find the index just past the unit that starts at `start`."""
    end, size = start + 1, len(history)
    if type(history[start]) is Assistant:
        while end < size and type(history[end]) is ToolResult:
            end += 1
    return end


def exchange_start(history: Sequence[Message], index: int) -> int:
    """Find the reply that the result at `index` belongs to. For any other message, give `index`."""
    start = index
    while start > 0 and type(history[start]) is ToolResult:
        start -= 1
    return start if type(history[start]) is Assistant else index


def mend(
    group: Sequence[Message], *, live: bool
) -> tuple[tuple[Message, ...], list[ToolResult], list[ToolCall]]:
    """Make a valid unit from `group`, which is one message and the results that follow it.

    Returns the unit, the results that answer no call, and the calls that have no result. Those
    calls get a stand-in result, unless `live` says that they may still be running.
    """
    head = group[0]
    kept: list[Message] = []
    waiting: list[ToolCall] = []
    if type(head) is Assistant:
        waiting = [block for block in head.content if type(block) is ToolCall]
        if waiting or not is_empty(head):
            kept.append(head)
    elif type(head) is not ToolResult:
        kept.append(head)
    strays = []
    for result in group:
        if type(result) is ToolResult:
            if take_call(waiting, result):
                kept.append(result)
            else:
                strays.append(result)
    if waiting and not live:
        kept += map(unknown_outcome, waiting)
    return tuple(kept), strays, waiting


def units_newest_first(history: Sequence[Message], first: int = 0) -> Iterator[Unit]:
    """Yield the history's units, repaired, from its end back to the index `first`."""
    late: dict[str, ToolResult] = {}  # Results that came after some other message, by call id.
    size = end = len(history)
    for start in range(size - 1, first - 1, -1):
        head = history[start]
        if type(head) is ToolResult and start > first:
            continue
        if start + 1 == end and _needs_no_mending(head):
            yield start, (head,)
        else:
            unit, strays, _ = mend(history[start:end], live=end == size)
            if late and type(head) is Assistant:
                # A late result rejoins its call, and replaces the stand-in of an earlier repair.
                real = [message for message in history[start:end] if not is_stand_in(message)]
                found = [late.pop(call.id) for call in head.tool_calls if call.id in late]
                unit = mend([*real, *found], live=False)[0] if found else unit
            for stray in reversed(strays):
                late[stray.call_id] = stray
            if unit:
                yield start, unit
        end = start


def _needs_no_mending(message: Message) -> bool:
    """Recognize the commonest units quickly: a user or system message, or a reply of one text."""
    if type(message) is not Assistant:
        return type(message) is not ToolResult
    content = message.content
    return len(content) == 1 and type(content[0]) is Text and not is_empty(message)


def repair(history: Sequence[Message]) -> tuple[Message, ...]:
    """Return a copy of `history` that providers accept.

    A late result moves back to its call. An unanswered call gets an "outcome unknown" result,
    unless it ends the history. Empty replies, and results that answer no call, are left out.

    Raises:
        ConfigError: if `history` holds anything but Loom's messages.
    """
    units = [unit for _, unit in units_newest_first(checked_messages(history))]
    return tuple([message for unit in reversed(units) for message in unit])


def validate(history: Sequence[Message]) -> None:
    """Check that providers would accept `history`. Calls at its very end may lack their results.

    Raises:
        InvalidHistoryError: with every problem that was found.
        ConfigError: if `history` holds anything but Loom's messages.
    """
    problems = []
    waiting: list[ToolCall] = []
    caller = 0
    for index, message in enumerate(checked_messages(history)):
        if type(message) is ToolResult:
            if not take_call(waiting, message):
                reason = f"the result for {message.call_id!r} follows no unanswered call of that id"
                problems.append(Problem(index, reason))
            continue
        for call in waiting:
            problems.append(Problem(caller, f"call {call.id!r} ({call.name!r}) has no result"))
        waiting = []
        if type(message) is Assistant:
            waiting, caller = list(message.tool_calls), index
            if not waiting and is_empty(message):
                problems.append(Problem(index, "the assistant message is empty"))
    if problems:
        raise InvalidHistoryError(sorted(problems, key=attrgetter("index")))
