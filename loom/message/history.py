"""The shape of a history: instructions, exchanges and the current request."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count, islice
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
"""Messages that stay or go together, and where they start: an exchange, or one other message."""

OUTCOME_UNKNOWN = (
    "Outcome unknown: this call was interrupted and no result was recorded. "
    "It may or may not have taken effect; check before repeating it."
)


def instructions_end(history: Sequence[Message]) -> int:
    """How many system messages open the history. Those are its instructions."""
    for index, message in enumerate(history):
        if type(message) is not System:
            return index
    return len(history)


def is_request(message: Message) -> bool:
    """Whether the user wrote this message, rather than Loom."""
    return type(message) is User and message.note is None


def find_request(history: Sequence[Message], start: int = 0) -> int | None:
    """Where the newest message that the user wrote stands, at or after `start`."""
    for index in range(len(history) - 1, start - 1, -1):
        if is_request(history[index]):
            return index
    return None


def find_held(history: Sequence[Message]) -> Iterator[int]:
    """Where the pinned messages and the summaries stand."""
    # Counting them is the faster pass, and lets the search stop at the last one.
    held = len([message for message in history if message._held])
    return islice(compress(count(), map(attrgetter("_held"), history)), held)


def is_empty(message: Assistant) -> bool:
    """Whether a reply was aborted before it said or did anything."""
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
    return ToolResult(OUTCOME_UNKNOWN, call_id=call.id, is_error=True)


def is_stand_in(message: Message) -> bool:
    return type(message) is ToolResult and message.text == OUTCOME_UNKNOWN


def unit_end(history: Sequence[Message], start: int) -> int:
    """The end of the message at `start` and, if it is a reply, of the results right after it."""
    end, size = start + 1, len(history)
    if type(history[start]) is Assistant:
        while end < size and type(history[end]) is ToolResult:
            end += 1
    return end


def exchange_start(history: Sequence[Message], index: int) -> int:
    """Where the reply stands that the result at `index` follows. For other messages, `index`."""
    start = index
    while start > 0 and type(history[start]) is ToolResult:
        start -= 1
    return start if type(history[start]) is Assistant else index


def mend(
    group: Sequence[Message], *, live: bool
) -> tuple[tuple[Message, ...], list[ToolResult], list[ToolCall]]:
    """Pair a message with the results that follow it.

    Returns what a provider accepts of them, the results that answer no call, and the calls that
    have no result. Unless they are `live`, those calls get an "outcome unknown" result.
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
    """The valid units from the end back to `first`. A late result rejoins its call."""
    late: dict[str, ToolResult] = {}
    size = end = len(history)
    for start in range(size - 1, first - 1, -1):
        head = history[start]
        if type(head) is ToolResult and start > first:
            continue
        if start + 1 == end and _stands_alone(head):
            yield start, (head,)
        else:
            unit, strays, _ = mend(history[start:end], live=end == size)
            if late and type(head) is Assistant:
                # It may also replace the stand-in of an earlier repair.
                real = [message for message in history[start:end] if not is_stand_in(message)]
                found = [late.pop(call.id) for call in head.tool_calls if call.id in late]
                unit = mend([*real, *found], live=False)[0] if found else unit
            for stray in reversed(strays):
                late[stray.call_id] = stray
            if unit:
                yield start, unit
        end = start


def _stands_alone(message: Message) -> bool:
    """A quick yes for the commonest units, which need no mending."""
    if type(message) is not Assistant:
        return type(message) is not ToolResult
    match message.content:
        case (block,) if type(block) is Text:
            return bool(block.text) and not block.text.isspace()
    return False


def repair(history: Sequence[Message]) -> tuple[Message, ...]:
    """A history that `validate` accepts.

    A late result moves back to its call. An unanswered call gets an "outcome unknown" result,
    unless it ends the history. Empty replies, and results that answer no call, are left out.
    """
    units = [unit for _, unit in units_newest_first(tuple(history))]
    return tuple([message for unit in reversed(units) for message in unit])


def validate(history: Sequence[Message]) -> None:
    """Raise InvalidHistoryError, with every problem, if providers would reject `history`.

    Calls at the very end may still be waiting for their results.
    """
    problems = []
    waiting: list[ToolCall] = []
    caller = 0
    for index, message in enumerate(history):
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


def checked_messages(history: Iterable[Message]) -> list[Message]:
    """`history` as a list, or an error that says what else it holds."""
    messages = list(history)
    for kind in set(map(type, messages)):
        if not issubclass(kind, Message):
            raise ConfigError(
                f"A history holds Loom's messages, not a {kind.__name__}. "
                "Pass a list such as [User(text)], or convert dicts with from_openai."
            )
    return messages
