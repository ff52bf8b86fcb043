"""What Gemini's generateContent rejects. It takes camelCase and snake_case keys alike."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from loom.cli._formats import parts_of
from loom.cli._rules.finding import Finding, quoted
from loom.wire import Wire
from loom.wire.gemini import NO_SIGNATURE

_CALL = ("functionCall", "function_call")
_RESPONSE = ("functionResponse", "function_response")
_SIGNATURE = ("thoughtSignature", "thought_signature")


def contents(items: Sequence[Wire], body: Wire) -> Iterator[Finding]:
    """The faults in a generateContent request."""
    waiting: list[tuple[int, Wire]] = []
    for index, item in enumerate(items):
        yield from _turn(index, item)
        calls = [(index, call) for call in _found(item, _CALL)]
        if calls and waiting and _is_model(item):
            waiting += calls  # Neighbouring turns of calls are accepted as one.
            continue
        if calls and (not index or _is_model(items[index - 1])):
            yield Finding(index, "a turn with calls must follow a user turn or function responses")
        yield from _pairs(waiting, [(index, response) for response in _found(item, _RESPONSE)])
        waiting = calls
    yield from _pairs(waiting, [])
    if len(items) == 1 and _is_model(items[0]):
        yield Finding(0, "a model turn cannot be the whole history")
    elif _is_model(items[-1]) and not _found(items[-1], _CALL):
        reason = "3.5 Flash-Lite, 3.6 Flash and later reject a history that ends with the model"
        yield Finding(len(items) - 1, reason, certain=False)
    yield from _signatures(items, str(body.get("model")))


def _is_model(item: Wire) -> bool:
    return item.get("role") in ("model", "assistant")


def _found(item: Wire, keys: Sequence[str]) -> list[Wire]:
    values = (part.get(key) for part in parts_of(item, "parts") for key in keys)
    return [value for value in values if isinstance(value, dict)]


def _turn(index: int, item: Wire) -> Iterator[Finding]:
    if item.get("role") not in ("user", "model", None, ""):
        reason = f"the role must be user or model, not {quoted(item['role'])}"
        yield Finding(
            index, reason, partial(item.update, role="model" if _is_model(item) else "user")
        )
    if not item.get("parts"):
        yield Finding(index, "the turn has no parts", item.clear)
    answered = False
    for part in parts_of(item, "parts"):
        if all(value is None or key in (*_SIGNATURE, "thought") for key, value in part.items()):
            yield Finding(index, "a part holds no data", part.clear)
        elif part == {"text": ""}:
            yield Finding(index, "an empty text part can fail", certain=False)
        elif answered and part.get("text"):
            yield Finding(index, "text after function responses can fail", certain=False)
        answered = answered or any(map(part.get, _RESPONSE))
    for response in _found(item, _RESPONSE):
        name, value = quoted(response.get("name")), response.get("response")
        if not isinstance(value, dict):
            mend = partial(response.update, response={"output": value})
            yield Finding(index, f"the `response` of {name} must be an object", mend)
        elif '"$ref":' in json.dumps(value):
            yield Finding(index, f"a `$ref` in the response of {name} can fail", certain=False)


def _pairs(calls: list[tuple[int, Wire]], responses: list[tuple[int, Wire]]) -> Iterator[Finding]:
    """Compare the calls of one turn with the responses in the next."""
    with_ids = all(call.get("id") for _, call in calls)

    def label(part: Wire) -> str:
        id = part.get("id") if with_ids else None
        return quoted(part.get("name")) + (f" with the id {quoted(id)}" if id else "")

    for parts, others, reason in (
        (calls, responses, "the call to {} has no response in the next turn"),
        (responses, calls, "the response of {} has no call in the turn before it"),
    ):
        partners = Counter(label(other) for _, other in others)
        for index, part in parts:
            partners[label(part)] -= 1
            if partners[label(part)] < 0:
                yield Finding(index, reason.format(label(part)))


def _signatures(items: Sequence[Wire], model: str) -> Iterator[Finding]:
    version = re.search(r"gemini-(\d{1,3})", model)
    if version and int(version[1]) < 3:
        return
    for index in reversed(range(len(items))):
        item = items[index]
        if not _is_model(item) and not _found(item, _RESPONSE):
            return  # Only the current turn is validated.
        calls = [part for part in parts_of(item, "parts") if any(map(part.get, _CALL))]
        if calls and not any(map(calls[0].get, _SIGNATURE)):
            reason = "Gemini 3 and later need a `thoughtSignature` on each step's first call"
            mend = partial(calls[0].update, thoughtSignature=NO_SIGNATURE)
            yield Finding(index, reason, mend, certain=bool(version))
