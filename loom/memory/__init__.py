"""The Summarizer and the Ledger, and the Conversation and Memory that are built on them."""

from typing import TYPE_CHECKING

from loom.lazy import lazy_exports
from loom.memory.errors import ConversationFormatError, SummaryError, SummaryRefusedError
from loom.message import BudgetError

if TYPE_CHECKING:
    from loom.memory.conversation import Conversation
    from loom.memory.ledger import Ledger, LedgerEntry, Tools
    from loom.memory.memory import Memory
    from loom.memory.paging import RECALL_DESCRIPTION, recall_page
    from loom.memory.summarizer import Summarizer, SummarizerConfig
    from loom.memory.summary import Summary
    from loom.memory.trailing import ledger_last
    from loom.memory.triggers import (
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
    from loom.memory.view import View
else:
    __getattr__ = lazy_exports(
        __name__,
        conversation="Conversation",
        ledger="Ledger LedgerEntry Tools",
        trailing="ledger_last",
        memory="Memory",
        paging="RECALL_DESCRIPTION recall_page",
        summarizer="Summarizer SummarizerConfig",
        summary="Summary",
        triggers=(
            "Keep Trigger TriggerContext keep_fraction keep_message_count "
            "keep_token_count trigger_summary_on_fraction "
            "trigger_summary_on_message_count trigger_summary_on_token_count"
        ),
        view="View",
    )

__all__ = [
    "RECALL_DESCRIPTION",
    "BudgetError",
    "Conversation",
    "ConversationFormatError",
    "Keep",
    "Ledger",
    "LedgerEntry",
    "Memory",
    "Summarizer",
    "SummarizerConfig",
    "Summary",
    "SummaryError",
    "SummaryRefusedError",
    "Tools",
    "Trigger",
    "TriggerContext",
    "View",
    "keep_fraction",
    "keep_message_count",
    "keep_token_count",
    "ledger_last",
    "recall_page",
    "trigger_summary_on_fraction",
    "trigger_summary_on_message_count",
    "trigger_summary_on_token_count",
]
