"""Memory: one call that keeps a conversation inside its budget."""

import logging
from collections.abc import Sequence

from anyio import to_thread
from attrs import evolve, field, frozen

from loom import tracing
from loom.errors import ConfigError
from loom.llm import ContextOverflowError, FileRefusedError, RequestTooLargeError
from loom.memory._bring_back import MATCHES_WANTED, may_quote, new_request, quotation
from loom.memory._compaction import Compaction
from loom.memory._conversation import Conversation
from loom.memory._digest import DigestWriter, QuotingDigestWriter
from loom.memory._files import RequestLimits, shown_files, withholding, within_budget, within_limits
from loom.memory._layout import OUTDATED, LastFit, Layout, View
from loom.memory._ledger import Tools, reference
from loom.memory._meaning import CANDIDATES, Meaning, fused
from loom.memory._plan import Planner
from loom.memory._recovery import ceiling_of, diagnosis, next_guess, with_ceiling
from loom.memory._search import Match, Search, WordSearch
from loom.memory._summarizer import Summarizer
from loom.memory._usage import correction, fingerprint, schema_message
from loom.memory._window import has_files, is_quick_to_count, window_of
from loom.message import Message, TokenCounter, User, count_tokens
from loom.message.counting import DEFAULT_COUNTER
from loom.stream import Compacted, emit
from loom.vectors import Embedder, check_embedder

logger = logging.getLogger("loom.memory")

_QUOTATION_SHARE = 0.2  # of the budget
_LONGEST_QUOTATION = 2000  # tokens
_LEAST_RELIEF = 0.1  # the share of a refused request that a compaction must free to be worth a call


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
        fitted = await self._measured_aside(conversation, tools, instructions)
        ceiling = ceiling_of(fitted.messages, fitted.view.layout)
        if ceiling and _tokens(fitted) > min(ceiling, self.budget):
            fitted = await self._compact_under(ceiling, fitted, tools)
        elif _tokens(fitted) > self.budget:
            fitted = await self._compact(fitted, tools)
        elif (summarizer := self._summarizer()) and summarizer.fires(
            fitted.window, _tokens(fitted)
        ):
            fitted = await self._compact(fitted, tools, triggered=True)
        request = new_request(conversation) if fitted.view.layout.cut else None
        if request is not None:
            fitted = await self._bring_back(_with_vectors(fitted, conversation), request, tools)
        return await self._embedded(fitted, conversation)

    async def compact(
        self, conversation: Conversation, *, tools: Tools = (), instructions: str | None = None
    ) -> Conversation:
        """`conversation` compacted now, whatever its size. It takes and raises what `fit` does."""
        measured = await self._measured_aside(conversation, tools, instructions)
        return await self._embedded(await self._compact(measured, tools), conversation)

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
        layout = _checked(conversation).view.layout
        cause = await to_thread.run_sync(diagnosis, conversation.messages, layout, error)
        if not isinstance(cause, FileRefusedError | RequestTooLargeError | ContextOverflowError):
            raise error
        refused = await self._measured_aside(conversation, tools, instructions)
        log, guess = refused.messages, None
        if not isinstance(cause, ContextOverflowError):
            guess = await to_thread.run_sync(next_guess, log, refused.view.layout, cause)
        if guess is None and not isinstance(cause, FileRefusedError):
            if smaller := await self._halved(refused, tools):
                return _with_vectors(smaller, conversation)
            guess = await to_thread.run_sync(self._without_dearest_files, refused)
        if guess is None:
            raise error
        logger.warning("The provider refused a request, so files are left out of it: %s", error)
        retry = Conversation(log, view=View(guess, OUTDATED))
        retry = await self._measured_aside(retry, tools, instructions)
        if _tokens(retry) > self.budget:
            retry = await self._compact(retry, tools)
        return _with_vectors(retry, conversation)

    async def _halved(self, refused: Conversation, tools: Tools) -> Conversation | None:
        """`refused` compacted into half the room that it took, or None if that gains too little."""
        before, least = _last_fit(refused).tokens, await self._least_aside(refused, tools)
        if before - least < before * _LEAST_RELIEF:
            return None
        budget = least + (min(before, self.budget) - least) // 2
        smaller = await evolve(self, budget=max(budget, 1))._compact(refused, tools)
        if _last_fit(smaller).tokens >= before:
            return None
        layout = with_ceiling(smaller.messages, smaller.view.layout, _tokens(refused))
        return evolve(smaller, view=evolve(smaller.view, layout=layout))

    async def _compact_under(
        self, ceiling: int, measured: Conversation, tools: Tools
    ) -> Conversation:
        """Compact to `ceiling` in place of the budget, or near it if that leaves no room."""
        least = await self._least_aside(measured, tools)
        budget = min(max(ceiling, least + ceiling // 4), self.budget)
        if _tokens(measured) <= budget:
            return measured
        return await evolve(self, budget=budget)._compact(measured, tools)

    async def _least_aside(self, measured: Conversation, tools: Tools) -> int:
        instructions = measured.view.layout.instructions
        return await to_thread.run_sync(
            lambda: self.least(measured, tools=tools, instructions=instructions)
        )

    def _without_dearest_files(self, refused: Conversation) -> Layout | None:
        """The layout less the dearer half of its files, or None if it shows none."""
        log, layout = refused.messages, refused.view.layout
        files = sorted(shown_files(log, layout), key=lambda file: file.tokens(self.token_counter))
        going = [file.withheld("room") for file in files[len(files) // 2 :]]
        return withholding(log, layout, going) if going else None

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
        return _tokens(self._measured(_checked(conversation), tools, instructions))

    def least(
        self, conversation: Conversation, *, tools: Tools = (), instructions: str | None = None
    ) -> int:
        """The tokens that no compaction can free. It raises what `fit` would.

        It reads new files to price them, so call it in a worker thread if there are any.
        """
        layout = evolve(_checked(conversation).view.layout, instructions=instructions or None)
        schemas = count_tokens(schema_message(tools), self.token_counter)
        log = conversation.messages
        layout = within_limits(log, layout, self.limits, 0)
        layout = within_budget(log, layout, self.token_counter, self.budget, schemas)
        return Planner(log, layout, self.token_counter).fixed_tokens(self.budget, schemas)

    def _measured(
        self, conversation: Conversation, tools: Tools, instructions: str | None
    ) -> Conversation:
        """The conversation under these instructions, with the size of its request on record."""
        log, layout = conversation.messages, conversation.view.layout
        last = conversation.view.last_fit
        schemas = schema_message(tools)
        frame = fingerprint(instructions, schemas)
        outdated = last is not None and last.frame != frame
        if outdated:
            layout = evolve(layout, changed=len(log))
        if layout.instructions != (instructions or None):
            layout = evolve(layout, instructions=instructions or None)
        counter = self.token_counter
        tokens = window_of(log, layout).tokens(counter) + count_tokens(schemas, counter)
        if _may_show_new_files(conversation):
            unlimited, layout = layout, within_limits(log, layout, self.limits, tokens)
            if layout is not unlimited:
                outdated = True
                tokens = window_of(log, layout).tokens(counter) + count_tokens(schemas, counter)
        excess = 0 if outdated else correction(conversation, tokens, self.budget)
        view = View(layout, LastFit(frame, len(log), tokens, excess))
        unchanged = layout is conversation.view.layout and view.last_fit == last
        return conversation if unchanged else Conversation(log, view=view)

    async def _measured_aside(
        self, conversation: Conversation, tools: Tools, instructions: str | None
    ) -> Conversation:
        """`_measured`, in a worker thread if there is much to count."""
        log, layout = _checked(conversation).messages, conversation.view.layout
        reusable = layout.instructions == (instructions or None)
        if is_quick_to_count(log, layout, self.token_counter, reusable=reusable):
            return self._measured(conversation, tools, instructions)
        return await to_thread.run_sync(self._measured, conversation, tools, instructions)

    async def _compact(
        self, conversation: Conversation, tools: Tools, *, triggered: bool = False
    ) -> Conversation:
        conversation = await to_thread.run_sync(self._affordable, conversation, tools)
        before = conversation.view.layout
        compaction = Compaction(
            conversation=conversation,
            tools=tools,
            budget=self.budget,
            counter=self.token_counter,
            summarizer=self._summarizer(),
            writer=self.digest_writer,
        )
        plan = await to_thread.run_sync(lambda: compaction.plan(triggered=triggered))
        if plan is None:
            return conversation
        with tracing.span("compact", {"loom.tokens_before": _tokens(conversation)}) as attributes:
            layout = await compaction.layout(plan)
            compacted = Conversation(conversation.messages, view=View(layout))
            compacted = await self._measured_aside(compacted, tools, before.instructions)
            attributes["loom.tokens_after"] = _tokens(compacted)
            attributes["loom.messages_left"] = len(plan.leaving)
        await _announce(
            Compacted(
                left=tuple(map(before.number, plan.leaving)),
                clipped=tuple(before.number(position) for position, _ in layout.clipped),
                tokens_before=_tokens(conversation),
                tokens_after=_tokens(compacted),
                summarized=layout.summary is not before.summary,
            )
        )
        return compacted

    def _affordable(self, measured: Conversation, tools: Tools) -> Conversation:
        """`measured`, less any old files that no compaction could make room for."""
        log, before = measured.messages, measured.view.layout
        schemas = count_tokens(schema_message(tools), self.token_counter)
        layout = within_budget(log, before, self.token_counter, self.budget, schemas)
        if layout is before:
            return measured
        return self._measured(Conversation(log, view=View(layout)), tools, before.instructions)

    def _meaning(self) -> Meaning | None:
        return None if self.embedder is None else Meaning(self.embedder, self.embedder_timeout)

    async def _embedded(self, fitted: Conversation, given: Conversation) -> Conversation:
        """`fitted` with its vectors. Embedding at each compaction keeps a backlog from growing."""
        fitted, meaning = _with_vectors(fitted, given), self._meaning()
        if meaning is None:
            return fitted
        if fitted.view.layout.cut > given.view.layout.cut:
            await meaning.catch_up(fitted)
        return await meaning.stored(fitted)

    def _summarizer(self) -> Summarizer | None:
        """The summarizer, following this budget unless it has a limit of its own."""
        return self.summarizer and self.summarizer.within(self.budget, self.token_counter)

    async def _bring_back(self, fitted: Conversation, request: int, tools: Tools) -> Conversation:
        """`fitted`, with a quotation of the earlier messages that the request asks about."""
        log = fitted.messages
        matches = await self.matches(fitted, log[request].text, limit=MATCHES_WANTED)
        if not may_quote(fitted, request, matches):
            return fitted
        most = min(int(self.budget * _QUOTATION_SHARE), _LONGEST_QUOTATION)
        text = await to_thread.run_sync(quotation, fitted, request, matches, most)
        if not text:
            return fitted
        if self.token_counter(User(text)) > self.budget - _tokens(fitted):
            # The window is nearly full, so this only brings the next compaction forward.
            fitted = await self._compact(fitted, tools)
            most = min(most, (self.budget - _tokens(fitted)) * 3 // 4)
            text = await to_thread.run_sync(quotation, fitted, request, matches, most)
        size = self.token_counter(User(text))
        if not text or size > self.budget - _tokens(fitted):
            return fitted
        layout = fitted.view.layout
        layout = evolve(layout, brought_back=(*layout.brought_back, (request, text)))
        last_fit = evolve(_last_fit(fitted), tokens=_last_fit(fitted).tokens + size)
        return Conversation(log, view=View(layout, last_fit))


def _checked(conversation: Conversation) -> Conversation:
    if not isinstance(conversation, Conversation):
        raise ConfigError("Memory works on a Conversation: wrap the messages in one.")
    return conversation


def _may_show_new_files(conversation: Conversation) -> bool:
    """Whether the window may hold files that have not been checked against the limits."""
    last = conversation.view.last_fit
    return last is None or not last.length or has_files(conversation.messages[last.length :])


def _with_vectors(fitted: Conversation, given: Conversation) -> Conversation:
    """`fitted` with the vectors of `given`, which the work on a window does not carry along."""
    return fitted if fitted.vectors is given.vectors else evolve(fitted, vectors=given.vectors)


def _last_fit(measured: Conversation) -> LastFit:
    assert measured.view.last_fit is not None
    return measured.view.last_fit


def _tokens(measured: Conversation) -> int:
    """The size of the request that was measured last, as the provider is expected to count it."""
    return _last_fit(measured).expected


async def _announce(event: Compacted) -> None:
    logger.info(
        "Compacted: %d messages left the window%s, %d clipped; %d tokens freed, %d remain",
        len(event.left),
        f" ({reference(event.left[0])} to {reference(event.left[-1])})" if event.left else "",
        len(event.clipped),
        event.tokens_freed,
        event.tokens_after,
    )
    await emit(event)
