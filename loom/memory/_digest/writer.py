"""The digest: a bounded record, in whole pieces, of what has left the window."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

from anyio import to_thread
from attrs import frozen

from loom.memory._conversation import Conversation
from loom.memory._digest.quotes import Kind, Numbered, Quote, quotes_of, unquoted
from loom.memory._digest.selection import Selection, select
from loom.memory._ledger import Tools, call_text, changing_tools, reference
from loom.message import TokenCounter, ToolCall, ToolSpec, User
from loom.message.clip import full_text
from loom.message.counting import DEFAULT_COUNTER, estimate_tokens
from loom.message.history import exchange_start, unit_end

_SAID = "Said earlier:"
_NAMES = "Other paths and names seen:"
_CALLS = "Tool calls already made:"
_HEADINGS = 40  # tokens
_ENTRY = re.compile(r"^m(\d+) ([a-z ,]+:|[^\n]*?\) =) (.*(?:\n> .*)*)", re.MULTILINE)

# A smaller digest is of little use, so up to this many tokens it takes all of its room.
_USEFUL_SIZE = 1350
# How far back pieces are weighed: so many characters for each token of the digest, up to a limit.
_READ_PER_TOKEN = 100
_MOST_READ = 400_000


@frozen(kw_only=True)
class DigestMaterial:
    """What a `DigestWriter` works from. Each message comes after its number, as in "m12".

    Attributes:
        conversation: The conversation before this compaction.
        previous: The text that the writer gave last time.
        leaving: The messages that leave the window now, oldest first.
        staying: The messages that stay in it.
        tools: The tools of the request. A `ToolSpec` says whether a call may change things.
        tokens: The most that the new text may take, by `token_counter`.
    """

    conversation: Conversation
    previous: str
    leaving: Sequence[Numbered]
    staying: Sequence[Numbered]
    tools: Tools
    tokens: int
    token_counter: TokenCounter


class DigestWriter(Protocol):
    """Writes the text that stands in a window for the messages that have left it."""

    async def write(self, material: DigestMaterial) -> str:
        """The new digest. If it is over `material.tokens`, Memory drops its first lines."""


@frozen
class QuotingDigestWriter:
    """The default `DigestWriter`. It quotes whole sentences, lines and records, with no model."""

    async def write(self, material: DigestMaterial) -> str:
        """The new digest, written in a worker thread."""
        return await to_thread.run_sync(lambda: "\n".join(write_sections(material)).strip())


def text_room(tokens: int, counter: TokenCounter) -> tuple[int, TokenCounter]:
    """The room for a digest's text, and the counter to hold it to.

    A counter of messages gives any text the same size, so an estimate bounds the text instead.
    """
    counts_messages = counter(User("a")) == counter(User("a b " * 50))
    return (_USEFUL_SIZE, DEFAULT_COUNTER) if counts_messages and tokens >= 0 else (tokens, counter)


def write_sections(material: DigestMaterial, *, every_call: bool = False) -> tuple[str, str]:
    """The digest in two parts: what was said, and the calls. Either may be empty.

    A digest is paid for on each request until the next compaction, so it usually takes half of its
    room. One that is written for `every_call` takes all, and has little time to look back.
    """
    usual = max(material.tokens / (1 if every_call else 2), min(material.tokens, _USEFUL_SIZE))
    per_token = _READ_PER_TOKEN // 10 if every_call else _READ_PER_TOKEN
    reach = int(min(per_token * max(usual, _USEFUL_SIZE), _MOST_READ))
    entries = list(_ENTRY.finditer(material.previous))
    quotes = _candidates(material, entries, reach)
    # Pieces are sized by estimate, so the room is converted to that.
    sample = User("\n".join(f"{quote.label} {quote.text[:200]}" for quote in quotes[-30:]))
    scale = (estimate_tokens(sample.text) + 3) / max(material.token_counter(sample), 1)
    selection = select(
        quotes,
        _recent(quotes, {int(entry[1]) for entry in entries}, reach),
        [message for _, message in material.staying],
        usual=usual * scale - _HEADINGS,
        room=material.tokens * scale - _HEADINGS,
        reads_are_known=any(
            isinstance(t, ToolSpec) and not t.changes_things for t in material.tools
        ),
    )
    while True:
        sections = _render(selection, material)
        excess = material.token_counter(User("\n".join(sections))) - material.tokens
        if excess <= 0:
            return sections
        if not (selection.chosen or selection.names):
            return "", ""
        selection.give_back(excess * scale)


def _candidates(
    material: DigestMaterial, entries: Sequence[re.Match[str]], reach: int
) -> list[Quote]:
    """Quotes of what is leaving, of what left within `reach`, and of the last digest's entries.

    Reading the originals again lets a record return when the talk comes back to it.
    """
    conversation = material.conversation
    log, layout = conversation.messages, conversation.view.layout
    start = layout.cut
    while start > layout.first(log) and reach > 0:
        start -= 1
        reach -= _size(full_text(log[start]))
    positions = set(range(exchange_start(log, start), layout.cut)) if start < layout.cut else set()

    forgotten = []
    for entry in entries:
        number, label, text = int(entry[1]), entry[2], unquoted(entry[3])
        position = layout.position(number)
        if position is None:
            forgotten.append(_copied(number, label, text, material.tools))
        elif position < len(log):
            # The whole exchange is read, or its other calls would seem to have had no result.
            first = exchange_start(log, position)
            positions.update(range(first, unit_end(log, first)))

    staying = dict(material.staying)
    messages = dict(conversation.numbered(positions)) | dict(material.leaving) | staying
    quotes = _collapse_repeats(quotes_of(sorted(messages.items()), material.tools))
    quotes = [quote for quote in quotes if quote.number not in staying]
    return sorted([*forgotten, *quotes], key=lambda quote: quote.number)


def _copied(number: int, label: str, text: str, tools: Tools) -> Quote:
    """A quote of an entry in the last digest, whose original has been forgotten."""
    if not label.endswith("="):
        kind = Kind.USER if label in ("user:", "system:") else Kind.OTHER
        return Quote(number, kind, label, text, is_copy=True)
    call = ToolCall("", label.partition("(")[0])
    kind = Kind.CHANGE if changing_tools(tools)(call.name) else Kind.READ
    return Quote(number, kind, label, text, call, is_copy=True)


def _recent(quotes: Sequence[Quote], cited: set[int], reach: int) -> list[Quote]:
    """The quotes within `reach` and those of the last digest, so that the work is bounded."""
    recent, unread = [], reach
    for quote in reversed(quotes):
        if unread > 0 or quote.number in cited:
            recent.append(quote)
            unread -= min(_size(quote.text), reach // 4)  # One huge result hides no others.
    return recent[::-1]


def _size(text: str) -> int:
    """The characters of a text, and some for its label."""
    return len(text) + 40


def _collapse_repeats(quotes: Iterable[Quote]) -> list[Quote]:
    """Keep the newest of each repeated call. A change with another result is another fact."""
    newest: dict[object, Quote] = {}
    counts = Counter[object]()
    last_change = -1
    for quote in quotes:
        key: object = quote
        if quote.call:
            key = call_text(quote.call), quote.text if quote.kind is Kind.CHANGE else None
        newest[key] = quote
        counts[key] += 1
        if quote.kind is Kind.CHANGE:
            last_change = quote.number
    for key, quote in newest.items():
        if counts[key] > 1:
            quote.notes += f" [{counts[key]} calls]"
        if quote.kind is Kind.READ and quote.number < last_change:
            quote.notes += " [may be outdated]"
    return list(newest.values())


def _render(selection: Selection, material: DigestMaterial) -> tuple[str, str]:
    conversation = material.conversation
    messages, layout = conversation.messages, conversation.view.layout
    said, calls, covered = list[str](), list[str](), set[int]()
    for quote in sorted(selection.chosen, key=lambda quote: quote.number):
        (calls if quote.call else said).append(quote.render(selection.chosen[quote]))
        covered.add(quote.number)
        covered.update(n for n, _ in conversation.referenced(reference(quote.number)) or ())
    hidden = layout.number(len(messages)) - layout.first(messages) - len(material.staying)
    if said:
        said.insert(0, _SAID)
    if hidden > len(covered):
        said.append(f"({hidden - len(covered)} earlier messages are left out.)")
    if selection.names:
        said.append(f"{_NAMES} {', '.join(sorted(selection.names))}")
    return "\n".join(said), "\n".join([_CALLS, *calls] if calls else ())
