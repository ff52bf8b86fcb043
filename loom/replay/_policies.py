"""The context policies that a replay compares."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Protocol, Self

from attrs import evolve, field, frozen

from loom.llm import Model
from loom.memory import Conversation, Memory, Tools, ledger_last
from loom.message import (
    Assistant,
    BudgetError,
    InvalidHistoryError,
    Message,
    TokenCounter,
    ToolResult,
    ToolSpec,
    User,
    count_tokens,
    repair,
    validate,
)
from loom.message.clip import clip_together
from loom.message.history import exchange_start, find_request, instructions_end, units_newest_first
from loom.stream import Compacted, Event, writing_to

_ADVICE = "Raise the budget."
_MASK = "[Result cleared.]"


class Policy(StrEnum):
    """The policies that come with Loom.

    Attributes:
        EVERYTHING: The whole history, whatever the budget.
        SLIDING: The instructions, and the newest whole exchanges that fit.
        TRIM_TO_HALF: The baseline. The window grows until it is full, and is then cut to the
            instructions, the request and the newest exchanges that fill half of the room left.
        MASK: When the window is full, old results are replaced by a short mark, oldest first,
            until half of the room is free. If that cannot free a quarter, it also trims to half.
        LEDGER_LAST: `loom.memory.ledger_last`.
        MEMORY: `Memory.fit` with default settings.
    """

    EVERYTHING = "everything"
    SLIDING = "sliding trim"
    TRIM_TO_HALF = "trim to half"
    MASK = "mask old results"
    LEDGER_LAST = "ledger last"
    MEMORY = "memory"


@frozen
class Window:
    """What a policy sends for one request.

    Attributes:
        digest: None, unless the policy compacted for this request. Then it is the text that stands
            for what left the window, which may be empty.
        summary_requests: What the policy sent to a summarizing model to make this window.
    """

    messages: tuple[Message, ...] = field(converter=tuple[Message, ...])
    digest: str | None = field(default=None, kw_only=True)
    summary_requests: Sequence[Sequence[Message]] = field(default=(), kw_only=True)


class ContextPolicy(Protocol):
    """A way to choose windows, at one point in a conversation. Write one to measure your own."""

    async def advance(self, added: Sequence[Message], /) -> tuple["ContextPolicy", Window]:
        """The policy as it stands after the messages `added`, and the window that it then sends.

        It must leave `self` as it was, since every question is put to the same finished chat.

        Raises:
            BudgetError: to send nothing. The same messages then come again, with the next ones.
        """


def is_valid(messages: Sequence[Message]) -> bool:
    """Whether providers accept these messages."""
    try:
        validate(messages)
    except InvalidHistoryError:
        return False
    return True


def _extended(history: tuple[Message, ...], added: Sequence[Message]) -> tuple[Message, ...]:
    """A valid history with `added`, repaired if the recording holds an interrupted turn."""
    last_exchange = exchange_start(history, len(history) - 1) if history else 0
    longer = history + tuple(added)
    return longer if is_valid(longer[last_exchange:]) else repair(longer)


@frozen
class Everything:
    history: tuple[Message, ...] = ()

    async def advance(self, added: Sequence[Message]) -> tuple[Self, Window]:
        history = _extended(self.history, added)
        return evolve(self, history=history), Window(history)


@frozen
class SlidingTrim:
    budget: int
    counter: TokenCounter
    history: tuple[Message, ...] = ()

    async def advance(self, added: Sequence[Message]) -> tuple[Self, Window]:
        history = _extended(self.history, added)
        first = instructions_end(history)
        room = self.budget - count_tokens(history[:first], self.counter)
        cut = len(history)
        for start, unit in units_newest_first(history, first):
            room -= count_tokens(unit, self.counter)
            if room < 0:
                break
            cut = start
        return evolve(self, history=history), Window(history[:first] + history[cut:])


@frozen
class TrimToHalf:
    budget: int
    counter: TokenCounter
    window: tuple[Message, ...] = ()

    async def advance(self, added: Sequence[Message]) -> tuple[Self, Window]:
        window = _extended(self.window, added)
        if count_tokens(window, self.counter) <= self.budget:
            return evolve(self, window=window), Window(window)
        window = self._cut(window)
        return evolve(self, window=window), Window(window, digest="")

    def _cut(self, window: tuple[Message, ...]) -> tuple[Message, ...]:
        first, request = instructions_end(window), find_request(window)
        kept = {0: window[:first]} if first else {}
        if request is not None:
            kept[request] = (window[request],)
        fixed = sum(count_tokens(unit, self.counter) for unit in kept.values())
        room = self.budget - fixed
        if room < 0:
            raise BudgetError(self.budget, {"instructions and request": fixed}, _ADVICE)
        used = 0
        for start, unit in units_newest_first(window, first):
            if start == request:
                continue
            used += count_tokens(unit, self.counter)
            if used <= room // 2:
                kept[start] = unit
                continue
            # The model has not seen the newest exchange, so that may take all of the room.
            if start + len(unit) == len(window):
                clipped = clip_together(unit, room, self.counter)
                if clipped is None:
                    sizes = {"instructions and request": fixed, "newest exchange": used}
                    raise BudgetError(self.budget, sizes, _ADVICE)
                kept[start] = clipped
            break
        return tuple(message for start in sorted(kept) for message in kept[start])


@frozen
class MaskOldResults(TrimToHalf):
    def _cut(self, window: tuple[Message, ...]) -> tuple[Message, ...]:
        room = self.budget - count_tokens(window[: instructions_end(window)], self.counter)
        free = self.budget - count_tokens(window, self.counter)
        masked = list(window)
        # The model has not seen the results of the newest exchange.
        for index, message in enumerate(window[: exchange_start(window, len(window) - 1)]):
            if free >= room // 2:
                break
            if type(message) is ToolResult and message.text != _MASK:
                mark = ToolResult(_MASK, message.call_id, is_error=message.is_error)
                saved = count_tokens([message], self.counter) - count_tokens([mark], self.counter)
                if saved > 0:
                    masked[index] = mark
                    free += saved
        # With less room than this, the next batch would come too soon for the cache to pay.
        return tuple(masked) if free >= max(room // 4, 0) else super()._cut(tuple(masked))


@frozen
class LedgerLast:
    memory: Memory
    tools: Tools
    conversation: Conversation = field(factory=Conversation)

    async def advance(self, added: Sequence[Message]) -> tuple[Self, Window]:
        conversation = self.conversation.append(*added)
        conversation, window = await ledger_last(self.memory, conversation, tools=self.tools)
        return evolve(self, conversation=conversation), Window(window)


@frozen
class _RecordingModel:
    """Passes each request to `model`, and adds it to `requests`."""

    model: Model
    requests: list[Sequence[Message]]

    async def invoke(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = ()
    ) -> Assistant:
        self.requests.append(tuple(messages))
        return await self.model.invoke(messages, tools=tools)


@frozen
class Fitted:
    memory: Memory
    tools: Tools
    conversation: Conversation = field(factory=Conversation)

    async def advance(self, added: Sequence[Message]) -> tuple[Self, Window]:
        memory = self.memory
        summary_requests: list[Sequence[Message]] = []
        if memory.summarizer:
            model = _RecordingModel(memory.summarizer.model, summary_requests)
            memory = evolve(memory, summarizer=evolve(memory.summarizer, model=model))
        events: list[Event] = []

        async def listen(event: Event) -> None:
            events.append(event)

        with writing_to(listen):
            conversation = await memory.fit(self.conversation.append(*added), tools=self.tools)
        messages, digest = conversation.window, None
        if any(isinstance(event, Compacted) for event in events):
            digest = next((m.text for m in messages if type(m) is User and m.note == "digest"), "")
        window = Window(messages, digest=digest, summary_requests=summary_requests)
        return evolve(self, conversation=conversation), window


def built_in(policy: Policy, memory: Memory, tools: Tools) -> ContextPolicy:
    """`policy` before any message, with the budget and the counter of `memory`."""
    budget = memory.budget - memory.measure(Conversation(), tools=tools)
    match policy:
        case Policy.EVERYTHING:
            return Everything()
        case Policy.SLIDING:
            return SlidingTrim(budget, memory.token_counter)
        case Policy.TRIM_TO_HALF:
            return TrimToHalf(budget, memory.token_counter)
        case Policy.MASK:
            return MaskOldResults(budget, memory.token_counter)
        case Policy.LEDGER_LAST:
            return LedgerLast(memory, tools)
        case Policy.MEMORY:
            return Fitted(memory, tools)
