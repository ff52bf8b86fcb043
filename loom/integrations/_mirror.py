"""A host framework's history, followed as a Conversation.

The host owns the history and may edit it, so nothing is reused on the strength of a thread's name.
A message is reused while the host's copy is equal, and a compaction while a hash of all the
messages that it was made from still holds.
"""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from hashlib import sha256
from typing import Any, Generic, NamedTuple, TypeVar

from attrs import evolve, frozen

from loom import codec
from loom.codec import Json, JsonObject
from loom.errors import ConfigError, LoomError
from loom.memory import Conversation, Memory, Tools, View, recall_page
from loom.message import Media, Message, Text, Thinking, ToolCall, ToolResult
from loom.message.clip import block_text

logger = logging.getLogger("loom.integrations")

K = TypeVar("K")
V = TypeVar("V")
Entry = TypeVar("Entry")

_VERSION = 2  # It adds fields to version 1, which is read in the same way.
_LARGEST_PAGE = 4000
THREADS_KEPT = 128
COMPACTIONS_KEPT = 1024


class Shown(NamedTuple):
    """A message of the window, its position in the host's history, and whether it is unchanged."""

    message: Message
    position: int | None
    intact: bool


class Fitted(NamedTuple):
    """The window and, if the host does not hold it yet, the compaction for the host to store."""

    window: list[Shown]
    record: JsonObject | None


class Recent(Generic[K, V]):
    """The values that were stored last. Hosts run their sync agents in several threads."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[K, V] = OrderedDict()
        self._lock = threading.Lock()
        self.get: Callable[[K], V | None] = self._values.get

    def put(self, key: K, value: V) -> None:
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            if len(self._values) > self._size:
                self._values.popitem(last=False)


@frozen
class _Thread:
    """`states` and `hashes` have one item a message. `compacted` is the newest compaction."""

    states: list[object]
    hashes: list[str]
    conversation: Conversation
    compacted: tuple[str, View] | None = None


class Mirror(Generic[Entry]):
    """`read` makes an entry a message with the given id; `state_of` is all that an edit changes."""

    def __init__(
        self,
        memory: Memory,
        read: Callable[[Entry, str], Message],
        state_of: Callable[[Entry], object],
    ) -> None:
        if not isinstance(memory, Memory):
            raise ConfigError(
                f"An adapter takes a Memory(budget=...), not {type(memory).__name__}."
            )
        self._memory, self._read, self._state_of = memory, read, state_of
        self._threads: Recent[Hashable, _Thread] = Recent(THREADS_KEPT)
        self._views: Recent[str, View] = Recent(COMPACTIONS_KEPT)

    def recall(self, key: Hashable, entries: Sequence[Entry], query: str, page: int) -> str:
        conversation = self._follow(key, entries, {}).conversation
        tokens = min(self._memory.budget // 6, _LARGEST_PAGE)
        return recall_page(conversation, query, page, tokens=tokens)

    async def fit(
        self,
        key: Hashable,
        entries: Sequence[Entry],
        record: object,
        *,
        tools: Tools,
        instructions: str | None,
    ) -> Fitted:
        """Fit the history. `key` says where to look for earlier work; a wrong one only costs time.

        `record` is the last `Fitted.record` that the host stored, if any.
        """
        stored = record if isinstance(record, Mapping) else {}
        thread = self._follow(key, entries, stored)
        before = thread.conversation.view.layout
        fitted = await self._memory.fit(thread.conversation, tools=tools, instructions=instructions)
        compacted, layout = thread.compacted, fitted.view.layout
        # New instructions move only `changed`, and may do so on every turn.
        if not layout.shows_the_same_as(before):
            compacted = thread.hashes[-1], fitted.view
        self._threads.put(key, _Thread(thread.states, thread.hashes, fitted, compacted))
        window = _shown(fitted, bool(instructions))
        if compacted is None:
            return Fitted(window, None)
        self._views.put(*compacted)
        history, view = compacted
        if history == stored.get("history"):
            return Fitted(window, None)
        return Fitted(window, {"version": _VERSION, "history": history, "view": _encode(view)})

    def _follow(
        self, key: Hashable, entries: Sequence[Entry], stored: Mapping[str, Any]
    ) -> _Thread:
        known = self._threads.get(key) or _Thread([], [], Conversation())
        states = [*map(self._state_of, entries)]
        same = _same_start(known.states, states)
        added = [self._read(entries[i], str(i)) for i in range(same, len(entries))]
        hashes = known.hashes[:same]
        for message in added:
            hashes.append(_hash(hashes[-1] if hashes else "", message))
        states = [*known.states[:same], *map(_own, states[same:])]
        if same == len(known.states):
            thread = _Thread(states, hashes, known.conversation.append(*added), known.compacted)
        else:
            thread = _Thread(
                states, hashes, Conversation([*known.conversation.messages[:same], *added])
            )
            same = 0
        # Another process, or another branch of this history, may have compacted since.
        for history in reversed(hashes[same:]):
            view = self._views.get(history)
            try:
                if view is None and history == stored.get("history"):
                    view = _decode(stored)
                if view is not None:
                    restored = Conversation(thread.conversation.messages, view=view)
                    return _Thread(states, hashes, restored, (history, view))
            except LoomError as error:
                logger.warning("A stored compaction is unusable, so it will be redone: %s", error)
        return thread


def _encode(view: View) -> Json:
    # The host gives its instructions again with every request, so they need not be stored.
    return codec.encode(evolve(view, layout=evolve(view.layout, instructions=None)), View)


def _decode(stored: Mapping[str, Any]) -> View:
    if stored.get("version") not in range(1, _VERSION + 1):
        raise ConfigError(
            f"it has version {stored.get('version')!r}, and the newest is {_VERSION}."
        )
    return codec.decode(stored.get("view"), View)


def _same_start(old: list[object], new: list[object]) -> int:
    """How many items the lists share at their start."""
    same = 0
    try:
        if old == new[: len(old)]:
            return len(old)
        while same < len(new) and old[same] == new[same]:
            same += 1
    except (ValueError, RuntimeError):
        pass  # Arrays and tensors refuse to be compared, which makes them changed.
    return same


def _own(value: Any) -> Any:
    """A copy that an edit in place cannot reach. Texts are shared."""
    if type(value) is list:
        return [*map(_own, value)]
    if type(value) is not dict:
        return value
    copy = value.copy()
    for key, item in value.items():
        if type(item) in (dict, list):
            copy[key] = _own(item) if item else item.copy()
    return copy


def _hash(previous: str, message: Message) -> str:
    parts = [f"{previous} {message.role} {message.pinned}"]
    if type(message) is ToolResult:
        parts += [message.call_id, str(message.is_error)]
    for block in message.content:
        match block:
            case Text() | Thinking():
                parts.append(block.text)
            case Media():
                parts += [block.data or block.url or "", block_text(block)]
            case _:
                parts += [block.id if type(block) is ToolCall else "", block_text(block)]
    return sha256(
        f"{[*map(len, parts)]}{''.join(parts)}".encode(errors="surrogatepass")
    ).hexdigest()


def _shown(conversation: Conversation, has_instructions: bool) -> list[Shown]:
    """The window without the instructions, which the host sends itself."""
    log, shown = conversation.messages, []
    for message in conversation.window[has_instructions:]:
        position = None if message.id is None else int(message.id)
        shown.append(Shown(message, position, position is not None and message is log[position]))
    return shown
