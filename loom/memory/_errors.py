"""Errors about summaries and stored conversations."""

from loom.errors import LoomError


class SummaryError(LoomError):
    """No usable summary could be had. The history is unchanged."""


class SummaryRefusedError(SummaryError):
    """The model refused to summarize these messages."""


class ConversationFormatError(LoomError, ValueError):
    """Stored data is not a conversation that this version of Loom can read."""
