"""The digest: a bounded record, in whole pieces, of what has left the window."""

from collections.abc import Collection
from typing import Protocol

from anyio import to_thread
from attrs import frozen

from loom.memory._conversation import Conversation
from loom.memory._digest.candidates import gather
from loom.memory._digest.identifiers import NAMES_HEADING
from loom.memory._digest.precedence import select
from loom.memory._digest.selection import Selection
from loom.memory._digest.sources import Numbered
from loom.memory._digest.worth import Focus
from loom.memory._ledger import Tools, reference
from loom.message import TokenCounter, ToolSpec, User
from loom.message.counting import DEFAULT_COUNTER, estimate_tokens

_SAID = "Said earlier:"
_CALLS = "Tool calls already made:"
_HEADINGS = 40  # tokens

# A digest is paid for on each request until the next compaction, so it leaves some room unused.
_USUAL_SHARE = 0.45
# A smaller digest is of little use, so up to this many tokens it takes all of its room.
_USEFUL_SIZE = 1250
# How far back pieces are weighed: so many characters for each token of the digest, up to a limit.
_READ_PER_TOKEN = 100
_MOST_READ = 300_000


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
    leaving: Collection[Numbered]
    staying: Collection[Numbered]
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

    One that is written for `every_call` takes all of its room, and has little time to look back.
    """
    usual = max(
        material.tokens * (1 if every_call else _USUAL_SHARE), min(material.tokens, _USEFUL_SIZE)
    )
    per_token = _READ_PER_TOKEN // 10 if every_call else _READ_PER_TOKEN
    reach = int(min(per_token * max(usual, _USEFUL_SIZE), _MOST_READ))
    conversation, tools = material.conversation, material.tools
    candidates = gather(
        conversation, material.previous, material.leaving, material.staying, tools, reach
    )
    # Pieces are sized by estimate, so the room is converted to that.
    sample = User(
        "\n".join(f"{quote.label} {quote.text[:200]}" for quote in candidates.hidden[-30:])
    )
    scale = (estimate_tokens(sample.text) + 3) / max(material.token_counter(sample), 1)
    selection = select(
        candidates,
        Focus.of(conversation.messages),
        usual=usual * scale - _HEADINGS,
        room=material.tokens * scale - _HEADINGS,
        reads_are_known=any(isinstance(t, ToolSpec) and not t.changes_things for t in tools),
    )
    while True:
        sections = _render(selection, material)
        excess = material.token_counter(User("\n".join(sections))) - material.tokens
        if excess <= 0:
            return sections
        if not (selection.chosen or selection.names):
            return "", ""
        selection.give_back(excess * scale)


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
    # A piece that was chosen after a name may show it too.
    if names := sorted({*selection.names} - selection.shown_identifiers):
        said.append(f"{NAMES_HEADING} {', '.join(names)}")
    return "\n".join(said), "\n".join([_CALLS, *calls] if calls else ())
