"""Writing Gemini's contents and system instruction."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from loom.message.blocks import Block, Text, ToolCall
from loom.message.messages import Assistant, Message, System, ToolResult, User
from loom.message.wire import gemini_parts as parts
from loom.message.wire.calls import MAX_ID_LENGTH, CallIds
from loom.message.wire.gemini_parts import FORMAT, NO_SIGNATURE, spelled
from loom.message.wire.native import hints_of, restored
from loom.message.wire.reading import (
    Wire,
    copied,
    only_messages,
)
from loom.message.wire.turns import (
    EMPTY,
    OPENING,
    add_turn,
    as_user_text,
    instruction_blocks,
    steps_of,
)


def to_gemini(history: Iterable[Message]) -> Wire:
    """Write a request's "contents" and, if there are instructions, its "systemInstruction"."""
    system: Wire = {"parts": []}
    writer = _Writer()
    leading = True
    for message in only_messages(history):
        leading = leading and isinstance(message, System)
        if leading:
            system["parts"] += parts.write_input(instruction_blocks(FORMAT, [message]))
            restored(system, hints_of(message.native, FORMAT))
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
                if part := parts.write_output(block):
                    content.append(part)
                continue
            hints = hints_of(block.native, FORMAT)
            id = self._ids.for_call(block.id, as_read=len(block.id) > MAX_ID_LENGTH)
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
