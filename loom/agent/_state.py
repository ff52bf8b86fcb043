"""The agent's state. The field names here are a stored format."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, overload

from attrs import evolve, field, frozen
from typing_extensions import TypeVar

from loom.agent._answer import arguments_for
from loom.agent._calls import count_late, waiting_calls
from loom.agent._outputs import answers_in, redacted_answers, request_number
from loom.codec import Json, JsonObject, Log
from loom.errors import ConfigError
from loom.memory import Conversation
from loom.message import Assistant, Message, StopReason, Usage
from loom.message.history import find_request, is_request

T = TypeVar("T")

INNER_NODE = ""
"""The key of the one `Progress` in an inner state."""


@frozen
class Progress:
    """How far an unfinished agent node has got, so that it can resume. Checkpoints store this.

    Calls get their results in order, so only the first waiting call needs a status.

    Attributes:
        start: The length of the log when the node began.
        started: The first waiting call may change things and has begun, so it must not run again.
        question: The id of the request to approve the first waiting call, once that was made.
        approved: The reviewer's answer to that request, or None while there is none.
        reason: Why the reviewer denied it, or why the arguments that they gave were invalid.
        apart: In a parallel branch, the node's messages, which join the log when the node ends.
            Otherwise None, and they go straight into the log.
        args: The arguments that the reviewer put in place of the model's.
        inner: If the first waiting call is to a `CompositeTool`, that tool's own log and progress.
        seed: That tool's `InnerCalls.seed`. It is outside the log, where `redact` would change it.
        late_requests: How many requests were added while the node was paused. It goes on after
            those, whereas any other request means that the user has moved on.
    """

    start: int
    started: bool = False
    question: str | None = None
    approved: bool | None = None
    reason: str | None = None
    apart: Log[Message] | None = None
    args: JsonObject | None = None
    inner: "AgentState | None" = None
    seed: JsonObject | None = None
    late_requests: int = 0

    @property
    def innermost(self) -> "Progress":
        """The progress that holds the question, which may be that of a sub-agent or a program."""
        inner = self.inner and self.inner.progress.get(INNER_NODE)
        return inner.innermost if inner else self

    def late_in(self, log: Sequence[Message]) -> int:
        """How many messages of `log` follow the call that this has a status for."""
        return count_late(log) if self.question or self.started else 0

    def requests_in(self, log: Sequence[Message]) -> int:
        """How many requests `log` has gained since the node began."""
        return sum(map(is_request, log[self.start :]))

    def after_update(self, before: Sequence[Message], after: Sequence[Message]) -> "Progress":
        """This progress, once an update has changed the thread's log."""
        if self.apart is not None or not self.innermost.question:
            return self
        progress = evolve(self, late_requests=self.requests_in(after))
        old, new = (len(waiting_calls(log, count_late(log))) for log in (before, after))
        # If the update gave the call its result, an approval must not pass to the next call.
        return progress if new == old else progress.without_call_status()

    def without_call_status(self) -> "Progress":
        """This progress, with what it said of the first waiting call cleared."""
        return Progress(self.start, apart=self.apart, late_requests=self.late_requests)


@frozen
class AgentState:
    """The state that agent nodes work on. Subclass it to add fields of your own.

    Attributes:
        conversation: The log that all agent nodes of the graph share.
        outputs: The last answer of each agent node, by the node's name. A typed one is JSON text.
        progress: Loom's record of each unfinished agent node, by the node's path.
        usage: The total of the thread's model calls, those of summaries and sub-agents included.
        output_requests: For each of `outputs`, the number of the message that it answers.
    """

    conversation: Conversation = field(factory=Conversation)
    outputs: Mapping[str, str] = field(factory=dict)
    progress: Mapping[str, Progress] = field(factory=dict, repr=False)
    usage: Usage = field(default=Usage(), kw_only=True)
    output_requests: Mapping[str, int] = field(factory=dict, kw_only=True, repr=False)

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the newest reply ended. `MAX_TOKENS` means that the answer was cut off."""
        log = self.conversation.messages
        return next((m.stop_reason for m in reversed(log) if isinstance(m, Assistant)), None)

    @overload
    def output(self, output_type: type[T], name: str | None = None) -> T: ...

    @overload  # A union or a Literal, which `type[T]` does not match.
    def output(self, output_type: object, name: str | None = None) -> Any: ...

    def output(self, output_type: object, name: str | None = None) -> Any:
        """Return the answer to the latest request, of an agent that was given this `output_type`.

        Args:
            name: The node's name. It is needed only if several nodes have given such an answer.

        Raises:
            ConfigError: There is not exactly one such answer, or the run has not reached it.
        """
        log, arguments = self.conversation.messages, arguments_for(output_type)
        request = find_request(log)
        replied = request is None or any(isinstance(m, Assistant) for m in log[request:])
        # `outputs` keeps the answer to the last request until a node has answered the next.
        unfinished = {part for path in self.progress for part in path.split("/")}
        found: dict[str, object] = {}
        for node, text in self.outputs.items():
            is_wanted = replied and name in (None, node) and node not in unfinished
            if is_wanted and self._answers_latest_request(node):
                with suppress(ValueError):
                    found[text] = arguments.parse(text)
        kind = getattr(output_type, "__name__", output_type)
        if not found:
            raise ConfigError(
                f"There is no answer of type {kind} to the latest request. Check that the run is "
                "done, and that the agent has that output_type."
            )
        if len(found) > 1:
            raise ConfigError(
                f"Several nodes have an answer of type {kind}. Name one: {', '.join(self.outputs)}."
            )
        return found.popitem()[1]

    def _answers_latest_request(self, node: str) -> bool:
        if node in self.output_requests:
            return self.output_requests[node] == request_number(self.conversation)
        # The application wrote this answer, or it was stored without its request's number.
        log, text = self.conversation.messages, self.outputs[node]
        return text in answers_in(log[find_request(log) :]) or text not in answers_in(log)

    def updated_from(self, before: Self) -> Self:
        """Bring the answers and the progress in line with an updated log. A graph calls this."""
        if self.conversation is before.conversation:
            return self
        logs = before.conversation.messages, self.conversation.messages
        redacted = redacted_answers(*logs)
        outputs = {node: redacted.get(text, text) for node, text in self.outputs.items()}
        progress = {node: at.after_update(*logs) for node, at in self.progress.items()}
        return evolve(self, outputs=outputs, progress=progress)

    def pause_value(self, value: Json) -> Json:
        """Bring a request for approval up to date with its call. A graph calls this."""
        if not isinstance(value, Mapping) or not isinstance(value.get("approval"), str):
            return value
        log = self.conversation.messages
        for progress in self.progress.values():
            if progress.inner and (inner := progress.inner.pause_value(value)) is not value:
                return inner
            if progress.question == value["approval"]:
                own_log = progress.apart or log
                waiting = waiting_calls(own_log, count_late(own_log))
                current: JsonObject = {
                    "args": waiting[0].args if waiting else {},
                    "problem": progress.reason,
                }
                return {key: current.get(key, old) for key, old in value.items()}
        return value


StateT = TypeVar("StateT", bound=AgentState, default=AgentState)
