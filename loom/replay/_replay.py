"""Rebuilding each request of a recording, and measuring it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from attrs import evolve, field, frozen

from loom.memory import Conversation, Memory, Tools
from loom.message import Assistant, BudgetError, Message, TokenCounter, User
from loom.message.counting import DEFAULT_COUNTER
from loom.message.history import exchange_start, is_request
from loom.replay._billing import Meter, Prices
from loom.replay._evidence import Question, check_evidence, share_shown
from loom.replay._identifiers import Sources, Unusable, used_by
from loom.replay._policies import ContextPolicy, Fitted, Policy, Window, built_in, is_valid
from loom.replay._text import readable

_DEFAULT_PRICES = Prices()


@frozen
class Request:
    """The request that the assistant message at `index` answered.

    Attributes:
        tokens: The size of the window, tool schemas included.
        billed: Its price in input tokens, with that of the summary requests that it took.
        needed: Identifiers that the reply's calls used, and an earlier result or user message held.
        missing: Those of them that the window did not show.
        invalid: Whether providers would reject the window, or it lacks the current request.
        over_budget: Whether `tokens` is more than the budget.
        refused: Whether the policy raised BudgetError, so that nothing was sent.
        digest: The digest's text, where this request began with a compaction.
        unusable: Identifiers of the reply's calls that the window lacked or did not explain.
        window: What was sent, if the replay was asked to keep it.
    """

    index: int
    tokens: int
    billed: float
    needed: int
    missing: int
    invalid: bool
    over_budget: bool
    refused: bool
    digest: str | None
    unusable: tuple[Unusable, ...] = ()
    window: tuple[Message, ...] | None = field(default=None, repr=False)


@frozen
class Replay:
    """The requests of a recording under one policy, and their totals.

    Attributes:
        evidence: For each question, the share of the turns that answer it which its window showed.
    """

    policy: Policy | Memory | ContextPolicy
    requests: tuple[Request, ...]
    evidence: tuple[float, ...] = ()

    @property
    def tokens(self) -> int:
        """The tokens of all windows, tool schemas included."""
        return sum(request.tokens for request in self.requests)

    @property
    def billed(self) -> float:
        """The whole bill in input tokens, a summarizer's requests included."""
        return sum(request.billed for request in self.requests)

    @property
    def needed(self) -> int:
        """How often a call used an identifier that a result or the user had given."""
        return sum(request.needed for request in self.requests)

    @property
    def missing(self) -> int:
        """How often the window lacked such an identifier."""
        return sum(request.missing for request in self.requests)

    @property
    def invalid(self) -> int:
        """How many windows providers would reject, or lacked the current request."""
        return sum(request.invalid for request in self.requests)

    @property
    def over_budget(self) -> int:
        """How many windows were larger than the budget."""
        return sum(request.over_budget for request in self.requests)

    @property
    def refused(self) -> int:
        """How many requests the policy could not fit, and so did not send."""
        return sum(request.refused for request in self.requests)

    @property
    def compactions(self) -> int:
        """How many requests began with a compaction."""
        return sum(request.digest is not None for request in self.requests)

    @property
    def unusable(self) -> int:
        """How often a call used an identifier that the window lacked or did not explain."""
        return sum(len(request.unusable) for request in self.requests)


async def replay(
    messages: Sequence[Message],
    policy: Policy | Memory | ContextPolicy,
    *,
    budget: int,
    token_counter: TokenCounter = DEFAULT_COUNTER,
    tools: Tools = (),
    prices: Prices = _DEFAULT_PRICES,
    questions: Sequence[Question] = (),
    keep_windows: bool = False,
) -> Replay:
    """Rebuild the request before each assistant message, and measure it.

    The replies are the recorded ones. No model is called, unless the policy has one of its own.
    Their recorded usage is ignored, since it describes other windows than the policy sends.

    Args:
        messages: The recording.
        policy: One of Loom's, a `Memory` with your settings, or a policy of your own.
        budget: What each window is held to. A `Memory` or a policy of your own fits windows to
            its own budget and counter, so give it the same ones.
        token_counter: Measures the windows.
        tools: The schemas that go with every request.
        prices: What cached and new tokens cost.
        questions: Each is put to the finished conversation, apart from the others and unbilled.
        keep_windows: Whether each `Request` keeps its window.

    Raises:
        ConfigError: if the budget is not positive, or a question's evidence is not in `messages`.
    """
    for question in questions:
        check_evidence(question, messages)
    memory = Memory(budget, token_counter=token_counter)
    if isinstance(policy, str):
        current = built_in(Policy(policy), memory, tools)
    else:
        current = Fitted(policy, tools) if isinstance(policy, Memory) else policy
    judge = _Judge(memory, tools, prices)
    requests = []
    taken = read = 0  # how many messages the policy has accepted, and the judge has read
    async for step in windows(messages, current):
        for message in messages[read : step.index]:
            judge.read(message)
        read, current = step.index, step.policy
        if step.window is None:
            requests.append(judge.refusal(step.index, step.reply))
            continue
        taken = step.index
        request = judge.request(step.index, step.reply, step.window)
        requests.append(evolve(request, window=step.window.messages) if keep_windows else request)
    rest = _without_usage(messages[taken:])
    evidence = [await _ask(question, current, rest, messages) for question in questions]
    return Replay(policy, tuple(requests), tuple(evidence))


@frozen
class Step:
    """The recorded `reply` at `index`, the window before it, and the policy after making that.

    `window` is None if the policy refused.
    """

    index: int
    reply: Assistant
    window: Window | None
    policy: ContextPolicy


async def windows(messages: Sequence[Message], policy: ContextPolicy) -> AsyncIterator[Step]:
    """Yield what `policy` would have sent before each reply in `messages`."""
    taken = 0
    for index, reply in enumerate(messages):
        if isinstance(reply, Assistant) and index > 0:
            window = None
            with suppress(BudgetError):
                policy, window = await policy.advance(_without_usage(messages[taken:index]))
                taken = index
            yield Step(index, reply, window, policy)


def _without_usage(messages: Sequence[Message]) -> list[Message]:
    """Memory would calibrate its counter on a recorded usage, as if it measured its own window."""
    return [evolve(m, usage=None) if type(m) is Assistant and m.usage else m for m in messages]


async def _ask(
    question: Question, policy: ContextPolicy, rest: Sequence[Message], messages: Sequence[Message]
) -> float:
    """The share of the evidence that `policy` would show, once given the `rest` of `messages`."""
    try:
        _, window = await policy.advance([*rest, User(question.text)])
    except BudgetError:
        return 0.0
    return share_shown([messages[index] for index in question.evidence], window.messages)


class _Judge:
    """Measures the requests of one recording in order, reading only what is new in each window."""

    def __init__(self, memory: Memory, tools: Tools, prices: Prices) -> None:
        schema_tokens = memory.measure(Conversation(), tools=tools)
        self._budget = memory.budget
        self._meter = Meter(prices, memory.token_counter, schema_tokens)
        self._summary_meter = Meter(prices, memory.token_counter)
        self._sources = Sources()
        self._user_request: Message | None = None
        self._window_texts: list[str] = []
        self._window_is_valid = True

    def read(self, message: Message) -> None:
        """Take in the next message of the recording."""
        self._sources.add(message)
        if is_request(message):
            self._user_request = message

    def request(self, index: int, reply: Assistant, window: Window) -> Request:
        """Measure the window that `reply` would have answered."""
        messages = window.messages
        charge = self._meter.charge(messages)
        summaries = sum(self._summary_meter.charge(sent).billed for sent in window.summary_requests)
        same = charge.cached_messages
        self._window_texts[same:] = map(readable, messages[same:])
        checked = exchange_start(messages, same - 1) if same and self._window_is_valid else 0
        self._window_is_valid = is_valid(messages[checked:])
        used = used_by(reply)
        needed = used & self._sources.given.keys()
        unusable = tuple(self._sources.unusable(used, self._window_texts))
        return Request(
            index=index,
            tokens=charge.tokens,
            billed=charge.billed + summaries,
            needed=len(needed),
            missing=sum(not lost.shown and lost.identifier in needed for lost in unusable),
            invalid=not (self._window_is_valid and self._shows_user_request(messages)),
            over_budget=charge.tokens > self._budget,
            refused=False,
            digest=window.digest,
            unusable=unusable,
        )

    def refusal(self, index: int, reply: Assistant) -> Request:
        """The record of a request that was not sent, and so showed nothing."""
        used = used_by(reply)
        needed = len(used & self._sources.given.keys())
        return Request(
            index=index,
            tokens=0,
            billed=0.0,
            needed=needed,
            missing=needed,
            invalid=False,
            over_budget=False,
            refused=True,
            digest=None,
            unusable=tuple(self._sources.unusable(used, ())),
        )

    def _shows_user_request(self, window: Sequence[Message]) -> bool:
        request = self._user_request
        # A policy may send a copy, so the text is compared.
        return request is None or any(
            type(shown) is User and shown.text == request.text for shown in reversed(window)
        )
