"""A conversation: the full log, and the window on it."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping

from attrs import evolve, field, frozen

from loom import codec
from loom.codec import Log
from loom.memory._errors import ConversationFormatError
from loom.memory._files.withholding import following_files
from loom.memory._layout import OUTDATED, View
from loom.memory._redaction import Redactor
from loom.memory._search.vectors import NO_VECTORS, Vector, joined, vectors_of
from loom.memory._search.words import search_words
from loom.memory._window import window_of
from loom.message import Message
from loom.message.history import checked_messages, exchange_start, mend

REFERENCE = re.compile(r"\W*m(\d{1,12})\W*")

_FORMAT = "loom.conversation"
_VERSION = 2  # It adds fields to version 1, which is read in the same way.


def _as_log(messages: Iterable[Message]) -> Log[Message]:
    return messages if isinstance(messages, Log) else Log(checked_messages(messages))


def _as_vectors(vectors: Iterable[Vector]) -> Log[Vector]:
    return (vectors if isinstance(vectors, Log) else Log(vectors)) or NO_VECTORS


@frozen(repr=False)
class Conversation:
    """An immutable log of messages, with the window that `Memory.fit` keeps on it.

    Equal conversations have equal windows, so storing and loading one changes nothing.

    Attributes:
        messages: The log. It holds every message until `forget` is called.
        view: Everything else: what the window shows, the digest and the facts.
        vectors: What an embedder has made of the messages. `fit` only adds to its end.
    """

    messages: Log[Message] = field(factory=Log, converter=_as_log)
    view: View = field(default=View(), kw_only=True)
    vectors: Log[Vector] = field(
        default=NO_VECTORS, converter=_as_vectors, kw_only=True, metadata={"loom_conflicts": False}
    )

    def __attrs_post_init__(self) -> None:
        layout = self.view.layout
        positions = (layout.opening, layout.cut, *layout.kept)
        if min(positions) < 0 or max(positions) > len(self.messages):
            raise ConversationFormatError("The view does not belong to these messages.")

    @property
    def window(self) -> tuple[Message, ...]:
        """What to send to the model. It is within the budget when `Memory.fit` returns it."""
        return window_of(self.messages, self.view.layout).messages

    @property
    def facts(self) -> Mapping[str, str]:
        """What `remember` was given, and what a summarizer has found."""
        layout = self.view.layout
        return {**(layout.summary.facts if layout.summary else {}), **layout.facts}

    @property
    def pins(self) -> tuple[Message, ...]:
        """The pinned messages whose pins stand, each with the rest of its exchange."""
        log, layout = self.messages, self.view.layout
        return tuple(
            message
            for exchange in layout.exchanges(log)
            if any(log[p].pinned and p not in layout.unpinned for p in exchange)
            for message in mend(log[exchange.start : exchange.stop], live=False)[0]
        )

    def append(self, *messages: Message) -> "Conversation":
        """This conversation with `messages` at its end. It costs only those messages."""
        return evolve(self, messages=self.messages.extended(checked_messages(messages)))

    def remember(self, /, **facts: str | float | None) -> "Conversation":
        """Keep facts in every window from now on. None removes one, whoever found it."""
        log, before = self.messages, self.view.layout
        merged = {**before.facts, **facts}
        kept = {name: str(value) for name, value in merged.items() if value is not None}
        summary = before.summary
        if summary and facts.keys() & summary.facts.keys():
            summary = evolve(
                summary,
                facts={k: v for k, v in summary.facts.items() if k not in facts},
                sources={k: v for k, v in summary.sources.items() if k not in facts},
            )
        if (kept, summary) == (before.facts, before.summary):
            return self
        sources = {k: n for k, n in before.fact_sources if kept.get(k) == before.facts.get(k)}
        if log:
            sources |= {
                k: before.number(len(log) - 1) for k in kept if kept[k] != before.facts.get(k)
            }
        layout = evolve(
            before,
            facts=kept,
            fact_sources=tuple(sources.items()),
            summary=summary,
            changed=len(log),
        )
        return evolve(self, view=View(layout, OUTDATED))

    def unpin(self, *messages: Message) -> "Conversation":
        """Let these pinned messages, or all if none is given, leave at the next compaction."""
        log, layout = self.messages, self.view.layout
        pins = [position for position in layout.positions(log) if log[position].pinned]
        lifted = [position for position in pins if not messages or log[position] in messages]
        layout = evolve(layout, unpinned=tuple(sorted({*layout.unpinned, *lifted})))
        return evolve(self, view=evolve(self.view, layout=layout))

    def recall(self, query: str, *, limit: int = 10) -> tuple[Message, ...]:
        """Original messages by words, an identifier or a reference such as "m12", best first.

        It blocks while it indexes new messages. `Memory.recall` does that in a worker thread.
        """
        return tuple(message for _, message in self.find(query, limit=limit))

    def find(self, query: str, *, limit: int = 10) -> list[tuple[int, Message]]:
        """The same as `recall`, with each message's number."""
        named = self.referenced(query)
        if named is not None:
            return named[:limit]
        return self.numbered(match.position for match in search_words(self.messages, query, limit))

    def referenced(self, query: str) -> list[tuple[int, Message]] | None:
        """The numbered message that a reference such as "m12" names, and for a result its call.

        The list is empty if the message was forgotten. None means that `query` names no message.
        """
        log, layout = self.messages, self.view.layout
        named = REFERENCE.fullmatch(query)
        if not named or int(named[1]) >= layout.number(len(log)):
            return None
        position = layout.position(int(named[1]))
        if position is None:
            return []
        return self.numbered(dict.fromkeys([position, exchange_start(log, position)]))

    def numbered(self, positions: Iterable[int]) -> list[tuple[int, Message]]:
        """The messages at these positions in the log, each after the number in its reference."""
        return [(self.view.layout.number(p), self.messages[p]) for p in positions]

    def forget(self) -> "Conversation":
        """Drop from the log what has left the window. The window and its references stay."""
        log, layout = self.messages, self.view.layout
        staying = layout.positions(log)
        if len(staying) == len(log):
            return self

        def moved(position: int) -> int:
            return bisect_left(staying, position)

        layout = evolve(
            layout,
            cut=moved(layout.cut),
            kept=tuple(map(moved, layout.kept)),
            clipped=tuple((moved(position), message) for position, message in layout.clipped),
            brought_back=tuple((moved(position), text) for position, text in layout.brought_back),
            summarized=moved(layout.summarized),
            changed=moved(layout.changed),
            unpinned=tuple(moved(position) for position in layout.unpinned if position in staying),
            numbers=tuple(map(layout.number, staying[: moved(layout.cut)])),
            forgotten=layout.forgotten + len(log) - len(staying),
        )
        last_fit = self.view.last_fit
        view = View(layout, last_fit and evolve(last_fit, length=moved(last_fit.length)))
        messages = Log(log[position] for position in staying)
        return Conversation(messages, view=view, vectors=vectors_of(messages, self.vectors))

    def redact(self, secret: str | re.Pattern[str]) -> "Conversation":
        """This conversation with `secret` replaced by "[redacted]" in every part of it.

        That covers messages, arguments, thinking, text files, metadata, facts, the digest and the
        summary. It cannot see inside images, recordings or PDFs. Call `fit` before sending it.

        Raises:
            ConfigError: if `secret` is blank.
        """
        redactor, log = Redactor.of(secret), self.messages
        messages = [redactor.message(message) for message in log]
        changed = [pair for pair in zip(log, messages, strict=True) if pair[0] is not pair[1]]
        layout = following_files(redactor.layout(self.view.layout, log, messages), changed)
        if not changed and layout == self.view.layout:
            return self
        view = View(evolve(layout, changed=len(log)), OUTDATED)
        return Conversation(messages, view=view, vectors=vectors_of(messages, self.vectors))

    def compacted_as(self, earlier: "Conversation") -> "Conversation":
        """With the compaction of a copy that this log grew from, if that one has got further.

        It also takes the vectors that the copy has gained.
        """
        merged, start = self._with_compaction_of(earlier), earlier.messages
        if not earlier.vectors or self.messages[: len(start)] != start[:]:
            return merged  # After `redact` or `forget`, they would bring back what was dropped.
        return evolve(merged, vectors=joined(self.vectors, earlier.vectors))

    def _with_compaction_of(self, earlier: "Conversation") -> "Conversation":
        ours, theirs = self.view.layout, earlier.view.layout
        if theirs.cut <= ours.cut or theirs.forgotten != ours.forgotten:
            return self.withholding_as(earlier)
        layout = evolve(
            theirs,
            instructions=ours.instructions,
            facts=ours.facts,
            fact_sources=ours.fact_sources,
            changed=len(self.messages),
        )
        return evolve(self, view=View(layout)).withholding_as(self)

    def withholding_as(self, other: "Conversation") -> "Conversation":
        """This conversation, also leaving out the files that a provider refused in `other`.

        The two need not share a log, since a file is known by its content.
        """
        ours, theirs = self.view.layout, other.view.layout
        known = {entry.file for entry in ours.withheld if entry.reason != "room"}
        added = tuple(
            evolve(entry, through=ours.number(len(self.messages)) - 1)
            for entry in theirs.withheld
            if entry.reason != "room" and entry.file not in known
        )
        byte_limit = min(filter(None, [ours.byte_limit, theirs.byte_limit]), default=None)
        if not added and byte_limit == ours.byte_limit:
            return self
        layout = evolve(
            ours, withheld=ours.withheld + added, byte_limit=byte_limit, changed=len(self.messages)
        )
        return evolve(self, view=View(layout, OUTDATED))

    def to_json(self) -> str:
        """All of the conversation as JSON text, for `from_json`."""
        data = codec.encode(self, Conversation)
        return json.dumps({"format": _FORMAT, "version": _VERSION, "conversation": data})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Conversation":
        """The conversation that `to_json` wrote, in this release or an earlier one.

        Raises:
            ConversationFormatError: if `text` is anything else, or is damaged.
        """
        try:
            stored = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise ConversationFormatError(f"This is not valid JSON: {error}") from error
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            raise ConversationFormatError("This JSON was not written by Conversation.to_json.")
        if stored.get("version") not in range(1, _VERSION + 1):
            raise ConversationFormatError(
                f"The conversation has format version {stored.get('version')!r}, and this Loom "
                f"reads versions up to {_VERSION}. Upgrade Loom."
            )
        try:
            return codec.decode(stored.get("conversation"), cls)
        except codec.CodecError as error:
            raise ConversationFormatError(f"The conversation is damaged: {error}") from error

    def __repr__(self) -> str:
        return f"<Conversation of {len(self.messages)} messages, {len(self.window)} in the window>"
