"""The ledger: what each tool call returned."""

import json
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import TypeAlias

from attrs import evolve, frozen

from loom.codec import JsonObject, Log
from loom.memory.excerpt import opening
from loom.message import Assistant, Message, ToolCall, ToolResult, ToolSpec
from loom.message.clip import full_text
from loom.message.history import is_request, take_call, unknown_outcome

Tools: TypeAlias = Sequence[ToolSpec | Mapping[str, object]]
"""Tools as `ToolSpec`s, or as OpenAI's dicts."""

_LONGEST_CALL = 300
_canonical = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode


def reference(number: int) -> str:
    """How digests and clip marks name a message, and how `recall` is asked for it."""
    return f"m{number}"


@frozen
class LedgerEntry:
    """The newest result of one call. `earlier` holds its other results that are facts too."""

    name: str
    args: JsonObject
    result: ToolResult
    count: int
    earlier: tuple[ToolResult, ...]
    outdated: bool


@frozen
class Line:
    """A call and its result as text, which a digest may shorten.

    `key` and `outcome` are hashes of the two as they were, by which repeats are known.
    """

    number: int
    key: str
    outcome: str
    call: str
    result: str
    is_error: bool
    read_only: bool
    count: int


def collapse(lines: Iterable[Line]) -> list[Line]:
    """Merge repeats into the newest. Only a read-only call's other results are superseded."""
    merged: dict[object, Line] = {}
    for line in lines:
        identity = line.key if line.read_only else (line.key, line.outcome, line.is_error)
        older = merged.pop(identity, None)
        merged[identity] = evolve(line, count=line.count + older.count) if older else line
    return list(merged.values())


def render_lines(lines: Iterable[Line], last_change: int, *, references: bool) -> list[str]:
    """One line of text for each distinct call, in the order of their newest results."""
    groups: dict[str, list[Line]] = {}
    for line in lines:
        groups[line.key] = group = groups.pop(line.key, [])
        group.append(line)
    rendered = []
    for *earlier, newest in groups.values():
        text = newest.call
        if references:
            text = f"{reference(newest.number)} {text}"
        text += f" = {_outcome(newest)}"
        if earlier or newest.count > 1:
            text += f" [{newest.count + sum(line.count for line in earlier)} calls]"
        if earlier:
            outcomes = [_outcome(line) for line in reversed(earlier)]
            text += f" [earlier: {' | '.join(outcomes)}]"
        if newest.read_only and newest.number < last_change and newest.result != "…":
            text += " [may be outdated]"
        rendered.append(text)
    return rendered


def _outcome(line: Line) -> str:
    # Tool output must not be able to start a line of its own.
    text = "\\n".join(line.result.splitlines()) or "(empty)"
    return f"ERROR {text}" if line.is_error else text


@frozen
class _Record:
    number: int
    text: str
    call: ToolCall
    result: ToolResult


def _hash(text: str) -> str:
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).hexdigest()


def _call_text(call: ToolCall) -> str:
    if call.malformed_args is not None:
        return f"{call.name}({_canonical(call.malformed_args)})"
    args = [f"{name}={_canonical(value)}" for name, value in sorted(call.args.items())]
    return f"{call.name}({', '.join(args)})"


def _brief_call_text(call: ToolCall) -> str:
    """The call with its long values cut. A long value without spaces is a path or an id."""
    args = [(name, _canonical(value)) for name, value in sorted(call.args.items())]
    prose = [len(text) > 200 or " " in text for _, text in args]
    size = max(_LONGEST_CALL // 3 // max(sum(prose), 1), 30)
    texts = [
        f"{name}={opening(text, size) if long else text}"
        for (name, text), long in zip(args, prose, strict=True)
    ]
    return f"{call.name[:64]}({opening(', '.join(texts) or call.args_json, _LONGEST_CALL)})"


class Ledger:
    """An immutable record of tool calls and their results, with repeats collapsed."""

    __slots__ = ("_fresh_from", "_index", "_next", "_records", "_tools", "_waiting", "last_change")

    def __init__(self, tools: Tools = ()) -> None:
        self._tools = {tool.name: tool for tool in tools if isinstance(tool, ToolSpec)}
        self._records: Log[_Record] = Log()
        # Ledgers that share their records share this too, and ignore places past their own end.
        self._index: dict[str, list[int]] = {}
        self._waiting: tuple[ToolCall, ...] = ()
        self._next = 0
        self._fresh_from = 0
        self.last_change = -1

    @classmethod
    def from_messages(cls, history: Iterable[Message], tools: Tools = ()) -> "Ledger":
        """The ledger of `history`. A tool that `tools` does not describe may change things."""
        return cls(tools).add(*history)

    def add(self, *messages: Message) -> "Ledger":
        """This ledger with what `messages` add. It costs only those messages."""
        return self.add_numbered(enumerate(messages, self._next))

    def add_numbered(self, messages: Iterable[tuple[int, Message]]) -> "Ledger":
        """`add`, for messages that are not neighbours in their conversation."""
        grown = Ledger.__new__(Ledger)
        grown._tools, grown._fresh_from = self._tools, self._fresh_from
        grown.last_change = self.last_change
        waiting, added = list(self._waiting), []
        number = caller = self._next - 1
        for number, message in messages:
            if type(message) is ToolResult:
                if call := take_call(waiting, message):
                    added.append(_Record(number, _call_text(call), call, message))
                    if not self._read_only(call.name):
                        grown._fresh_from = grown.last_change = number
                continue
            added += [_Record(caller, _call_text(c), c, unknown_outcome(c)) for c in waiting]
            if not all(self._read_only(call.name) for call in waiting):
                grown._fresh_from = grown.last_change = number
            waiting, caller = [], number
            if type(message) is Assistant:
                waiting = list(message.tool_calls)
            elif is_request(message):
                grown._fresh_from = number
        grown._waiting, grown._next = tuple(waiting), number + 1
        grown._records = self._records.extended(added)
        shared = grown._records.grew_from(self._records)
        grown._index = self._index if shared else {}
        for place in range(len(self._records) if shared else 0, len(grown._records)):
            grown._index.setdefault(grown._records[place].text, []).append(place)
        return grown

    def get(self, name: str, args: JsonObject | None = None) -> LedgerEntry | None:
        """The entry for this call, whatever the order of its arguments."""
        return self._entry(_call_text(ToolCall("", name, args or {})))

    def reusable(self, call: ToolCall) -> ToolResult | None:
        """An earlier result that may stand in for running `call` again.

        That is a success of a `cache=True` tool, with neither a user message nor a call that may
        change things since.
        """
        tool = self._tools.get(call.name)
        if tool is None or not tool.cache:
            return None
        places = self._index.get(_call_text(call), ())
        if not (known := bisect_left(places, len(self._records))):
            return None
        newest = self._records[places[known - 1]]
        fresh = newest.number > self._fresh_from and not newest.result.is_error
        return newest.result if fresh else None

    def lines(self, *, brief: bool = False) -> list[Line]:
        return collapse(self._line(record, brief) for record in self._records)

    def render(self) -> str:
        """One line for each distinct call: `tool(args) = result`."""
        return "\n".join(render_lines(self.lines(), self.last_change, references=False))

    def __iter__(self) -> Iterator[LedgerEntry]:
        return filter(None, map(self._entry, list(self._index)))

    def __len__(self) -> int:
        return len({record.text for record in self._records})

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Ledger) else NotImplemented

    def __repr__(self) -> str:
        return f"<Ledger of {len(self._records)} calls>"

    def _read_only(self, name: str) -> bool:
        return name in self._tools and not self._tools[name].changes_things

    def _line(self, record: _Record, brief: bool = False) -> Line:
        result, read_only = record.result, self._read_only(record.call.name)
        long = brief and len(record.text) > _LONGEST_CALL // 2
        call = " ".join((_brief_call_text(record.call) if long else record.text).splitlines())
        text = full_text(result)
        keys = _hash(record.text), "" if read_only else _hash(text)
        return Line(record.number, *keys, call, text, result.is_error, read_only, 1)

    def _entry(self, text: str) -> LedgerEntry | None:
        size = len(self._records)
        records = [self._records[place] for place in self._index.get(text, ()) if place < size]
        if not records:
            return None
        results = {record.number: record.result for record in records}
        *earlier, newest = collapse(map(self._line, records))
        return LedgerEntry(
            name=records[-1].call.name,
            args=records[-1].call.args,
            result=records[-1].result,
            count=len(records),
            earlier=tuple(results[line.number] for line in earlier),
            outdated=newest.read_only and newest.number < self.last_change,
        )
