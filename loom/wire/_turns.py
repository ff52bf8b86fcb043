"""Formats whose two sides take turns, and where tool results are parts of the user's turn."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from attrs import evolve

from loom.message import (
    Assistant,
    Block,
    Message,
    Native,
    Opaque,
    System,
    Text,
    ToolCall,
    ToolResult,
    User,
)
from loom.wire._native import hints_of, make_native, with_unknown_fields
from loom.wire._reading import Wire

EMPTY = "[empty message]"
OPENING = "[The conversation is under way.]"  # For those who insist that the user speaks first.


class Turn(NamedTuple):
    """One turn as read. `hints` go to its first message; "outer" has its unknown fields."""

    kind: type[System | User | Assistant]
    pieces: list[Block | ToolResult]
    hints: Wire


def messages_of(
    format: str, turns: Iterable[Turn], joins: Callable[[Message, Message], bool]
) -> list[Message]:
    """Split turns into messages. `joins` says which neighbours the writer puts in one turn."""
    history: list[Message] = []
    for turn in turns:
        for position, message in enumerate(_split(turn)):
            hints = {} if position else turn.hints
            if history:
                last = history[-1]
                if type(message) is Assistant and type(last) is Assistant and _has_calls(last):
                    # The results come after both turns, so both are one exchange.
                    cut = [len(last.content), {**hints, "turn": "new"}]
                    cuts = [*hints_of(last.native, format).get("cuts", ()), cut]
                    last = evolve(last, content=last.content + message.content)
                    history[-1] = _hinted(format, last, {"cuts": cuts})
                    continue
                if joins(last, message) != (position > 0):
                    hints = {**hints, "turn": "same" if position else "new"}
            history.append(_hinted(format, message, hints) if hints else message)
    return history


def _has_calls(message: Assistant) -> bool:
    return any(type(block) is ToolCall for block in reversed(message.content))


def _split(turn: Turn) -> list[Message]:
    messages: list[Message] = []
    blocks: list[Block] = []
    for piece in turn.pieces:
        if not isinstance(piece, ToolResult):
            blocks.append(piece)
            continue
        if blocks:
            messages.append(turn.kind(blocks))
            blocks = []
        messages.append(piece)
    if blocks or not messages:
        messages.append(turn.kind(blocks))
    return messages


def _hinted(format: str, message: Message, hints: Wire) -> Message:
    native: Native | None = make_native(format, **{**hints_of(message.native, format), **hints})
    return message if native is None else evolve(message, native=native)


def add_turn(
    turns: list[Wire], role: str, key: str, parts: list[Wire], hints: Mapping[str, Any], join: bool
) -> bool:
    """Add parts to the last turn, or open a new one. True if one was opened."""
    if "turn" in hints:
        join = hints["turn"] == "same"
    if join and turns and turns[-1]["role"] == role:
        turns[-1][key] += parts
        return False
    turn = {"role": role, key: parts}
    turns.append(with_unknown_fields(turn, hints, "outer") if hints else turn)
    return True


def steps_of(
    message: Assistant, hints: Mapping[str, Any]
) -> list[tuple[tuple[Block, ...], Mapping[str, Any]]]:
    """The blocks and hints of each turn that the message was read from: nearly always one."""
    if "cuts" not in hints:
        return [(message.content, hints)]
    steps, start = [], 0
    for end, next_hints in hints["cuts"]:
        steps.append((message.content[start:end], hints))
        start, hints = end, next_hints
    return [*steps, (message.content[start:], hints)]


def instruction_blocks(format: str, messages: Iterable[Message]) -> list[Block]:
    """What can stand in a format's own field for instructions: text, and its own unknown blocks."""
    blocks = (block for message in messages for block in message.content)
    return [b for b in blocks if type(b) is Text or (type(b) is Opaque and b.format == format)]


def as_user_text(message: System) -> str:
    """Instructions that come in mid-conversation. Moving them to the top would void the cache."""
    return f"<system>\n{message.text}\n</system>"
