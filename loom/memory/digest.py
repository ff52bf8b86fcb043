"""The digest: a bounded record of what has left the window."""

from collections.abc import Callable, Iterable, Sequence
from math import sqrt

from attrs import evolve, frozen

from loom.memory.excerpt import Excerpt, has_identifiers
from loom.memory.ledger import Ledger, Line, Tools, collapse, reference, render_lines
from loom.memory.summary import Summary
from loom.message import Assistant, Message, ToolResult
from loom.message.clip import full_text
from loom.message.history import is_request
import os
def _e(n, d): return float(os.environ.get(n, d))

_USER_SHARE = _e("US", 0.6)  # of a full digest; the ledger keeps the rest
_CHANGE_WORTH = 8
_ASIDE_WORTH = _e("AW", 0.15)
_SHORTEST_EXCERPT = _e("SE", 40)
_LEAVES_BELOW = _e("LB", 20)
_CALL_SIZES = (int(_e("CS", 100)), 400)
_LINE_OVERHEAD = 12
_P = _e("P", 0.5)
_C = _e("C", 3)


@frozen
class Remark:
    """A message that is no tool call or result."""

    number: int
    speaker: str
    text: str


@frozen
class Digest:
    remarks: tuple[Remark, ...] = ()
    lines: tuple[Line, ...] = ()
    summary: Summary | None = None
    last_change: int = -1
    left_out: int = 0

    def absorb(self, leaving: Sequence[tuple[int, Message]], tools: Tools) -> "Digest":
        """This digest with the numbered messages added whole. `shrink` bounds it again."""
        ledger = Ledger(tools).add_numbered(leaving)
        remarks = [
            Remark(number, "user" if is_request(message) else _speaker(message), text)
            for number, message in leaving
            if type(message) is not ToolResult
            and not (type(message) is Assistant and message.tool_calls)
            and (text := full_text(message).strip())
        ]
        return evolve(
            self,
            remarks=tuple(sorted([*self.remarks, *remarks], key=lambda remark: remark.number)),
            lines=tuple(collapse(sorted([*self.lines, *ledger.lines()], key=lambda x: x.number))),
            last_change=max(self.last_change, ledger.last_change),
        )

    def shrink(self, tokens: int, cost: Callable[["Digest"], int]) -> "Digest":
        """The most detailed digest found whose `cost` is at most `tokens`, or an empty one."""
        shrinker = _Shrinker(self)
        # A counter of messages would let the text grow without end.
        most = max(8 * tokens, 8000)
        size, best, best_cost = min(3 * tokens if cost is not None else most, most), None, -1
        for attempt in range(12):
            candidate, complete = shrinker.within(size)
            price = cost(candidate)
            if best_cost < price <= tokens:
                best, best_cost = candidate, price
            if best and (complete or best_cost > 0.9 * tokens or size >= most or attempt >= 3):
                return best
            size = min(most, int(size * tokens / max(price, 1) * (0.97 - 0.08 * attempt)))
        return shrinker.within(0)[0]

    def render_history(self) -> list[str]:
        lines = []
        if self.summary and (text := self.summary.render()):
            lines += ["Summary, written by a model:", text]
        if self.remarks:
            lines.append("Said earlier:")
            lines += [f"{reference(r.number)} {r.speaker}: {r.text}" for r in self.remarks]
        if self.left_out:
            lines.append(f"({self.left_out} older entries are left out.)")
        return lines

    def render_ledger(self) -> list[str]:
        return render_lines(self.lines, self.last_change, references=True)

    def render(self) -> str:
        calls = ["Tool calls already made:", *self.render_ledger()] if self.lines else []
        return "\n".join([*self.render_history(), *calls])


def _speaker(message: Message) -> str:
    return getattr(message, "note", None) or message.role.value


class _Item:
    """A remark or a line, with its claim on the space. One level of detail scales every claim."""

    __slots__ = ("call", "entry", "least", "text", "worth")

    def __init__(self, entry: Remark | Line, worth: float) -> None:
        self.entry, self.worth = entry, worth
        if isinstance(entry, Line):
            self.call, self.text, self.least = Excerpt(entry.call), Excerpt(entry.result or ""), 0
        else:
            self.call, self.text = Excerpt(""), Excerpt(entry.text)
            self.least = 240 if entry.speaker == "user" else 80

    def sizes(self, detail: float, largest: int) -> tuple[int, int] | None:
        """The characters for its call and for its text, or None if it leaves."""
        size = min(int(detail * self.worth), largest)
        if size < _LEAVES_BELOW:
            return None
        call = min(max(size, _CALL_SIZES[0]), _CALL_SIZES[1])
        return call, max(size if size >= _SHORTEST_EXCERPT else 0, self.least)

    def length(self, detail: float, largest: int) -> int:
        if (sizes := self.sizes(detail, largest)) is None:
            return 0
        return _LINE_OVERHEAD + min(len(self.call), sizes[0]) + min(len(self.text), sizes[1])

    def at(self, detail: float, largest: int) -> Remark | Line | None:
        if (sizes := self.sizes(detail, largest)) is None:
            return None
        entry = self.entry
        if isinstance(entry, Remark):
            return Remark(entry.number, entry.speaker, self.text.cut(sizes[1], opening=0.6))
        # A result shorter than a reference to it is never worth dropping.
        kept = entry.result is not None and (sizes[1] or len(self.text) <= 16)
        result = self.text.cut(sizes[1] or 16) if kept else None
        call = self.call.cut(sizes[0], opening=0.6)
        return entry if (call, result) == (entry.call, entry.result) else evolve(entry, call=call, result=result)


def _by_age(entries: Sequence[Remark | Line], worth: float) -> Iterable[_Item]:
    for age, entry in enumerate(reversed(entries)):
        yield _Item(entry, worth / (age + _C) ** _P)


class _Shrinker:
    """Shares a number of characters among a digest's parts. The newer, the more detail."""

    def __init__(self, digest: Digest) -> None:
        self.digest = digest
        said = [remark for remark in digest.remarks if remark.speaker == "user"]
        # The first request usually states the task, and one with an identifier states a fact.
        self.said = [
            *_by_age(said[:1], 16),
            *_by_age([remark for remark in said[1:] if has_identifiers(remark.text)], 4),
            *_by_age([remark for remark in said[1:] if not has_identifiers(remark.text)], 1),
        ]
        reads = [line for line in digest.lines if line.read_only]
        changes = [line for line in digest.lines if not line.read_only]
        self.rest = [
            *_by_age(reads, 1),
            *_by_age(changes, _CHANGE_WORTH if reads else 1),
            *_by_age([r for r in digest.remarks if r.speaker != "user"], _ASIDE_WORTH),
        ]

    def within(self, size: int) -> tuple[Digest, bool]:
        """The digest in about `size` characters, and whether more would add nothing."""
        summary = self.digest.summary
        if summary:
            summary = summary.within(size * 2 // 3)
            size -= len(summary.render())
        largest = max(int(size * _e("LG", 0.4)), 0)
        wanted = sum(item.length(1e9, largest) for item in self.rest)
        said, used = _share(self.said, max(int(size * _USER_SHARE), size - wanted), largest)
        rest, _ = _share(self.rest, size - used, largest)
        entries = [item.at(said, largest) for item in self.said]
        entries += [item.at(rest, largest) for item in self.rest]
        kept = sorted(filter(None, entries), key=lambda entry: entry.number)
        shrunk = Digest(
            remarks=tuple(entry for entry in kept if isinstance(entry, Remark)),
            lines=tuple(entry for entry in kept if isinstance(entry, Line)),
            summary=summary,
            last_change=self.digest.last_change,
            left_out=self.digest.left_out + len(entries) - len(kept),
        )
        whole = all(len(item.text) <= largest for item in self.said + self.rest)
        return shrunk, whole and said == rest == _FULL and summary == self.digest.summary


_FULL = 1e9


def _share(items: Sequence[_Item], size: int, largest: int) -> tuple[float, int]:
    """The highest level of detail at which `items` fit in `size` characters, and their length."""
    if (length := sum(item.length(_FULL, largest) for item in items)) <= size:
        return _FULL, length
    low, high, used = 1.0, 1e6, 0
    while high > low * 1.03:
        middle = sqrt(low * high)
        if (length := sum(item.length(middle, largest) for item in items)) <= size:
            low, used = middle, length
        else:
            high = middle
    return low, used
