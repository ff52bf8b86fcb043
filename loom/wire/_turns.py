"""What Anthropic's and Gemini's formats share: two sides that take turns.

A *turn* is one entry in such a format's list. Tool results are parts of the user's turn, so one
turn can hold several of Loom's messages. These hints on a message restore the original turns:

- "turn": "new" or "same", where the writer would have split or joined the turns otherwise.
- "outer": the turn's unknown fields.
- "cuts": for a reply read from several turns, the index and hints of each later turn's first block.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from attrs import evolve

from loom.message import (
    Assistant,
    Block,
    Message,
    Opaque,
    StopReason,
    System,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    User,
)
from loom.wire._native import Hints, hints_of, make_native, with_unknown_fields
from loom.wire._reading import Wire
from loom.wire._replies import make_reply

EMPTY = "[empty message]"
"""Sent in place of an empty user message, which providers reject."""

OPENING = "[The conversation is under way.]"
"""Sent as a first user message to models that insist that the user speaks first."""


class Turn(NamedTuple):
    """One turn as it was read. Its `hints` go to its first message.

    `stop_reason`, `usage` and `model` are set if the turn came in a provider's whole response.
    """

    kind: type[System | User | Assistant]
    pieces: list[Block | ToolResult]
    hints: Wire
    stop_reason: StopReason | None = None
    usage: Usage | None = None
    model: object = None


def messages_of(
    format: str, turns: Iterable[Turn], joins: Callable[[Message, Message], bool]
) -> list[Message]:
    """Split turns into messages. `joins` says if the writer puts two neighbours in one turn."""
    history: list[Message] = []
    for turn in turns:
        for index, message in enumerate(_split(turn)):
            hints = {} if index else turn.hints
            if history:
                last = history[-1]
                if type(message) is Assistant and type(last) is Assistant and _has_calls(last):
                    # The results come after both turns, so both are one exchange.
                    cut = [len(last.content), {**hints, "turn": "new"}]
                    cuts = [*hints_of(last.native, format).get("cuts", ()), cut]
                    last = evolve(last, content=last.content + message.content)
                    history[-1] = _with_hints(format, last, {"cuts": cuts})
                    continue
                if joins(last, message) != (index > 0):
                    hints = {**hints, "turn": "same" if index else "new"}
            history.append(_with_hints(format, message, hints) if hints else message)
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
    if turn.stop_reason is None:
        return messages
    return [make_reply(messages, turn.stop_reason, turn.usage, turn.model)]


def _with_hints(format: str, message: Message, hints: Wire) -> Message:
    native = make_native(format, **{**hints_of(message.native, format), **hints})
    return message if native is None else evolve(message, native=native)


def add_turn(
    turns: list[Wire], role: str, key: str, parts: list[Wire], hints: Hints, join: bool
) -> bool:
    """Add `parts` under `key` to the last turn if `join` allows it, or else to a new turn.

    Returns whether a turn was opened.
    """
    if "turn" in hints:
        join = hints["turn"] == "same"
    if join and turns and turns[-1]["role"] == role:
        turns[-1][key] += parts
        return False
    turn = {"role": role, key: parts}
    turns.append(with_unknown_fields(turn, hints, "outer") if hints else turn)
    return True


def turns_of(message: Assistant, hints: Hints) -> list[tuple[tuple[Block, ...], Hints]]:
    """Split a reply into the turns that it was read from (nearly always one), with their hints."""
    if "cuts" not in hints:
        return [(message.content, hints)]
    turns, start = [], 0
    for end, next_hints in hints["cuts"]:
        turns.append((message.content[start:end], hints))
        start, hints = end, next_hints
    return [*turns, (message.content[start:], hints)]


def instruction_blocks(format: str, messages: Iterable[Message]) -> list[Block]:
    """Pick the blocks that a format takes as instructions: text, and its own unknown blocks."""
    blocks = (block for message in messages for block in message.content)
    return [b for b in blocks if type(b) is Text or (type(b) is Opaque and b.format == format)]


def as_user_text(message: System) -> str:
    """Write a system message from mid-conversation as text for the user's side.

    Moving it to the instructions at the top would lose the prompt cache.
    """
    return f"<system>\n{message.text}\n</system>"
