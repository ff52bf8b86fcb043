"""The steps that `Memory` takes to fit one request: measuring, compacting and quoting."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from anyio import to_thread
from attrs import evolve, frozen

from loom import tracing
from loom.memory._compaction import Compaction
from loom.memory._conversation import Conversation
from loom.memory._digest.writer import DigestWriter
from loom.memory._files.limits import RequestLimits, within_budget, within_limits
from loom.memory._layout import LastFit, View
from loom.memory._ledger import Tools, reference
from loom.memory._plan import Planner
from loom.memory._search.bring_back import may_quote, quotation
from loom.memory._search.words import Match
from loom.memory._summary.summarizer import Summarizer
from loom.memory._usage import correction, fingerprint, schema_message
from loom.memory._window import has_files, is_quick_to_count, window_of
from loom.message import BudgetError, TokenCounter, User, count_tokens
from loom.stream import Compacted, emit

logger = logging.getLogger("loom.memory")

_QUOTATION_SHARE = 0.2  # of the budget
_LONGEST_QUOTATION = 2000  # tokens


@frozen(kw_only=True)
class Fitter:
    """Memory's settings, with the tools and instructions of one request.

    A conversation is *measured* once it has the size of that request on record. Every method but
    `measure` and `least` takes and returns a measured one.
    """

    budget: int
    counter: TokenCounter
    summarizer: Summarizer | None
    writer: DigestWriter
    limits: RequestLimits
    tools: Tools
    instructions: str | None

    def measure(self, conversation: Conversation) -> Conversation:
        """The conversation under these instructions, with the size of its request on record."""
        log, layout = conversation.messages, conversation.view.layout
        last = conversation.view.last_fit
        schemas = schema_message(self.tools)
        frame = fingerprint(self.instructions, schemas)
        outdated = last is not None and last.frame != frame
        if outdated:
            layout = evolve(layout, changed=len(log))
        if layout.instructions != self.instructions:
            layout = evolve(layout, instructions=self.instructions)
        overhead = count_tokens(schemas, self.counter)
        tokens = overhead + window_of(log, layout).tokens(self.counter)
        if last is None or not last.length or has_files(log[last.length :]):
            unlimited, layout = layout, within_limits(log, layout, self.limits, tokens)
            if layout is not unlimited:
                outdated, tokens = True, overhead + window_of(log, layout).tokens(self.counter)
        excess = 0 if outdated else correction(conversation, tokens, self.budget)
        view = View(layout, LastFit(frame, len(log), tokens, excess))
        unchanged = layout is conversation.view.layout and view.last_fit == last
        return conversation if unchanged else _with_view(conversation, view)

    async def measure_aside(self, conversation: Conversation) -> Conversation:
        """`measure`, in a worker thread if there is much to count."""
        log, layout = conversation.messages, conversation.view.layout
        reusable = layout.instructions == self.instructions
        if is_quick_to_count(log, layout, self.counter, reusable=reusable):
            return self.measure(conversation)
        return await to_thread.run_sync(self.measure, conversation)

    def least(self, conversation: Conversation) -> int:
        """The tokens that no compaction can free. Raises BudgetError if they do not fit."""
        log, schemas = conversation.messages, self._schema_tokens()
        layout = evolve(conversation.view.layout, instructions=self.instructions)
        layout = within_limits(log, layout, self.limits, 0)
        with suppress(BudgetError):  # It nearly always fits, and then one count is enough.
            return Planner(log, layout, self.counter).fixed_tokens(self.budget, schemas)
        layout = within_budget(log, layout, self.counter, self.budget, schemas)
        return Planner(log, layout, self.counter).fixed_tokens(self.budget, schemas)

    async def compact_if_due(self, measured: Conversation) -> Conversation:
        """Compact if the budget, an earlier overflow or a summarizer's trigger calls for it."""
        tokens = size_of(measured).expected
        ceiling = measured.view.layout.ceiling_at(measured.messages)
        if ceiling and tokens > ceiling:
            # The ceiling is only a guess at the model's size, so it never leaves no room.
            least = await to_thread.run_sync(self.least, measured)
            budget = min(max(ceiling, least + ceiling // 4), self.budget)
            if tokens > budget:
                return await evolve(self, budget=budget).compact(measured)
        if tokens > self.budget:
            return await self.compact(measured)
        if (summarizer := self._summarizer()) and summarizer.fires(measured.window, tokens):
            return await self.compact(measured, triggered=True)
        return measured

    async def compact(self, measured: Conversation, *, triggered: bool = False) -> Conversation:
        """Compact now, unless that would gain nothing, and announce it."""
        measured = await to_thread.run_sync(self._without_unaffordable_files, measured)
        compaction = Compaction(
            conversation=measured,
            tools=self.tools,
            budget=self.budget,
            counter=self.counter,
            summarizer=self._summarizer(),
            writer=self.writer,
        )
        plan = await to_thread.run_sync(lambda: compaction.plan(triggered=triggered))
        if plan is None:
            return measured
        before, tokens_before = measured.view.layout, size_of(measured).expected
        with tracing.span("compact", {"loom.tokens_before": tokens_before}) as attributes:
            layout = await compaction.layout(plan)
            compacted = await self.measure_aside(_with_view(measured, View(layout)))
            attributes["loom.tokens_after"] = size_of(compacted).expected
            attributes["loom.messages_left"] = len(plan.leaving)
        await _announce(
            Compacted(
                left=tuple(map(before.number, plan.leaving)),
                clipped=tuple(before.number(position) for position, _ in layout.clipped),
                tokens_before=tokens_before,
                tokens_after=size_of(compacted).expected,
                summarized=layout.summary is not before.summary,
            )
        )
        return compacted

    async def bring_back(
        self, measured: Conversation, request: int, matches: Sequence[Match]
    ) -> Conversation:
        """Quote, before the request at this position, the matches that it asks about."""
        if not may_quote(measured, request, matches):
            return measured
        most = min(int(self.budget * _QUOTATION_SHARE), _LONGEST_QUOTATION)
        text = await to_thread.run_sync(quotation, measured, request, matches, most)
        if text and self.counter(User(text)) > self._spare(measured):
            # The window is nearly full, so this only brings the next compaction forward.
            measured = await self.compact(measured)
            most = min(most, self._spare(measured) * 3 // 4)
            text = await to_thread.run_sync(quotation, measured, request, matches, most)
        if not text or (tokens := self.counter(User(text))) > self._spare(measured):
            return measured
        layout, size = measured.view.layout, size_of(measured)
        layout = evolve(layout, brought_back=(*layout.brought_back, (request, text)))
        return _with_view(measured, View(layout, evolve(size, tokens=size.tokens + tokens)))

    def _spare(self, measured: Conversation) -> int:
        return self.budget - size_of(measured).expected

    def _schema_tokens(self) -> int:
        return count_tokens(schema_message(self.tools), self.counter)

    def _summarizer(self) -> Summarizer | None:
        """The summarizer, following this budget unless it has a limit of its own."""
        return self.summarizer and self.summarizer.within(self.budget, self.counter)

    def _without_unaffordable_files(self, measured: Conversation) -> Conversation:
        """`measured`, less any old files that no compaction could make room for."""
        log, before = measured.messages, measured.view.layout
        layout = within_budget(log, before, self.counter, self.budget, self._schema_tokens())
        return measured if layout is before else self.measure(_with_view(measured, View(layout)))


def size_of(measured: Conversation) -> LastFit:
    """What is on record about the request of a measured conversation."""
    assert measured.view.last_fit is not None
    return measured.view.last_fit


def _with_view(conversation: Conversation, view: View) -> Conversation:
    # This runs on every turn, and is several times quicker than `evolve`.
    return Conversation(conversation.messages, view=view, vectors=conversation.vectors)


async def _announce(event: Compacted) -> None:
    logger.info(
        "Compacted: %d messages left the window%s, %d clipped; %d tokens freed, %d remain",
        len(event.left),
        f" ({reference(event.left[0])} to {reference(event.left[-1])})" if event.left else "",
        len(event.clipped),
        event.tokens_freed,
        event.tokens_after,
    )
    await emit(event)
