"""Mending a transcript in its own format."""

from collections.abc import Sequence
from itertools import takewhile

from attrs import evolve

from loom.cli._formats import Format, parts_of
from loom.cli._rules import findings
from loom.cli._rules.openai import continues_on_server
from loom.cli._transcripts import Transcript
from loom.message import (
    Message,
    Native,
    System,
    Text,
    User,
    repair,
    to_anthropic,
    to_gemini,
    to_openai,
    to_openai_responses,
)
from loom.wire import Wire, as_user_text

# These hints make a writer keep the file's own turns and ids, which may be the fault to repair.
_LAYOUT_HINTS = ("turn", "cuts", "id", "name", "dangling")
_MAX_ROUNDS = 8


def fix_transcript(transcript: Transcript) -> None:
    """Repair in place: edit single messages where that is enough, or else rewrite the history."""
    _mend_messages(transcript)
    if transcript.items and any(finding.certain for finding in findings(transcript)):
        _rewrite(transcript)
        _mend_messages(transcript)


def _mend_messages(transcript: Transcript) -> None:
    # One repair can expose another fault: removing an empty block may leave an empty message.
    for _ in range(_MAX_ROUNDS):
        mends = [found.mend for found in findings(transcript) if found.certain and found.mend]
        if not mends:
            return
        for mend in mends:
            mend()
        transcript.items[:] = filter(None, transcript.items)
        for item in transcript.items:
            _drop_emptied(item)


def _drop_emptied(holder: Wire) -> None:
    """Remove the parts that a repair has cleared, at any depth."""
    for key in ("content", "parts"):
        if isinstance(holder.get(key), list):
            holder[key][:] = [part for part in holder[key] if part != {}]
            for part in parts_of(holder, key):
                _drop_emptied(part)


def _rewrite(transcript: Transcript) -> None:
    """Read the items as Loom's messages, `repair` those, and write them back in their format."""
    items, body = transcript.items, transcript.body
    answers: list[Wire] = []  # Results of the calls that the server holds.
    if continues_on_server(body):
        answers += takewhile(lambda item: str(item.get("type")).endswith("_output"), items)
    rest = evolve(transcript, items=items[len(answers) :])
    messages = rest.messages(instructions=transcript.format is Format.ANTHROPIC)
    # Providers reject unanswered calls at the end too. `repair` closes them if a message follows.
    history = repair([*map(_without_layout, messages), User("")])[:-1]
    match transcript.format:
        case Format.OPENAI:
            items[:] = to_openai(history)
        case Format.RESPONSES:
            items[:] = answers + to_openai_responses(history)
        case Format.GEMINI:
            items[:] = to_gemini(history)["contents"]
        case Format.ANTHROPIC:
            request = to_anthropic(history if body else _without_system(history))
            items[:] = request.pop("messages")
            body.update(request)


def _without_layout(message: Message) -> Message:
    if message.native is None:
        return message
    fields = {k: v for k, v in message.native.fields.items() if k not in _LAYOUT_HINTS}
    if not all(isinstance(block, Text) for block in message.content):
        fields.pop("content", None)
    return evolve(message, native=Native(message.native.format, fields))


def _without_system(history: Sequence[Message]) -> list[Message]:
    """Turn system messages into user text, for an Anthropic file with no `system` field."""
    return [User(as_user_text(m)) if isinstance(m, System) else m for m in history]
