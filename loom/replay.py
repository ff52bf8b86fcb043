"""Replaying a recorded conversation under a context policy, to see what it would have cost."""

import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import TypeAlias

from attrs import frozen

from loom.codec import Json
from loom.memory import Conversation, Memory, Tools, ledger_last
from loom.memory.frame import Frame
from loom.message import (
    Assistant,
    BudgetError,
    InvalidHistoryError,
    Message,
    TokenCounter,
    ToolResult,
    User,
    count_tokens,
    validate,
)
from loom.message.clip import full_text
from loom.message.counting import DEFAULT_COUNTER
from loom.message.history import exchange_start, instructions_end, is_request, units_newest_first

_WORD = re.compile(r"\w[\w./@-]{2,198}\w")
_MARK_OF_AN_IDENTIFIER = re.compile(r"[\d_/@]")


class Policy(StrEnum):
    EVERYTHING = "everything"
    SLIDING = "sliding trim"
    LEDGER_LAST = "ledger last"
    MEMORY = "memory"


@frozen
class Prices:
    """Multiples of the input price: for the prefix shared with the last request, and the rest."""

    cached: float = 0.1
    new: float = 1.25

    def bill(self, tokens: int, cached: int) -> float:
        return cached * self.cached + (tokens - cached) * self.new


@frozen
class Request:
    """The request that the assistant message at `index` answered.

    Attributes:
        needed: Identifiers that the reply's calls used, and an earlier result or user message held.
        missing: Those of them that the window did not show.
        invalid: Whether providers would reject the window, or it lacks the current request.
        refused: Whether the policy raised BudgetError, so that nothing was sent.
        digest: The digest's text, where this request began with a compaction.
    """

    index: int
    tokens: int
    billed: float
    needed: int
    missing: int
    invalid: bool
    over_budget: bool
    refused: bool
    digest: str | None


@frozen
class Replay:
    policy: Policy
    requests: tuple[Request, ...]

    @property
    def tokens(self) -> int:
        return sum(request.tokens for request in self.requests)

    @property
    def billed(self) -> float:
        return sum(request.billed for request in self.requests)

    @property
    def needed(self) -> int:
        return sum(request.needed for request in self.requests)

    @property
    def missing(self) -> int:
        return sum(request.missing for request in self.requests)

    @property
    def invalid(self) -> int:
        return sum(request.invalid for request in self.requests)

    @property
    def over_budget(self) -> int:
        return sum(request.over_budget for request in self.requests)

    @property
    def refused(self) -> int:
        return sum(request.refused for request in self.requests)

    @property
    def compactions(self) -> int:
        return sum(request.digest is not None for request in self.requests)


def identifiers(text: str) -> set[str]:
    """Words of four or more characters that hold a digit, an underscore, a slash or an @."""
    return set(filter(_MARK_OF_AN_IDENTIFIER.search, set(_WORD.findall(text))))


_Windows: TypeAlias = Callable[[Sequence[Message]], Awaitable[tuple[Sequence[Message], str | None]]]
"""Takes the messages since the last request. Gives the window, and the digest if that is new."""


async def replay(
    messages: Sequence[Message],
    policy: Policy,
    *,
    budget: int,
    token_counter: TokenCounter = DEFAULT_COUNTER,
    tools: Tools = (),
    prices: Prices = Prices(),
) -> Replay:
    """Rebuild the request before each assistant message, and measure it. No model is called."""
    schemas = count_tokens(Frame.of(None, tools, None).schemas, token_counter)
    windows = _windows(policy, Memory(budget, token_counter=token_counter), tools, schemas)
    requests: list[Request] = []
    known: set[str] = set()
    previous: Sequence[Message] = ()
    tokens, valid = 0, True
    task: Message | None = None
    done = 0
    for index, message in enumerate(messages):
        if type(message) in (User, ToolResult):
            known |= identifiers(full_text(message))
            task = message if is_request(message) else task
        if type(message) is not Assistant or index == 0:
            continue
        used = "\n".join(text for call in message.tool_calls for text in _strings(call.args))
        needed = identifiers(used) & known
        added, done = messages[done:index], index
        try:
            window, digest = await windows(added)
        except BudgetError:
            requests.append(
                Request(index, 0, 0.0, len(needed), len(needed), False, False, True, None)
            )
            continue
        prefix = shared_prefix(previous, window)
        # Only what is new is counted and checked, so a long replay takes linear time.
        grew = bool(previous) and prefix is previous
        cached = tokens if grew else schemas + count_tokens(prefix, token_counter)
        tokens = cached + count_tokens(window[len(prefix) :], token_counter)
        checked = exchange_start(prefix, len(prefix) - 1) if grew and valid else 0
        valid = _is_valid(window[checked:])
        shows_task = task is None or any(shown is task for shown in reversed(window))
        requests.append(
            Request(
                index=index,
                tokens=tokens,
                billed=prices.bill(tokens, cached if previous else 0),
                needed=len(needed),
                missing=0 if policy is Policy.EVERYTHING else len(_not_shown(needed, window)),
                invalid=not (valid and shows_task),
                over_budget=tokens > budget,
                refused=False,
                digest=digest,
            )
        )
        previous = window
    return Replay(policy, tuple(requests))


def _windows(policy: Policy, memory: Memory, tools: Tools, schemas: int) -> _Windows:
    conversation = Conversation()

    async def windows(added: Sequence[Message]) -> tuple[Sequence[Message], str | None]:
        nonlocal conversation
        conversation = before = conversation.append(*added)
        if policy is Policy.EVERYTHING:
            return conversation.window, None
        if policy is Policy.SLIDING:
            return _newest(
                conversation.messages, memory.budget - schemas, memory.token_counter
            ), None
        if policy is Policy.LEDGER_LAST:
            conversation, window = await ledger_last(memory, conversation, tools=tools)
            return window, None
        conversation = await memory.fit(conversation, tools=tools)
        layout = conversation.view.layout
        return conversation.window, None if layout is before.view.layout else layout.shown

    return windows


def _newest(history: Sequence[Message], room: int, counter: TokenCounter) -> list[Message]:
    """The baseline: the instructions, and the newest whole exchanges that fit."""
    first = instructions_end(history)
    room -= count_tokens(history[:first], counter)
    units = []
    for _, unit in units_newest_first(history, first):
        room -= count_tokens(unit, counter)
        if room < 0:
            break
        units.append(unit)
    return [*history[:first], *(message for unit in reversed(units) for message in unit)]


def _strings(value: Json) -> Iterator[str]:
    if isinstance(value, str | int | float):
        yield str(value)
    elif value is not None:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def shared_prefix(previous: Sequence[Message], window: Sequence[Message]) -> Sequence[Message]:
    """The messages that open both requests, which a prompt cache would serve."""
    if window[: len(previous)] == previous:
        return previous
    pairs = enumerate(zip(previous, window, strict=False))
    return window[: next((i for i, (a, b) in pairs if a is not b and a != b), len(previous))]


def _not_shown(needed: set[str], window: Sequence[Message]) -> set[str]:
    for message in reversed(window):
        if not needed:
            break
        text = full_text(message)
        needed = {identifier for identifier in needed if identifier not in text}
    return needed


def _is_valid(window: Sequence[Message]) -> bool:
    try:
        validate(window)
    except InvalidHistoryError:
        return False
    return True
