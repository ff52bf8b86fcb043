"""Ollama, which drops the start of a prompt that is too long and still answers 200."""

import os
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from attrs import evolve

from loom.llm.errors import ContextOverflowError, ModelError
from loom.llm.openai_chat import OpenAIChat, function_of
from loom.message import ApproximateCounter, Assistant, Message, Text, ToolCall, ToolSpec, User
from loom.message.blocks import compact_json

_SMALLEST_WINDOW = 2048
_estimate = ApproximateCounter()


class Ollama(OpenAIChat):
    """A model served by Ollama. A prompt that it did not read whole is a ContextOverflowError."""

    provider = "ollama"
    _default_url = "http://localhost:11434"
    _url_variable = "OLLAMA_HOST"

    def _address(self, url: str) -> str:
        if "://" not in url:  # OLLAMA_HOST is often a bare host.
            url = f"http://{url}" if urlsplit(f"//{url}").port else f"http://{url}:11434"
        return url.rstrip("/").removesuffix("/v1")

    def _find_key(self, has_base_url: bool, headers: Mapping[str, str]) -> str:
        return os.environ.get("OLLAMA_API_KEY", "")

    def _path(self, stream: bool) -> str:
        return "/v1/chat/completions"

    async def _invoke(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Assistant:
        reply = await super()._invoke(messages, tools)
        read = reply.usage.input_tokens if reply.usage else 0
        size = _size(messages, tools)
        if read and size > max(read, _SMALLEST_WINDOW) and await self._was_cut(size, read):
            raise ContextOverflowError(
                f"{self!r} read {read} tokens of a prompt of about {size}, which is more than its "
                "context window holds. Ollama drops the rest without a word. Lower the budget, "
                "or start the server with a larger OLLAMA_CONTEXT_LENGTH."
            )
        return reply

    async def _was_cut(self, size: int, read: int) -> bool:
        if read < 0.4 * size:  # The estimate is never that far out.
            return True
        if window := await self._window():
            return size > window
        # Windows are powers of two by default, and the estimate is seldom a third too high.
        return 0.75 * size > max(1 << (read - 1).bit_length(), _SMALLEST_WINDOW)

    async def _window(self) -> int | None:
        """The context length that the model is loaded with, where the server tells."""
        try:
            loaded = (await self._send("/api/ps", None))["models"]
            names = (self.name, f"{self.name}:latest")
            return next((int(m["context_length"]) for m in loaded if m["name"] in names), None)
        except (ModelError, LookupError, TypeError, ValueError):
            return None


def _size(messages: Sequence[Message], tools: Sequence[ToolSpec]) -> int:
    """An estimate from what every model's template includes: text, calls and tools."""
    size = sum(_estimate(User(compact_json(function_of(tool)))) for tool in tools)
    for message in messages:
        content = [block for block in message.content if isinstance(block, Text | ToolCall)]
        size += _estimate(evolve(message, content=content))
    return size
