"""Recognising the reply with which a model ends its turn, as text or as a typed answer."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from loom.agent._errors import NoAnswerError
from loom.message import Assistant, Message, StopReason, ToolCall, ToolResult, User
from loom.message.history import exchange_start
from loom.tool import Tool, ToolContext, TypedArguments

FINAL_ANSWER = "final_answer"
MAX_CORRECTIONS = 3

AFTER_EMPTY_REPLY = User("[Your reply was empty. Answer, or call a tool.]", note="context")
AFTER_TEXT = User(f"[Give your answer by calling the tool {FINAL_ANSWER}.]", note="context")
AFTER_SURPRISE = User(
    f"[A call failed or was changed, so call {FINAL_ANSWER} again in the light of its result.]",
    note="context",
)


@lru_cache(maxsize=256)
def arguments_for(output_type: Any) -> TypedArguments[Any]:
    """Describes and reads an answer of this type."""
    return TypedArguments(output_type)


def final_answer_tool(arguments: TypedArguments[Any]) -> Tool:
    """The tool that a model calls to give a typed answer."""

    async def check(call: ToolCall, context: ToolContext) -> str:
        arguments.json_of(call)
        return "Received."

    description = "Give your final answer. This ends your turn, so call it last."
    return Tool(FINAL_ANSWER, description, arguments.schema, read_only=True, handler=check)


def ends_turn(message: Message) -> bool:
    """Whether `message` is a reply after which the model expects to hear from the user."""
    return (
        isinstance(message, Assistant)
        and not message.tool_calls
        and message.stop_reason is not StopReason.PAUSE
    )


def latest_calls(log: Sequence[Message]) -> list[tuple[ToolCall, ToolResult]]:
    """The calls of the exchange that ends the log, with their results."""
    reply, *rest = log[exchange_start(log, len(log) - 1) :] if log else [None]
    calls = reply.tool_calls if isinstance(reply, Assistant) else ()
    return list(zip(calls, (m for m in rest if isinstance(m, ToolResult)), strict=False))


def no_answer(reply: Assistant, problem: str) -> NoAnswerError:
    """The error for a model that has had its chances, or that another chance would not help."""
    if reply.stop_reason is StopReason.REFUSAL:
        return NoAnswerError("The model refused to answer.", code="refusal")
    if reply.stop_reason is StopReason.MAX_TOKENS:
        message = "The model reached its output limit before it had answered. Raise max_tokens."
        return NoAnswerError(message, code="max_tokens")
    return NoAnswerError(f"The model gave no answer in {MAX_CORRECTIONS + 1} tries: {problem}.")
