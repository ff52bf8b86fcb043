"""Counting what a run's model calls use, and stopping the run at its limits."""

from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

from attrs import asdict, evolve, frozen

from loom.agent._errors import LimitError, UnknownPriceError
from loom.errors import ConfigError, MissingExtraError
from loom.llm import Model, ModelCall
from loom.message import Assistant, Message, TokenCounter, Usage, count_tokens

NO_USAGE = Usage()


@frozen(kw_only=True)
class Limits:
    """The most that one run of an agent may use, its summaries and sub-agents included.

    They are checked before each model call, so a run can pass a limit by one call.

    Attributes:
        tokens: Input and output tokens together.
        cost: US dollars, at the prices in the genai-prices library. It needs the `prices` extra.

    Raises:
        ConfigError: A limit is not a number above zero.
    """

    tokens: int | None = None
    cost: Decimal | None = None

    def __attrs_post_init__(self) -> None:
        for name, limit in asdict(self).items():
            is_number = isinstance(limit, int | float | Decimal) and not Decimal(limit).is_nan()
            if limit is not None and not (is_number and limit > 0):
                raise ConfigError(f"The limit on {name} is a number above zero, not {limit!r}.")


class Meter:
    """Adds up the model calls of one run. `outer` is the meter of a sub-agent's caller.

    Attributes:
        unsaved: What has been used since the last `take_unsaved`.
    """

    def __init__(self, limits: Limits, outer: "Meter | None" = None) -> None:
        self._limits, self._outer = limits, outer
        self._tokens, self._cost = 0, Decimal(0)
        self._unpriced: str | None = None
        self._unreported: ModelCall | None = None
        self.unsaved = NO_USAGE

    def count(self, call: ModelCall) -> None:
        """Add a call that has ended."""
        self._unreported = None if call.usage else call
        if call.usage:
            self.unsaved = total(self.unsaved, call.usage)
        self._charge(call)

    def estimate(self, window: Sequence[Message], reply: Assistant, counter: TokenCounter) -> None:
        """Count the last call towards the limits, if its model did not say what it used."""
        call, self._unreported = self._unreported, None
        if call and (self._limits.tokens or self._limits.cost):
            self._charge(evolve(call, usage=Usage(count_tokens(window, counter), counter(reply))))
        if self._outer:
            self._outer.estimate(window, reply, counter)

    def take_unsaved(self) -> Usage:
        """Return the usage that the state's total does not have yet."""
        usage, self.unsaved = self.unsaved, NO_USAGE
        return usage

    def check_prices(self) -> None:
        """Raise `UnknownPriceError` if a call could not be set against the limit on cost."""
        if self._unpriced is not None:
            raise _unknown_price(self._unpriced)

    def check(self) -> None:
        """Raise unless the limits allow another call."""
        self.check_prices()
        tokens, cost = self._limits.tokens, self._limits.cost
        if tokens is not None and self._tokens >= tokens:
            used = f"{self._tokens:,} tokens, and its limit is {tokens:,}"
        elif cost is not None and self._cost >= cost:
            used = f"${self._cost:.4f}, and its limit is ${cost}"
        else:
            return
        raise LimitError(f"The run has used {used}. Resume the thread to allow as much again.")

    def _charge(self, call: ModelCall) -> None:
        usage = call.usage or NO_USAGE
        self._tokens += usage.input_tokens + usage.output_tokens
        if self._limits.cost is not None:
            if (cost := _price(call.model, call.provider, usage)) is None:
                self._unpriced = call.model
            else:
                self._cost += cost


def total(first: Usage, second: Usage) -> Usage:
    """The two added up."""
    if second is NO_USAGE:
        return first
    return Usage(
        first.input_tokens + second.input_tokens,
        first.output_tokens + second.output_tokens,
        first.cache_read_tokens + second.cache_read_tokens,
        first.cache_write_tokens + second.cache_write_tokens,
    )


def require_price(model: Model) -> None:
    """Raise if `model` has no known price. One that only its replies can name is checked then."""
    name = getattr(model, "name", None)
    # This also loads the prices, which would otherwise stall the event loop on the first reply.
    price = _price(str(name), getattr(model, "provider", None), NO_USAGE)
    if price is None and isinstance(name, str) and not getattr(model, "delegates", False):
        raise _unknown_price(name)


def _price(model: str, provider: str | None, usage: Usage) -> Decimal | None:
    try:
        import genai_prices
    except ImportError as error:
        raise MissingExtraError("A limit on cost", "prices") from error
    # The library refuses cache figures that exceed the input, which some servers report.
    cached = usage.cache_read_tokens + usage.cache_write_tokens
    used = genai_prices.Usage(**asdict(evolve(usage, input_tokens=max(usage.input_tokens, cached))))
    # The client for OpenAI also reaches other providers, which the model's name alone identifies.
    for provider_id in (provider, None):
        with suppress(LookupError):
            return genai_prices.calc_price(used, model, provider_id=provider_id).total_price
    return None


def _unknown_price(model: str) -> UnknownPriceError:
    return UnknownPriceError(
        f"The model {model!r} has no known price, so a limit on cost cannot be kept. "
        "Upgrade genai-prices, or use Limits(tokens=...)."
    )
