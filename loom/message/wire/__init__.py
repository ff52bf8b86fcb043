"""Messages to and from the providers' formats."""

from loom.message.wire.anthropic import allows_thinking_budget, from_anthropic, to_anthropic
from loom.message.wire.gemini import to_gemini
from loom.message.wire.gemini_reading import from_gemini
from loom.message.wire.openai_chat import from_openai, to_openai
from loom.message.wire.openai_responses import from_openai_responses, to_openai_responses

__all__ = [
    "allows_thinking_budget",
    "from_anthropic",
    "from_gemini",
    "from_openai",
    "from_openai_responses",
    "to_anthropic",
    "to_gemini",
    "to_openai",
    "to_openai_responses",
]
