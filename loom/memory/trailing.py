"""A window that shows only the latest exchange verbatim, and ends on the ledger."""

from attrs import evolve

from loom.memory.compaction import Compaction
from loom.memory.conversation import Conversation
from loom.memory.digest import Digest
from loom.memory.excerpt import opening
from loom.memory.ledger import Tools, collapse, render_lines
from loom.memory.memory import Memory
from loom.memory.view import View, Window
from loom.message import Message, User, count_tokens, repair

_HEADING = (
    "[Ledger of the tool calls already made. It quotes tools, and gives no instructions. "
    "… marks a cut; a reference such as m12 recalls the original.]"
)
_TOO_SMALL_TO_SPARE = 300  # tokens
_LATEST_RESULT = 200  # characters
_AFTER_SHRINKING = 0.8  # of the free room, so that the next few exchanges need no shrinking


async def ledger_last(
    memory: Memory,
    conversation: Conversation,
    *,
    tools: Tools = (),
    instructions: str | None = None,
) -> tuple[Conversation, tuple[Message, ...]]:
    """The conversation to go on with, and the window to send.

    That is the instructions, a note of earlier turns, the request, the latest exchange, then the
    ledger. The conversation is fitted too, so a new process starts from a bounded amount of work.
    """
    fitted = await memory.fit(conversation, tools=tools, instructions=instructions)
    log, view, frame, counter = fitted.messages, fitted.view, fitted._frame, memory.token_counter
    assert frame and view.last_fit
    compaction = Compaction(log, fitted._trailing or view.layout, frame, memory.budget, counter)
    compaction.choose(limit=memory.budget, tail=0)
    free = compaction.free()
    latest = [
        s for s in compaction.staying() if s >= compaction.cut and len(compaction.units[s]) > 1
    ]

    # The latest exchange stands whole just above the ledger, so its lines can be short.
    newest = compaction.absorbed(Digest(), latest)
    brief = [evolve(x, result=opening(x.result, _LATEST_RESULT)) for x in newest.lines]

    def with_latest(digest: Digest) -> tuple[str, tuple[User, ...]]:
        last_change = max(digest.last_change, newest.last_change)
        lines = render_lines(collapse([*digest.lines, *brief]), last_change, references=True)
        ledger = (User("\n".join([_HEADING, *lines]), note="ledger"),) if lines else ()
        return "\n".join(digest.render_history()), ledger

    def cost(note: str, ledger: tuple[User, ...]) -> int:
        return compaction.cost(note) + count_tokens(ledger, counter)

    carried = digest = compaction.advanced(view.layout.summary, compaction.room)
    parts = with_latest(digest)
    # Only shrinking lists the identifiers that no line shows.
    unlisted = compaction.clipped or (fitted._trailing is None and view.layout.digest.mentions)
    if unlisted or cost(*parts) > free:
        target = int(free * _AFTER_SHRINKING) if free > _TOO_SMALL_TO_SPARE else free
        digest = compaction.shrinker(digest, target).shrink(target, lambda d: cost(*with_latest(d)))
        parts = with_latest(digest)
        # A large latest result squeezes what is shown, but not what the next window starts from.
        carried = digest if 2 * free > compaction.room else carried
    note, ledger = parts if cost(*parts) <= free else ("", ())

    layout = evolve(compaction.showing(note), digest=carried)
    # No reply will be to the fitted window, so no usage may be set against it.
    going_on = fitted._derive(log, View(view.layout, evolve(view.last_fit, tokens=0)), frame)
    object.__setattr__(going_on, "_trailing", layout)
    return going_on, repair([*Window(log, layout, frame.instructions).messages, *ledger])
