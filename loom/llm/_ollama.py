"""Ollama, which drops the start of a prompt that is too long and still answers 200."""

from collections.abc import Sequence
from itertools import accumulate
from urllib.parse import urlsplit

from attrs import evolve

from loom.llm._client import LOOPBACK
from loom.llm._errors import ContextOverflowError, ModelError
from loom.llm._openai_chat import OpenAIChat, function_of
from loom.message import (
    ApproximateCounter,
    Assistant,
    Message,
    System,
    Text,
    ToolCall,
    ToolSpec,
    User,
)
from loom.message.clip import compact_json

_SMALLEST_WINDOW = 2048
_LEAST, _MOST = 0.4, 1.3  # What a model's own count can be, as a share of the estimate.
_TEMPLATE_TOKENS = 2  # Chat templates frame a message with about five, and the estimate has three.
_estimate = ApproximateCounter()


class Ollama(OpenAIChat):
    """A model served by Ollama. A prompt that it did not read whole is a ContextOverflowError."""

    provider = "ollama"
    _default_url = "http://localhost:11434"
    _url_variable = "OLLAMA_HOST"
    _key_variables = ("OLLAMA_API_KEY",)
    _key_hosts = ("ollama.com", *LOOPBACK)
    _needs_key = False

    def _address(self, url: str) -> str:
        if "://" not in url:  # OLLAMA_HOST is often a bare host.
            url = f"http://{url}" if urlsplit(f"//{url}").port else f"http://{url}:11434"
        return url.rstrip("/").removesuffix("/v1")

    def _path(self, stream: bool) -> str:
        return "/v1/chat/completions"

    async def _invoke(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Assistant:
        reply = await super()._invoke(messages, tools)
        read = reply.usage.input_tokens if reply.usage else 0
        sizes = [_size(message) for message in messages]
        size = sum(sizes) + sum(_size(User(compact_json(function_of(tool)))) for tool in tools)
        if not read or size * _MOST < _SMALLEST_WINDOW:
            return reply
        older = [s for s, m in zip(sizes[:-1], messages, strict=False) if type(m) is not System]
        if read < size * _LEAST or _was_cut(read, size, older, await self._window()):
            raise ContextOverflowError(
                f"{self!r} read {read} tokens of a prompt of about {size}, which fills its "
                "context window. Ollama drops what does not fit without a word. Lower the budget, "
                "or start the server with a larger OLLAMA_CONTEXT_LENGTH."
            )
        return reply

    async def _window(self) -> int | None:
        """The context length that the model is loaded with, where the server tells."""
        try:
            loaded = (await self._send("/api/ps", None))["models"]
            names = (self.name, f"{self.name}:latest")
            return next((int(m["context_length"]) for m in loaded if m["name"] in names), None)
        except (ModelError, LookupError, TypeError, ValueError):
            return None


def _was_cut(read: int, size: int, older: list[int], window: int | None) -> bool:
    """Whether to doubt a prompt. Ollama drops whole messages, oldest first, and then tokens."""
    if window is None:  # Its default windows are powers of two.
        return size / _MOST > max(1 << (read - 1).bit_length(), _SMALLEST_WINDOW)
    if max(size, read + 1) > window:
        return True
    # Some first messages may be missing if the estimate has room for them and the window has not.
    return any(
        read + dropped <= size * _MOST and read + last * _MOST > window
        for last, dropped in zip(older, accumulate(older), strict=True)
    )


def _size(message: Message) -> int:
    """An estimate from what every model's template includes: text and calls."""
    content = [block for block in message.content if isinstance(block, Text | ToolCall)]
    return _estimate(evolve(message, content=content)) + _TEMPLATE_TOKENS
