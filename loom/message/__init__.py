"""Messages, token counters, trimming, and the converters for the providers' formats."""

from loom.message._errors import (
    BudgetError,
    FileTooLargeError,
    InvalidHistoryError,
    Problem,
    VocabularyError,
    WireFormatError,
)
from loom.message._files import FileFacts, file_facts
from loom.message._messages import (
    Assistant,
    Audio,
    Block,
    Document,
    Image,
    Media,
    Message,
    Native,
    Note,
    Opaque,
    Role,
    StopReason,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    User,
)
from loom.message._trimming import TrimConfig, TrimStrategy, trim_messages
from loom.message.counting import ApproximateCounter, TiktokenCounter, TokenCounter, count_tokens
from loom.message.history import repair, validate

# These come last, because the converters import the names above.
from loom.wire.anthropic import allows_thinking_budget, from_anthropic, to_anthropic
from loom.wire.gemini import from_gemini, to_gemini
from loom.wire.openai_chat import from_openai, to_openai
from loom.wire.openai_responses import from_openai_responses, to_openai_responses

__all__ = [
    "ApproximateCounter",
    "Assistant",
    "Audio",
    "Block",
    "BudgetError",
    "Document",
    "FileFacts",
    "FileTooLargeError",
    "Image",
    "InvalidHistoryError",
    "Media",
    "Message",
    "Native",
    "Note",
    "Opaque",
    "Problem",
    "Role",
    "StopReason",
    "System",
    "Text",
    "Thinking",
    "TiktokenCounter",
    "TokenCounter",
    "ToolCall",
    "ToolResult",
    "ToolSpec",
    "TrimConfig",
    "TrimStrategy",
    "Usage",
    "User",
    "VocabularyError",
    "WireFormatError",
    "allows_thinking_budget",
    "count_tokens",
    "file_facts",
    "from_anthropic",
    "from_gemini",
    "from_openai",
    "from_openai_responses",
    "repair",
    "to_anthropic",
    "to_gemini",
    "to_openai",
    "to_openai_responses",
    "trim_messages",
    "validate",
]
