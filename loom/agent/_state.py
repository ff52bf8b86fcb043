"""The agent's state, and the updates with which a caller starts a run or answers a pause."""

from collections.abc import Iterable, Mapping

from attrs import evolve, field, frozen
from typing_extensions import TypeVar

from loom.agent._calls import not_run, waiting_calls
from loom.codec import Log
from loom.errors import ConfigError
from loom.graph import Pause, Update
from loom.memory import Conversation
from loom.message import Block, Message, User
from loom.message.history import unknown_outcome


@frozen
class Progress:
    """How far an unfinished agent node has got, so that it can resume. Checkpoints store this.

    Calls get their results in order, so only the first waiting call needs a status.

    Attributes:
        start: The length of the log when the node began.
        started: The first waiting call may change things and has begun, so it must not run again.
        question: The id of the request to approve the first waiting call, once that was made.
        approved: The reviewer's answer to that request, or None while there is none.
        reason: Why the reviewer denied it.
        apart: In a parallel branch, the node's messages, which join the log when the node ends.
            Otherwise None, and they go straight into the log.
    """

    start: int
    started: bool = False
    question: str | None = None
    approved: bool | None = None
    reason: str | None = None
    apart: Log[Message] | None = None

    def without_call_status(self) -> "Progress":
        """This progress, with what it said of the first waiting call cleared."""
        return Progress(self.start, apart=self.apart)


@frozen
class AgentState:
    """The state that agent nodes work on. Subclass it to add fields of your own.

    Attributes:
        conversation: The log that all agent nodes of the graph share.
        outputs: The last answer of each agent node, by the node's name.
        progress: Loom's record of each unfinished agent node, by the node's path.
    """

    conversation: Conversation = field(factory=Conversation)
    outputs: Mapping[str, str] = field(factory=dict)
    progress: Mapping[str, Progress] = field(factory=dict, repr=False)


StateT = TypeVar("StateT", bound=AgentState, default=AgentState)


def ask(request: str | Iterable[Block] | User) -> Update[StateT]:
    """Make the update that adds the user's message, to pass to `execute` or `stream`.

    Calls that an earlier run left waiting get an error result, and never run.
    """
    message = request if isinstance(request, User) else User(request)

    def apply(state: StateT) -> StateT:
        conversation = state.conversation
        for progress in state.progress.values():
            conversation = conversation.append(*progress.apart or ())
            for index, call in enumerate(waiting_calls(conversation.messages)):
                started = progress.started and index == 0
                result = unknown_outcome(call) if started else not_run(call, "the user moved on.")
                conversation = conversation.append(result)
        return evolve(state, conversation=conversation.append(message), progress={})

    return Update(apply)


def approve(pause: Pause) -> Update[StateT]:
    """Make the update that lets the call that `pause` asks about run once, to pass to `resume`.

    Raises:
        ConfigError: `pause` is not an agent's request for approval.
    """
    return _answer(pause, approved=True)


def deny(pause: Pause, reason: str = "") -> Update[StateT]:
    """Make the update that refuses the call that `pause` asks about. The model is told `reason`.

    Raises:
        ConfigError: `pause` is not an agent's request for approval.
    """
    return _answer(pause, approved=False, reason=reason or None)


def _answer(pause: Pause, *, approved: bool, reason: str | None = None) -> Update[StateT]:
    match getattr(pause, "value", None):
        case {"approval": str(question)}:
            pass
        case _:
            raise ConfigError("Pass a request for approval, such as snapshot.interrupts[0].")

    def apply(state: StateT) -> StateT:
        # An answer to an earlier question matches no node, so the open question is asked again.
        answered = {
            node: evolve(progress, approved=approved, reason=reason)
            for node, progress in state.progress.items()
            if progress.question == question
        }
        return evolve(state, progress={**state.progress, **answered})

    return Update(apply)
