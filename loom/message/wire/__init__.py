"""Messages to and from the providers' formats."""

from loom.message.wire.openai_chat import from_openai, to_openai

__all__ = ["from_openai", "to_openai"]
