"""What a conversation stores besides its log. The field names here are a stored format."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

from attrs import evolve, field, frozen

from loom.codec import Json
from loom.memory._summary.summary import Summary
from loom.message import Message
from loom.message.history import instructions_end, unit_end

DERIVED = {"loom_conflicts": False}
"""Marks a field that `fit` works out, on which parallel branches may differ without a conflict."""

Reason: TypeAlias = Literal["room", "suspect", "refused"]
"""Why a file is withheld: to make room, as one of several that may be bad, or as the bad one."""


@frozen
class Withheld:
    """A file that the window leaves out.

    Attributes:
        file: Its fingerprint.
        through: The number of the last message that it is left out of.
    """

    file: str
    reason: Reason
    through: int


@frozen
class Trial:
    """The latest guess of `Memory.recover`, which it undoes if the provider refuses that too.

    Attributes:
        at: The number that the reply will have.
        fault: What the provider refused.
        tried: A name for each guess so far.
        withheld: What this guess added to the layout.
        byte_limit: The layout's `byte_limit` before the first guess.
    """

    at: int
    fault: Literal["file", "size"]
    tried: tuple[str, ...]
    withheld: tuple[Withheld, ...]
    byte_limit: int | None


@frozen
class Ceiling:
    """A lower budget, after a model could not take a window that was within Memory's.

    Attributes:
        until: The message number at which it lapses, since the model may have changed by then.
    """

    tokens: int
    until: int


@frozen
class Layout:
    """Which messages the window shows, and what it shows in place of the others.

    A *position* is an index in the log. A message's *number* is what references such as "m12" use:
    it equals the position until `forget` drops earlier messages, and it never changes.

    Attributes:
        facts: What `remember` was given.
        fact_sources: For each of those, the number of the newest message at the time.
        instructions: What the last `fit` was given to open the window with.
        opening: How many messages of the log are instructions, once anything has been cut.
        cut: From this position on, every message is shown.
        kept: The positions before `cut` that are shown.
        clipped: What is shown in place of the messages at these positions, which were too large.
        brought_back: Quotations, each shown before the request at its position.
        shown: The text of the digest.
        summary_shown: As much of the summary's text as the digest has room for.
        held_back: The fuller digest from before a large request squeezed `shown`. The next
            compaction starts from this one.
        summarized: The summarizer has read the log up to this position.
        changed: The length of the log when the start of the window last changed.
        unpinned: The positions whose pins were lifted.
        numbers: The numbers of the first messages in the log, where `forget` left gaps.
        forgotten: How many messages `forget` has dropped.
        withheld: The files that are shown as a note, although their messages are in the window.
        byte_limit: The most bytes of files in a request, once a provider has refused more.
        ceiling: The size at which to compact, after a context overflow.
        trial: How far the search for a refused file has got.
        digest: Format version 1 kept its working notes here. They are unread, and are cleared
            by the next compaction or redaction.
    """

    facts: Mapping[str, str] = field(factory=dict, hash=False)
    fact_sources: tuple[tuple[str, int], ...] = field(default=(), metadata=DERIVED)
    instructions: str | None = field(default=None, metadata=DERIVED)
    opening: int = field(default=0, metadata=DERIVED)
    cut: int = field(default=0, metadata=DERIVED)
    kept: tuple[int, ...] = field(default=(), metadata=DERIVED)
    clipped: tuple[tuple[int, Message], ...] = field(default=(), metadata=DERIVED)
    brought_back: tuple[tuple[int, str], ...] = field(default=(), metadata=DERIVED)
    shown: str = field(default="", metadata=DERIVED)
    summary_shown: str | None = field(default=None, metadata=DERIVED)
    held_back: str | None = field(default=None, metadata=DERIVED)
    summary: Summary | None = field(default=None, metadata=DERIVED)
    summarized: int = field(default=0, metadata=DERIVED)
    changed: int = field(default=0, metadata=DERIVED)
    unpinned: tuple[int, ...] = ()
    numbers: tuple[int, ...] = ()
    forgotten: int = 0
    withheld: tuple[Withheld, ...] = field(default=(), metadata=DERIVED)
    byte_limit: int | None = field(default=None, metadata=DERIVED)
    ceiling: Ceiling | None = field(default=None, metadata=DERIVED)
    trial: Trial | None = field(default=None, metadata=DERIVED)
    digest: Json = field(default=None, hash=False, repr=False, metadata=DERIVED)

    def number(self, position: int) -> int:
        """The number of the message at `position`."""
        return self.numbers[position] if position < len(self.numbers) else position + self.forgotten

    def position(self, number: int) -> int | None:
        """Where the message of this number stands, or None if it was forgotten."""
        if number in self.numbers:
            return self.numbers.index(number)
        position = number - self.forgotten
        return position if position >= len(self.numbers) else None

    def first(self, log: Sequence[Message]) -> int:
        """The position after the instructions."""
        return self.opening if self.cut or self.forgotten else instructions_end(log)

    def ceiling_at(self, log: Sequence[Message]) -> int | None:
        """The tokens that an earlier overflow limits the window on `log` to, if it still does."""
        ceiling = self.ceiling
        return ceiling.tokens if ceiling and self.number(len(log)) < ceiling.until else None

    def positions(self, log: Sequence[Message]) -> list[int]:
        """The positions of the messages that are shown."""
        first = self.first(log)
        return [*range(first), *self.kept, *range(max(first, self.cut), len(log))]

    def kept_exchanges(self, log: Sequence[Message]) -> list[range]:
        """The kept positions, grouped into exchanges."""
        exchanges: list[range] = []
        for position in self.kept:
            if exchanges and exchanges[-1].stop == position < unit_end(log, exchanges[-1].start):
                exchanges[-1] = range(exchanges[-1].start, position + 1)
            else:
                exchanges.append(range(position, position + 1))
        return exchanges

    def exchanges(self, log: Sequence[Message]) -> list[range]:
        """The positions that are shown after the instructions, grouped into exchanges."""
        return [*self.kept_exchanges(log), *exchanges_from(log, max(self.first(log), self.cut))]

    def shows_the_same_as(self, other: "Layout") -> bool:
        """Whether the two differ at most in their instructions, and in when those changed."""
        same = evolve(self, instructions=other.instructions, changed=other.changed)
        return self is other or same == other


def exchanges_from(log: Sequence[Message], start: int) -> list[range]:
    """The positions from `start` on, grouped: a reply with its results, or one other message."""
    exchanges = []
    while start < len(log):
        exchanges.append(range(start, unit_end(log, start)))
        start = exchanges[-1].stop
    return exchanges


@frozen
class LastFit:
    """The request that `fit` prepared last, so that the reply's usage can be set against it.

    Attributes:
        frame: A fingerprint of its instructions and tools, or -1 if the window has changed since.
        length: The length of the log.
        tokens: Its size by the counter, or 0 if another window was sent in its place.
        correction: How many more tokens the provider is expected to count.
    """

    frame: int
    length: int
    tokens: int
    correction: int

    @property
    def expected(self) -> int:
        """The size that the provider is expected to count."""
        return self.tokens + self.correction


OUTDATED = LastFit(frame=-1, length=0, tokens=0, correction=0)
"""Says that a reply which is still on its way was written for a window that has since changed."""


@frozen(repr=False)
class View:
    """A conversation's whole state but for its log, for those who store the messages elsewhere."""

    layout: Layout = Layout()
    last_fit: LastFit | None = field(default=None, metadata=DERIVED)

    def __repr__(self) -> str:
        return f"<View from position {self.layout.cut}>"
