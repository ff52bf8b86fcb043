"""Model clients. Each is loaded on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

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
    _MODULES = {
        "Anthropic": "anthropic",
        "Client": "client",
        "Gemini": "gemini",
        "Ollama": "ollama",
        "OpenAI": "openai",
        "OpenAIChat": "openai_chat",
        "connect": "registry",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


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
