"""Deciding which messages a compaction keeps, clips and lets go. There is no I/O here."""

from collections.abc import Iterable, Sequence

from attrs import evolve, frozen

from loom.memory._digest.records import is_data, names_a_file, split_result
from loom.memory._files.withholding import without_withheld
from loom.memory._layout import Layout
from loom.memory._ledger import paired, reference
from loom.memory._window import compacted_results, digest_message, has_files, show_exchange
from loom.message import (
    Assistant,
    BudgetError,
    Message,
    System,
    TokenCounter,
    ToolResult,
    User,
    count_tokens,
)
from loom.message.clip import clip_together
from loom.message.history import is_empty, is_request

_UNSEEN_SHARE = 0.5  # of the room; above it, what the model has yet to see is clipped
_UNSEEN_FILES_SHARE = 0.9  # A file cannot be cut, only left out, so it gets more.


@frozen
class Plan:
    """A compaction but for its digest.

    Attributes:
        layout: The next layout, with no digest yet.
        leaving: The positions that leave the window.
        staying: The positions that stay, after the instructions.
        room: The tokens that the instructions, tools, facts, pins and request leave.
        free: What the other staying messages leave of that.
        digest: The tokens that the digest should have, if they are free.
    """

    layout: Layout
    leaving: Sequence[int]
    staying: Sequence[int]
    room: int
    free: int
    digest: int


@frozen
class Planner:
    """Plans the compaction of `log`, whose window is laid out by `layout` now."""

    log: Sequence[Message]
    layout: Layout
    counter: TokenCounter

    def fixed_tokens(self, budget: int, schemas: int) -> int:
        """The tokens that no compaction can free. Raises BudgetError if they exceed `budget`."""
        log, layout = self.log, self.layout
        exchanges = layout.exchanges(log)
        pins, request = self._pins(exchanges), self._request(exchanges)
        instructions = [
            *(without_withheld(layout, p, log[p]) for p in range(layout.first(log))),
            *map(System, filter(None, [layout.instructions])),
        ]
        sizes = {
            "instructions": count_tokens(instructions, self.counter),
            "tools": schemas,
            "facts": count_tokens(digest_message(self._bare()), self.counter),
            "pins": self._size(pins),
            "request": self._size(request - pins),
        }
        if sum(sizes.values()) > budget:
            advice = "Raise the budget, shorten the request, or lift pins with Conversation.unpin."
            raise BudgetError(budget, sizes, advice)
        return sum(sizes.values())

    def held_positions(self) -> set[int]:
        """The positions of the instructions, the pins and the request."""
        exchanges = self.layout.exchanges(self.log)
        held = self._pins(exchanges) | self._request(exchanges)
        return {*range(self.layout.first(self.log)), *_positions(held)}

    def plan(self, room: int, *, tail: int, digest: int, earliest: int = 0) -> Plan:
        """Settle what stays verbatim in `room` tokens.

        Besides the pins and the request, that is what the model has yet to see and the reply that
        the request answers. Older messages stay while all of these fit in `tail` tokens, but none
        from before position `earliest`.
        """
        log, before = self.log, self.layout
        exchanges = before.exchanges(log)
        held = self._pins(exchanges) | self._request(exchanges)
        needed = {*self._unseen(exchanges), *self._opening_of_turn(exchanges)} - held
        staying, clipped = self._fitted([e for e in exchanges if e in needed], room)
        free = room - self._size(staying, clipped)

        cut, spare = len(log), tail - (room - free)
        for exchange in reversed(exchanges):
            if exchange.start < before.cut:
                break
            if exchange not in held and exchange not in staying:
                size = self._size([exchange])
                if size > min(spare, free) or exchange.start < earliest:
                    break
                spare, free = spare - size, free - size
            cut = exchange.start
        kept = _positions(e for e in exchanges if e.start < cut and (e in held or e in staying))
        shown = [*kept, *range(cut, len(log))]
        layout = evolve(
            self._bare(),
            opening=before.first(log),
            cut=cut,
            kept=tuple(kept),
            clipped=tuple(clipped.items()),
            unpinned=tuple(sorted({*before.unpinned}.intersection(shown))),
        )
        return Plan(
            layout, sorted({*_positions(exchanges)}.difference(shown)), shown, room, free, digest
        )

    def _bare(self, clipped: Iterable[tuple[int, Message]] = ()) -> Layout:
        """The layout without all that a compaction writes anew."""
        return evolve(
            self.layout,
            clipped=tuple(clipped),
            brought_back=(),
            shown="",
            summary_shown=None,
            held_back=None,
            digest=None,
            changed=len(self.log),
        )

    def _size(self, exchanges: Iterable[range], clipped: dict[int, Message] | None = None) -> int:
        layout = self._bare((clipped or {}).items())
        # Calls that are still open may be closed later, so the larger size is the safe one.
        shown = (m for exchange in exchanges for m in show_exchange(self.log, layout, exchange))
        return count_tokens(shown, self.counter)

    def _pins(self, exchanges: Iterable[range]) -> set[range]:
        def is_pinned(position: int) -> bool:
            message = self.log[position]
            is_summary = isinstance(message, User) and message.note == "summary"
            return (message.pinned or is_summary) and position not in self.layout.unpinned

        return {exchange for exchange in exchanges if any(map(is_pinned, exchange))}

    def _request(self, exchanges: Sequence[range]) -> set[range]:
        requests = (e for e in reversed(exchanges) if is_request(self.log[e.start]))
        return set(filter(None, [next(requests, None)]))

    def _unseen(self, exchanges: Sequence[range]) -> Iterable[range]:
        """The newest exchange, and all that the model has not replied to."""
        for exchange in reversed(exchanges):
            head = self.log[exchange.start]
            is_reply = isinstance(head, Assistant) and not is_empty(head)
            if not is_reply or len(exchange) > 1 or exchange is exchanges[-1]:
                yield exchange
            if is_reply:
                return

    def _opening_of_turn(self, exchanges: Sequence[range]) -> Iterable[range]:
        """The messages that came with the request, and the replies that they answer."""
        has_reply = False
        for request in self._request(exchanges):
            for exchange in reversed(exchanges[: exchanges.index(request)]):
                if len(exchange) > 1 or isinstance(self.log[exchange.start], ToolResult):
                    return
                is_reply = isinstance(self.log[exchange.start], Assistant)
                if has_reply and not is_reply:
                    return
                has_reply = is_reply
                yield exchange

    def _fitted(self, exchanges: list[range], room: int) -> tuple[set[range], dict[int, Message]]:
        """These exchanges within their share of the room, and the clips that this takes.

        If even their clip marks are too large, the oldest are given up.
        """
        with_files = has_files(self.log[position] for position in _positions(exchanges))
        if with_files and self._size(exchanges) <= room * _UNSEEN_FILES_SHARE:
            return set(exchanges), {}
        while exchanges:
            for tokens in (int(room * _UNSEEN_SHARE), room):
                clipped = self._clipped(exchanges, tokens)
                if clipped is not None:
                    return set(exchanges), clipped
            exchanges = exchanges[(len(exchanges) + 1) // 2 :]
        return set(), {}

    def _clipped(self, exchanges: Sequence[range], tokens: int) -> dict[int, Message] | None:
        """What to show in place of the largest messages for all to fit, or None if they cannot."""
        size = self._size(exchanges)
        if size <= tokens:
            return {}
        positions = _positions(exchanges)
        messages = [m for e in exchanges for m in compacted_results(self.log[e.start : e.stop])]
        references = [reference(self.layout.number(position)) for position in positions]
        tabled = list(messages)
        for index, result, call in paired(enumerate(messages)):
            if call and result is messages[index] and not names_a_file(call):
                tabled[index] = _as_records(result)
        for index, position in enumerate(positions):
            shown = without_withheld(self.layout, position, messages[index])
            if shown is not messages[index]:
                messages[index] = tabled[index] = shown
        mending = max(size - count_tokens(messages, self.counter), 0)
        for _ in range(3):  # A late result grows when it is quoted, so a clip may need a margin.
            fitted = clip_together(tabled, tokens - mending, self.counter, references=references)
            if fitted is None:
                break
            changed = zip(positions, fitted, messages, strict=True)
            clipped = {position: new for position, new, old in changed if new is not old}
            excess = self._size(exchanges, clipped) - tokens
            if excess <= 0:
                return clipped
            mending += 2 * excess
        return None


def _positions(exchanges: Iterable[range]) -> list[int]:
    return [position for exchange in exchanges for position in exchange]


def _as_records(result: Message) -> Message:
    """A result that holds data, with a record on each line. That is smaller, and clips cleanly."""
    text = result.text
    if len(result.content) > 1 or len(text) <= 600 or not is_data(text):
        return result
    return evolve(result, content="\n".join(piece.text for piece in split_result(text)))
