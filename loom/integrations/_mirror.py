"""A host framework's history, followed as a Conversation. Every adapter is built on this.

The host owns the history and may edit it, so nothing is reused on the strength of a thread's name.
A message is reused while the host's copy is equal, and a compaction while a hash of all the
messages that it was made from still holds.
"""

import logging
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from threading import Lock
from typing import Generic, NamedTuple, TypeVar

from anyio import to_thread
from attrs import evolve, field, frozen
from cachetools import LRUCache

from loom.codec import JsonObject
from loom.errors import ConfigError, LoomError
from loom.integrations._record import Compaction, chained_hash, read_record, write_record
from loom.integrations._vectors import with_vectors, write_vectors
from loom.memory import Conversation, Memory, Tools, View, recall_blocks
from loom.message import Assistant, Block, Message

logger = logging.getLogger("loom.integrations")

Entry = TypeVar("Entry")

_THREADS_KEPT = 128
_COMPACTIONS_KEPT = 1024
_LARGEST_PAGE = 4000  # tokens
_QUICK_ENTRIES = 100  # More new entries than this are converted in a worker thread.


class Shown(NamedTuple):
    """A message of the window, its position in the host's history, and whether it is unchanged."""

    message: Message
    position: int | None
    intact: bool


@frozen
class _Thread:
    """What is known of one history.

    Attributes:
        states: A private copy of each entry's state, to notice edits.
        hashes: For each message, the hash of the history up to and including it.
        conversation: The converted messages, each with its position as its id.
        compaction: The newest compaction, if there has been one.
        searched: For how many of the hashes a compaction has been looked for.
        vectors: The conversation's vectors, as a host stores them.
    """

    states: Sequence[object] = ()
    hashes: Sequence[str] = ()
    conversation: Conversation = field(factory=Conversation)
    compaction: Compaction | None = None
    searched: int = 0
    vectors: frozenset[str] = frozenset()

    def fitted_as(self, fitted: Conversation) -> "_Thread":
        """This thread with the view that Memory has given it."""
        # New instructions alone are no compaction, and may come on every turn.
        if fitted.view.layout.shows_the_same_as(self.conversation.view.layout):
            return evolve(self, conversation=fitted)
        compaction = Compaction(self.hashes[-1], fitted.view)
        return evolve(self, conversation=fitted, compaction=compaction)


@frozen
class Fitted:
    """One request to the model, ready to send.

    Attributes:
        key: Under which the mirror keeps the thread.
        thread: The history, with a window that fits.
        tools: The request's tools.
        instructions: The request's instructions.
        is_stored: Whether the host already holds the newest compaction.
        new_vectors: The vectors that the host has yet to add to those that it stores.
    """

    key: Hashable
    thread: _Thread
    tools: Tools
    instructions: str | None
    is_stored: bool
    new_vectors: Sequence[str]

    def window(self) -> list[Shown]:
        """The window without the instructions, which the host sends itself."""
        conversation, shown = self.thread.conversation, []
        for message in conversation.window[bool(self.instructions) :]:
            position = None if message.id is None else int(message.id)
            intact = position is not None and message is conversation.messages[position]
            shown.append(Shown(message, position, intact))
        return shown

    def record(self) -> JsonObject | None:
        """The newest compaction as JSON data, if the host has yet to store it."""
        compaction = self.thread.compaction
        return None if compaction is None or self.is_stored else write_record(compaction)


class Mirror(Generic[Entry]):
    """Fits a host's histories. It is safe in several threads, where hosts run their sync agents.

    An *entry* is the part of a host's history that becomes one message. Each method takes a `key`,
    which is a guess at the thread that the entries belong to. A wrong guess only costs time.

    Args:
        memory: What makes the windows.
        read: Converts an entry to a message with the given id.
        state_of: Gives all of an entry that an edit could change, in lists and dicts.
    """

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
        self._threads: LRUCache[Hashable, _Thread] = LRUCache(_THREADS_KEPT)
        self._views: LRUCache[str, View] = LRUCache(_COMPACTIONS_KEPT)
        self._lock = Lock()

    async def fit(
        self,
        key: Hashable,
        entries: Sequence[Entry],
        record: object,
        *,
        tools: Tools,
        instructions: str | None,
        vectors: Collection[str] | None,
    ) -> Fitted:
        """Fit the history.

        Args:
            record: The last `Fitted.record()` that the host stored, if any.
            vectors: All the `Fitted.new_vectors` that the host stored, or None if it is known to
                have stored every one that this mirror has seen.
        """
        stored = record if isinstance(record, Mapping) else {}
        thread = self._with_newest_compaction(await self._follow(key, entries), stored)
        held = thread.vectors if vectors is None else frozenset(vectors)
        given = await self._caught_up(thread.conversation, tools, instructions)
        if unread := held - thread.vectors:
            given = await to_thread.run_sync(with_vectors, given, sorted(unread))
        conversation = await self._memory.fit(given, tools=tools, instructions=instructions)
        added = conversation.vectors[len(given.vectors) :]
        written = await to_thread.run_sync(write_vectors, added) if added else []
        thread = evolve(thread.fitted_as(conversation), vectors=thread.vectors.union(held, written))
        compaction = thread.compaction
        is_stored = compaction is not None and compaction.history == stored.get("history")
        fitted = Fitted(key, thread, tools, instructions, is_stored, sorted(thread.vectors - held))
        self.keep(fitted)
        return fitted

    async def recover(self, refused: Fitted, error: Exception) -> Fitted | None:
        """A smaller request to try after the host's model raised `error`, or None if none can help.

        Give it to `keep` once the model has accepted it.
        """
        try:
            conversation = await self._memory.recover(
                refused.thread.conversation,
                error,
                tools=refused.tools,
                instructions=refused.instructions,
            )
        except Exception as raised:
            if raised is not error:
                raise
            return None
        return evolve(refused, thread=refused.thread.fitted_as(conversation), is_stored=False)

    def keep(self, fitted: Fitted) -> None:
        """Grow this thread's later windows from this one, in place of any other on its history."""
        thread = fitted.thread
        with self._lock:
            self._threads[fitted.key] = thread
            if thread.hashes:
                self._views.pop(thread.hashes[-1], None)
            if thread.compaction:
                self._views[thread.compaction.history] = thread.compaction.view

    async def recall(
        self, key: Hashable, entries: Sequence[Entry], query: str, page: int
    ) -> tuple[Block, ...]:
        """The answer of the `recall` tool: a text, and then any files."""
        conversation = (await self._follow(key, entries)).conversation
        tokens = min(self._memory.budget // 6, _LARGEST_PAGE)
        return await recall_blocks(self._memory, conversation, query, page, tokens=tokens)

    async def _follow(self, key: Hashable, entries: Sequence[Entry]) -> _Thread:
        """The thread that holds exactly these entries. Only new and edited ones are converted."""
        with self._lock:
            known = self._threads.get(key) or _Thread()
        same = _same_start(known.states, [*map(self._state_of, entries)])
        if same < len(known.states):
            # The vectors are not kept, since they may be those of another user's history.
            start = Conversation(known.conversation.messages[:same])
            known = _Thread(known.states[:same], known.hashes[:same], start)
        if len(entries) - same > _QUICK_ENTRIES:
            thread = await to_thread.run_sync(self._extended, known, entries[same:])
        else:
            thread = self._extended(known, entries[same:])
        with self._lock:
            self._threads[key] = thread
        return thread

    def _extended(self, thread: _Thread, entries: Sequence[Entry]) -> _Thread:
        states, hashes, added = [*thread.states], [*thread.hashes], []
        for entry in entries:
            added.append(self._read(entry, str(len(hashes))))
            hashes.append(chained_hash(hashes[-1] if hashes else "", added[-1]))
            states.append(_copied(self._state_of(entry)))
        conversation = thread.conversation.append(*added)
        return evolve(thread, states=states, hashes=hashes, conversation=conversation)

    def _with_newest_compaction(self, thread: _Thread, stored: Mapping[str, object]) -> _Thread:
        """Take up a compaction that another process, or another branch, made of this history."""
        unsearched = thread.hashes[thread.searched :]
        thread = evolve(thread, searched=len(thread.hashes))
        for history in reversed(unsearched):
            with self._lock:
                view = self._views.get(history)
            try:
                if view is None and history == stored.get("history"):
                    view = read_record(stored)
                if view is not None:
                    restored = evolve(thread.conversation, view=view)
                    return evolve(
                        thread, conversation=restored, compaction=Compaction(history, view)
                    )
            except LoomError as error:
                logger.warning("A stored compaction is unusable, so it will be redone: %s", error)
        return thread

    async def _caught_up(
        self, conversation: Conversation, tools: Tools, instructions: str | None
    ) -> Conversation:
        """The conversation as if this process had sent the request that got the newest reply.

        Memory corrects its count by setting a reply's usage against the size of its request. Only
        compactions are stored, so a request that another worker sent has to be measured again.
        """
        log, view = conversation.messages, conversation.view
        measured = view.last_fit.length if view.last_fit else 0
        for position in range(len(log) - 1, measured, -1):
            if isinstance(reply := log[position], Assistant):
                break
        else:
            return conversation
        if reply.usage is None:
            return conversation
        request = Conversation(log[:position], view=View(view.layout))
        tokens = await to_thread.run_sync(
            lambda: self._memory.measure(request, tools=tools, instructions=instructions)
        )
        if tokens > self._memory.budget:
            return conversation  # It was not sent like this.
        last_fit = view.last_fit
        if last_fit is None:
            # Fitting no messages records which instructions and tools the request had.
            empty = await self._memory.fit(Conversation(), tools=tools, instructions=instructions)
            last_fit = empty.view.last_fit
        last_fit = last_fit and evolve(last_fit, length=position, tokens=tokens)
        return evolve(conversation, view=evolve(view, last_fit=last_fit))


def _same_start(old: Sequence[object], new: list[object]) -> int:
    """How many items the lists share at their start."""
    same = 0
    try:
        if old == new[: len(old)]:  # The usual case, in one fast comparison.
            return len(old)
        while same < min(len(old), len(new)) and old[same] == new[same]:
            same += 1
    except (ValueError, RuntimeError):
        pass  # Arrays and tensors refuse to be compared, which makes them changed.
    return same


def _copied(value: object) -> object:
    """A copy of the lists and dicts in `value`, which an edit in place cannot reach."""
    if type(value) is list:
        return [_copied(item) for item in value]
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return value
