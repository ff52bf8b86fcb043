"""Clients for the providers' models, and the protocol that any model meets."""

from loom.llm._anthropic import Anthropic
from loom.llm._client import Client
from loom.llm._connect import connect
from loom.llm._embedders import connect_embedder
from loom.llm._errors import (
    AuthenticationError,
    BrokenReplyError,
    CallStoppedError,
    ContextOverflowError,
    FailedGenerationError,
    FileRefusedError,
    InvalidRequestError,
    MissingKeyError,
    ModelError,
    ModerationError,
    QuotaError,
    RateLimitError,
    RequestTooLargeError,
    ServerError,
    TransportError,
)
from loom.llm._failures import classify_error, classify_response
from loom.llm._fallback import Fallback
from loom.llm._gemini import Gemini
from loom.llm._identity import model_fingerprint
from loom.llm._model import Model, ModelCall, call_model, observing_calls
from loom.llm._ollama import Ollama
from loom.llm._openai import OpenAI
from loom.llm._openai_chat import OpenAIChat
from loom.vectors import Embedder, EmbeddingError

__all__ = [
    "Anthropic",
    "AuthenticationError",
    "BrokenReplyError",
    "CallStoppedError",
    "Client",
    "ContextOverflowError",
    "Embedder",
    "EmbeddingError",
    "FailedGenerationError",
    "Fallback",
    "FileRefusedError",
    "Gemini",
    "InvalidRequestError",
    "MissingKeyError",
    "Model",
    "ModelCall",
    "ModelError",
    "ModerationError",
    "Ollama",
    "OpenAI",
    "OpenAIChat",
    "QuotaError",
    "RateLimitError",
    "RequestTooLargeError",
    "ServerError",
    "TransportError",
    "call_model",
    "classify_error",
    "classify_response",
    "connect",
    "connect_embedder",
    "model_fingerprint",
    "observing_calls",
]
