"""Gemini's contents and system instruction. The API takes both camelCase and snake_case.

Its hints, beside those of `loom.wire._turns`:

- On a message, "role" is the turn's unusual role, or "absent".
- On a part, "key" is the spelling of its main field, "inner" has the unknown fields inside that
  field, and "empty" marks an empty text.
- On a call, "no_id", "no_args" and "unsigned" say what it came without.
- On a result, "id" and "name" are given where they differ from the call's. "field" is the key that
  held the text, "json" says that the response was an object, "parts" that it held files, and
  "out_of_order" that it came ahead of an earlier call's result.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from loom.message import (
    Assistant,
    Audio,
    Block,
    Document,
    Image,
    Message,
    Opaque,
    StopReason,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Usage,
    User,
    WireFormatError,
)
from loom.message.clip import compact_json
from loom.message.history import checked_messages
from loom.wire._calls import MAX_ID_LENGTH, CallIds
from loom.wire._files import (
    File,
    Spelling,
    is_file,
    media_type_of,
    placeholder_text,
    read_file,
    write_file,
)
from loom.wire._native import Hints, hints_of, make_native, unknown_fields, with_unknown_fields
from loom.wire._reading import (
    Item,
    SdkObject,
    Wire,
    as_dict,
    as_dicts,
    json_copy,
    nested,
    optional_nested,
    optional_string,
    read_each,
    string,
    token_count,
)
from loom.wire._replies import make_reply
from loom.wire._turns import (
    EMPTY,
    OPENING,
    Turn,
    add_turn,
    as_user_text,
    instruction_blocks,
    messages_of,
    turns_of,
)

__all__ = ["FORMAT", "NO_SIGNATURE", "from_gemini", "read_response", "sign_calls", "to_gemini"]

FORMAT = "gemini"
"""The name of this format in `Native` and `Opaque`."""

NO_SIGNATURE = "skip_thought_signature_validator"
"""Gemini 3 wants a signature on each turn's first call. This one says that it did not write it."""

Contents: TypeAlias = str | Item | Iterable[str | Item]

_STOP_REASONS = {
    "STOP": StopReason.END,
    "MAX_TOKENS": StopReason.MAX_TOKENS,
    "CONTINUATION": StopReason.MAX_TOKENS,
}
_REFUSAL = re.compile("SAFETY|PROHIBITED|RECITATION|BLOCKLIST|SPII|MODEL_ARMOR|LANGUAGE|JAILBREAK")


def from_gemini(contents: Contents, system: Contents | None = None) -> tuple[Message, ...]:
    """Read Gemini contents and a `system` instruction, in any form that Google's SDK takes.

    A whole response among them is read as its first candidate, with its usage and stop reason.

    Raises:
        WireFormatError: with the index of an item that is not in this format.
    """
    given = () if system is None else _contents(system, sided=False)
    instructions = tuple(read_each(given, "Gemini system instruction", _read_system))
    turns = read_each(_contents(contents), "Gemini content", _TurnReader().turn)
    return (*instructions, *messages_of(FORMAT, turns, lambda a, b: type(a) is type(b)))


def to_gemini(history: Iterable[Message]) -> Wire:
    """Write `history` as a request's "contents" and, with instructions, its "systemInstruction".

    Raises:
        ConfigError: if `history` holds anything but Loom's messages.
    """
    system: Wire = {"parts": []}
    writer = _Writer()
    leading = True
    for message in checked_messages(history):
        leading = leading and isinstance(message, System)
        if leading:
            system["parts"] += _write_input(instruction_blocks(FORMAT, [message]))
            with_unknown_fields(system, hints_of(message.native, FORMAT))
        else:
            writer.add(message)
    contents = writer.finish()
    if system["parts"]:
        return {"systemInstruction": system, "contents": contents}
    return {"contents": contents}


def read_response(response: Wire, id_stem: str = "call") -> Assistant:
    """Read a whole response as one reply. Calls that have no id get one made from `id_stem`.

    Raises:
        WireFormatError: if the response has neither a candidate nor a reason to have none.
    """
    turn = _TurnReader(id_stem).response(response)
    blocks = [piece for piece in turn.pieces if not isinstance(piece, ToolResult)]
    return make_reply(
        [Assistant(blocks)], turn.stop_reason or StopReason.OTHER, turn.usage, turn.model
    )


def sign_calls(contents: list[Wire]) -> None:
    """Give `NO_SIGNATURE` to each turn's first call if it has no signature, in place.

    Older Gemini models do not sign their calls, and the newer ones reject those.
    """
    for content in contents:
        if content.get("role") == "model":
            first = next((p for p in content["parts"] if _spelled(p, "functionCall")), None)
            if first and not _spelled(first, "thoughtSignature"):
                first["thoughtSignature"] = NO_SIGNATURE


@cache
def _snake_case(key: str) -> str:
    return re.sub("([A-Z])", r"_\1", key).lower()


def _spelled(data: Wire, key: str) -> str:
    """Find which spelling of `key` has a value in `data`. Returns "" if neither has."""
    if data.get(key) is not None:
        return key
    return _snake_case(key) if data.get(_snake_case(key)) is not None else ""


def _read_part(part: Wire) -> Block:
    if len(part) == 1 and part.get("text"):
        return Text(string(part, "text"))
    part = json_copy(part)
    if part.get("text") is not None:
        text = string(part, "text")
        if not part.get("thought"):
            return Text(
                text, native=make_native(FORMAT, unknown_fields(part, ("text",)), empty=not text)
            )
        key = _spelled(part, "thoughtSignature")
        native = make_native(
            FORMAT, unknown_fields(part, ("text", "thought", key)), key=key or "thoughtSignature"
        )
        return Thinking(text, optional_string(part, key), native=native)
    if key := _spelled(part, "inlineData") or _spelled(part, "fileData"):
        file = nested(part, key)
        media_type = file.get(_spelled(file, "mimeType"))
        kinds: dict[str, type[File]] = {"image": Image, "audio": Audio}
        kind = kinds.get(str(media_type).partition("/")[0], Document)
        spelling: Spelling = "base64" if key.startswith("inline") else "url"
        payload = file.get("data" if spelling == "base64" else _spelled(file, "fileUri"))
        return read_file(FORMAT, part, _write_file, kind, payload, spelling, media_type)
    return Opaque(FORMAT, part)


def _write_input(blocks: Iterable[Block]) -> list[Wire]:
    written = []
    for block in blocks:
        if part := _write_output(block):
            written.append(part)
        elif isinstance(block, Opaque):
            written.append({"text": placeholder_text(block)})
    return written


def _write_output(block: Block) -> Wire | None:
    if isinstance(block, Text):
        hints = hints_of(block.native, FORMAT)
        return with_unknown_fields({"text": block.text}, hints) if block.text or hints else None
    if isinstance(block, Thinking):
        if not (hints := hints_of(block.native, FORMAT)):
            return None
        signed = {hints.get("key", "thoughtSignature"): block.signature} if block.signature else {}
        return with_unknown_fields({"text": block.text, "thought": True, **signed}, hints)
    if is_file(block):
        return write_file(FORMAT, block, _write_file) or {"text": placeholder_text(block)}
    return json_copy(block.data) if isinstance(block, Opaque) and block.format == FORMAT else None


def _write_file(file: File) -> Wire:
    media_type = media_type_of(file)
    if file.data is not None:
        return {"inlineData": {"mimeType": media_type, "data": file.data}}
    return {"fileData": {"mimeType": media_type, "fileUri": file.url}}


def _is_response(data: Wire) -> bool:
    return "candidates" in data or "promptFeedback" in data or "prompt_feedback" in data


def _read_usage(response: Wire) -> Usage | None:
    counts = optional_nested(response, _spelled(response, "usageMetadata"))
    if not any(key.endswith(("Count", "_count")) for key in counts):
        return None

    def count(key: str) -> int:
        return token_count(counts, _spelled(counts, key))

    written = count("candidatesTokenCount") + count("thoughtsTokenCount")
    return Usage(count("promptTokenCount"), written, count("cachedContentTokenCount"))


def _contents(given: Any, *, sided: bool = True) -> Iterator[Item]:
    """Expand the SDK's short forms: one item for a list, and strings or parts for a content."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping | SdkObject)
    for role, items in groupby(map(_as_part, given if is_list else [given]), _role_of_part):
        group = list(items)
        if role is None:
            yield from group
        else:
            yield {"role": role, "parts": group} if sided else {"parts": group}


def _as_part(item: Any) -> Any:
    if type(item) is dict:
        return item
    if isinstance(item, str):
        return {"text": item}
    return as_dict(item) if isinstance(item, SdkObject) else item


def _role_of_part(item: object) -> str | None:
    """Choose the role for a part that was given outside any content. None if it is no part."""
    if type(item) is not dict or "parts" in item or "role" in item or "content" in item:
        return None
    if _is_response(item):
        return None
    return "model" if _spelled(item, "functionCall") else "user"


def _parts(data: Wire) -> list[Wire]:
    given = data.get("parts") or []
    return as_dicts(
        [*map(_as_part, given if isinstance(given, list | tuple) else [given])], "parts"
    )


def _read_system(data: Wire) -> System:
    blocks = [_read_part(part) for part in _parts(data)]
    return System(blocks, native=make_native(FORMAT, unknown_fields(data, ("parts",))))


class _TurnReader:
    """Reads turns in order, and pairs each function response with its call.

    Gemini's call ids are optional, so the missing ones are made from `stem` and a number.
    """

    def __init__(self, stem: str = "call") -> None:
        self._stem = stem
        self._count = 0
        self._waiting: list[ToolCall] = []
        self._after_model = False

    def response(self, data: Wire) -> Turn:
        usage, feedback = _read_usage(data), optional_nested(data, _spelled(data, "promptFeedback"))
        model = data.get(_spelled(data, "modelVersion"))
        if _spelled(feedback, "blockReason"):
            return Turn(Assistant, [], {}, StopReason.REFUSAL, usage, model)
        candidates = as_dicts(data.get("candidates") or [], "candidates")
        if not candidates:
            if not usage:
                raise WireFormatError("the response has no `candidates`")
            return Turn(Assistant, [], {}, StopReason.OTHER, usage, model)
        reason = optional_string(candidates[0], _spelled(candidates[0], "finishReason")) or "STOP"
        stop = StopReason.REFUSAL if _REFUSAL.search(reason) else _STOP_REASONS.get(reason)
        # A reply may end with an empty text or a lone signature, which cannot be sent back.
        parts = [
            part
            for part in _parts(optional_nested(candidates[0], "content"))
            if part != {"text": ""} and part.keys() - {_spelled(part, "thoughtSignature")}
        ]
        pieces = self.turn({"role": "model", "parts": parts}).pieces
        return Turn(Assistant, pieces, {}, stop or StopReason.OTHER, usage, model)

    def turn(self, data: Wire) -> Turn:
        role = data.get("role")
        if role is None and _is_response(data):
            return self.response(data)
        side = role.lower() if isinstance(role, str) else role
        if side not in ("model", "user", "function", "tool", "", None):
            raise WireFormatError(f"the role {role!r} is not user or model")
        if "content" in data:
            raise WireFormatError("a Gemini content has `parts`, not `content`")
        is_model = side == "model"
        if is_model and not self._after_model:
            self._waiting = []
        self._after_model = is_model
        earlier = len(self._waiting)
        pieces: list[Block | ToolResult] = []
        for part in _parts(data):
            if is_model and (key := _spelled(part, "functionCall")):
                self._waiting.append(self._call(part, key, first=len(self._waiting) == earlier))
                pieces.append(self._waiting[-1])
            elif not is_model and (key := _spelled(part, "functionResponse")):
                pieces.append(self._result(part, key))
            else:
                pieces.append(_read_part(part))
        hints: Wire = {} if role in ("model", "user") else {"role": role or "absent"}
        if (len(data) != 2 or hints) and (extra := unknown_fields(data, ("role", "parts"))):
            hints["outer"] = extra
        return Turn(Assistant if is_model else User, pieces, hints)

    def _call(self, part: Wire, key: str, *, first: bool) -> ToolCall:
        call, extra = nested(part, key), unknown_fields(part, (key,))
        unsigned = first and not _spelled(extra, "thoughtSignature")
        if first and extra.get("thoughtSignature") == NO_SIGNATURE:
            del extra["thoughtSignature"]
        self._count += 1
        native = make_native(
            FORMAT,
            extra,
            inner=unknown_fields(call, ("id", "name", "args")),
            key=key != "functionCall" and key,
            no_id=not call.get("id"),
            no_args="args" not in call,
            unsigned=unsigned,
        )
        id = string(call, "id") if call.get("id") else f"{self._stem}_{self._count}"
        args = optional_nested(call, "args")
        return ToolCall(id, string(call, "name"), args, native=native)

    def _result(self, part: Wire, key: str) -> ToolResult:
        data = nested(part, key)
        id, name = data.get("id"), string(data, "name")
        waiting = self._waiting
        index = next((i for i, call in enumerate(waiting) if call.id == id), None)
        if index is None:
            index = next((i for i, call in enumerate(waiting) if call.name == name), None)
        call = None if index is None else waiting.pop(index)
        call_id = call.id if call else optional_string(data, "id") or name
        echoed = None if call and "no_id" in hints_of(call.native, FORMAT) else call_id
        response = optional_nested(data, "response")
        field, value = next(iter(response.items()), (None, None))
        is_text = len(response) == 1 and isinstance(value, str)
        text = response[str(field)] if is_text else compact_json(json_copy(response))
        files = [_read_part(file) for file in as_dicts(data.get("parts") or [], "parts")]
        native = make_native(
            FORMAT,
            unknown_fields(part, (key,)),
            inner=unknown_fields(data, ("id", "name", "response", *(["parts"] if files else []))),
            key=key != "functionResponse" and key,
            id=id != echoed and [id],
            name=(call is None or call.name != name) and name,
            field=is_text and field not in ("output", "error") and field,
            json=not is_text,
            parts=bool(files),
            out_of_order=bool(index),
        )
        failed = response.get("error") not in (None, False)
        return ToolResult([Text(text), *files], call_id, is_error=failed, native=native)


class _Answer(NamedTuple):
    """A result, with the call that it answers as that was written, and the call's index."""

    call_index: int
    call: Wire
    result: ToolResult
    hints: Hints


class _Writer:
    """Writes the messages after the instructions as turns."""

    def __init__(self) -> None:
        self._turns: list[Wire] = []
        self._ids = CallIds()
        self._calls: dict[str, tuple[int, Wire]] = {}
        self._results: list[ToolResult] = []  # Held back until the exchange is complete.
        self._roles: list[tuple[Wire, str]] = []  # Unusual roles, restored at the end.
        self._after_results = False

    def add(self, message: Message) -> None:
        if isinstance(message, ToolResult):
            self._results.append(message)
            return
        if self._results:
            self._add_results()
        hints = hints_of(message.native, FORMAT)
        if isinstance(message, Assistant):
            for blocks, turn_hints in turns_of(message, hints):
                self._add("model", self._reply_parts(blocks), turn_hints, join=True)
        elif isinstance(message, User):
            content = _write_input(message.content) or [{"text": EMPTY}]
            self._add("user", content, hints, join=not self._after_results)
        elif message.text.strip():
            self._add("user", [{"text": as_user_text(message)}], {}, join=not self._after_results)

    def finish(self) -> list[Wire]:
        if self._results:
            self._add_results()
        turns = self._turns
        opens_with_model = len(turns) > 1 and turns[0]["role"] == "model"
        if opens_with_model and not all("text" in part for part in turns[0]["parts"]):
            turns.insert(0, {"role": "user", "parts": [{"text": OPENING}]})
        for turn, role in self._roles:
            turn["role"] = role
            if role == "absent":
                del turn["role"]
        return turns

    def _add(self, role: str, content: list[Wire], hints: Hints, *, join: bool) -> None:
        if content and add_turn(self._turns, role, "parts", content, hints, join):
            self._after_results = False
            if "role" in hints:
                self._roles.append((self._turns[-1], hints["role"]))

    def _reply_parts(self, blocks: Sequence[Block]) -> list[Wire]:
        content = []
        first = True
        for block in blocks:
            if not isinstance(block, ToolCall):
                if part := _write_output(block):
                    content.append(part)
                continue
            hints = hints_of(block.native, FORMAT)
            id = self._ids.for_call(block.id, as_read=len(block.id) > MAX_ID_LENGTH)
            call: Wire = (
                {"name": block.name} if "no_id" in hints else {"id": id, "name": block.name}
            )
            self._calls[id] = (len(self._calls), call)
            if block.args or "no_args" not in hints:
                call["args"] = json_copy(block.args)
            part = with_unknown_fields(
                {hints.get("key", "functionCall"): with_unknown_fields(call, hints, "inner")}, hints
            )
            if first and "unsigned" not in hints and not _spelled(part, "thoughtSignature"):
                part["thoughtSignature"] = NO_SIGNATURE
            first = False
            content.append(part)
        return content

    def _add_results(self) -> None:
        """Write all the results of an exchange as one turn, in the order of their calls."""
        answers = []
        for result in self._results:
            id = self._ids.for_result(result.call_id)
            index, call = self._calls.get(id) or (len(self._calls), {"id": id, "name": id})
            answers.append(_Answer(index, call, result, hints_of(result.native, FORMAT)))
        if len(answers) > 1 and not any("out_of_order" in answer.hints for answer in answers):
            answers.sort(key=lambda answer: answer.call_index)
        files: list[Wire] = []
        for index, (_, call, result, hints) in enumerate(answers):
            self._add("user", [_write_result(result, call, hints, files)], hints, join=index > 0)
        self._results, self._calls, self._ids = [], {}, CallIds()
        self._after_results = True
        self._add("user", files, {}, join=False)


def _write_result(message: ToolResult, call: Wire, hints: Hints, files: list[Wire]) -> Wire:
    """Write a function response. Its files go to `files`, since most models take none inside."""
    id = hints["id"][0] if "id" in hints else call.get("id")
    data: Wire = {"id": id} if id else {}
    data["name"] = hints.get("name") or call["name"]
    texts, attached = [], []
    for block in message.content:
        if isinstance(block, Text):
            texts.append(block.text)
        else:
            attached += _write_input([block])
    text = "\n".join(texts)
    response = _object(text) if "json" in hints else None
    field = "error" if message.is_error else hints.get("field", "output")
    data["response"] = {field: text} if response is None else response
    if attached and "parts" in hints:
        data["parts"] = attached
    elif attached:
        files += [{"text": f"Returned by {data['name']}:"}, *attached]
    return with_unknown_fields(
        {hints.get("key", "functionResponse"): with_unknown_fields(data, hints, "inner")}, hints
    )


def _object(text: str) -> Wire | None:
    try:
        value = json.loads(text)
    except ValueError:  # The result was clipped.
        return None
    return value if isinstance(value, dict) else None
