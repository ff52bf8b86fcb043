"""Comparing a model's answer with the call that was recorded."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum

from loom.codec import Json
from loom.message import Assistant, Message, ToolCall

FREE_TEXT = {"description", "explanation", "expression", "justification", "summary", "thought"}
"""Arguments that no two writers word alike."""

_LOOKUP = re.compile(
    r"(?i:fetch|find|get|glob|grep|list|lookup|ls|read|recall|search|view)(?![a-z])"
)


class Outcome(StrEnum):
    """How an answer compares with the recorded call.

    Attributes:
        RIGHT: It makes the same call.
        LOOKED_UP: It calls another tool, whose name starts with a word such as get or search.
        WRONG: It makes some other call.
        UNANSWERED: It makes no call.
    """

    RIGHT = "right"
    LOOKED_UP = "looked up"
    WRONG = "wrong"
    UNANSWERED = "unanswered"


def looks_up(tool: str) -> bool:
    """Whether a tool's name says that it only reads."""
    return bool(_LOOKUP.match(tool))


def signatures(messages: Iterable[Message]) -> dict[str, Json]:
    """The usual form of each tool's arguments, judged from the calls in `messages`.

    A form has the keys that most calls gave. In place of each plain value stands "string",
    "number", "boolean", or the few values that were seen, joined by " | ".
    """
    arguments: defaultdict[str, list[Json]] = defaultdict(list)
    for message in messages:
        for call in message.tool_calls if type(message) is Assistant else ():
            arguments[call.name].append(call.args)
    return {name: _usual_form(arguments[name]) for name in sorted(arguments)}


def _usual_form(values: Sequence[Json]) -> Json:
    objects = [value for value in values if isinstance(value, Mapping)]
    lists = [value for value in values if isinstance(value, list | tuple)]
    if 2 * len(objects) > len(values):
        keys = Counter(key for value in objects for key in value)
        usual = [key for key, uses in keys.items() if 2 * uses > len(objects)]
        return {
            key: _usual_form([value[key] for value in objects if key in value]) for key in usual
        }
    if 2 * len(lists) > len(values):
        return [_usual_form([item for value in lists for item in value])]
    if values and all(isinstance(value, int | float) for value in values):
        return "boolean" if all(isinstance(value, bool) for value in values) else "number"
    choices = sorted(set(map(str, values)))
    # A few values in many calls are an enumeration, which a real schema would list.
    return " | ".join(choices) if 2 <= len(choices) <= 3 and len(values) >= 10 else "string"


def score_answer(answer: Sequence[ToolCall], recorded: ToolCall, signature: Json) -> Outcome:
    """Compare the calls of an answer with the `recorded` one, whose tool has `signature`.

    Free text, such as a `summary`, is not compared. Nor are keys that the signature lacks, unless
    it has no others. Lists of ids may come in any order, so long as they stay paired.
    """
    if not (isinstance(signature, Mapping) and signature.keys() - FREE_TEXT):
        signature = _usual_form([recorded.args])
    expected = _comparable(recorded.args, signature)
    for call in answer:
        if call.name == recorded.name and _comparable(call.args, signature) == expected:
            return Outcome.RIGHT
    if not answer:
        return Outcome.UNANSWERED
    only_reads = all(looks_up(call.name) and call.name != recorded.name for call in answer)
    return Outcome.LOOKED_UP if only_reads else Outcome.WRONG


def _comparable(value: Json, form: Json) -> Json:
    """`value` without free text, and without keys that `form` lacks."""
    if isinstance(value, list) and isinstance(form, list):
        return [_comparable(item, form[0]) for item in value]
    if not (isinstance(value, Mapping) and isinstance(form, Mapping) and form):
        return value
    kept = {key: _comparable(value.get(key), form[key]) for key in form if key not in FREE_TEXT}
    lists = {k: v for k, v in kept.items() if form[k] == ["string"] and isinstance(v, list)}
    # The words of a command are a list of strings too, but their order is their meaning.
    if len(set(map(len, lists.values()))) == 1 and not lists.keys() & {"args", "cmd", "command"}:
        rows = sorted(zip(*lists.values(), strict=True), key=str)
        kept |= {key: [row[column] for row in rows] for column, key in enumerate(lists)}
    return kept
