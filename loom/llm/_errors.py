"""What can go wrong in a call to a model. No error holds the API key."""

from loom.errors import ConfigError, LoomError


class ModelError(LoomError):
    """A call failed. `status` and `code` are the provider's, and `retry_after` is in seconds."""

    def __init__(
        self,
        message: str = "",
        *,
        status: int | None = None,
        code: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.retry_after = retry_after


class AuthenticationError(ModelError):
    """The provider refused the key, or the key may not do this."""


class MissingKeyError(AuthenticationError, ConfigError):
    """No key was given, and the provider's environment variable is not set."""


class RateLimitError(ModelError):
    """Too many requests or tokens, still so after the retries."""


class QuotaError(RateLimitError):
    """The account's credit or daily quota is used up. Waiting a little does not help."""


class InvalidRequestError(ModelError):
    """The provider rejected the request, and would again."""


class ContextOverflowError(InvalidRequestError):
    """The request is larger than the model's context window."""


class ServerError(ModelError):
    """The provider failed or is overloaded."""


class TransportError(ModelError):
    """The server could not be reached, or did not answer in time."""


class BrokenReplyError(ModelError):
    """The reply broke off, or is not what the API promises."""
