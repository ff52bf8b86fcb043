"""Memory: one call that keeps a conversation inside its budget."""

from collections.abc import Sequence

from attrs import field, frozen

from loom.errors import ConfigError
from loom.memory._conversation import Conversation
from loom.memory._digest.writer import DigestWriter, QuotingDigestWriter
from loom.memory._files.limits import RequestLimits
from loom.memory._fitter import Fitter, size_of
from loom.memory._ledger import Tools
from loom.memory._recovery import recover
from loom.memory._search.bring_back import MATCHES_WANTED, new_request
from loom.memory._search.meaning import CANDIDATES, Meaning, fused
from loom.memory._search.words import Match, Search, WordSearch
from loom.memory._summary.summarizer import Summarizer
from loom.message import Message, TokenCounter
from loom.message.counting import DEFAULT_COUNTER
from loom.vectors import Embedder, check_embedder


@frozen
class Memory:
    """Keeps a conversation's window within a budget. It holds no state, so users can share one.

    Attributes:
        budget: The most tokens in a request, tool schemas included. The reply is not.
        token_counter: Gives the size of a message.
        summarizer: Adds a model's summary to the digest. Its triggers also start a compaction.
        digest_writer: Writes the record of the messages that have left the window.
        search: Finds earlier messages, for `fit` and `recall`.
        embedder: Lets `fit` and `recall` find messages by meaning too.
        embedder_timeout: The seconds to wait for one call to it, before words serve alone.
        limits: The most bytes, images and pages in a request. The oldest files make room.
    """

    budget: int
    token_counter: TokenCounter = field(default=DEFAULT_COUNTER, kw_only=True)
    summarizer: Summarizer | None = field(default=None, kw_only=True)
    digest_writer: DigestWriter = field(default=QuotingDigestWriter(), kw_only=True)
    search: Search = field(default=WordSearch(), kw_only=True)
    embedder: Embedder | None = field(default=None, kw_only=True)
    embedder_timeout: float = field(default=5.0, kw_only=True)
    limits: RequestLimits = field(default=RequestLimits(), kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.budget, int) or self.budget < 1:
            raise ConfigError(f"budget is a positive number of tokens, not {self.budget!r}.")
        if not self.embedder_timeout > 0:
            raise ConfigError(f"embedder_timeout must be above 0, not {self.embedder_timeout!r}.")
        if self.embedder is not None:
            check_embedder(self.embedder)

    async def fit(
        self, conversation: Conversation, *, tools: Tools = (), instructions: str | None = None
    ) -> Conversation:
        """`conversation` with a window that fits. Call it before each request.

        It compacts only when it must. If a new request asks about messages that have left the
        window, it quotes them just before the request.

        Args:
            tools: The request's tools, whose schemas count towards the budget.
            instructions: They open the window, in place of those of the last call.

        Raises:
            BudgetError: if the instructions, tools, pins, facts and request alone do not fit.
            FileTooLargeError: if a new file has more bytes than any request may.
        """
        fitter = self._fitter(tools, instructions)
        fitted = await fitter.compact_if_due(await fitter.measure_aside(_checked(conversation)))
        request = new_request(conversation) if fitted.view.layout.cut else None
        if request is not None:
            query = fitted.messages[request].text
            matches = await self.matches(fitted, query, limit=MATCHES_WANTED)
            fitted = await fitter.bring_back(fitted, request, matches)
        return await self._embedded(fitted, conversation)

    async def compact(
        self, conversation: Conversation, *, tools: Tools = (), instructions: str | None = None
    ) -> Conversation:
        """`conversation` compacted now, whatever its size. It takes and raises what `fit` does."""
        fitter = self._fitter(tools, instructions)
        compacted = await fitter.compact(await fitter.measure_aside(_checked(conversation)))
        return await self._embedded(compacted, conversation)

    async def recover(
        self,
        conversation: Conversation,
        error: Exception,
        *,
        tools: Tools = (),
        instructions: str | None = None,
    ) -> Conversation:
        """`conversation` with a window to send in place of the one that failed with `error`.

        After a refused file or size, it leaves files out and tells the model. After a context
        overflow, it compacts to half the room. If the new window fails too, call it again with the
        conversation that it returned. That always ends, and keeps only the guess that worked.

        Args:
            conversation: What `fit` or `recover` returned.
            error: From one of Loom's clients, or from a provider's SDK.
            tools: As for `fit`.
            instructions: As for `fit`.

        Raises:
            Exception: `error` itself, if it is of another kind or nothing is left to give up.
        """
        return await recover(self._fitter(tools, instructions), _checked(conversation), error)

    async def recall(
        self, conversation: Conversation, query: str, *, limit: int = 10
    ) -> tuple[Message, ...]:
        """Original messages that this Memory's search finds, or that "m12" names, best first."""
        return tuple(message for _, message in await self.find(conversation, query, limit=limit))

    async def find(
        self, conversation: Conversation, query: str, *, limit: int = 10
    ) -> list[tuple[int, Message]]:
        """The same as `recall`, with each message's number."""
        named = conversation.referenced(query)
        if named is not None:
            return named[:limit]
        matches = await self.matches(conversation, query, limit=limit)
        return conversation.numbered(match.position for match in matches)

    async def matches(
        self, conversation: Conversation, query: str, *, limit: int = 10
    ) -> Sequence[Match]:
        """What the search and the embedder find together, best first, and how well each matches."""
        meaning = self._meaning()
        if meaning is None or limit <= 0:
            return await self.search.search(conversation.messages, query, limit)
        wanted = max(limit, CANDIDATES)
        by_words = await self.search.search(conversation.messages, query, wanted)
        return fused(by_words, await meaning.search(conversation, query, wanted), limit)

    def measure(
        self, conversation: Conversation, *, tools: Tools = (), instructions: str | None = None
    ) -> int:
        """The tokens of a request with the window as it stands."""
        return size_of(self._fitter(tools, instructions).measure(_checked(conversation))).expected

    def least(
        self, conversation: Conversation, *, tools: Tools = (), instructions: str | None = None
    ) -> int:
        """The tokens that no compaction can free. It raises what `fit` would.

        It reads new files to price them, so call it in a worker thread if there are any.
        """
        return self._fitter(tools, instructions).least(_checked(conversation))

    def _fitter(self, tools: Tools, instructions: str | None) -> Fitter:
        return Fitter(
            budget=self.budget,
            counter=self.token_counter,
            summarizer=self.summarizer,
            writer=self.digest_writer,
            limits=self.limits,
            tools=tools,
            instructions=instructions or None,
        )

    def _meaning(self) -> Meaning | None:
        return None if self.embedder is None else Meaning(self.embedder, self.embedder_timeout)

    async def _embedded(self, fitted: Conversation, given: Conversation) -> Conversation:
        """`fitted` with its vectors. Embedding at each compaction keeps a backlog from growing."""
        meaning = self._meaning()
        if meaning is None:
            return fitted
        if fitted.view.layout.cut > given.view.layout.cut:
            await meaning.catch_up(fitted)
        return await meaning.stored(fitted)


def _checked(conversation: Conversation) -> Conversation:
    if not isinstance(conversation, Conversation):
        raise ConfigError("Memory works on a Conversation: wrap the messages in one.")
    return conversation
