"""Replacing the older part of a history with a model's summary of it."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from attrs import field, frozen

from loom.errors import ConfigError
from loom.llm import Model, call_model
from loom.memory.errors import SummaryError
from loom.memory.summary import DEFAULT_PROMPT, Summary, instructions_for, material, read_reply
from loom.memory.triggers import Keep, Threshold, Trigger, TriggerContext
from loom.message import Message, System, TokenCounter, ToolResult, User, count_tokens, repair
from loom.message.clip import full_text
from loom.message.counting import DEFAULT_COUNTER
from loom.message.estimate import estimate_tokens
from loom.message.history import find_request, instructions_end, is_stand_in, units_newest_first
from loom.message.thinking import after_changed_prefix
from loom.stream import writing_to

_LEAST_PROGRESS = 0.2  # of the history, where a summary cannot bring it under its triggers
_SMALLEST_PIECE = 16


@frozen(kw_only=True)
class SummarizerConfig:
    """When and how a Summarizer works.

    Attributes:
        triggers: It fires when any of these does.
        keep: What stays verbatim. By default, the newest quarter of the history.
        context_limit: No summary request is larger. Fractions are fractions of this.
        facts: Fields to extract beside the summary, each with a description.
        filter: Whether a message may be summarized. One that may not stays verbatim.
        prompt: The summarizing model's instructions.
    """

    triggers: Sequence[Trigger]
    keep: Keep | None = None
    token_counter: TokenCounter = DEFAULT_COUNTER
    context_limit: int = 8000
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
        if self.context_limit < 1:
            raise ConfigError(f"context_limit must be positive, not {self.context_limit}.")


@frozen
class Summarizer:
    model: Model
    config: SummarizerConfig

    def should_summarize(self, history: Sequence[Message]) -> bool:
        """Whether a trigger fires on `history`."""
        return self.fires(history, count_tokens(history, self.config.token_counter))

    def fires(self, messages: Sequence[Message], tokens: int) -> bool:
        context = TriggerContext(messages, tokens, self.config.context_limit)
        return any(trigger(context) for trigger in self.config.triggers)

    async def summarize(self, history: Sequence[Message]) -> tuple[Message, ...]:
        """`history` with its older part summarized if a trigger fires, and unchanged otherwise.

        The instructions, pins, current request and newest exchanges stay verbatim.

        Raises:
            SummaryError: if the model's reply is unusable, or the triggers can never be met.
        """
        history = tuple(history)
        if not self.should_summarize(history):
            return history
        counter = self.config.token_counter
        first, request = instructions_end(history), find_request(history)
        cut = self.keep_from(history, first)
        previous = None
        kept: list[Message] = []
        leaving: list[Message] = []
        readable: list[Message] = []
        units = list(units_newest_first(history, first))
        # The newest unanswered call stays if it is small, so that a late result can rejoin it.
        small = self.config.context_limit // 16
        unanswered = (
            at
            for at, unit in units
            if is_stand_in(unit[-1]) and count_tokens(unit, counter) <= small
        )
        staying_put = {request, next(unanswered, None)}
        for start, unit in reversed(units):
            if found := Summary.of(unit[0]):
                previous = _merged(previous, found)
            elif start >= cut or not all(map(self.may_read, unit)):
                kept += unit
            else:
                # The request and the pins stay, but the rest makes sense only beside them.
                readable += unit
                held = start in staying_put or any(message.pinned for message in unit)
                (kept if held else leaving).extend(unit)
        if not leaving:
            return history
        staying = (*history[:first], *([previous.to_message()] if previous else ()), *kept)
        if previous and not self.is_progress(staying, count_tokens(history, counter)):
            self._check_reachable([m for i, m in enumerate(history) if i < first or m.pinned])
            return history
        summary = await self.fold(previous, readable)
        if _size(summary) >= _size(previous) + 0.8 * count_tokens(leaving, DEFAULT_COUNTER):
            raise SummaryError("The model's summary is no shorter than what it would replace.")
        return repair([*history[:first], summary.to_message(), *map(after_changed_prefix, kept)])

    def may_read(self, message: Message) -> bool:
        return self.config.filter is None or self.config.filter(message)

    def keep_from(self, history: Sequence[Message], first: int) -> int:
        """Where the part that stays verbatim begins. That is always between exchanges."""
        config = self.config
        tokens = config.keep.tokens(config.context_limit) if config.keep else None
        if config.keep is None:
            tokens = count_tokens(history[first:], config.token_counter) // 4
        room = config.keep.value if config.keep and tokens is None else tokens or 0
        cut = len(history)
        for start, unit in units_newest_first(history, first):
            room -= len(unit) if tokens is None else count_tokens(unit, config.token_counter)
            if room < 0 and cut < len(history):
                break
            cut = start
        return cut

    def is_progress(self, staying: Sequence[Message], tokens_before: int) -> bool:
        """Whether a summary that leaves `staying` is worth a model call."""
        tokens = count_tokens(staying, self.config.token_counter)
        return tokens <= (1 - _LEAST_PROGRESS) * tokens_before or not self.fires(staying, tokens)

    async def fold(self, previous: Summary | None, messages: Iterable[Message]) -> Summary:
        """Have the model read all of `messages`, in as many pieces as it takes."""
        config = self.config
        summary = previous or Summary()
        system = System(instructions_for(config.prompt, config.facts))
        unread = deque(filter(None, map(_transcribe, messages)))
        while unread:
            transcript = self._take(unread, system, summary)
            source = _size(summary) + estimate_tokens(transcript)
            with writing_to(None):
                reply = await call_model(self.model, (system, User(material(summary, transcript))))
            summary = read_reply(reply, summary, transcript, config.facts)
            if unread and _size(summary) >= source:
                raise SummaryError("The model's summary is no shorter than what it read.")
        return summary

    def _take(self, unread: deque[str], system: System, summary: Summary) -> str:
        """Remove from `unread` as much as one request holds, leaving room for the reply."""
        counter, limit = self.config.token_counter, self.config.context_limit
        limit -= limit // 8 + count_tokens((system,), counter)
        room = limit - counter(User(material(summary, "")))
        taken: list[str] = []
        while unread:
            # No token is as long as 128 characters, so a longer text needs no counting.
            size = counter(User(unread[0])) if len(unread[0]) < 128 * limit else limit + 1
            if size <= room:
                room -= size
                taken.append(unread.popleft())
            elif taken and size <= limit // 2:
                break
            elif len(unread[0]) > _SMALLEST_PIECE and (not taken or room > limit // 4):
                unread.extendleft(reversed(_halves(unread.popleft())))
            else:
                break
        while taken and counter(User(material(summary, "\n".join(taken)))) > limit:
            unread.appendleft(taken.pop())
        if not taken:
            raise SummaryError(
                f"The prompt and the summary so far leave no room in a context_limit of "
                f"{self.config.context_limit} tokens. Raise it, or ask for a shorter summary."
            )
        return "\n".join(taken)

    def _check_reachable(self, fixed: Sequence[Message]) -> None:
        config = self.config
        keep = (config.keep and config.keep.tokens(config.context_limit)) or 0
        least = count_tokens(fixed, config.token_counter) + keep
        for trigger in config.triggers:
            at = trigger.tokens(config.context_limit) if isinstance(trigger, Threshold) else None
            if at is not None and least >= at:
                raise SummaryError(
                    f"Summarizing cannot get under the trigger of {at} tokens: the instructions, "
                    f"pins and kept messages take {least}. Raise the trigger, or keep less."
                )


def _transcribe(message: Message) -> str:
    speaker = message.role.value
    if type(message) is ToolResult:
        speaker = "tool error" if message.is_error else "tool result"
    text = full_text(message)
    return f"[{speaker}] {text}" if text or type(message) is ToolResult else ""


def _halves(text: str) -> tuple[str, str]:
    middle = len(text) // 2
    gap = max(text.rfind(blank, middle // 2, middle) for blank in " \n")
    cut = gap if gap > 0 else middle
    return text[:cut], text[cut:]


def _size(summary: Summary | None) -> int:
    return estimate_tokens(summary.text) if summary else 0


def _merged(older: Summary | None, newer: Summary) -> Summary:
    if older is None:
        return newer
    return Summary(f"{older.text}\n{newer.text}", {**older.facts, **newer.facts})
