"""A stand-in model for tests."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from attrs import evolve

from loom.errors import LoomError
from loom.message import Assistant, Message, ToolSpec
from loom.stream import TextDelta, emit

Reply: TypeAlias = str | Assistant | Exception | Callable[[Sequence[Message]], str | Assistant]
"""A line of a script: a text, a message, an exception to raise, or a function of the request."""


class ScriptExhaustedError(LoomError):
    """The model was called more often than its script has replies."""


class ScriptedModel:
    """A simulated model that gives prepared replies in order, and records what it was sent.

    Args:
        replies: One for each call. Each is a text, a message, an exception to raise, or a
            function that is given the request and returns a text or a message.
        name: The model to pose as, in replies, events and spans, and for prices.
        provider: The provider to pose as.

    Attributes:
        requests: The messages of each call so far.
        tools: The tools that each call offered.
    """

    def __init__(
        self, replies: Iterable[Reply], *, name: str = "ScriptedModel", provider: str | None = None
    ) -> None:
        self.name = name
        self.provider = provider
        self._replies = deque([replies] if isinstance(replies, str) else replies)
        self.requests: list[tuple[Message, ...]] = []
        self.tools: list[tuple[ToolSpec, ...]] = []

    async def invoke(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = ()
    ) -> Assistant:
        """Return the next reply, or raise `ScriptExhaustedError` if none is left."""
        self.requests.append(tuple(messages))
        self.tools.append(tuple(tools))
        if not self._replies:
            raise ScriptExhaustedError(f"The script has no reply for call {len(self.requests)}.")
        reply = self._replies.popleft()
        if isinstance(reply, Exception):
            raise reply
        if callable(reply):
            reply = reply(messages)
        message = Assistant(reply) if isinstance(reply, str) else reply
        if message.text:
            await emit(TextDelta(message.text))
        return message if message.model else evolve(message, model=self.name)
