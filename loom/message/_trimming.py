"""Cutting a history to a budget."""

from collections.abc import Sequence
from enum import StrEnum
from itertools import chain

from attrs import frozen

from loom.errors import ConfigError
from loom.message._errors import BudgetError
from loom.message._messages import Assistant, Message, Role
from loom.message.clip import TextSplitter, clip, clip_together
from loom.message.counting import DEFAULT_COUNTER, TokenCounter, count_tokens
from loom.message.history import (
    Unit,
    exchange_start,
    find_held,
    find_request,
    instructions_end,
    mend,
    unit_end,
    units_newest_first,
)
from loom.message.thinking import after_changed_prefix


class TrimStrategy(StrEnum):
    FIRST = "first"
    LAST = "last"


@frozen(kw_only=True)
class TrimConfig:
    """How `trim_messages` cuts.

    Attributes:
        strategy: Keep the newest messages, or the oldest.
        include_system: With LAST, always keep the system messages that open the history.
        start_on: With LAST, the role that the kept stretch opens with. None allows any.
        end_on: Leave out whatever follows the last message of this role.
        allow_partial: Clip the newest exchange if it is too large, and the message at the cut.
        text_splitter: Splits a text into the pieces that clipping keeps whole.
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
    """A valid window on `history` of at most `budget` tokens.

    Raises:
        BudgetError: with LAST, if the instructions, the pins, the current request and the newest
            exchange do not fit together.
    """
    config = config or _DEFAULTS
    if not isinstance(history, list | tuple):
        history = tuple(history)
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
            kept.append(_partial(unit, budget, config))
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
    kept = _held_units(history, first)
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

    stretch: list[Unit] = [newest] if newest else []
    cut = False
    for start, unit in units:
        if start not in kept:
            size = count_tokens(unit, counter)
            if cut := size > room:
                if part := _partial(unit, room, config):
                    stretch.append((start, part))
                break
            room -= size
        stretch.append((start, unit))

    if config.start_on and request is not None:
        while stretch[-1][0] < request and stretch[-1][1][0].role != config.start_on:
            cut |= stretch.pop()[0] not in kept
    kept = dict(stretch) | kept
    body = [message for start in sorted(kept) for message in kept[start]]
    if cut:
        body = [after_changed_prefix(message, trust_fingerprints=True) for message in body]
    return (*history[:first], *body)


def _held_units(history: Sequence[Message], first: int) -> dict[int, tuple[Message, ...]]:
    """The units from `first` on that hold a pin or a summary, by where they start."""
    units = {}
    for index in find_held(history):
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


def _partial(unit: tuple[Message, ...], room: int, config: TrimConfig) -> tuple[Message, ...]:
    """The part of a lone message that is next to the kept ones, where the options allow it."""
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
