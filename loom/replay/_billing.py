"""What a series of requests costs where the provider caches prompts."""

from collections.abc import Sequence

from attrs import frozen

from loom.message import Message, TokenCounter, count_tokens


@frozen
class Prices:
    """Multiples of the input price: for the prefix shared with the last request, and the rest."""

    cached: float = 0.1
    new: float = 1.25

    def bill(self, tokens: int, cached: int) -> float:
        """The price of a request of `tokens`, of which the cache served `cached`."""
        return cached * self.cached + (tokens - cached) * self.new


def shared_prefix(previous: Sequence[Message], window: Sequence[Message]) -> Sequence[Message]:
    """The messages that open both requests, which a prompt cache would serve."""
    if window[: len(previous)] == previous:
        return previous
    pairs = enumerate(zip(previous, window, strict=False))
    return window[: next((i for i, (a, b) in pairs if a is not b and a != b), len(previous))]


@frozen
class Charge:
    """One request's size and price, and how many of its messages the cache served."""

    tokens: int
    billed: float
    cached_messages: int


class Meter:
    """Bills the requests to one model, each against the one before it."""

    def __init__(self, prices: Prices, counter: TokenCounter, schema_tokens: int = 0) -> None:
        self._prices = prices
        self._counter = counter
        self._previous: Sequence[Message] = ()
        # The size of each prefix of the previous request, so that only new messages are counted.
        self._prefix_tokens = [schema_tokens]

    def charge(self, request: Sequence[Message]) -> Charge:
        shared = len(shared_prefix(self._previous, request))
        sizes = self._prefix_tokens
        del sizes[shared + 1 :]
        cached = sizes[-1] if self._previous else 0
        for message in request[shared:]:
            sizes.append(sizes[-1] + count_tokens((message,), self._counter))
        self._previous = request
        return Charge(sizes[-1], self._prices.bill(sizes[-1], cached), shared)
