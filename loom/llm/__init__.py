"""Model clients."""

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

__all__ = [
    "AuthenticationError",
    "BrokenReplyError",
    "ContextOverflowError",
    "InvalidRequestError",
    "MissingKeyError",
    "Model",
    "ModelError",
    "QuotaError",
    "RateLimitError",
    "ServerError",
    "TransportError",
    "call_model",
]
