"""Model clients. Each is loaded on first use."""

from typing import TYPE_CHECKING

from loom.lazy import lazy_exports
from loom.llm.errors import (
    AuthenticationError,
    BrokenReplyError,
    ContextOverflowError,
    InvalidRequestError,
    MissingKeyError,
    ModelError,
    QuotaError,
    RateLimitError,
    ServerError,
    TransportError,
)
from loom.llm.model import Model, call_model

if TYPE_CHECKING:
    from loom.llm.anthropic import Anthropic
    from loom.llm.client import Client
    from loom.llm.gemini import Gemini
    from loom.llm.ollama import Ollama
    from loom.llm.openai import OpenAI
    from loom.llm.openai_chat import OpenAIChat
    from loom.llm.registry import connect
else:
    __getattr__ = lazy_exports(
        __name__,
        anthropic="Anthropic",
        client="Client",
        gemini="Gemini",
        ollama="Ollama",
        openai="OpenAI",
        openai_chat="OpenAIChat",
        registry="connect",
    )

__all__ = [
    "Anthropic",
    "AuthenticationError",
    "BrokenReplyError",
    "Client",
    "ContextOverflowError",
    "Gemini",
    "InvalidRequestError",
    "MissingKeyError",
    "Model",
    "ModelError",
    "Ollama",
    "OpenAI",
    "OpenAIChat",
    "QuotaError",
    "RateLimitError",
    "ServerError",
    "TransportError",
    "call_model",
    "connect",
]
