"""Clients for the providers' models, and the protocol that any model meets."""

from loom.llm._anthropic import Anthropic
from loom.llm._client import Client
from loom.llm._connect import connect
from loom.llm._errors import (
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
from loom.llm._gemini import Gemini
from loom.llm._model import Model, call_model
from loom.llm._ollama import Ollama
from loom.llm._openai import OpenAI
from loom.llm._openai_chat import OpenAIChat
from loom.vectors import Embedder, EmbeddingError

__all__ = [
    "Anthropic",
    "AuthenticationError",
    "BrokenReplyError",
    "Client",
    "ContextOverflowError",
    "Embedder",
    "EmbeddingError",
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
