"""Deciding what a compaction keeps, clips and moves into the digest. There is no I/O here."""

import os
from collections.abc import Sequence

from attrs import evolve

from loom.memory.digest import Digest
from loom.memory.frame import Frame
from loom.memory.ledger import reference
from loom.memory.summary import Summary
from loom.memory.view import Layout, late_result_note, shown_unit
from loom.message import Assistant, BudgetError, Message, TokenCounter, ToolResult, User, count_tokens
from loom.message.clip import clip_together
from loom.message.history import find_request, is_empty, mend, unit_end

# Shares of the room that the instructions, tools, pins, facts and request leave. What they do not
# take is what the window can grow by before its prefix changes again.
TAIL_SHARE = float(os.environ.get("TS", 0.2))
DIGEST_SHARE = float(os.environ.get("DS", 0.35))
_CLIPPED_SHARE = float(os.environ.get("CL", 0.45))
_LEAST_DIGEST_SHARE = float(os.environ.get("LD", 0.125))


class Compaction:
    """One compaction of `log`. Making it checks that what must stay fits the budget.

    Call `choose` to settle the cut, then `layout` for the result.
    """

    def __init__(
        self, log: Sequence[Message], layout: Layout, frame: Frame, budget: int, counter: TokenCounter
    ) -> None:
        self.log, self.before, self.frame, self.counter = log, layout, frame, counter
        self.first = layout.first(log)
        self.starts = list(layout.kept)
        start = max(self.first, layout.cut)
        while start < len(log):
            self.starts.append(start)
            start = unit_end(log, start)
        self.held = {start for start in self.starts if self._is_pinned(start)}
        instructions = [*log[: self.first], *filter(None, [frame.instructions])]
        sizes = {
            "instructions": count_tokens(instructions, counter),
            "tools": count_tokens(frame.schemas, counter),
            "facts": count_tokens(layout.digest_message(""), counter),
            "pins": sum(map(self._size, self.held)),
        }
        self.request = find_request(log, max(self.first, layout.cut))
        if self.request is None:
            heads = find_request([log[start] for start in layout.kept])
            self.request = None if heads is None else layout.kept[heads]
        if self.request is not None and self.request not in self.held:
            sizes["request"] = count_tokens((log[self.request],), counter)
        self.fixed, self._facts = sum(sizes.values()), sizes["facts"]
        if self.fixed > budget:
            advice = "Raise the budget, shorten the request, or lift pins with Conversation.unpin."
            raise BudgetError(budget, sizes, advice)
        self.room = budget - self.fixed
        self.cut = len(log)
        self.clipped: dict[int, Message] = {}

    def choose(self, *, limit: int, tail: float = TAIL_SHARE, earliest: int = 0) -> None:
        """Settle what stays verbatim, for a window of `limit` tokens where that is possible.

        Beyond the unseen messages, the tail takes a share of the room and starts no earlier
        than `earliest`.
        """
        self.room = room = max(min(self.room, limit - self.fixed), self.room // 8)
        recent = [start for start in self.starts if start >= self.before.cut]
        if not recent:
            return
        unseen = self._unseen(recent)
        size = sum(map(self._extra, unseen))
        spare = int(room * tail) - size
        alone = len(unseen) == len(self.starts) - len({*self.held, self.request} & {*self.starts} - {*unseen})
        reserved = 0 if alone and not self.before.shown else int(room * _LEAST_DIGEST_SHARE)
        if size > room - reserved:
            spare = int(room * tail) // 2
            if not (self._clip(unseen, int(room * _CLIPPED_SHARE)) or self._clip(unseen, room)):
                return
            spare = min(spare, room - sum(map(self._extra, unseen)))
        self.cut = unseen[0]
        for start in reversed(recent[: -len(unseen)]):
            spare -= self._extra(start)
            if spare < 0 or start < earliest:
                break
            self.cut = start

    @property
    def kept(self) -> tuple[int, ...]:
        stays = {*self.held, self.request}
        return tuple(start for start in self.starts if start < self.cut and start in stays)

    def leaving(self) -> list[int]:
        """The places that leave the window."""
        kept = set(self.kept)
        starts = [start for start in self.starts if start < self.cut and start not in kept]
        return [place for start in starts for place in range(start, unit_end(self.log, start))]

    def free(self) -> int:
        """The tokens that the chosen messages leave for the digest."""
        shown = [start for start in self.starts if start >= self.cut]
        return self.room - sum(map(self._extra, [*self.kept, *shown]))

    def absorbed(self, places: Sequence[int], summary: Summary | None) -> Digest:
        """The digest so far with the messages at `places` added, not yet shrunk."""
        numbered: list[tuple[int, Message]] = []
        included = set(places)
        for start in self.starts:
            if start in included:
                group = self.log[start : unit_end(self.log, start)]
                strays = set(map(id, mend(group, live=True)[1]))
                for place, message in enumerate(group, start):
                    if id(message) in strays and type(message) is ToolResult:
                        message = late_result_note(message)
                    numbered.append((self.before.number(place), message))
        if numbered and places[-1] < len(self.log) - 1:
            # Whatever follows closes the last exchange, so its unanswered calls are recorded.
            numbered.append((self.before.number(places[-1]) + 1, Assistant(())))
        return evolve(self.before.digest, summary=summary).absorb(numbered, self.frame.tools)

    def cost(self, text: str) -> int:
        """What `text` adds to the window as its digest."""
        return sum(map(self.counter, self.before.digest_message(text))) - self._facts

    def layout(self, summary: Summary | None, *, scale: float = 1.0) -> Layout:
        """The layout after this compaction. `scale` narrows the digest's share."""
        share = max(int(self.room * DIGEST_SHARE * scale), self.cost("…") + min(self.room // 4, 100))
        digest = self.absorbed(self.leaving(), summary).shrink(share, lambda d: self.cost(d.render()))
        # A large newest result squeezes what is shown, but not what later digests start from.
        free, shown = self.free(), digest.render()
        if self.cost(shown) > free:
            shown = digest.shrink(free, lambda d: self.cost(d.render())).render()
        shown = shown if self.cost(shown) <= free else ""
        return evolve(self.cut_layout(shown), digest=evolve(digest, summary=None), summary=summary)

    def cut_layout(self, shown: str) -> Layout:
        kept = self.kept
        return evolve(
            self.before,
            opening=self.first,
            cut=self.cut,
            kept=kept,
            clipped=tuple(self.clipped.items()),
            shown=shown,
            changed=len(self.log),
            unpinned=tuple(place for place in self.before.unpinned if place >= self.cut),
        )

    def _is_pinned(self, start: int) -> bool:
        group = enumerate(self.log[start : unit_end(self.log, start)], start)
        return any(
            (message.pinned and place not in self.before.unpinned)
            or (type(message) is User and message.note == "summary")
            for place, message in group
        )

    def _size(self, start: int) -> int:
        end = unit_end(self.log, start)
        group = self.log[start:end]
        if self.clipped:
            group = [self.clipped.get(place, message) for place, message in enumerate(group, start)]
        return count_tokens(shown_unit(group, live=end == len(self.log)), self.counter)

    def _extra(self, start: int) -> int:
        """What showing a unit adds to the fixed part."""
        if start in self.held:
            return 0
        paid = count_tokens((self.log[start],), self.counter) if start == self.request else 0
        return self._size(start) - paid

    def _unseen(self, recent: list[int]) -> list[int]:
        """The newest unit, and all since the last reply if that reply made calls."""
        for index in range(len(recent) - 1, -1, -1):
            head = self.log[recent[index]]
            if type(head) is Assistant and not is_empty(head):
                if head.tool_calls:
                    return recent[index:]
                break
        return recent[-1:]

    def _clip(self, starts: list[int], tokens: int) -> bool:
        """Clip these units to `tokens`, and say whether that was possible."""
        places = [
            place
            for start in starts
            if start not in self.held
            for place in range(start, unit_end(self.log, start))
            if place != self.request
        ]
        self.clipped = {}
        originals = [self.log[place] for place in places]
        mending = sum(map(self._extra, starts)) - count_tokens(originals, self.counter)
        hints = [f"; recall {reference(self.before.number(place))}" for place in places]
        fitted = clip_together(originals, tokens - max(mending, 0), self.counter, hints=hints) or ()
        self.clipped = {p: m for p, m in zip(places, fitted, strict=False) if m is not self.log[p]}
        if sum(map(self._extra, starts)) > tokens:
            self.clipped = {}
            return False
        return True
