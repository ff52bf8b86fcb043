"""Messages, token counters, trimming and the providers' wire formats."""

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
from loom.message.errors import (
    BudgetError,
    InvalidHistoryError,
    Problem,
    VocabularyError,
    WireFormatError,
)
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
from loom.message.wire import from_openai, to_openai

__all__ = [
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
    "ToolCall",
    "ToolResult",
    "ToolSpec",
    "Usage",
    "User",
    "VocabularyError",
    "WireFormatError",
    "from_openai",
    "to_openai",
]
