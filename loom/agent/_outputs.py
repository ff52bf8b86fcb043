"""The answers in `outputs` are copies of what replies said. This finds a copy's original."""

from collections.abc import Iterable, Iterator, Sequence

from loom.agent._answer import FINAL_ANSWER
from loom.memory import Conversation
from loom.message import Assistant, Message
from loom.message.clip import compact_json
from loom.message.history import find_request

_REDACTED = "[redacted]"


def answers_in(messages: Iterable[Message]) -> Iterator[str]:
    """Each text that may have been copied from these messages as an answer."""
    for reply in _replies(messages):
        yield reply.text
        for call in reply.tool_calls:
            if call.name == FINAL_ANSWER:
                yield call.args_json
                yield compact_json(call.args.get("value"))


def request_number(conversation: Conversation) -> int:
    """The number of the latest request, which `forget` does not change, or -1 if there is none."""
    position = find_request(conversation.messages)
    return -1 if position is None else conversation.numbered([position])[0][0]


def redacted_answers(before: Sequence[Message], after: Sequence[Message]) -> dict[str, str]:
    """What each answer in the log `before` has become, for those that `after` has redacted."""
    # They are paired from the end, since the oldest messages may have been forgotten too.
    pairs = zip(_replies(reversed(before)), _replies(reversed(after)), strict=False)
    return {
        old_text: new_text
        for old, new in pairs
        if old is not new
        for old_text, new_text in zip(answers_in([old]), answers_in([new]), strict=False)
        if new_text != old_text and _REDACTED in new_text
    }


def _replies(messages: Iterable[Message]) -> Iterator[Assistant]:
    return (message for message in messages if isinstance(message, Assistant))
