"""The updates with which a caller starts a run, answers a pause or removes a secret."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from attrs import evolve

from loom.agent._calls import inserted, not_run, waiting_calls
from loom.agent._outputs import redacted_answers
from loom.agent._state import INNER_NODE, AgentState, Progress, StateT
from loom.codec import JsonObject, Log
from loom.errors import ConfigError
from loom.graph import Pause, Update
from loom.memory import Conversation, InnerCall
from loom.message import Assistant, Block, ToolCall, ToolResult, User
from loom.message.clip import brief, full_text
from loom.message.history import take_call, unknown_outcome

_MAX_CALLS_LISTED = 50
_MOVED_ON = "the user moved on."

READS = "reads"
"""In the metadata of an inner reply, the names of its calls that change nothing."""


def ask(request: str | Iterable[Block] | User) -> Update[StateT]:
    """Make the update that adds the user's message, to pass to `execute` or `stream`.

    Calls that an earlier run left waiting get an error result, and never run.
    """
    message = request if isinstance(request, User) else User(request)
    return Update(lambda s: evolve(s, conversation=_closed(s).append(message), progress={}))


def _closed(state: AgentState, reason: str = _MOVED_ON) -> Conversation:
    """The conversation, with a result for each call that an unfinished node left waiting."""
    conversation = state.conversation
    for progress in state.progress.values():
        conversation = conversation.append(*progress.apart or ())
        late = progress.late_in(conversation.messages)
        for index, call in enumerate(waiting_calls(conversation.messages, late)):
            if index or not progress.started:
                result = not_run(call, reason)
            elif progress.inner and INNER_NODE in progress.inner.progress:
                result = cut_short(call, reason, progress.inner)
            else:
                result = unknown_outcome(call)
            conversation = inserted(conversation, [result], late)
    return conversation


def cut_short(call: ToolCall, reason: str, inner: AgentState | None) -> ToolResult:
    """The result of a `CompositeTool` that did not finish. It says what may have changed."""
    calls = inner_calls_of(inner)
    text = "\n".join([f"{call.name} did not finish: {reason}", *change_lines(calls)])
    metadata = InnerCall.as_metadata(calls) if calls else None
    return ToolResult(text, call.id, is_error=True, metadata=metadata)


def inner_calls_of(inner: AgentState | None) -> list[InnerCall]:
    """The calls in a `CompositeTool`'s saved state, each with its outcome."""
    calls: list[InnerCall] = []
    waiting: list[ToolCall] = []
    reads: object = None
    for message in _closed(inner, "its caller had stopped.").messages if inner else ():
        if isinstance(message, Assistant):
            waiting, reads = list(message.tool_calls), (message.metadata or {}).get(READS)
        elif isinstance(message, ToolResult) and (call := take_call(waiting, message)):
            changes = not (isinstance(reads, list | tuple) and call.name in reads)
            text = full_text(message)
            calls.append(InnerCall(call.name, call.args, text, message.is_error, changes))
    return calls


def change_lines(calls: Sequence[InnerCall]) -> list[str]:
    """What to tell the model of those of `calls` that may have changed things."""
    changes = [call for call in calls if call.changes_things]
    if not changes:
        return ["It changed nothing."]
    lines = ["These calls may have changed things, and nothing was undone:"]
    if (earlier := len(changes) - _MAX_CALLS_LISTED) > 0:
        lines.append(f"({earlier} earlier ones are not listed. Use recall to find them.)")
    for change in changes[-_MAX_CALLS_LISTED:]:
        outcome = "ERROR " * change.is_error + brief(change.result, 300)
        lines.append(f"- {change.name} {brief(change.call.args_json, 300)} = {outcome}")
    return lines


def approve(pause: Pause, *, args: JsonObject | None = None) -> Update[StateT]:
    """Make the update that lets the call that `pause` asks about run once, to pass to `resume`.

    Args:
        args: All of the arguments to run it with, in place of the model's. If they are invalid,
            nothing runs, and the pause comes back with the `problem` in its value.

    Raises:
        ConfigError: `pause` is not an agent's request for approval, or `args` is no JSON object.
    """
    try:
        edited = None if args is None else json.loads(json.dumps({**args}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"args is a mapping of JSON values, as a model writes: {error}") from None
    return _answer(pause, lambda p: evolve(p, approved=True, reason=None, args=edited))


def deny(pause: Pause, reason: str = "") -> Update[StateT]:
    """Make the update that refuses the call that `pause` asks about. The model is told `reason`.

    Raises:
        ConfigError: `pause` is not an agent's request for approval.
    """
    return _answer(pause, lambda p: evolve(p, approved=False, reason=reason or None, args=None))


def _answer(pause: Pause, record: Callable[[Progress], Progress]) -> Update[StateT]:
    match getattr(pause, "value", None):
        case {"approval": str(question)}:
            pass
        case _:
            raise ConfigError("Pass a request for approval, such as snapshot.interrupts[0].")

    def answered(progress: Progress) -> Progress:
        if progress.inner:
            return evolve(progress, inner=_with_each_progress(progress.inner, answered))
        # An answer to an earlier question matches nothing, so the open question is asked again.
        return record(progress) if progress.question == question else progress

    return Update(lambda state: _with_each_progress(state, answered))


def redact(secret: str | re.Pattern[str]) -> Update[StateT]:
    """Make the update that does `Conversation.redact` on all that agents keep, for `Graph.update`.

    That is the conversation, the answers, requests for approval, and the unfinished work of nodes
    and sub-agents. Fields that a subclass adds are left as they are.

    Raises:
        ConfigError: `secret` is blank.
    """
    Conversation().redact(secret)

    def text(value: str) -> str:
        return Conversation([User(value)]).redact(secret).messages[0].text

    def data(value: JsonObject) -> JsonObject | None:
        return Conversation([User("", metadata=value)]).redact(secret).messages[0].metadata

    def redacted_progress(progress: Progress) -> Progress:
        apart = progress.apart and Log(Conversation(progress.apart).redact(secret).messages)
        return evolve(
            progress,
            apart=apart,
            reason=progress.reason and text(progress.reason),
            args=progress.args and data(progress.args),
            inner=progress.inner and redacted(progress.inner),
        )

    def redacted(state: Any) -> Any:  # Inner states are of another class than the graph's.
        conversation = state.conversation.redact(secret)
        # Taken from its call, a typed answer stays JSON even where the secret was a number.
        answers = redacted_answers(state.conversation.messages, conversation.messages)
        return evolve(
            _with_each_progress(state, redacted_progress),
            conversation=conversation,
            outputs={node: answers.get(old) or text(old) for node, old in state.outputs.items()},
        )

    return Update(redacted)


def _with_each_progress(state: StateT, change: Callable[[Progress], Progress]) -> StateT:
    return evolve(state, progress={node: change(at) for node, at in state.progress.items()})
