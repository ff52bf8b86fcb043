"""Cutting a history to a budget."""

from collections.abc import Sequence
from enum import StrEnum
from itertools import chain

from attrs import frozen

from loom.errors import ConfigError
from loom.message._errors import BudgetError
from loom.message._messages import Assistant, Message, Role, User
from loom.message.clip import TextSplitter, clip, clip_together
from loom.message.counting import DEFAULT_COUNTER, TokenCounter, count_tokens
from loom.message.history import (
    Unit,
    checked_messages,
    exchange_start,
    find_request,
    instructions_end,
    mend,
    unit_end,
    units_newest_first,
)
from loom.message.thinking import after_changed_prefix


class TrimStrategy(StrEnum):
    """Which end of a history a trim keeps: the oldest messages (FIRST) or the newest (LAST)."""

    FIRST = "first"
    LAST = "last"


@frozen(kw_only=True)
class TrimConfig:
    """How `trim_messages` cuts.

    Attributes:
        strategy: Keep the newest messages, or the oldest.
        include_system: With LAST, always keep the system messages that open the history.
        start_on: With LAST, the role that the recent messages start with. None allows any.
        end_on: Leave out whatever follows the last message of this role.
        allow_partial: Clip the newest exchange if it is too large, and the message at the cut.
        token_counter: Measures each message, in the unit of the budget.
        text_splitter: Splits a text into the pieces that clipping keeps whole.

    Raises:
        ConfigError: if an option is out of range, or contradicts another.
    """

    strategy: TrimStrategy = TrimStrategy.LAST
    include_system: bool = True
    start_on: Role | None = Role.USER
    end_on: Role | None = None
    allow_partial: bool = False
    token_counter: TokenCounter = DEFAULT_COUNTER
    text_splitter: TextSplitter | None = None

    def __attrs_post_init__(self) -> None:
        if self.strategy not in tuple(TrimStrategy):
            raise ConfigError(f"strategy is FIRST or LAST, not {self.strategy!r}.")
        if self.start_on not in (None, Role.USER, Role.ASSISTANT):
            raise ConfigError(f"A window starts on USER or ASSISTANT, not {self.start_on!r}.")
        if self.end_on not in (None, Role.USER, Role.ASSISTANT, Role.TOOL):
            raise ConfigError(f"A window ends on USER, ASSISTANT or TOOL, not {self.end_on!r}.")
        if self.strategy == TrimStrategy.FIRST and self.start_on == Role.ASSISTANT:
            raise ConfigError("FIRST keeps the history's own start, so start_on cannot move it.")
        if self.text_splitter and not self.allow_partial:
            raise ConfigError("text_splitter has no effect without allow_partial=True.")


_DEFAULTS = TrimConfig()


def trim_messages(
    history: Sequence[Message], budget: int, config: TrimConfig | None = None
) -> tuple[Message, ...]:
    """Choose the messages of `history` that fit in `budget` tokens, as a window that is valid.

    By default the window holds the instructions, the pins, any summary, the current request and
    the newest exchange, and then as many of the most recent messages as fit.

    Raises:
        BudgetError: with LAST, if the instructions, the pins, the current request and the newest
            exchange do not fit together.
        ConfigError: if `history` holds anything but Loom's messages.
    """
    config = config or _DEFAULTS
    history = checked_messages(history)
    if config.strategy == TrimStrategy.FIRST:
        return _keep_first(history, budget, config)
    if config.end_on:
        units = units_newest_first(history)
        last = next((start for start, unit in units if unit[-1].role == config.end_on), None)
        history = history[: instructions_end(history) if last is None else unit_end(history, last)]
    return _keep_last(history, budget, config)


def _keep_first(history: Sequence[Message], budget: int, config: TrimConfig) -> tuple[Message, ...]:
    counter = config.token_counter
    kept = []
    for _, unit in reversed(list(units_newest_first(history))):
        size = count_tokens(unit, counter)
        if size > budget:
            kept.append(_clip_at_cut(unit, budget, config))
            break
        kept.append(unit)
        budget -= size
    while kept and (not kept[-1] or (config.end_on and kept[-1][-1].role != config.end_on)):
        kept.pop()
    return tuple(chain.from_iterable(kept))


def _keep_last(history: Sequence[Message], budget: int, config: TrimConfig) -> tuple[Message, ...]:
    counter = config.token_counter
    first = instructions_end(history) if config.include_system else 0
    request = find_request(history)
    kept = _pinned_units(history, first)  # The units that must stay, by the index of their start.
    sizes = {
        "instructions": count_tokens(history[:first], counter),
        "pins and summary": count_tokens(chain.from_iterable(kept.values()), counter),
    }
    if request is not None and request not in kept:
        kept[request] = (history[request],)
        sizes["request"] = count_tokens(kept[request], counter)
    room = budget - sum(sizes.values())

    units = units_newest_first(history, first)
    if (newest := next(units, None)) and newest[0] not in kept:
        start, unit = newest
        kept[start] = _fit_newest(unit, room, config)
        sizes["newest exchange"] = count_tokens(kept[start], counter)
        room -= sizes["newest exchange"]
    if room < 0:
        advice = "Raise the budget"
        if room + sizes.get("newest exchange", 0) > 0 and not config.allow_partial:
            advice += ", or set allow_partial=True to clip the newest exchange"
        raise BudgetError(budget, sizes, advice + ".")

    recent: list[Unit] = [newest] if newest else []
    cut = False  # Whether anything was left out, which invalidates the thinking after it.
    for start, unit in units:
        if start not in kept:
            size = count_tokens(unit, counter)
            if cut := size > room:
                if part := _clip_at_cut(unit, room, config):
                    recent.append((start, part))
                break
            room -= size
        recent.append((start, unit))

    if config.start_on and request is not None:
        # Drop the oldest of them until one has the right role, but never go past the request.
        for start, unit in recent[::-1]:
            if start >= request or unit[0].role == config.start_on:
                break
            recent.pop()
            cut = cut or start not in kept
    kept = dict(recent) | kept
    body = [message for start in sorted(kept) for message in kept[start]]
    if cut:
        body = [after_changed_prefix(message, trust_fingerprints=True) for message in body]
    return (*history[:first], *body)


def _pinned_units(history: Sequence[Message], first: int) -> dict[int, tuple[Message, ...]]:
    """Find the units from `first` on that hold a pin, a summary or a digest."""
    pinned = [
        index
        for index, message in enumerate(history)
        if message.pinned or (type(message) is User and message.note in ("summary", "digest"))
    ]
    units = {}
    for index in pinned:
        start = exchange_start(history, index)
        if start >= first and start not in units:
            end = unit_end(history, start)
            units[start] = mend(history[start:end], live=end == len(history))[0]
    return units


def _fit_newest(unit: tuple[Message, ...], room: int, config: TrimConfig) -> tuple[Message, ...]:
    counter = config.token_counter
    if not config.allow_partial or count_tokens(unit, counter) <= room:
        return unit
    return clip_together(unit, room, counter, splitter=config.text_splitter) or unit


def _clip_at_cut(unit: tuple[Message, ...], room: int, config: TrimConfig) -> tuple[Message, ...]:
    """Clip the first message that did not fit, keeping the side that adjoins the window."""
    head = unit[0]
    if not config.allow_partial or (type(head) is Assistant and head.tool_calls):
        return ()
    part = clip(
        head,
        room,
        config.token_counter,
        keep="start" if config.strategy == TrimStrategy.FIRST else "end",
        splitter=config.text_splitter,
    )
    return (part,) if part else ()
