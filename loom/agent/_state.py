"""The agent's state, and the updates that start and answer a run."""

from collections.abc import Iterable, Mapping

from attrs import evolve, field, frozen
from typing_extensions import TypeVar

from loom.codec import Log
from loom.errors import ConfigError
from loom.graph import Pause, Update
from loom.memory import Conversation
from loom.message import Block, Message, ToolCall, ToolResult, User
from loom.message.history import exchange_start, mend, unknown_outcome


@frozen
class Progress:
    """Where an unfinished agent node stands. It speaks of the first call that has no result.

    Attributes:
        start: How long the log was when the node began.
        started: The call may change things, and has been started.
        question: The id of the request to approve the call.
        approved: The answer to that, and `reason` for a denial.
        apart: In a parallel branch, the node's messages, which join the log when it ends.
    """

    start: int
    started: bool = False
    question: str | None = None
    approved: bool | None = None
    reason: str | None = None
    apart: Log[Message] | None = None


@frozen
class AgentState:
    """`outputs` has each agent node's last answer. Subclass this to add fields of your own."""

    conversation: Conversation = field(factory=Conversation)
    outputs: Mapping[str, str] = field(factory=dict)
    progress: Mapping[str, Progress] = field(factory=dict, repr=False)


A = TypeVar("A", bound=AgentState, default=AgentState)


def live_calls(conversation: Conversation) -> list[ToolCall]:
    """The calls at the end of the log that have no result yet."""
    log = conversation.messages
    return mend(log[exchange_start(log, len(log) - 1) :], live=True)[2] if log else []


def refusal(call: ToolCall, why: str) -> ToolResult:
    return ToolResult(f"{call.name} did not run: {why}", call_id=call.id, is_error=True)


def ask(request: str | Iterable[Block] | User) -> Update[A]:
    """Add the user's message. Calls that an earlier run left open are closed, and never run."""
    message = request if isinstance(request, User) else User(request)

    def apply(state: A) -> A:
        conversation = state.conversation
        for progress in state.progress.values():
            conversation = conversation.append(*progress.apart or ())
            for index, call in enumerate(live_calls(conversation)):
                started = progress.started and index == 0
                closed = unknown_outcome(call) if started else refusal(call, "the user moved on.")
                conversation = conversation.append(closed)
        return evolve(state, conversation=conversation.append(message), progress={})

    return Update(apply)


def approve(pause: Pause) -> Update[A]:
    """Let the call that `pause` asks about run, once."""
    return _answer(pause, True, None)


def deny(pause: Pause, reason: str = "") -> Update[A]:
    """Refuse the call that `pause` asks about. The model is told `reason`."""
    return _answer(pause, False, reason or None)


def _answer(pause: Pause, approved: bool, reason: str | None) -> Update[A]:
    match getattr(pause, "value", None):
        case {"approval": str(question)}:
            pass
        case _:
            raise ConfigError("Pass a request for approval, such as snapshot.interrupts[0].")

    def apply(state: A) -> A:
        # An answer to an earlier question matches nothing, so the open one is asked again.
        answered = {
            node: evolve(progress, approved=approved, reason=reason)
            for node, progress in state.progress.items()
            if progress.question == question
        }
        return evolve(state, progress={**state.progress, **answered})

    return Update(apply)
