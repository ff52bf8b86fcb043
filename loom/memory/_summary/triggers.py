"""When a Summarizer fires, and how much it keeps verbatim."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from attrs import field, frozen

from loom.errors import ConfigError
from loom.message import Message


@frozen
class TriggerContext:
    """What a trigger decides on.

    Attributes:
        messages: The history or, inside Memory, the window.
        tokens: Their size, with the instructions.
        context_limit: The limit that fractions are fractions of.
    """

    messages: Sequence[Message] = field(repr=False)
    tokens: int
    context_limit: int


Trigger: TypeAlias = Callable[[TriggerContext], bool]
"""A function that says whether it is time to summarize."""


@frozen
class Amount:
    """So many tokens, so many messages, or a fraction of the context limit."""

    value: float
    unit: Literal["tokens", "messages", "fraction"]

    def __attrs_post_init__(self) -> None:
        if self.unit == "fraction" and not 0 < self.value <= 1:
            raise ConfigError(f"A fraction lies above 0 and at most at 1, not at {self.value}.")
        if self.value < 0:
            raise ConfigError(f"A number of {self.unit} cannot be {self.value}.")

    def tokens(self, context_limit: int) -> int | None:
        """The amount in tokens, or None if it counts messages."""
        if self.unit == "messages":
            return None
        return int(self.value * context_limit if self.unit == "fraction" else self.value)


@frozen
class Threshold(Amount):
    """A trigger that fires once the history has reached this amount."""

    def __call__(self, context: TriggerContext) -> bool:
        tokens = self.tokens(context.context_limit)
        return len(context.messages) >= self.value if tokens is None else context.tokens >= tokens


@frozen
class Keep(Amount):
    """How much of the newest history stays verbatim. The newest exchange always does."""


def trigger_summary_on_token_count(tokens: int) -> Trigger:
    """Summarize once the history, with its instructions, has this many tokens."""
    return Threshold(tokens, "tokens")


def trigger_summary_on_message_count(messages: int) -> Trigger:
    """Summarize once the history has this many messages."""
    return Threshold(messages, "messages")


def trigger_summary_on_fraction(fraction: float) -> Trigger:
    """Summarize once the history fills this fraction of the context limit."""
    return Threshold(fraction, "fraction")


def keep_token_count(tokens: int) -> Keep:
    """Keep the newest exchanges that fit in this many tokens."""
    return Keep(tokens, "tokens")


def keep_message_count(messages: int) -> Keep:
    """Keep the newest exchanges that fit in this many messages."""
    return Keep(messages, "messages")


def keep_fraction(fraction: float) -> Keep:
    """Keep the newest exchanges that fit in this fraction of the context limit."""
    return Keep(fraction, "fraction")
