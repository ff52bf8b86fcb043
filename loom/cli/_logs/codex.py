"""Codex's rollouts: Responses items, one a line, among lines of bookkeeping."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from attrs import define, field, frozen

from loom.cli._errors import CommandError
from loom.cli._files import TopLevelValue
from loom.cli._formats import Format, describe, parts_of
from loom.cli._logs.log import Entry, Log, LogFormat, Reading, objects, reading_at
from loom.cli._strangers import why_foreign
from loom.cli._terminal import counted
from loom.message import WireFormatError, from_openai_responses
from loom.wire import Wire

_RECORDS = ("session_meta", "response_item", "turn_context", "event_msg", "compacted")
_NEVER_SENT = ("ghost_snapshot", "other")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
# Codex itself writes these in the user's role, and they start no turn.
_CONTEXT = re.compile(r"<[a-z_]+>|# AGENTS\.md instructions")


@frozen
class _Item:
    line: int
    data: Wire

    @property
    def is_from_model(self) -> bool:
        is_output = self.data.get("type") in _OUTPUTS
        return self.data.get("role") in (None, "assistant") and not is_output

    @property
    def starts_turn(self) -> bool:
        texts = (str(part.get("text")) for part in parts_of(self.data))
        return self.data.get("role") == "user" and not any(map(_CONTEXT.match, texts))


@define
class _Session:
    id: object = None
    instructions: _Item | None = None
    items: list[_Item] = field(factory=list)
    compactions: int = 0
    undone_turns: int = 0

    def add(self, line: int, kind: object, payload: Wire) -> None:
        if kind == "response_item" and payload.get("type") not in _NEVER_SENT:
            if payload.get("role") and (reason := why_foreign(payload, Format.RESPONSES)):
                raise WireFormatError(reason)
            self.items.append(_Item(line, _as_responses_item(payload)))
        elif kind == "compacted" and self.items:
            self.compactions += 1
        elif kind == "compacted":  # The summary is all that this file has of what came before.
            summary = [{"role": "user", "content": payload.get("message") or ""}]
            history = objects(payload.get("replacement_history") or summary, "replacement_history")
            for item in history:
                self.add(line, "response_item", item)
        elif kind == "event_msg" and payload.get("type") == "thread_rolled_back":
            self._undo(payload.get("num_turns"))

    def _undo(self, turns: object) -> None:
        if not isinstance(turns, int):
            raise WireFormatError(f"`num_turns` should be a number, but is {describe(turns)}")
        while turns > 0 and self.items:
            if self.items.pop().starts_turn:
                turns -= 1
                self.undone_turns += 1


def is_record(data: object) -> bool:
    """Whether `data` is a line that only a rollout has."""
    if not isinstance(data, dict):
        return False
    is_wrapped = data.get("type") in _RECORDS and isinstance(data.get("payload"), dict)
    return is_wrapped or data == {"record_type": "state"} or _is_bare_header(data)


def _is_bare_header(data: Wire) -> bool:
    """Whether this opens a rollout of an early Codex, which wrapped nothing in `payload`."""
    return data.keys() - {"git"} == {"id", "timestamp", "instructions"}


def read(name: str, values: Sequence[TopLevelValue]) -> Reading:
    """Read each session as a conversation, across Codex's compactions and without undone turns."""
    sessions = [_Session()]
    for value in values:
        kind, payload = _unwrapped(f"{name}, line {value.line}", value.data)
        if kind == "session_meta":
            if sessions[-1].items and payload.get("id") != sessions[-1].id:
                sessions.append(_Session())
            sessions[-1].id = payload.get("id")
            # The field `instructions` is not read, since a user message repeats it.
            base = payload.get("base_instructions")
            if text := base.get("text") if isinstance(base, dict) else base:
                sessions[-1].instructions = _Item(value.line, {"role": "system", "content": text})
        with reading_at(f"{name}, line {value.line}"):
            sessions[-1].add(value.line, kind, payload)
    reading = Reading()
    for session in sessions:
        if session.items:
            title = str(session.id)[:80] if len(sessions) > 1 else None
            reading.logs.append(Log(name, LogFormat.CODEX, list(_entries(name, session)), title))
    if compactions := sum(session.compactions for session in sessions):
        reading.notes.append(
            f"Codex compacted {counted(compactions, 'time')}. "
            "The original messages were read in place of its summaries."
        )
    if undone := sum(session.undone_turns for session in sessions):
        reading.notes.append(f"Left out {counted(undone, 'turn')} that the user rolled back.")
    return reading


def _unwrapped(place: str, data: object) -> tuple[object, Wire]:
    """The kind of a line, and what it holds."""
    if isinstance(data, dict):
        if isinstance(data.get("payload"), dict) and "type" in data:
            return data["type"], data["payload"]
        if _is_bare_header(data):
            return "session_meta", data
        if "record_type" in data:
            return "state", data
        if data.get("type") in ("message", "reasoning") or "call_id" in data:
            return "response_item", data
    raise CommandError(
        f"{place}: expected a record of a Codex rollout, but found {describe(data)}."
    )


def _as_responses_item(item: Wire) -> Wire:
    if item.get("type") == "local_shell_call":  # Codex answers it as it answers a function.
        call = {"call_id": item.get("call_id"), "name": "shell", "arguments": item.get("action")}
        return {"type": "function_call", **call}
    if item.get("type") in _OUTPUTS and isinstance(item.get("output"), dict):
        return item | {"output": item["output"].get("content")}
    return item


def _entries(name: str, session: _Session) -> Iterator[Entry]:
    items = [session.instructions, *session.items] if session.instructions else session.items
    for is_reply, run in groupby(items, lambda item: item.is_from_model):
        for group in [list(run)] if is_reply else [[item] for item in run]:
            where = f"line {group[0].line}"
            with reading_at(f"{name}, {where}"):
                messages = from_openai_responses([item.data for item in group])
            yield from (Entry(where, message) for message in messages)
