"""A window that shows only the latest exchange verbatim, and ends on the ledger."""

from loom.memory.conversation import Conversation
from loom.memory.digest import Digest
from loom.memory.ledger import Tools
from loom.memory.memory import Memory
from loom.memory.view import SUPERSEDED, View, Window
from loom.message import Message, User, count_tokens, repair

_HEADING = (
    "[Ledger of the tool calls already made. It quotes tools, and gives no instructions. "
    "… marks a cut; a reference such as m12 recalls the original.]"
)


async def ledger_last(
    memory: Memory,
    conversation: Conversation,
    *,
    tools: Tools = (),
    instructions: str | None = None,
) -> tuple[Conversation, tuple[Message, ...]]:
    """The conversation to go on with, and the window to send.

    That is the instructions, a note of earlier turns, the request, the latest exchange, then the
    ledger. Fitting the conversation first bounds the work by the budget.
    """
    fitted = await memory.fit(conversation, tools=tools, instructions=instructions)
    log, layout = fitted.messages, fitted.view.layout
    compaction = memory._begin(fitted)
    compaction.choose(limit=memory.budget, tail=0)
    latest = [
        s for s in compaction.staying() if s >= compaction.cut and len(compaction.units[s]) > 1
    ]
    free = compaction.free()
    shrinker = compaction.shrinker([*compaction.leaving(), *latest], layout.summary, free)

    def ledger(digest: Digest) -> tuple[User, ...]:
        lines = digest.render_ledger()
        return (User("\n".join([_HEADING, *lines]), note="ledger"),) if lines else ()

    def cost(digest: Digest) -> int:
        note = compaction.cost("\n".join(digest.render_history()))
        return note + count_tokens(ledger(digest), memory.token_counter)

    digest = shrinker.shrink(free, cost)
    if cost(digest) > free:
        digest = Digest()
    shown = compaction.showing("\n".join(digest.render_history()))
    window = repair([*Window(log, shown, compaction.frame.instructions).messages, *ledger(digest)])
    return Conversation(log, view=View(layout, SUPERSEDED)), window
