"""Keeping the files in a window within what providers take in one request."""

from collections.abc import Iterable, Sequence

from attrs import astuple, evolve, frozen

from loom.errors import ConfigError
from loom.memory._files.withholding import reason_to_withhold
from loom.memory._layout import Layout, Reason, Withheld
from loom.memory._ledger import reference
from loom.memory._plan import Planner
from loom.message import (
    Assistant,
    Audio,
    BudgetError,
    Document,
    FileFacts,
    FileTooLargeError,
    Image,
    Message,
    TokenCounter,
    ToolResult,
    User,
    file_facts,
)

_LARGE_IMAGE_SIDE = 2000  # pixels
_BYTES_PER_TOKEN = 5  # of text, as JSON


@frozen(kw_only=True)
class RequestLimits:
    """What one request may hold besides its tokens. The defaults suit Claude, the strictest.

    Attributes:
        bytes: Its size, with its files in base64.
        images: The number of images.
        images_if_large: The number of images, if any has a side of over 2,000 pixels.
        pages: The pages of all its PDFs.

    Raises:
        ConfigError: if a limit is not a positive number.
    """

    bytes: int = 30_000_000
    images: int = 100
    images_if_large: int = 20
    pages: int = 100

    def __attrs_post_init__(self) -> None:
        if not all(isinstance(limit, int) and limit > 0 for limit in astuple(self)):
            raise ConfigError(f"Each limit is a positive whole number, unlike in {self!r}.")


@frozen
class ShownFile:
    """A file in the window.

    Attributes:
        position: Where its message is in the log.
        number: That message's number.
        is_new: Whether the model has yet to reply to that message.
    """

    position: int
    number: int
    block: Image | Audio | Document
    is_new: bool

    @property
    def facts(self) -> FileFacts:
        return file_facts(self.block)

    def withheld(self, reason: Reason) -> Withheld:
        """The entry for a layout that leaves this file out."""
        return Withheld(self.facts.fingerprint, reason, self.number)

    def tokens(self, counter: TokenCounter) -> int:
        return counter(User([self.block]))

    def __str__(self) -> str:
        return f"{self.block!r} in {reference(self.number)}"


def shown_files(log: Sequence[Message], layout: Layout) -> list[ShownFile]:
    """The files in the window, oldest first."""
    clipped = dict(layout.clipped)  # A clipped message only names its files.
    replies = (p for p in reversed(range(len(log))) if isinstance(log[p], Assistant))
    last_reply = next(replies, -1)
    return [
        ShownFile(position, layout.number(position), block, is_new=position > last_reply)
        for position in layout.positions(log)
        for block in log[position].content
        if isinstance(block, Image | Audio | Document)
        and position not in clipped
        and not reason_to_withhold(layout, position, log[position], block)
    ]


def withholding(log: Sequence[Message], layout: Layout, entries: Iterable[Withheld]) -> Layout:
    """`layout` with these files left out too."""
    added = tuple(entries)
    if not added:
        return layout
    return evolve(layout, withheld=layout.withheld + added, changed=len(log))


def total_size(files: Iterable[ShownFile]) -> int:
    """The bytes that these files add to a request."""
    return sum(file.facts.size for file in files)


def first_to_go(log: Sequence[Message], files: Iterable[ShownFile]) -> list[ShownFile]:
    """`files` in the order in which they make room: oldest first, but pins after the others."""
    return sorted(files, key=lambda file: (file.is_new, log[file.position].pinned))


def within_limits(
    log: Sequence[Message], layout: Layout, limits: RequestLimits, tokens: int
) -> Layout:
    """`layout` less its oldest files, if a request of `tokens` would be over a limit.

    It frees half of the limit, so that the next few files do not cost the prompt cache again.

    Raises:
        FileTooLargeError: if a new message from the caller has a file that no request can hold.
    """
    files = first_to_go(log, shown_files(log, layout))
    oversized = [file for file in files if file.facts.size > limits.bytes]
    for file in oversized:
        if _is_callers_new(log, file):
            raise FileTooLargeError(
                f"{file} takes {file.facts.size:,} bytes in base64, and a request may take "
                f"{limits.bytes:,}. Send a smaller file or a URL, or raise RequestLimits.bytes."
            )
    files = [file for file in files if file.facts.size <= limits.bytes]
    text = min(tokens * _BYTES_PER_TOKEN, limits.bytes // 4)
    has_large = any(max(file.facts.pixels or (0,)) > _LARGE_IMAGE_SIDE for file in files)
    images = min(limits.images, limits.images_if_large) if has_large else limits.images

    going = oversized
    for costs, limit in (
        ([(file, file.facts.size) for file in files], limits.bytes - text),
        ([(file, int(isinstance(file.block, Image))) for file in files], images),
        ([(file, file.facts.pages or 0) for file in files], limits.pages),
    ):
        gone = set(going)
        going += _excess([(f, cost) for f, cost in costs if cost and f not in gone], limit)
    if layout.byte_limit:
        # The provider's true limit may be up to twice this, so new files are still worth a try.
        gone = set(going)
        sizes = [(file, file.facts.size) for file in files if file.facts.size and file not in gone]
        going += [file for file in _excess(sizes, layout.byte_limit) if not file.is_new]
    return withholding(log, layout, (file.withheld("room") for file in going))


def _excess(costs: Sequence[tuple[ShownFile, int]], limit: int) -> list[ShownFile]:
    """The first files, as many as must go. The last one always stays, for the provider to judge."""
    total = sum(cost for _, cost in costs)
    going: list[ShownFile] = []
    for file, cost in costs[:-1] if total > limit else ():
        if total <= (limit if file.is_new else limit // 2):
            break
        going.append(file)
        total -= cost
    return going


def within_budget(
    log: Sequence[Message], layout: Layout, counter: TokenCounter, budget: int, schemas: int
) -> Layout:
    """`layout` less the files that would make every later `fit` fail, such as a huge pinned one.

    Raises:
        BudgetError: if what the caller has just added does not fit. It names their largest file.
    """
    while True:
        planner = Planner(log, layout, counter)
        try:
            planner.fixed_tokens(budget, schemas)
        except BudgetError as error:
            held = planner.held_positions()
            files = [file for file in shown_files(log, layout) if file.position in held]
            files.sort(key=lambda file: file.tokens(counter), reverse=True)
            new = [file for file in files if _is_callers_new(log, file)]
            old = [file for file in files if not _is_callers_new(log, file)]
            settled = error.needed - sum(file.tokens(counter) for file in new)
            # A long request is the caller's to shorten, and must not cost them a pinned file.
            if old and settled - error.sizes.get("request", 0) * _has_new_request(log) > budget:
                layout = withholding(log, layout, [old[0].withheld("room")])
            elif new and settled <= budget:
                raise BudgetError(budget, error.sizes, _advice(new[0], counter)) from None
            else:
                raise
        else:
            return layout


def _has_new_request(log: Sequence[Message]) -> bool:
    return bool(log) and isinstance(log[-1], User)


def _is_callers_new(log: Sequence[Message], file: ShownFile) -> bool:
    """Whether the caller has only just added this file, and so can still send another instead."""
    message = log[file.position]
    # A later request means that this one failed and was given up.
    is_superseded = isinstance(message, User) and any(
        isinstance(later, User) and not later.note for later in log[file.position + 1 :]
    )
    return (
        file.is_new
        and not isinstance(message, ToolResult)
        and (message.pinned or not is_superseded)
    )


def _advice(file: ShownFile, counter: TokenCounter) -> str:
    facts = file.facts
    measure = f" for {facts.pages} pages" if facts.pages else ""
    measure = f" for {facts.seconds:.0f} seconds" if facts.seconds else measure
    return (
        f"{file} takes {file.tokens(counter)} tokens{measure}. Send a smaller file, raise the "
        "budget, or give the block tokens= if your model charges less."
    )
