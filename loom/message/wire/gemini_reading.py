"""Reading Gemini's contents and system instruction."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, TypeAlias

from loom.message.blocks import Block, Text, ToolCall, compact_json
from loom.message.errors import WireFormatError
from loom.message.messages import Assistant, Message, System, ToolResult, User
from loom.message.wire import gemini_parts as parts
from loom.message.wire.gemini_parts import FORMAT, NO_SIGNATURE, spelled
from loom.message.wire.native import hints_of, keep, unknown
from loom.message.wire.reading import (
    Item,
    SdkObject,
    Wire,
    as_dict,
    as_dicts,
    copied,
    nested,
    optional_string,
    read_each,
    string,
)
from loom.message.wire.turns import Turn, messages_of

Contents: TypeAlias = str | Item | Iterable[str | Item]


def from_gemini(contents: Contents, system: Contents | None = None) -> tuple[Message, ...]:
    """Read Gemini contents and a system instruction, in any form that Google's SDK takes."""
    given = () if system is None else _contents(system, sided=False)
    instructions = tuple(read_each(given, "Gemini system instruction", _read_system))
    turns = read_each(_contents(contents), "Gemini content", Reader().turn)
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
    blocks = [parts.read_part(part) for part in _parts(data)]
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
                pieces.append(parts.read_part(part))
        hints: Wire = {} if role in ("model", "user") else {"role": role or "absent"}
        if (len(data) != 2 or hints) and (extra := unknown(data, ("role", "parts"))):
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
