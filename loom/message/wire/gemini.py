"""Gemini's generateContent: contents and the system instruction."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from loom.message.blocks import Block, Text, ToolCall, compact_json
from loom.message.errors import WireFormatError
from loom.message.messages import Assistant, Message, System, ToolResult, User
from loom.message.wire import gemini_parts as parts
from loom.message.wire.calls import CallIds
from loom.message.wire.gemini_parts import FORMAT, spelled
from loom.message.wire.native import hints_of, keep, restored, unknown
from loom.message.wire.reading import (
    Item,
    Wire,
    as_dicts,
    copied,
    nested,
    optional_string,
    read_each,
    string,
)
from loom.message.wire.turns import EMPTY, Turn, add_turn, as_user_text, messages_of, steps_of

# Gemini 3 wants a signature on each step's first call. This one stands for "not written by you".
NO_SIGNATURE = "skip_thought_signature_validator"
_OPENING = "[The conversation is under way.]"


def from_gemini(
    contents: str | Iterable[Item], system: str | Item | list[str | Item] | None = None
) -> tuple[Message, ...]:
    """Read Gemini contents and a system instruction: dicts, or the SDK's objects."""
    history: list[Message] = []
    if isinstance(system, str):
        history.append(System(system))
    elif system is not None:
        if isinstance(system, list):
            system = {"parts": [{"text": p} if isinstance(p, str) else p for p in system]}
        history += read_each([system], "Gemini system instruction", _read_system)
    if isinstance(contents, str):
        return (*history, User(contents))
    turns = read_each(contents, "Gemini content", Reader().turn)
    return (*history, *messages_of(FORMAT, turns, lambda a, b: type(a) is type(b)))


def to_gemini(history: Iterable[Message]) -> Wire:
    """Write a request's "contents" and, if there are instructions, its "systemInstruction"."""
    system: Wire = {"parts": []}
    writer = _Writer()
    leading = True
    for message in history:
        leading = leading and isinstance(message, System)
        if leading:
            system["parts"] += parts.write_input(b for b in message.content if type(b) is Text)
            restored(system, hints_of(message.native, FORMAT))
        else:
            writer.add(message)
    contents = writer.finish()
    if system["parts"]:
        return {"systemInstruction": system, "contents": contents}
    return {"contents": contents}


def _read_system(data: Wire) -> System:
    blocks = [parts.read_part(part) for part in as_dicts(data.get("parts"), "parts")]
    return System(blocks, native=keep(FORMAT, unknown(data, ("parts",))))


class Reader:
    """Reads turns in order. Gemini's ids are optional, so it makes them up from `stem`."""

    def __init__(self, stem: str = "call") -> None:
        self._stem = stem
        self._count = 0
        self._waiting: list[ToolCall] = []
        self._after_model = False

    def turn(self, data: Wire) -> Turn:
        role = data.get("role")
        if role not in ("model", "user", "function", "tool", None):
            raise WireFormatError(f"the role {role!r} is not user or model")
        if "content" in data:
            raise WireFormatError("a Gemini content has `parts`, not `content`")
        is_model = role == "model"
        if is_model and not self._after_model:
            self._waiting = []
        self._after_model = is_model
        earlier = len(self._waiting)
        pieces: list[Block | ToolResult] = []
        for part in as_dicts(data.get("parts") or [], "parts"):
            if is_model and (key := spelled(part, "functionCall")):
                self._waiting.append(self._call(part, key, first=len(self._waiting) == earlier))
                pieces.append(self._waiting[-1])
            elif not is_model and (key := spelled(part, "functionResponse")):
                pieces.append(self._result(part, key))
            else:
                pieces.append(parts.read_part(part))
        hints: Wire = {} if role in ("model", "user") else {"role": role or "absent"}
        if extra := unknown(data, ("role", "parts")):
            hints["outer"] = extra
        return Turn(Assistant if is_model else User, pieces, hints)

    def _call(self, part: Wire, key: str, *, first: bool) -> ToolCall:
        call, extra = nested(part, key), unknown(part, (key,))
        unsigned = first and not spelled(extra, "thoughtSignature")
        if first and extra.get("thoughtSignature") == NO_SIGNATURE:
            del extra["thoughtSignature"]
        self._count += 1
        native = keep(
            FORMAT,
            extra,
            inner=unknown(call, ("id", "name", "args")),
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
        text = response[str(field)] if is_text else compact_json(copied(response))
        files = [parts.read_part(file) for file in as_dicts(data.get("parts") or [], "parts")]
        native = keep(
            FORMAT,
            unknown(part, (key,)),
            inner=unknown(data, ("id", "name", "response", *(["parts"] if files else []))),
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
            content = parts.write_input(message.content) or [{"text": EMPTY}]
            self._add("user", content, hints, join=not self._after_results)
        elif message.text.strip():
            self._add("user", [{"text": as_user_text(message)}], {}, join=not self._after_results)

    def finish(self) -> list[Wire]:
        if self._results:
            self._add_results()
        turns = self._turns
        opens_with_model = len(turns) > 1 and turns[0]["role"] == "model"
        if opens_with_model and not all("text" in part for part in turns[0]["parts"]):
            turns.insert(0, {"role": "user", "parts": [{"text": _OPENING}]})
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
                if part := parts.write_output(block):
                    content.append(part)
                continue
            hints = hints_of(block.native, FORMAT)
            id = self._ids.for_call(block.id)
            call: Wire = (
                {"name": block.name} if "no_id" in hints else {"id": id, "name": block.name}
            )
            self._calls[id] = (len(self._calls), call)
            if block.args or "no_args" not in hints:
                call["args"] = copied(block.args)
            part = restored(
                {hints.get("key", "functionCall"): restored(call, hints, "inner")}, hints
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
            attached += parts.write_input([block])
    text = "\n".join(texts)
    response = _object(text) if "json" in hints else None
    field = "error" if message.is_error else hints.get("field", "output")
    data["response"] = {field: text} if response is None else response
    if attached and "parts" in hints:
        data["parts"] = attached
    elif attached:
        files += [{"text": f"Returned by {data['name']}:"}, *attached]
    return restored({hints.get("key", "functionResponse"): restored(data, hints, "inner")}, hints)


def _object(text: str) -> Wire | None:
    try:
        value = json.loads(text)
    except ValueError:  # The result was clipped.
        return None
    return value if isinstance(value, dict) else None
