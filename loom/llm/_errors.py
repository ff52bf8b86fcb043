"""What can go wrong in a call to a model. No error holds the API key."""

from loom.errors import ConfigError, LoomError
from loom.message import Media


class ModelError(LoomError):
    """A call to a model failed.

    Attributes:
        status: The HTTP status.
        code: The provider's name for the error.
        retry_after: The seconds that the provider asked to wait.
        should_retry: Whether another attempt could help, if more is known than the class says.
    """

    should_retry: bool | None = None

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


class CallStoppedError(LoomError):
    """An observer stopped a call before it was made. No model failed, so it is no ModelError."""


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


class RequestTooLargeError(InvalidRequestError):
    """The request has more bytes than the server takes. Files are the usual cause."""


class FileRefusedError(InvalidRequestError):
    """The provider cannot take an image, a document or a recording that the request holds.

    Attributes:
        file: The offending block, if the provider pointed to one. Only Loom's clients set it.
        kind: Image, Audio or Document, if the provider's words name one kind.
        position: The path to the file in the provider's own request, if it gave one, such as
            `("messages", 0, "content", 1)`.
    """

    file: Media | None = None
    kind: type[Media] | None = None
    position: tuple[str | int, ...] = ()


class ModerationError(InvalidRequestError):
    """The provider's moderation rejected the request before a model saw it."""


class FailedGenerationError(ModelError):
    """The model began but gave no usable reply, such as a tool call that could not be parsed."""


class ServerError(ModelError):
    """The provider failed or is overloaded."""


class TransportError(ModelError):
    """The server could not be reached, or did not answer in time."""


class BrokenReplyError(ModelError):
    """The reply broke off, or is not what the API promises."""
