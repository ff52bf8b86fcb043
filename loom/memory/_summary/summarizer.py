"""Replacing the older part of a history with a model's summary of it."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence

from anyio import to_thread
from attrs import evolve, field, frozen

from loom.errors import ConfigError
from loom.llm import CallStoppedError, Fallback, Model
from loom.memory._errors import SummaryError
from loom.memory._summary.backlog import Backlog
from loom.memory._summary.summary import DEFAULT_PROMPT, Summary
from loom.memory._summary.triggers import Keep, Threshold, Trigger, TriggerContext
from loom.message import Assistant, Message, TokenCounter, ToolSpec, count_tokens, repair
from loom.message.counting import DEFAULT_COUNTER, estimate_tokens
from loom.message.history import (
    checked_messages,
    find_request,
    instructions_end,
    is_stand_in,
    units_newest_first,
)
from loom.message.thinking import after_changed_prefix

logger = logging.getLogger("loom.memory")

_DEFAULT_CONTEXT_LIMIT = 8000
_LEAST_ROOM = 2000  # tokens for the prompt and the transcript, however small Memory's budget is
_LEAST_PROGRESS = 0.2  # the share of its tokens that a summary has to free
_WINDOW_ALLOWANCE = 1.25  # of the budget: a full window, and then the prompt and the earlier notes
_RELEASE = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{3,})$")  # what providers add to a model's name


@frozen(kw_only=True)
class SummarizerConfig:
    """When and how a Summarizer works.

    Attributes:
        triggers: It summarizes when any of these fires.
        keep: What stays verbatim. By default, the newest quarter of the history.
        token_counter: Measures histories and summary requests.
        context_limit: No summary request is larger, and fractions are fractions of this.
            By default it follows Memory's budget, and is 8,000 outside Memory.
        facts: Values to extract beside the summary: a name and a description for each.
        filter: Says whether a message may be summarized. If not, the model never reads it.
        prompt: The summarizing model's instructions.

    Raises:
        ConfigError: if there is no trigger, or `keep` or `context_limit` makes no sense.
    """

    triggers: Sequence[Trigger]
    keep: Keep | None = None
    token_counter: TokenCounter = DEFAULT_COUNTER
    context_limit: int | None = None
    facts: Mapping[str, str] = field(factory=dict)
    filter: Callable[[Message], bool] | None = None
    prompt: str = field(default=DEFAULT_PROMPT, repr=False)

    def __attrs_post_init__(self) -> None:
        triggers = self.triggers
        if not (isinstance(triggers, Sequence) and triggers and all(map(callable, triggers))):
            raise ConfigError(
                "triggers is a list of one or more, such as [trigger_summary_on_token_count(4000)]."
            )
        if not isinstance(self.keep, Keep | None):
            raise ConfigError(
                "keep is keep_token_count(), keep_message_count() or keep_fraction()."
            )
        if self.context_limit is not None and self.context_limit < 1:
            raise ConfigError(f"context_limit must be positive, not {self.context_limit}.")

    def may_read(self, message: Message) -> bool:
        """Whether the `filter` lets the summarizing model read `message`."""
        return self.filter is None or self.filter(message)


@frozen
class _Division:
    """A history, sorted by what a summary does with each message."""

    instructions: Sequence[Message]
    previous: Summary | None
    kept: Sequence[Message]
    to_read: Sequence[Message]
    tokens_leaving: int

    def around(self, summary: Summary | None) -> tuple[Message, ...]:
        """The history that has `summary` in place of what leaves."""
        note = [summary.to_message()] if summary else []
        return repair([*self.instructions, *note, *map(after_changed_prefix, self.kept)])


@frozen
class Summarizer:
    """Has a model summarize the older part of a history.

    Call `summarize` on a plain history, or give it to `Memory(budget, summarizer=...)`.

    Attributes:
        model: The model that writes the summaries.
        config: When it does so, and what stays verbatim.
    """

    model: Model
    config: SummarizerConfig
    # Set only while the limit follows Memory's budget: the counter which that budget is in.
    _budget_counter: TokenCounter | None = field(default=None, kw_only=True, repr=False)
    # What the model's replies have called it, by its name. The copies from `within` share this.
    _aliases: dict[str, str] = field(factory=dict, kw_only=True, repr=False, eq=False)

    @property
    def context_limit(self) -> int:
        """The config's `context_limit`, or 8,000 if it has none."""
        return self.config.context_limit or _DEFAULT_CONTEXT_LIMIT

    def within(self, budget: int, counter: TokenCounter = DEFAULT_COUNTER) -> "Summarizer":
        """This summarizer as Memory uses it: with `budget` as its limit, unless it has its own.

        `counter` is the one that Memory measures its windows with.
        """
        if self.config.context_limit is not None and self._budget_counter is None:
            return self
        config = evolve(self.config, context_limit=budget)
        return evolve(self, config=config, budget_counter=counter)

    def should_summarize(self, history: Sequence[Message]) -> bool:
        """Whether a trigger fires on `history`."""
        return self.fires(history, count_tokens(history, self.config.token_counter))

    def fires(self, messages: Sequence[Message], tokens: int) -> bool:
        """Whether a trigger fires on `messages`, whose size is already known to be `tokens`."""
        context = TriggerContext(messages, tokens, self.context_limit)
        return any(trigger(context) for trigger in self.config.triggers)

    async def summarize(self, history: Sequence[Message]) -> tuple[Message, ...]:
        """`history` with its older part summarized if a trigger fires, and unchanged otherwise.

        The instructions, pins, current request and newest exchanges stay verbatim.

        Raises:
            SummaryError: if the model's reply is unusable, or the triggers can never be met.
        """
        history = tuple(checked_messages(history))
        division = await to_thread.run_sync(self._plan, history)
        if division is None:
            return history
        previous, unread = division.previous, list(enumerate(division.to_read))
        backlog = Backlog(self.model, self.config, previous, unread, self._request_limit(previous))
        await backlog.read_transcript()
        growth = _size(backlog.summary) - _size(previous)
        if growth >= (1 - _LEAST_PROGRESS) * division.tokens_leaving:
            raise SummaryError("The model's summary is no shorter than what it would replace.")
        return await to_thread.run_sync(division.around, backlog.summary)

    def keep_from(self, history: Sequence[Message], first: int) -> int:
        """The index at which the verbatim part begins: between exchanges, and from `first` on."""
        keep, counter = self.config.keep, self.config.token_counter
        keep = keep or Keep(count_tokens(history[first:], counter) // 4, "tokens")
        tokens = keep.tokens(self.context_limit)
        room = keep.value if tokens is None else tokens
        cut = len(history)
        for start, unit in units_newest_first(history, first):
            room -= len(unit) if tokens is None else count_tokens(unit, counter)
            if room < 0 and cut < len(history):
                break
            cut = start
        return cut

    def is_progress(self, staying: Sequence[Message], tokens_before: int) -> bool:
        """Whether a summary that leaves `staying` is worth a model call.

        It is if it frees a fifth of the tokens, or if no trigger would fire afterwards.
        """
        tokens = count_tokens(staying, self.config.token_counter)
        return tokens <= (1 - _LEAST_PROGRESS) * tokens_before or not self.fires(staying, tokens)

    def _plan(self, history: Sequence[Message]) -> _Division | None:
        """What to summarize, or None if no summary is due or worth a call."""
        tokens = count_tokens(history, self.config.token_counter)
        if not self.fires(history, tokens):
            return None
        division = self._divide(history)
        if not division.tokens_leaving:
            return None
        if division.previous and not self.is_progress(division.around(division.previous), tokens):
            self._check_reachable([*division.instructions, *(m for m in division.kept if m.pinned)])
            return None
        return division

    def _divide(self, history: Sequence[Message]) -> _Division:
        first = instructions_end(history)
        cut = self.keep_from(history, first)
        units = list(units_newest_first(history, first))
        # The newest unanswered call stays if it is small, so that a late result can rejoin it.
        unanswered = (
            start
            for start, unit in units
            if is_stand_in(unit[-1])
            and count_tokens(unit, self.config.token_counter) <= self.context_limit // 16
        )
        held = {find_request(history), next(unanswered, None)}
        previous = None
        kept: list[Message] = []
        to_read: list[Message] = []
        tokens_leaving = 0
        for start, unit in reversed(units):
            if summary := Summary.of(unit[0]):
                previous = _merged(previous, summary)
            elif start >= cut or not all(map(self.config.may_read, unit)):
                kept += unit
            else:
                # The request and the pins stay, but are read too: the rest needs their context.
                to_read += unit
                if start in held or any(message.pinned for message in unit):
                    kept += unit
                else:
                    tokens_leaving += count_tokens(unit, DEFAULT_COUNTER)
        return _Division(history[:first], previous, kept, to_read, tokens_leaving)

    def _check_reachable(self, fixed: Sequence[Message]) -> None:
        """Raise if `fixed` and the verbatim part are enough to fire a trigger for ever."""
        config = self.config
        kept = config.keep.tokens(self.context_limit) if config.keep else None
        least = count_tokens(fixed, config.token_counter) + (kept or 0)
        for trigger in config.triggers:
            at = trigger.tokens(self.context_limit) if isinstance(trigger, Threshold) else None
            if at is not None and least >= at:
                raise SummaryError(
                    f"Summarizing cannot get under the trigger of {at} tokens: the instructions, "
                    f"pins and kept messages take {least}. Raise the trigger, or keep less."
                )

    def _is_another_model(self, window: Sequence[Message]) -> bool:
        """Whether the newest reply in `window` names another model, whose cache is of no use."""
        theirs = next((m.model for m in reversed(window) if isinstance(m, Assistant)), None)
        ours = _name_of(self.model)
        if not theirs or not ours or theirs == self._aliases.get(ours):
            return False
        return _bare(ours) not in (_bare(theirs), _RELEASE.sub("", _bare(theirs)))

    def _request_limit(self, previous: Summary | None) -> int:
        """The most tokens in a request that holds `previous` and a transcript."""
        if self._budget_counter is not None:  # A budget is for the request alone.
            return max(self.context_limit, _size(previous) + _LEAST_ROOM)
        return self.context_limit - self.context_limit // 8  # The rest is for the reply.


async def catch_up(
    summarizer: Summarizer,
    previous: Summary | None,
    unread: Sequence[tuple[int, Message]],
    *,
    missed: int,
    window: Sequence[Message],
    tools: Sequence[ToolSpec | Mapping[str, object]],
) -> tuple[Summary | None, int]:
    """Bring a conversation's summary up to date. A model's failure is logged, and not raised.

    Args:
        previous: The summary so far.
        unread: The messages that it does not cover yet, each with its number.
        missed: How many of them left at earlier compactions whose summary failed.
        window: The window before this compaction.
        tools: The tools that were sent with that window.

    Returns:
        The summary (`previous` itself if nothing was read), and how many of `unread` it covers.
    """
    limit = summarizer._request_limit(previous)
    backlog = Backlog(summarizer.model, summarizer.config, previous, unread, limit)
    counter = summarizer.config.token_counter
    if summarizer._budget_counter is not None:
        limit, counter = int(limit * _WINDOW_ALLOWANCE), summarizer._budget_counter
    # A window can quote a withheld message anywhere: in its digest, its facts or a clipped copy.
    may_read_window = unread and not missed and summarizer.config.filter is None
    may_read_window = may_read_window and not summarizer._is_another_model(window)
    try:
        done = may_read_window and await backlog.read_window(window, _specs(tools), limit, counter)
        if not done:
            await backlog.read_transcript(missed=missed)
    except CallStoppedError:
        raise
    except Exception as error:
        logger.warning("The summarizer failed, so this compaction goes without it: %r", error)
    if backlog.replied_as:
        summarizer._aliases[_name_of(summarizer.model)] = backlog.replied_as
    return backlog.summary, backlog.covered


def _name_of(model: Model) -> str:
    """The name of the model that is asked first, or "" if it has none."""
    if isinstance(model, Fallback):
        return _name_of(model.primary)
    return str(getattr(model, "name", None) or "")


def _bare(name: str) -> str:
    """A model's name without its publisher, as in "openai/gpt-4o", and without "latest"."""
    return re.sub(r"^.*/|[-:]latest$", "", name.casefold())


def _specs(tools: Sequence[ToolSpec | Mapping[str, object]]) -> list[ToolSpec]:
    """`tools` as a model takes them. A provider's own tools have no schema, and are left out."""
    specs = []
    for tool in tools:
        if isinstance(tool, ToolSpec):
            specs.append(tool)
            continue
        # Chat Completions nests the function, and the Responses API does not.
        function = tool.get("function", tool)
        if isinstance(function, Mapping) and "name" in function:
            keys = [key for key in ("name", "description", "parameters") if function.get(key)]
            specs.append(ToolSpec(**{key: function[key] for key in keys}))
    return specs


def _size(summary: Summary | None) -> int:
    return estimate_tokens(summary.text) if summary else 0


def _merged(older: Summary | None, newer: Summary) -> Summary:
    if older is None:
        return newer
    return Summary(f"{older.text}\n{newer.text}", {**older.facts, **newer.facts})
