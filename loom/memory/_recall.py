"""What a model's `recall` tool answers."""

from loom.memory._conversation import REFERENCE, Conversation
from loom.memory._ledger import reference
from loom.message import Assistant, Message, ToolResult
from loom.message.clip import full_text
from loom.message.counting import estimate_tokens
from loom.message.history import exchange_start

RECALL_DESCRIPTION = (
    "Read earlier messages of this conversation that were clipped or are no longer shown. "
    "Give a reference such as m12 to read that message whole, or words or an identifier to search."
)

_MATCHES = 12


def recall_page(
    conversation: Conversation, query: str, page: int = 1, *, tokens: int = 1000
) -> str:
    """One page, of about `tokens`, of the message that `query` names or of those that match it."""
    found = conversation.find(query, limit=4 * _MATCHES)
    named = REFERENCE.fullmatch(query)
    if named and found and found[0][0] == int(named[1]):
        text = "\n".join(f"{_label(number, m)}\n{full_text(m)}" for number, m in found)
    else:
        matches = [(number, m) for number, m in found if not _is_recall(conversation, number)]
        lines = [f"{_label(n, m)} {full_text(m)}" for n, m in matches[:_MATCHES]]
        text = "\n".join(lines) or "Nothing in this conversation matches."
    sample = "".join(text[at : at + 200] for at in range(0, len(text), max(len(text) // 50, 200)))
    size = max(tokens, 50) * len(sample) // estimate_tokens(sample)
    pages = -(-len(text) // size)
    if not 1 <= page <= pages:
        return f"There is no page {page}. The pages are 1 to {pages}."
    shown = text[(page - 1) * size : page * size]
    if pages == 1:
        return shown
    more = f" Ask for page {page + 1} to read on." if page < pages else ""
    return f"{shown}\n[Page {page} of {pages}.{more}]"


def _label(number: int, message: Message) -> str:
    return f"[{reference(number)} {message.role}]"


def _is_recall(conversation: Conversation, number: int) -> bool:
    """Whether this is an earlier search or its answer, which would match every later one."""
    log = conversation.messages
    place = conversation.view.layout.position(number) or 0
    message, caller = log[place], log[exchange_start(log, place)]
    calls = caller.tool_calls if type(caller) is Assistant else ()
    if type(message) is ToolResult:
        calls = tuple(call for call in calls if call.id == message.call_id)
    return bool(calls) and all(call.name == "recall" for call in calls)
