"""Having a model read the messages that a summary does not cover yet.

Whatever takes time in proportion to those messages runs in a worker thread.
"""

import logging
import re
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from anyio import to_thread

from loom.llm import ContextOverflowError, InvalidRequestError, Model, call_model
from loom.memory._errors import SummaryError, SummaryRefusedError
from loom.memory._summary.summary import Summary, instructions_for, read_reply
from loom.memory._summary.transcript import Passage, passages_of, render_notes, render_transcript
from loom.message import (
    Assistant,
    Message,
    StopReason,
    System,
    TokenCounter,
    ToolSpec,
    User,
    WireFormatError,
    count_tokens,
)
from loom.message.clip import compact_json, full_text
from loom.stream import without_text

if TYPE_CHECKING:
    from loom.memory._summary.summarizer import SummarizerConfig

logger = logging.getLogger("loom.memory")

_SHORTEST_PASSAGE = 16  # characters; a shorter one is never cut
_MOST_CHARACTERS_PER_TOKEN = 16  # a text with more is cut without being counted first
_CHANGE_OF_TASK = (
    "[This message is automatic, and not from the user. Do not answer the conversation above, "
    "and call no tool. Reply only as follows.]"
)


class Backlog:
    """Messages on their way into a summary. After a failure it keeps what was read until then.

    Args:
        previous: The summary so far.
        unread: The messages, oldest first, each with its number.
        limit: The most tokens in a request that holds a transcript.
    """

    def __init__(
        self,
        model: Model,
        config: "SummarizerConfig",
        previous: Summary | None,
        unread: Sequence[tuple[int, Message]],
        limit: int,
    ) -> None:
        self.summary = previous
        self.covered = 0  # how many of `unread` have been dealt with
        self.replied_as: str | None = None  # the model that the newest reply named
        self._model = model
        self._config = config
        self._unread = unread
        self._limit = limit
        self._instructions = instructions_for(config.prompt, config.facts, limit)

    async def read_window(
        self,
        window: Sequence[Message],
        tools: Sequence[ToolSpec],
        limit: int,
        counter: TokenCounter,
    ) -> bool:
        """Ask for the summary after the window that was last sent, which a provider has cached.

        The request may hold `limit` tokens by `counter`.
        Returns False if that gave no summary, and a transcript may do better.
        """
        request = await to_thread.run_sync(self._window_request, window, tools, limit, counter)
        if request is None:
            return False
        try:
            reply = await self._ask(request, tools)
        except (InvalidRequestError, WireFormatError) as error:
            # The summarizing model may have a smaller context, or take no tools or images.
            logger.info("The summarizer could not take the window, and gets text: %r", error)
            return False
        # A digest may quote messages that were refused before, which a transcript leaves out.
        if reply.tool_calls or (reply.stop_reason is StopReason.REFUSAL and _digest_in(window)):
            return False
        passages = await to_thread.run_sync(self._passages)
        self.summary = await to_thread.run_sync(self._summary_from, reply, passages)
        self.covered = len(self._unread)
        return True

    async def read_transcript(self, *, missed: int = 0) -> None:
        """Have the model read the messages as quoted text, in as few pieces as it can.

        The first `missed` messages have failed before. If the model refuses a piece with some of
        them, those are skipped, or they would block every later summary.
        """
        waiting = await to_thread.run_sync(self._passages)
        overflow: ContextOverflowError | None = None
        while waiting:
            self.covered = waiting[0].message
            piece, request, tokens = await to_thread.run_sync(self._take_piece, waiting)
            if not piece:
                raise overflow or SummaryError(
                    "The prompt and the summary so far leave no room in a request of "
                    f"{self._limit} tokens. Raise context_limit, or ask for a shorter summary."
                )
            try:
                reply = await self._ask(request)
                summary = await to_thread.run_sync(self._summary_from, reply, piece)
            except ContextOverflowError as error:
                overflow, self._limit = error, tokens // 2
                waiting.extendleft(reversed(piece))
            except SummaryRefusedError as error:
                if piece[0].message >= missed:
                    raise
                logger.warning(
                    "The summarizer skips messages that it has failed on twice: %r", error
                )
                resume = min(piece[-1].message + 1, missed)
                waiting = deque(p for p in (*piece, *waiting) if p.message >= resume)
            else:
                if waiting and len(summary.text) >= len(request[-1].text):
                    raise SummaryError("The model's summary is no shorter than what it read.")
                self.summary = summary
        self.covered = len(self._unread)

    async def _ask(self, request: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> Assistant:
        # Stream listeners would take the summary for the agent's reply.
        with without_text():
            reply = await call_model(self._model, request, tools)
        self.replied_as = reply.model
        return reply

    def _passages(self) -> deque[Passage]:
        return deque(
            passage
            for index, (_, message) in enumerate(self._unread)
            if self._config.may_read(message)
            for passage in passages_of(message, index)
        )

    def _window_request(
        self,
        window: Sequence[Message],
        tools: Sequence[ToolSpec],
        limit: int,
        counter: TokenCounter,
    ) -> tuple[Message, ...] | None:
        """The last window and a request for a summary, or None if it is incomplete or too big."""
        replies = (index for index, message in enumerate(window) if type(message) is Assistant)
        sent = window[: max(replies, default=0)]
        if not _shows_whole(sent, (message for _, message in self._unread)):
            return None
        notes = self.summary.text if self.summary else ""
        digest = _digest_in(sent)
        if all(line.strip() in digest for line in notes.splitlines()):
            notes = ""  # The model can read them in the window, where they are cached.
        request = (*sent, User(f"{_CHANGE_OF_TASK}\n{render_notes(notes)}{self._instructions}"))
        schemas = System(compact_json([(t.name, t.description, t.parameters) for t in tools]))
        fits = count_tokens((*request, schemas), counter) <= limit
        return request if fits else None

    def _transcript_request(self, piece: Iterable[Passage]) -> tuple[Message, ...]:
        notes = render_notes(self.summary.render() if self.summary else "")
        return System(self._instructions), User(notes + render_transcript(piece))

    def _take_piece(
        self, waiting: deque[Passage]
    ) -> tuple[list[Passage], tuple[Message, ...], int]:
        """Remove as much as one request holds. Returns that, the request, and its tokens."""
        counter = self._config.token_counter
        framing = counter(User(""))
        room = whole_room = self._limit - count_tokens(self._transcript_request(()), counter)
        piece: list[Passage] = []
        while waiting and room > 0:
            passage = waiting[0]
            size = whole_room + 1
            if len(passage.text) <= _MOST_CHARACTERS_PER_TOKEN * whole_room:
                size = counter(User(passage.render())) - framing
            if size <= room:
                piece.append(waiting.popleft())
                room -= size
                continue
            # Cutting a passage is worth it only where the request would go out mostly empty.
            can_wait = piece and (size <= whole_room // 2 or room <= whole_room // 4)
            if can_wait or len(passage.text) <= _SHORTEST_PASSAGE:
                break
            waiting.extendleft(reversed(waiting.popleft().halves()))
        # Texts can count for more together than apart, so the request is measured as a whole.
        while True:
            request = self._transcript_request(piece)
            tokens = count_tokens(request, counter)
            if tokens <= self._limit or not piece:
                return piece, request, tokens
            for _ in range(1 + len(piece) * (tokens - self._limit) // tokens):
                waiting.appendleft(piece.pop())

    def _summary_from(self, reply: Assistant, read: Sequence[Passage]) -> Summary:
        """The summary in `reply`, with the earlier facts and the new ones that `read` bears out."""
        claimed = read_reply(reply, self._config.facts)
        previous = self.summary or Summary()
        facts, sources = dict(previous.facts), dict(previous.sources)
        for name, value in claimed.facts.items():
            source = _source_of(value, read)
            if source is None:
                continue
            # An assistant or a tool that repeats a known value does not become its source.
            if source.is_users_own or facts.get(name) != value:
                facts[name], sources[name] = value, self._unread[source.message][0]
        return Summary(claimed.text, facts, sources)


def _source_of(value: str, passages: Iterable[Passage]) -> Passage | None:
    """The first of the user's own passages that states `value`, or else the first of any."""
    if not value:
        return None
    # The value comes first in the pattern, so that the search can skip ahead to it.
    literal = re.escape(value.casefold())
    whole_value = re.compile(rf"{literal}(?![a-z0-9])(?<![a-z0-9]{literal})")
    found = [passage for passage in passages if whole_value.search(passage.text.casefold())]
    return min(found, key=lambda passage: not passage.is_users_own, default=None)


def _digest_in(window: Iterable[Message]) -> str:
    return "\n".join(m.text for m in window if type(m) is User and m.note == "digest")


def _shows_whole(window: Iterable[Message], messages: Iterable[Message]) -> bool:
    """Whether `window` holds all that `messages` say, in their order."""
    shown = map(_wording, window)
    # Each search of the iterator goes on from where the one before it stopped.
    return all(wording in shown for wording in map(_wording, messages) if wording)


def _wording(message: Message) -> bytes:
    # A window shows JSON without its spaces, which loses nothing.
    return full_text(message).encode(errors="replace").translate(None, b" \t\r\n")
