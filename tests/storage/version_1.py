"""What version-1.db holds. It was written by `write`, and must never be written again."""

from datetime import UTC, datetime
from decimal import Decimal

from attrs import Factory, evolve, frozen

from loom.codec import Log
from loom.graph import END, START, Builder, Interrupt, Update
from loom.message import Assistant, Message, StopReason, Thinking, ToolCall, ToolResult, Usage, User

MESSAGES = (
    User("Refund 4471 \ud800", pinned=True, metadata={"ids": (1, 2)}),
    Assistant(
        [Thinking("Look it up.", "seal", prefix="p"), ToolCall("c1", "find", {"id": 4471})],
        stop_reason=StopReason.TOOL_CALLS,
        usage=Usage(9, 2),
    ),
    ToolResult("Found.", call_id="c1"),
)


@frozen
class Case:
    messages: Log[Message] = Factory(Log)
    recent: tuple[str, ...] = ("a", "b")
    amounts: dict[int, Decimal] = Factory(lambda: {1: Decimal(1)})
    opened: datetime = datetime(2025, 1, 2, tzinfo=UTC)
    approved: bool = False


@frozen
class Review:
    messages: Log[Message]
    approved: bool


async def note(case):
    return Update(lambda c: evolve(c, recent=(*c.recent[1:], "c"), amounts={2: Decimal("4.50")}))


async def ask(review):
    if review.approved:
        return None
    return Interrupt({"amount": 4.5}, Update(lambda r: Review(r.messages + MESSAGES[2:], False)))


def build(db):
    review = Builder(Review).add_node("ask", ask).add_sequence(START, "ask", END).build()
    builder = Builder(Case).with_checkpointer(db.checkpointer).add_node("note", note)
    builder.add_subgraph(
        "review",
        review,
        enter=lambda case: Review(case.messages, case.approved),
        leave=lambda case, done: evolve(case, messages=done.messages),
    )
    return builder.add_sequence(START, "note", END).add_sequence(START, "review", END).build()


async def write(db):
    await build(db).execute(Case(Log(MESSAGES[:2])), thread="case")
    await db.store.put(("customers", "c7"), "router", {"band": "dual"})
