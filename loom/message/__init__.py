"""Messages, token counters, trimming and the providers' wire formats."""

from typing import TYPE_CHECKING

from loom.lazy import lazy_exports
from loom.message.blocks import (
    Audio,
    Block,
    Document,
    Image,
    Native,
    Opaque,
    Text,
    Thinking,
    ToolCall,
)
from loom.message.counting import ApproximateCounter, TiktokenCounter, TokenCounter, count_tokens
from loom.message.errors import (
    BudgetError,
    InvalidHistoryError,
    Problem,
    VocabularyError,
    WireFormatError,
)
from loom.message.history import repair, validate
from loom.message.messages import (
    Assistant,
    Message,
    Role,
    StopReason,
    System,
    ToolResult,
    Usage,
    User,
)
from loom.message.spec import ToolSpec
from loom.message.trim import TrimConfig, TrimStrategy, trim_messages

if TYPE_CHECKING:
    from loom.message.wire import (
        allows_thinking_budget,
        from_anthropic,
        from_gemini,
        from_openai,
        from_openai_responses,
        to_anthropic,
        to_gemini,
        to_openai,
        to_openai_responses,
    )
else:
    __getattr__ = lazy_exports(
        __name__,
        wire=(
            "allows_thinking_budget from_anthropic from_gemini from_openai "
            "from_openai_responses to_anthropic to_gemini to_openai "
            "to_openai_responses"
        ),
    )

__all__ = [
    "ApproximateCounter",
    "Assistant",
    "Audio",
    "Block",
    "BudgetError",
    "Document",
    "Image",
    "InvalidHistoryError",
    "Message",
    "Native",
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
