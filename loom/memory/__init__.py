"""Keeping a conversation inside a token budget: Memory, the Summarizer and the Ledger."""

from loom.memory._cache import CachedModel, Judge, model_judge
from loom.memory._conversation import Conversation
from loom.memory._digest.writer import DigestMaterial, DigestWriter, QuotingDigestWriter
from loom.memory._errors import ConversationFormatError, SummaryError, SummaryRefusedError
from loom.memory._files.limits import RequestLimits
from loom.memory._inner_calls import InnerCall
from loom.memory._layout import View
from loom.memory._ledger import Ledger, LedgerEntry, Tools, reference
from loom.memory._ledger_window import ledger_last
from loom.memory._memory import Memory
from loom.memory._search.recall import RECALL_DESCRIPTION, recall_blocks, recall_page
from loom.memory._search.vectors import Vector
from loom.memory._search.words import Match, Search, WordSearch
from loom.memory._summary.summarizer import Summarizer, SummarizerConfig
from loom.memory._summary.summary import Summary
from loom.memory._summary.triggers import (
    Keep,
    Trigger,
    TriggerContext,
    keep_fraction,
    keep_message_count,
    keep_token_count,
    trigger_summary_on_fraction,
    trigger_summary_on_message_count,
    trigger_summary_on_token_count,
)
from loom.message import BudgetError

__all__ = [
    "RECALL_DESCRIPTION",
    "BudgetError",
    "CachedModel",
    "Conversation",
    "ConversationFormatError",
    "DigestMaterial",
    "DigestWriter",
    "InnerCall",
    "Judge",
    "Keep",
    "Ledger",
    "LedgerEntry",
    "Match",
    "Memory",
    "QuotingDigestWriter",
    "RequestLimits",
    "Search",
    "Summarizer",
    "SummarizerConfig",
    "Summary",
    "SummaryError",
    "SummaryRefusedError",
    "Tools",
    "Trigger",
    "TriggerContext",
    "Vector",
    "View",
    "WordSearch",
    "keep_fraction",
    "keep_message_count",
    "keep_token_count",
    "ledger_last",
    "model_judge",
    "recall_blocks",
    "recall_page",
    "reference",
    "trigger_summary_on_fraction",
    "trigger_summary_on_message_count",
    "trigger_summary_on_token_count",
]
