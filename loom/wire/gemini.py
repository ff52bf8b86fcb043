"""Gemini's contents and system instruction."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from loom.message import (
    Assistant,
    Audio,
    Block,
    Document,
    Image,
    Message,
    Opaque,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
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
from loom.wire._native import hints_of, make_native, unknown_fields, with_unknown_fields
from loom.wire._reading import (
    Item,
    SdkObject,
    Wire,
    as_dict,
    as_dicts,
    json_copy,
    nested,
    optional_string,
    read_each,
    string,
)
from loom.wire._turns import (
    EMPTY,
    OPENING,
    Turn,
    add_turn,
    as_user_text,
    instruction_blocks,
    messages_of,
    steps_of,
)

__all__ = ["FORMAT", "NO_SIGNATURE", "TurnReader", "from_gemini", "spelled", "to_gemini"]

FORMAT = "gemini"
# Gemini 3 wants a signature on each step's first call. This one stands for "not written by you".
NO_SIGNATURE = "skip_thought_signature_validator"
_SNAKE_CASE = {
    "fileData": "file_data",
    "fileUri": "file_uri",
    "functionCall": "function_call",
    "functionResponse": "function_response",
    "inlineData": "inline_data",
    "mimeType": "mime_type",
    "thoughtSignature": "thought_signature",
}


def spelled(data: Wire, key: str) -> str:
    """The spelling of `key` that `data` has a value for, or ""."""
    if data.get(key) is not None:
        return key
    return _SNAKE_CASE[key] if data.get(_SNAKE_CASE[key]) is not None else ""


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
        key = spelled(part, "thoughtSignature")
        native = make_native(
            FORMAT, unknown_fields(part, ("text", "thought", key)), key=key or "thoughtSignature"
        )
        return Thinking(text, optional_string(part, key), native=native)
    if key := spelled(part, "inlineData") or spelled(part, "fileData"):
        file = nested(part, key)
        media_type = file.get(spelled(file, "mimeType"))
        kinds: dict[str, type[File]] = {"image": Image, "audio": Audio}
        kind = kinds.get(str(media_type).partition("/")[0], Document)
        spelling: Spelling = "base64" if key.startswith("inline") else "url"
        payload = file.get("data" if spelling == "base64" else spelled(file, "fileUri"))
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


Contents: TypeAlias = str | Item | Iterable[str | Item]


def from_gemini(contents: Contents, system: Contents | None = None) -> tuple[Message, ...]:
    """Read Gemini contents and a system instruction, in any form that Google's SDK takes."""
    given = () if system is None else _contents(system, sided=False)
    instructions = tuple(read_each(given, "Gemini system instruction", _read_system))
    turns = read_each(_contents(contents), "Gemini content", TurnReader().turn)
    return (*instructions, *messages_of(FORMAT, turns, lambda a, b: type(a) is type(b)))


def _contents(given: Any, *, sided: bool = True) -> Iterator[Item]:
    """A lone item stands for a list of one, and neighbouring strings or parts for one content."""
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
    """The side that a part outside any content is on. None for anything else."""
    if type(item) is not dict or "parts" in item or "role" in item or "content" in item:
        return None
    return "model" if spelled(item, "functionCall") else "user"


def _parts(data: Wire) -> list[Wire]:
    given = data.get("parts") or []
    return as_dicts(
        [*map(_as_part, given if isinstance(given, list | tuple) else [given])], "parts"
    )


def _read_system(data: Wire) -> System:
    blocks = [_read_part(part) for part in _parts(data)]
    return System(blocks, native=make_native(FORMAT, unknown_fields(data, ("parts",))))


class TurnReader:
    """Reads turns in order. Gemini's ids are optional, so it makes them up from `stem`."""

    def __init__(self, stem: str = "call") -> None:
        self._stem = stem
        self._count = 0
        self._waiting: list[ToolCall] = []
        self._after_model = False

    def turn(self, data: Wire) -> Turn:
        role = data.get("role")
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
            if is_model and (key := spelled(part, "functionCall")):
                self._waiting.append(self._call(part, key, first=len(self._waiting) == earlier))
                pieces.append(self._waiting[-1])
            elif not is_model and (key := spelled(part, "functionResponse")):
                pieces.append(self._result(part, key))
            else:
                pieces.append(_read_part(part))
        hints: Wire = {} if role in ("model", "user") else {"role": role or "absent"}
        if (len(data) != 2 or hints) and (extra := unknown_fields(data, ("role", "parts"))):
            hints["outer"] = extra
        return Turn(Assistant if is_model else User, pieces, hints)

    def _call(self, part: Wire, key: str, *, first: bool) -> ToolCall:
        call, extra = nested(part, key), unknown_fields(part, (key,))
        unsigned = first and not spelled(extra, "thoughtSignature")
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
        args = {} if call.get("args") is None else nested(call, "args")
        return ToolCall(id, string(call, "name"), args, native=native)

    def _result(self, part: Wire, key: str) -> ToolResult:
        data = nested(part, key)
        id, name = data.get("id"), string(data, "name")
        waiting = self._waiting
        position = next((i for i, call in enumerate(waiting) if call.id == id), None)
        if position is None:
            position = next((i for i, call in enumerate(waiting) if call.name == name), None)
        call = None if position is None else waiting.pop(position)
        call_id = call.id if call else optional_string(data, "id") or name
        echoed = None if call and "no_id" in hints_of(call.native, FORMAT) else call_id
        response = {} if data.get("response") is None else nested(data, "response")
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
            out_of_order=bool(position),
        )
        failed = response.get("error") not in (None, False)
        return ToolResult([Text(text), *files], call_id, is_error=failed, native=native)


def to_gemini(history: Iterable[Message]) -> Wire:
    """Write a request's "contents" and, if there are instructions, its "systemInstruction"."""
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


class _Writer:
    def __init__(self) -> None:
        self._turns: list[Wire] = []
        self._ids = CallIds()
        self._calls: dict[str, tuple[int, Wire]] = {}
        self._results: list[ToolResult] = []
        self._roles: list[tuple[Wire, str]] = []
        self._after_results = False

    def add(self, message: Message) -> None:
        if isinstance(message, ToolResult):
            self._results.append(message)
            return
        if self._results:
            self._add_results()
        hints = hints_of(message.native, FORMAT)
        if isinstance(message, Assistant):
            for step, step_hints in steps_of(message, hints):
                self._add("model", self._step(step), step_hints, join=True)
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

    def _add(self, role: str, content: list[Wire], hints: Mapping[str, Any], *, join: bool) -> None:
        if content and add_turn(self._turns, role, "parts", content, hints, join):
            self._after_results = False
            if "role" in hints:
                self._roles.append((self._turns[-1], hints["role"]))

    def _step(self, blocks: Sequence[Block]) -> list[Wire]:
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
            if first and "unsigned" not in hints and not spelled(part, "thoughtSignature"):
                part["thoughtSignature"] = NO_SIGNATURE
            first = False
            content.append(part)
        return content

    def _add_results(self) -> None:
        """One turn holds all of a step's responses, in the order of its calls."""
        answers = []
        for message in self._results:
            id = self._ids.for_result(message.call_id)
            position, call = self._calls.get(id) or (len(self._calls), {"id": id, "name": id})
            answers.append((position, call, message, hints_of(message.native, FORMAT)))
        if len(answers) > 1 and not any("out_of_order" in answer[3] for answer in answers):
            answers.sort(key=lambda answer: answer[0])
        files: list[Wire] = []
        for index, (_, call, message, hints) in enumerate(answers):
            self._add("user", [_response(message, call, hints, files)], hints, join=index > 0)
        self._results, self._calls, self._ids = [], {}, CallIds()
        self._after_results = True
        self._add("user", files, {}, join=False)


def _response(message: ToolResult, call: Wire, hints: Mapping[str, Any], files: list[Wire]) -> Wire:
    """Only recent models take files inside a response, so others' files go to `files`."""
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
