"""Memory: one call that keeps a conversation inside its budget."""

import logging

from attrs import evolve, field, frozen

from loom import tracing
from loom.errors import ConfigError
from loom.memory.backlog import catch_up
from loom.memory.compaction import Compaction
from loom.memory.conversation import Conversation
from loom.memory.frame import Frame
from loom.memory.ledger import Tools, reference
from loom.memory.summarizer import Summarizer
from loom.memory.view import LastFit, View
from loom.message import Assistant, Opaque, TokenCounter, count_tokens
from loom.message.counting import DEFAULT_COUNTER
from loom.stream import Compacted, emit

logger = logging.getLogger("loom.memory")

_MOST_KEPT_SHARE = 0.5  # of the room, whatever a summarizer's keep rule says
_MOST_EXCESS = 0.6  # by which tokenizers differ; any more is a fixed overhead
_LEAST_CREDIBLE = 1 / 3  # of the counter's figure; a server that truncates reports less


@frozen
class Memory:
    """Keeps a conversation's window within `budget` tokens, tool schemas included."""

    budget: int
    token_counter: TokenCounter = field(default=DEFAULT_COUNTER, kw_only=True)
    summarizer: Summarizer | None = field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.budget, int) or self.budget < 1:
            raise ConfigError(f"budget is a positive number of tokens, not {self.budget!r}.")

    async def fit(
        self, conversation: Conversation, *, tools: Tools = (), instructions: str | None = None
    ) -> Conversation:
        """`conversation` with a window that fits. It compacts only when it must.

        `instructions` open the window, and are not stored.

        Raises:
            BudgetError: if the instructions, tools, pins, facts and request alone do not fit.
        """
        conversation, fit = self._measured(conversation, tools, instructions)
        tokens = fit.tokens + fit.correction
        if tokens > self.budget:
            limit = self.budget * fit.tokens // max(tokens, fit.tokens)
            return await self._compact(conversation, limit)
        if self.summarizer and self.summarizer.fires(conversation.window, tokens):
            return await self._compact(conversation, self.budget, triggered=True)
        return conversation

    def measure(
        self, conversation: Conversation, *, tools: Tools = (), instructions: str | None = None
    ) -> int:
        """The tokens of a request with the window as it stands."""
        fit = self._measured(conversation, tools, instructions)[1]
        return fit.tokens + fit.correction

    def least(
        self, conversation: Conversation, *, tools: Tools = (), instructions: str | None = None
    ) -> int:
        """The tokens that no compaction can free. It raises the BudgetError that `fit` would."""
        return self._begin(self._measured(conversation, tools, instructions)[0]).fixed

    def _measured(
        self, conversation: Conversation, tools: Tools, instructions: str | None
    ) -> tuple[Conversation, LastFit]:
        """The conversation in this frame, with the size of its window on record."""
        if not isinstance(conversation, Conversation):
            raise ConfigError("Memory works on a Conversation: wrap the messages in one.")
        frame = Frame.of(instructions, tools, conversation._frame)
        log, view = conversation.messages, conversation.view
        last, correction = view.last_fit, 0
        if last and last.frame != frame.fingerprint:
            view = View(evolve(view.layout, changed=len(log)))
        elif last:
            reported = _reported(conversation, last)
            correction = last.correction if reported is None else reported - last.tokens
        if view is not conversation.view or frame is not conversation._frame:
            conversation = conversation._derive(log, view, frame)
        return self._recorded(conversation, frame, correction, last.tokens if last else 0)

    def _recorded(
        self, conversation: Conversation, frame: Frame, correction: int = 0, as_of: int = 0
    ) -> tuple[Conversation, LastFit]:
        """`correction` is what the provider adds to the first `as_of` tokens."""
        counter, log = self.token_counter, conversation.messages
        tokens = conversation._current().tokens(counter) + count_tokens(frame.schemas, counter)
        if correction > 0:  # It will count the newer messages higher too.
            correction += int(min(correction / as_of, _MOST_EXCESS) * max(tokens - as_of, 0))
        fit = LastFit(frame.fingerprint, len(log), tokens, correction)
        if fit != conversation.view.last_fit:
            conversation = conversation._derive(log, View(conversation.view.layout, fit), frame)
        return conversation, fit

    def _begin(self, conversation: Conversation) -> Compaction:
        assert conversation._frame
        log, layout = conversation.messages, conversation.view.layout
        return Compaction(log, layout, conversation._frame, self.budget, self.token_counter)

    async def _compact(
        self, conversation: Conversation, limit: int, *, triggered: bool = False
    ) -> Conversation:
        log, before = conversation.messages, conversation.view.layout
        assert conversation.view.last_fit
        tokens = conversation.view.last_fit.tokens
        compaction = self._begin(conversation)
        scale = 1.0
        if self.summarizer and triggered:
            start = max(compaction.first, before.cut)
            earliest = start + self.summarizer.keep_from(log[start:], 0)
            compaction.choose(limit=limit, tail=_MOST_KEPT_SHARE, earliest=earliest)
            # The window may be far below its budget, and the digest must still be smaller than it.
            scale = min(1.0, (tokens - compaction.fixed) / max(compaction.room, 1) / 2)
        else:
            compaction.choose(limit=limit)
        leaving = compaction.places(compaction.leaving())
        if triggered and not self._is_progress(conversation, leaving):
            return conversation

        with tracing.span("compact", {"loom.tokens_before": tokens}) as attributes:
            summary, summarized = before.summary, before.summarized
            if self.summarizer:
                summary, summarized = await catch_up(self.summarizer, log, before, compaction.cut)
            layout = evolve(compaction.layout(summary, scale=scale), summarized=summarized)
            if layout.shows_the_same_as(before):
                return conversation
            compacted, fit = self._recorded(conversation._with(layout), compaction.frame)
            attributes |= {"loom.tokens_after": fit.tokens, "loom.messages_left": len(leaving)}
        event = Compacted(
            left=tuple(map(before.number, leaving)),
            clipped=tuple(map(before.number, compaction.clipped)),
            tokens_before=tokens,
            tokens_after=fit.tokens,
            summarized=summary is not before.summary,
        )
        logger.info(
            "Compacted: %d messages left the window%s, %d clipped; %d tokens freed, %d remain",
            len(event.left),
            f" ({reference(event.left[0])} to {reference(event.left[-1])})" if event.left else "",
            len(event.clipped),
            event.tokens_freed,
            event.tokens_after,
        )
        await emit(event)
        return compacted

    def _is_progress(self, conversation: Conversation, leaving: list[int]) -> bool:
        assert self.summarizer
        gone = {id(conversation.messages[place]) for place in leaving}
        staying = [message for message in conversation.window if id(message) not in gone]
        before = count_tokens(conversation.window, self.summarizer.config.token_counter)
        return bool(leaving) and self.summarizer.is_progress(staying, before)


def _reported(conversation: Conversation, last: LastFit) -> int | None:
    """The provider's count of the window of the last fit, where a reply gives a credible one."""
    log = conversation.messages
    reply = log[last.length] if last.length < len(log) else None
    if type(reply) is not Assistant or reply.usage is None:
        return None
    # A provider that ran tools of its own reports several requests in one figure.
    hosted = any(type(block) is Opaque for block in reply.content)
    # A counter that gives one for each message is not counting tokens.
    in_tokens = last.tokens > len(conversation.window) + 1
    credible = reply.usage.input_tokens >= last.tokens * _LEAST_CREDIBLE
    return reply.usage.input_tokens if in_tokens and credible and not hosted else None
