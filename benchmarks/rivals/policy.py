"""Another library's context management as a policy that `loom.replay` can measure."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Generic, Protocol, Self, TypeVar

from attrs import evolve, frozen

from benchmarks.corpus import COUNTER, Recording
from loom.memory import Conversation, Memory
from loom.message import (
    Assistant,
    InvalidHistoryError,
    Message,
    System,
    Text,
    ToolCall,
    ToolResult,
    User,
    count_tokens,
    repair,
    validate,
)
from loom.message.history import instructions_end
from loom.replay import Window

Theirs = TypeVar("Theirs")


class Library(Protocol[Theirs]):
    """A library with its settings. `Theirs` is its type of message."""

    async def step(
        self, history: Sequence[Theirs], added: Sequence[Message]
    ) -> tuple[Sequence[Theirs], Sequence[Message]]:
        """The history that it keeps after `added`, and what it sends. `history` is not changed."""


Setting = Callable[[int], Library]
"""Sets a library up for the room, in tokens, that the instructions and tool schemas leave."""


@frozen
class RivalPolicy(Generic[Theirs]):
    """Sends the instructions, which all three libraries hold apart, then the library's window."""

    library: Library[Theirs]
    instructions: tuple[Message, ...]
    history: Sequence[Theirs] = ()

    async def advance(self, added: Sequence[Message]) -> tuple[Self, Window]:
        turns = [message for message in _repaired(added) if type(message) is not System]
        history, sent = await self.library.step(self.history, turns)
        return evolve(self, history=history), Window((*self.instructions, *sent))


def policy_for(run: Recording, setting: Setting, budget: int) -> RivalPolicy:
    instructions = run.messages[: instructions_end(run.messages)]
    schemas = Memory(budget, token_counter=COUNTER).measure(Conversation(), tools=run.tools)
    return RivalPolicy(setting(budget - schemas - size(instructions)), instructions)


def _repaired(added: Sequence[Message]) -> Sequence[Message]:
    """An interrupted turn in a recording is mended first, so that no library is blamed for it."""
    with suppress(InvalidHistoryError):
        validate(added)
        return added
    return repair(added)


def size(messages: Iterable[Message]) -> int:
    return count_tokens(messages, COUNTER)


# Every window is read back from a library's messages. A message remembers its size, so these
# return the same object for the same content, and each text is counted once.


@cache
def user(text: str) -> User:
    return User(text)


@cache
def assistant(text: str, calls: tuple[tuple[str, str, str], ...]) -> Assistant:
    """Each of `calls` is an id, a tool's name and the arguments as JSON."""
    blocks = [ToolCall(call_id, name, json.loads(args)) for call_id, name, args in calls]
    return Assistant([Text(text), *blocks] if text else blocks)


@cache
def result(text: str, call_id: str) -> ToolResult:
    return ToolResult(text, call_id)


@cache
def text_tokens(text: str) -> int:
    return COUNTER(User(text)) - COUNTER(User(""))
