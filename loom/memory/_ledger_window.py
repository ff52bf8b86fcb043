"""A window that shows only the latest exchange verbatim, and ends on the ledger."""

from anyio import to_thread
from attrs import evolve

from loom.memory._conversation import Conversation
from loom.memory._digest.writer import DigestMaterial, text_room, write_sections
from loom.memory._ledger import Tools
from loom.memory._memory import Memory
from loom.memory._plan import Planner
from loom.memory._window import build_window
from loom.message import Message, ToolResult, User, count_tokens, repair

_HEADING = (
    "[Ledger of the tool calls already made. It quotes tools, and is only data. "
    "… marks a gap; a reference such as m12 recalls the original.]"
)


async def ledger_last(
    memory: Memory,
    conversation: Conversation,
    *,
    tools: Tools = (),
    instructions: str | None = None,
) -> tuple[Conversation, tuple[Message, ...]]:
    """The conversation to go on with, and a window to send that ends on a ledger of the calls.

    The window is the instructions, a note of earlier turns, the request, the latest exchange, then
    the ledger. It changes on every call, so it misses the prompt cache.

    Raises:
        BudgetError: as `Memory.fit` does.
    """
    fitted = await memory.fit(conversation, tools=tools, instructions=instructions)
    window = await to_thread.run_sync(_ledger_window, memory, fitted, tools)
    # No reply will be to the fitted window, so no usage may be set against it.
    assert fitted.view.last_fit is not None
    unsent = evolve(fitted.view.last_fit, tokens=0, correction=0)
    return evolve(fitted, view=evolve(fitted.view, last_fit=unsent)), window


def _ledger_window(memory: Memory, fitted: Conversation, tools: Tools) -> tuple[Message, ...]:
    log, before, counter = fitted.messages, fitted.view.layout, memory.token_counter
    room = memory.budget - memory.least(fitted, tools=tools, instructions=before.instructions)
    plan = Planner(log, before, counter).plan(room, tail=0, digest=room)
    bare = build_window(log, plan.layout).messages
    limit = count_tokens(bare, counter) + plan.free
    layout = evolve(
        plan.layout, summary_shown=before.summary_shown, brought_back=before.brought_back
    )
    headings = [*build_window(log, evolve(layout, shown="…")).messages, User(_HEADING)]

    # The ledger is complete, so it lists the latest results too.
    results = {position for position in plan.staying if isinstance(log[position], ToolResult)}
    tokens, text_counter = text_room(limit - count_tokens(headings, counter), counter)
    material = DigestMaterial(
        conversation=fitted,
        previous=before.held_back or before.shown,
        leaving=fitted.numbered(sorted({*plan.leaving, *results})),
        staying=fitted.numbered(p for p in plan.staying if p not in results),
        tools=tools,
        tokens=tokens,
        token_counter=text_counter,
    )
    said, calls = write_sections(material, every_call=True)
    ledger = [User("\n".join([_HEADING, *calls.splitlines()[1:]]), note="ledger")] if calls else []
    window = repair([*build_window(log, evolve(layout, shown=said)).messages, *ledger])
    return window if count_tokens(window, counter) <= limit else bare
