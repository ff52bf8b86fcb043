"""Deciding what a compaction keeps, clips and moves into the digest. There is no I/O here."""

from collections.abc import Iterable, Sequence

from attrs import evolve

from loom.memory.digest import Digest
from loom.memory.excerpt import one_line
from loom.memory.frame import Frame
from loom.memory.ledger import reference
from loom.memory.shrink import Shrinker
from loom.memory.summary import Summary
from loom.memory.terms import find_terms
from loom.memory.view import Layout, late_result_note, shown_unit
from loom.message import Assistant, BudgetError, Message, TokenCounter, ToolResult, count_tokens
from loom.message.clip import clip_together, full_text
from loom.message.estimate import estimate_tokens
from loom.message.history import is_empty, is_request, mend, unit_end

# Shares of the room that the instructions, tools, pins, facts and request leave. What they do not
# take is what the window can grow by before its prefix changes again.
_TAIL_SHARE = 0.08
_DIGEST_SHARE = 0.25
_SUMMARY_SHARE = 0.3
_MOST_DIGEST_SHARE = 0.6
_CLIPPED_SHARE = 0.33
_LEAST_DIGEST_SHARE = 0.125  # a large new result is clipped rather than squeeze the digest below it
_USEFUL_DIGEST = 1250  # tokens; in a small window the digest may take up to half to reach this


class Compaction:
    """One compaction of `log`. Making it checks that what must stay fits the budget.

    Call `choose` to settle the cut, then `layout` for the result.
    """

    def __init__(
        self,
        log: Sequence[Message],
        before: Layout,
        frame: Frame,
        budget: int,
        counter: TokenCounter,
    ) -> None:
        self.log, self.before, self.frame, self.counter = log, before, frame, counter
        self.first = before.first(log)
        self.cut = len(log)
        self.clipped: dict[int, Message] = {}
        self._costs: dict[str, int] = {}
        # The places of each unit in the window, by where it starts.
        self.units = {unit.start: unit for unit in before.kept_units(log)}
        start = max(self.first, before.cut)
        while start < len(log):
            self.units[start] = range(start, unit_end(log, start))
            start = self.units[start].stop
        shown = [(start, place) for start, places in self.units.items() for place in places]
        pins = {start for start, p in shown if self._is_pinned(p) and p not in before.unpinned}
        request = {*[start for start in self.units if is_request(log[start])][-1:]}
        self.held = pins | request
        instructions = [*log[: self.first], *filter(None, [frame.instructions])]
        self._facts = count_tokens(before.digest_message(""), counter)
        sizes = {
            "instructions": count_tokens(instructions, counter),
            "tools": count_tokens(frame.schemas, counter),
            "facts": self._facts,
            "pins": sum(map(self._size, pins)),
            "request": sum(map(self._size, request - pins)),
        }
        self.fixed = sum(sizes.values())
        if self.fixed > budget:
            advice = "Raise the budget, shorten the request, or lift pins with Conversation.unpin."
            raise BudgetError(budget, sizes, advice)
        self.room = budget - self.fixed

    def choose(self, *, limit: int, tail: float = _TAIL_SHARE, earliest: int = 0) -> None:
        """Settle what stays verbatim, for a window of `limit` tokens where that is possible.

        What the model has not seen stays. Older messages fill the `tail` share of the room, but
        none before `earliest`.
        """
        self.room = room = max(min(self.room, limit - self.fixed), self.room // 8)
        recent = [start for start in self.units if start >= self.before.cut]
        if not recent:
            return
        unseen = self._unseen(recent)
        size = self._extra(unseen)
        spare = int(room * tail) - size
        needs_digest = self.before.shown or self.units.keys() - self.held - {*unseen}
        if size > room * (1 - _LEAST_DIGEST_SHARE if needs_digest else 1):
            if not (self._clip(unseen, int(room * _CLIPPED_SHARE)) or self._clip(unseen, room)):
                return
            spare = min(int(room * tail), room - self._extra(unseen))
        self.cut = unseen[0]
        for start in reversed(recent[: -len(unseen)]):
            spare -= self._extra([start])
            if spare < 0 or start < earliest:
                break
            self.cut = start

    def leaving(self) -> list[int]:
        """The units that leave the window."""
        return [start for start in self.units if start < self.cut and start not in self.held]

    def staying(self) -> list[int]:
        return [start for start in self.units if start >= self.cut or start in self.held]

    def places(self, starts: Iterable[int]) -> list[int]:
        return [place for start in starts for place in self.units[start]]

    def free(self) -> int:
        """The tokens that the chosen messages leave for the digest."""
        return self.room - self._extra(self.staying())

    def cost(self, text: str) -> int:
        """What `text` adds to the window as its digest."""
        if text not in self._costs:
            self._costs[text] = sum(map(self.counter, self.before.digest_message(text)))
        return self._costs[text] - self._facts

    def absorbed(self, digest: Digest, starts: Iterable[int]) -> Digest:
        """`digest` with these units added whole."""
        return digest.absorb(
            [m for start in starts for m in self._numbered(start)], self.frame.tools
        )

    def advanced(self, summary: Summary | None, tokens: int) -> Digest:
        """The digest with all that leaves, before it is shrunk to `tokens` or fewer."""
        summary = summary and summary.within(int(self.room * _SUMMARY_SHARE))
        leaving = self.leaving()
        digest = self.absorbed(evolve(self.before.digest, summary=summary), leaving)
        hidden = [*self.places(leaving), *self.clipped]
        return digest.note_identifiers(
            [(self.before.number(p), self.log[p]) for p in hidden], 40 * tokens
        )

    def shrinker(self, digest: Digest, tokens: int) -> Shrinker:
        shown = self._messages(self.places(self.staying()))
        visible = {term.text for m in shown for term in find_terms(one_line(full_text(m)))}
        return Shrinker(digest, self.before.number(len(self.log)), tokens, visible)

    def layout(self, summary: Summary | None, *, scale: float = 1.0) -> Layout:
        """The layout after this compaction. `scale` narrows the digest's share."""

        def cost(digest: Digest) -> int:
            return self.cost(digest.render())

        room, free = self.room, self.free()
        most = int(room * _MOST_DIGEST_SHARE)
        shrinker = self.shrinker(self.advanced(summary, most), most)
        share = max(room * _DIGEST_SHARE, _USEFUL_DIGEST)
        # What a model could not guess may widen it.
        share = scale * min(max(share, share / 3 + shrinker.unguessable), room / 2)
        if kept := shrinker.digest.summary:
            share = min(share + estimate_tokens(kept.render()), most)
        share = max(int(share), min(2 * self.cost("…"), room))
        digest = shrinker.shrink(share, cost)
        shown = digest.render()
        # A large new result squeezes what is shown, but not what later digests start from.
        if self.cost(shown) > free:
            shown = shrinker.shrink(free, cost).render()
        layout = self.showing(shown if self.cost(shown) <= free else "")
        return evolve(layout, digest=evolve(digest, summary=None, loose=""), summary=summary)

    def showing(self, text: str) -> Layout:
        """The layout with the chosen messages, and `text` as its digest."""
        staying = self.staying()
        return evolve(
            self.before,
            opening=self.first,
            cut=self.cut,
            kept=tuple(self.places(start for start in staying if start < self.cut)),
            clipped=tuple(self.clipped.items()),
            shown=text,
            changed=len(self.log),
            unpinned=tuple(sorted({*self.before.unpinned}.intersection(self.places(staying)))),
        )

    def _messages(self, places: Iterable[int]) -> list[Message]:
        return [self.clipped.get(place) or self.log[place] for place in places]

    def _numbered(self, start: int) -> list[tuple[int, Message]]:
        """A unit's messages as the digest should record them."""
        places = self.units[start]
        group = self.log[start : places.stop]
        strays = set(map(id, mend(group, live=True)[1]))
        numbered = [
            (self.before.number(place), message)
            if type(message) is not ToolResult or id(message) not in strays
            else (self.before.number(place), late_result_note(message))
            for place, message in zip(places, group, strict=True)
        ]
        # An empty reply closes the exchange, so that its unanswered calls are recorded too.
        return [*numbered, (numbered[-1][0], _CLOSING)]

    def _is_pinned(self, place: int) -> bool:
        return self.log[place].pinned or getattr(self.log[place], "note", None) == "summary"

    def _size(self, start: int) -> int:
        # Calls that are still live may be closed later, so the larger size is the safe one.
        unit = shown_unit(self._messages(self.units[start]), live=False)
        return count_tokens(unit, self.counter)

    def _extra(self, starts: Iterable[int]) -> int:
        """What showing these units adds to the fixed part."""
        return sum(self._size(start) for start in starts if start not in self.held)

    def _unseen(self, recent: list[int]) -> list[int]:
        """The newest unit, and all from the first result that no reply has followed."""
        first = len(recent) - 1
        for index in range(first, -1, -1):
            head, last = self.log[recent[index]], self.log[self.units[recent[index]][-1]]
            if type(last) is ToolResult:
                first = index
            if type(head) is Assistant and not is_empty(head):
                break
        return recent[first:]

    def _clip(self, starts: list[int], tokens: int) -> bool:
        """Clip these units to `tokens`, and say whether that was possible."""
        places = self.places(start for start in starts if start not in self.held)
        originals = self._messages(places)
        mending = max(self._extra(starts) - count_tokens(originals, self.counter), 0)
        references = [reference(self.before.number(place)) for place in places]
        fitted = (
            clip_together(originals, tokens - mending, self.counter, references=references)
            or originals
        )
        self.clipped = {p: m for p, m in zip(places, fitted, strict=True) if m is not self.log[p]}
        if self._extra(starts) > tokens:
            self.clipped = {}
            return False
        return True


_CLOSING = Assistant(())
