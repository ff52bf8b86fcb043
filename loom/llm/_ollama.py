"""Ollama, which drops the start of a prompt that is too long and still answers 200."""

from collections.abc import Sequence
from itertools import accumulate
from urllib.parse import urlsplit

from attrs import evolve

from loom.llm._client import LOOPBACK
from loom.llm._errors import ContextOverflowError, ModelError
from loom.llm._openai_chat import OpenAIChat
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
from loom.wire.openai_chat import write_function

_SMALLEST_LIMIT = 2048
_LEAST, _MOST = 0.4, 1.3  # What a model's own count can be, as a share of the estimate.
_TEMPLATE_TOKENS = 2  # Chat templates frame a message with about five, and the estimate has three.
_estimate = ApproximateCounter()


class Ollama(OpenAIChat):
    """A model served by Ollama. `Client` describes the arguments and errors.

    If Ollama did not read the whole prompt, `invoke` raises ContextOverflowError.
    """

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

    async def _check_prompt_was_read(
        self, reply: Assistant, messages: Sequence[Message], tools: Sequence[ToolSpec]
    ) -> None:
        read = reply.usage.input_tokens if reply.usage else 0
        sizes = [_size(message) for message in messages]
        size = sum(sizes) + sum(_size(User(compact_json(write_function(tool)))) for tool in tools)
        if not read or size * _MOST < _SMALLEST_LIMIT:
            return
        older = [s for s, m in zip(sizes[:-1], messages, strict=False) if type(m) is not System]
        if read < size * _LEAST or _was_cut(read, size, older, await self._context_length()):
            raise ContextOverflowError(
                f"{self!r} read {read} tokens of a prompt of about {size}, which fills its "
                "context window. Ollama drops what does not fit without a word. Lower the budget, "
                "or start the server with a larger OLLAMA_CONTEXT_LENGTH."
            )

    async def _context_length(self) -> int | None:
        """Ask for the context length that the model is loaded with. None if it is not given."""
        try:
            loaded = (await self._send("/api/ps", None))["models"]
            names = (self.name, f"{self.name}:latest")
            return next((int(m["context_length"]) for m in loaded if m["name"] in names), None)
        except (ModelError, LookupError, TypeError, ValueError):
            return None


def _was_cut(read: int, size: int, older: list[int], limit: int | None) -> bool:
    """Judge whether Ollama cut a prompt. It drops whole messages, oldest first, and then tokens.

    Args:
        read: The tokens that the server says it read.
        size: The estimate of the whole prompt.
        older: The estimate of each message that could have been dropped, oldest first.
        limit: The model's context length, if it is known.
    """
    if limit is None:  # Its default limits are powers of two.
        return size / _MOST > max(1 << (read - 1).bit_length(), _SMALLEST_LIMIT)
    if max(size, read + 1) > limit:
        return True
    # The oldest messages may be missing if the estimate allows for that, and the newest of them
    # would not have fitted.
    return any(
        read + dropped <= size * _MOST and read + last * _MOST > limit
        for last, dropped in zip(older, accumulate(older), strict=True)
    )


def _size(message: Message) -> int:
    """Estimate a message from what every model's template includes: text and calls."""
    content = [block for block in message.content if isinstance(block, Text | ToolCall)]
    return _estimate(evolve(message, content=content)) + _TEMPLATE_TOKENS
