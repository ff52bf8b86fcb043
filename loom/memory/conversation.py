"""A conversation: the full log, and the window on it."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Mapping

from attrs import evolve, field, frozen

from loom import codec
from loom.codec import Log
from loom.errors import ConfigError
from loom.memory.errors import ConversationFormatError
from loom.memory.frame import Frame
from loom.memory.recall import REFERENCE, search
from loom.memory.view import LastFit, Layout, View, Window
from loom.message import Message
from loom.message.history import exchange_start, mend, unit_end

_FORMAT, _VERSION = "loom.conversation", 1


def _checked(messages: Iterable[Message]) -> tuple[Message, ...]:
    messages = tuple(messages)
    for message in messages:
        if not isinstance(message, Message):
            raise ConfigError(
                f"A conversation holds messages such as User('…'), not {type(message).__name__}. "
                "Convert dicts with from_openai, and pass several as append(*messages)."
            )
    return messages


def _log(messages: Iterable[Message]) -> Log[Message]:
    return messages if isinstance(messages, Log) else Log(_checked(messages))


@frozen(repr=False)
class Conversation:
    """An immutable log of messages, with the window that `Memory.fit` keeps on it."""

    messages: Log[Message] = field(factory=Log, converter=_log)
    view: View = field(default=View(), kw_only=True)
    _frame: Frame | None = field(default=None, init=False, eq=False)
    _window: Window | None = field(default=None, init=False, eq=False)
    _pins: tuple[int, tuple[int, ...]] = field(default=(0, ()), init=False, eq=False)
    _trailing: Layout | None = field(default=None, init=False, eq=False)  # of `ledger_last`

    @property
    def window(self) -> tuple[Message, ...]:
        """What to send to the model. It is within the budget as `Memory.fit` returns it."""
        return self._current().messages

    @property
    def facts(self) -> Mapping[str, str]:
        """What `remember` was given, and what a summarizer has extracted."""
        layout = self.view.layout
        return {**(layout.summary.facts if layout.summary else {}), **layout.facts}

    @property
    def pins(self) -> tuple[Message, ...]:
        """The pinned messages whose pins stand, each with the rest of its exchange."""
        log, layout = self.messages, self.view.layout
        searched, places = self._pins
        places += tuple(i for i, message in enumerate(log[searched:], searched) if message.pinned)
        object.__setattr__(self, "_pins", (len(log), places))
        first = layout.first(log)
        standing = [place for place in places if place >= first and place not in layout.unpinned]
        starts = dict.fromkeys(exchange_start(log, place) for place in standing)
        shown = [start for start in starts if start >= layout.cut or start in layout.kept]
        return tuple(m for at in shown for m in mend(log[at : unit_end(log, at)], live=False)[0])

    def append(self, *messages: Message) -> "Conversation":
        return self._derive(self.messages.extended(_checked(messages)), self.view, self._frame)

    def remember(self, /, **facts: str | float | None) -> "Conversation":
        """Keep facts in every window from now on. None removes one."""
        merged = {**self.view.layout.facts, **facts}
        kept = {name: str(value) for name, value in merged.items() if value is not None}
        if kept == self.view.layout.facts:
            return self
        layout = evolve(self.view.layout, facts=kept, changed=len(self.messages))
        # No frame has this fingerprint, so a reply still on its way counts as outdated too.
        unknown = LastFit(frame=-1, length=0, tokens=0, correction=0)
        return self._derive(self.messages, View(layout, unknown), self._frame)

    def unpin(self, *messages: Message) -> "Conversation":
        """Let these pinned messages, or all if none is given, leave at the next compaction."""
        layout, log = self.view.layout, self.messages
        pins = [place for place in self._shown() if log[place].pinned]
        lifted = [place for place in pins if not messages or log[place] in messages]
        return self._with(evolve(layout, unpinned=tuple(sorted({*layout.unpinned, *lifted}))))

    def compacted_as(self, earlier: "Conversation") -> "Conversation":
        """With the compaction of a copy that this log grew from, if that has got further."""
        ours, theirs = self.view.layout, earlier.view.layout
        further = (theirs.cut, theirs.shown) > (ours.cut, ours.shown)
        if not further or ours.forgotten != theirs.forgotten:
            return self
        layout = evolve(theirs, facts=ours.facts, changed=len(self.messages))
        return self._derive(self.messages, View(layout), None)

    def recall(self, query: str, *, limit: int = 10) -> tuple[Message, ...]:
        """Original messages by words, an identifier or a reference such as "m12", best first."""
        return tuple(message for _, message in self.find(query, limit=limit))

    def find(self, query: str, *, limit: int = 10) -> list[tuple[int, Message]]:
        """As `recall`, with each message's number."""
        layout, log = self.view.layout, self.messages
        named = REFERENCE.fullmatch(query)
        place = layout.place(int(named[1])) if named else None
        if place is not None and place < len(log):
            places = list(dict.fromkeys((place, exchange_start(log, place))))[:limit]
        elif named and int(named[1]) < layout.number(len(log)):
            places = []  # It was forgotten.
        else:
            places = search(log, query, limit)
        return [(layout.number(place), log[place]) for place in places]

    def forget(self) -> "Conversation":
        """Drop from the log what has left the window. The window stays as it is."""
        layout, log = self.view.layout, self.messages
        places = self._shown()
        if not (dropped := len(log) - len(places)):
            return self

        def moved(place: int) -> int:
            return bisect_left(places, place)

        layout = evolve(
            layout,
            cut=moved(layout.cut),
            kept=tuple(map(moved, layout.kept)),
            clipped=tuple((moved(place), message) for place, message in layout.clipped),
            summarized=moved(layout.summarized),
            changed=moved(layout.changed),
            unpinned=tuple(moved(place) for place in layout.unpinned if place in places),
            numbers=tuple(map(layout.number, places[: moved(layout.cut)])),
            forgotten=layout.forgotten + dropped,
        )
        last_fit = self.view.last_fit
        view = View(layout, last_fit and evolve(last_fit, length=moved(last_fit.length)))
        return self._derive(Log(log[place] for place in places), view, self._frame)

    def to_json(self) -> str:
        data = codec.encode(self, Conversation)
        return json.dumps({"format": _FORMAT, "version": _VERSION, "conversation": data})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Conversation":
        try:
            stored = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise ConversationFormatError(f"This is not valid JSON: {error}") from error
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            raise ConversationFormatError("This JSON was not written by Conversation.to_json.")
        if stored.get("version") != _VERSION:
            raise ConversationFormatError(
                f"The conversation has format version {stored.get('version')!r}, and this Loom "
                f"reads version {_VERSION}. Upgrade Loom."
            )
        try:
            return codec.decode(stored.get("conversation"), cls)
        except codec.CodecError as error:
            raise ConversationFormatError(f"The conversation is damaged: {error}") from error

    def __attrs_post_init__(self) -> None:
        layout = self.view.layout
        places = (layout.opening, layout.cut, *layout.kept)
        if min(places) < 0 or max(places) > len(self.messages):
            raise ConversationFormatError("The view does not belong to these messages.")

    def __repr__(self) -> str:
        return f"<Conversation of {len(self.messages)} messages, {len(self.window)} in the window>"

    def _shown(self) -> list[int]:
        """The places of the messages in the window."""
        layout, log = self.view.layout, self.messages
        first = layout.first(log)
        return [*range(first), *layout.kept, *range(max(first, layout.cut), len(log))]

    def _with(self, layout: Layout) -> "Conversation":
        return self._derive(self.messages, View(layout, self.view.last_fit), self._frame)

    def _derive(self, log: Log[Message], view: View, frame: Frame | None) -> "Conversation":
        """A later state of this conversation, which inherits the window where that still holds."""
        derived = Conversation.__new__(Conversation)
        same = view.layout is self.view.layout and frame is self._frame
        assign = object.__setattr__
        assign(derived, "messages", log)
        assign(derived, "view", view)
        assign(derived, "_frame", frame)
        assign(derived, "_pins", self._pins if len(log) >= len(self.messages) else (0, ()))
        assign(derived, "_window", self._window if same else None)
        assign(derived, "_trailing", self._trailing if same else None)
        return derived

    def _current(self) -> Window:
        window, log = self._window, self.messages
        if window is not None and window.length == len(log):
            return window
        # While the log holds only system messages, the next may belong ahead of the facts too.
        if window is None or window.length <= window.layout.first(log):
            window = Window(
                log, self.view.layout, self._frame.instructions if self._frame else None
            )
        else:
            window = window.grown(log)
        object.__setattr__(self, "_window", window)
        return window
