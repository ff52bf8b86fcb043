"""One compaction: plan what stays, bring the summary up to date, then write the digest."""

from anyio import to_thread
from attrs import evolve, frozen

from loom.memory._conversation import Conversation
from loom.memory._digest.pieces import opening_of
from loom.memory._digest.writer import DigestMaterial, DigestWriter, text_room
from loom.memory._layout import Layout
from loom.memory._ledger import Tools
from loom.memory._plan import Plan, Planner
from loom.memory._summary.summarizer import Summarizer, catch_up
from loom.memory._usage import schema_message
from loom.memory._window import build_window, digest_message
from loom.message import Assistant, TokenCounter, User, count_tokens

# Shares of the room. What a compaction leaves empty is what the window can grow by before its
# start changes again, and the prompt cache with it.
_TAIL_SHARE = 0.06  # for the newest messages that the model has already seen
_KEPT_SHARE = 0.5  # the most for those, when a summarizer's keep rule decides
_DIGEST_SHARE = 0.5  # at the most; the default writer usually takes half of that
_SUMMARY_SHARE = 0.3
_LEAST_GROWTH = 0.15

_SHORTEST_DIGEST = 300  # tokens, where the room allows
# A model gains little from a longer digest, so in a large room verbatim messages get the rest.
_LONGEST_DIGEST = 40_000


@frozen(kw_only=True)
class Compaction:
    """The compaction of `conversation`, which has just been measured, under Memory's settings."""

    conversation: Conversation
    tools: Tools
    budget: int
    counter: TokenCounter
    summarizer: Summarizer | None
    writer: DigestWriter

    def plan(self, *, triggered: bool) -> Plan | None:
        """What stays in the window, or None if a compaction would gain nothing.

        `triggered` says that the summarizer asked for it, rather than the budget or the caller.
        """
        log, view = self.conversation.messages, self.conversation.view
        assert view.last_fit is not None
        counted, expected = view.last_fit.tokens, view.last_fit.expected
        planner = Planner(log, view.layout, self.counter)
        fixed = planner.fixed_tokens(
            self.budget, count_tokens(schema_message(self.tools), self.counter)
        )
        # Where the provider counts more than the counter does, the room is smaller by as much.
        limit = self.budget * counted // max(expected, counted, 1)
        room = max(limit - fixed, (self.budget - fixed) // 8)
        # The window may be far below its budget, and must still come out smaller than it is.
        filled = min(room, counted - fixed)
        share = filled * _DIGEST_SHARE / (2 if triggered else 1)
        digest = int(min(max(share, _SHORTEST_DIGEST), room * _DIGEST_SHARE, _LONGEST_DIGEST))
        if not (triggered and self.summarizer):
            tail = filled * _TAIL_SHARE + max(share - digest, 0) / 2
            plan = planner.plan(room, tail=int(tail), digest=digest)
            return plan if plan.leaving or expected > self.budget else None

        start = max(view.layout.first(log), view.layout.cut)
        earliest = start + self.summarizer.keep_from(log[start:], 0)
        plan = planner.plan(room, tail=int(room * _KEPT_SHARE), digest=digest, earliest=earliest)
        after = evolve(
            plan.layout, shown=view.layout.shown, summary_shown=view.layout.summary_shown
        )
        before = count_tokens(self.conversation.window, self.summarizer.config.token_counter)
        is_progress = self.summarizer.is_progress(build_window(log, after).messages, before)
        return plan if plan.leaving and is_progress else None

    async def layout(self, plan: Plan) -> Layout:
        """The planned layout, with its summary and its digest."""
        layout = await self._with_new_summary(plan)
        layout = await to_thread.run_sync(self._with_summary_shown, plan, layout)
        material = self._material(plan, layout)
        text = await self.writer.write(material) if material.tokens > 0 else ""
        layout = await to_thread.run_sync(self._with_digest, plan, layout, text, material)
        # A large request squeezes the digest for one turn. That must not lose its oldest entries.
        squeezed = 2 * len(layout.shown) < len(material.previous) and 2 * plan.room < self.budget
        return evolve(layout, held_back=material.previous) if squeezed else layout

    async def _with_new_summary(self, plan: Plan) -> Layout:
        """The planned layout, with the summary brought up to its cut if the model allows."""
        if self.summarizer is None:
            return plan.layout
        log, before = self.conversation.messages, self.conversation.view.layout
        start = max(before.summarized, before.first(log))
        # Only a window that the model has replied to is in the provider's cache.
        was_sent = any(isinstance(m, Assistant) for m in log[max(before.changed, before.cut) :])
        summary, read = await catch_up(
            self.summarizer,
            before.summary,
            self.conversation.numbered(range(start, plan.layout.cut)),
            missed=max(before.cut - start, 0),
            window=self.conversation.window if was_sent else (),
            tools=self.tools,
        )
        layout = evolve(plan.layout, summary=summary, summarized=start + read)
        # If its new facts do not fit, the same messages are summarized at the next compaction.
        return layout if self._free(plan, layout) >= 0 else plan.layout

    def _with_summary_shown(self, plan: Plan, layout: Layout) -> Layout:
        tokens = min(int(plan.room * _SUMMARY_SHARE), plan.free)
        while layout.summary and tokens > 0:
            shown = evolve(layout, summary_shown=opening_of(layout.summary.text, tokens) or None)
            if self._free(plan, shown) >= 0:
                return shown
            tokens //= 2
        return layout

    def _material(self, plan: Plan, layout: Layout) -> DigestMaterial:
        conversation, clipped = self.conversation, dict(layout.clipped)
        before = conversation.view.layout
        free = self._free(plan, evolve(layout, shown="…"))
        free = max(free - int(plan.room * _LEAST_GROWTH), free // 2)
        tokens, counter = text_room(min(plan.digest, free), self.counter)
        return DigestMaterial(
            conversation=conversation,
            previous=before.held_back or before.shown,
            # A pair for each of many thousand messages would bring on a full garbage collection.
            leaving={layout.number(p): conversation.messages[p] for p in plan.leaving}.items(),
            staying=[
                (layout.number(p), clipped.get(p, conversation.messages[p])) for p in plan.staying
            ],
            tools=self.tools,
            tokens=tokens,
            token_counter=counter,
        )

    def _with_digest(
        self, plan: Plan, layout: Layout, text: str, material: DigestMaterial
    ) -> Layout:
        """`layout` with a writer's text, less as many of its first lines as it takes to fit."""
        lines = text.splitlines()
        while lines:
            written = evolve(layout, shown="\n".join(lines))
            size = material.token_counter(User(written.shown))
            if size <= material.tokens and self._free(plan, written) >= 0:
                return written
            lines = lines[1 + len(lines) // 16 :]
        return layout

    def _free(self, plan: Plan, layout: Layout) -> int:
        """The room that is left once the digest message of `layout` is in the planned window."""
        planned, actual = (
            count_tokens(digest_message(x), self.counter) for x in (plan.layout, layout)
        )
        return plan.free + planned - actual
