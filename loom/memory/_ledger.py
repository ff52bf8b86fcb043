"""The ledger: what each tool call returned."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from attrs import evolve, field, frozen

from loom.codec import JsonObject, Log
from loom.message import Assistant, Message, ToolCall, ToolResult, ToolSpec
from loom.message.clip import full_text
from loom.message.history import is_request, take_call, unknown_outcome

Tools: TypeAlias = Sequence[ToolSpec | Mapping[str, object]]
"""Tools as `ToolSpec`s, or as OpenAI's dicts."""

OUTDATED = " [may be outdated]"
"""The mark of a result that a later change may have overtaken."""

_canonical = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), sort_keys=True).encode


def reference(number: int) -> str:
    """How digests and clip marks name a message, and how `recall` is asked for it: "m12"."""
    return f"m{number}"


def call_text(call: ToolCall) -> str:
    """`tool(name=value)`. It is the same for the same arguments in any order."""
    # A model can make up any name, and one with spaces could pass for a speaker's words.
    tool = call.name if len(call.name.split()) == 1 else _canonical(call.name)
    if call.malformed_args is not None:
        return f"{tool}({_canonical(call.malformed_args)})"
    args = [f"{name}={_canonical(value)}" for name, value in sorted(call.args.items())]
    return f"{tool}({', '.join(args)})"


def changing_tools(tools: Tools) -> Callable[[str], bool]:
    """Says by name whether a tool may change things, as any may that `tools` does not describe."""
    reading = {
        tool.name for tool in tools if isinstance(tool, ToolSpec) and not tool.changes_things
    }
    return lambda name: name not in reading


def paired(
    messages: Iterable[tuple[int, Message]],
) -> Iterator[tuple[int, Message, ToolCall | None]]:
    """Each numbered message, with the call that it answers if it is a result.

    A call that was never answered gets an "outcome unknown" result, under its reply's number.
    """
    waiting: list[ToolCall] = []
    caller = 0
    for number, message in messages:
        if isinstance(message, ToolResult):
            yield number, message, take_call(waiting, message)
            continue
        yield from ((caller, unknown_outcome(call), call) for call in waiting)
        waiting, caller = list(message.tool_calls if isinstance(message, Assistant) else ()), number
        yield number, message, None
    yield from ((caller, unknown_outcome(call), call) for call in waiting)


@frozen
class LedgerEntry:
    """All that one call, with one set of arguments, has returned.

    Attributes:
        result: The newest result.
        count: How many times the call was made.
        earlier: The call's other results, oldest first, if it may change things. Two bookings
            are two facts, whereas a newer read replaces an older one.
        outdated: Whether it is a read from before a call that may have changed things.
    """

    name: str
    args: JsonObject
    result: ToolResult
    count: int
    earlier: tuple[ToolResult, ...]
    outdated: bool


@frozen
class _Record:
    """One call and its result. `key` is the call's text."""

    key: str
    call: ToolCall
    result: ToolResult


@frozen
class _Progress:
    """How far a ledger has read.

    Attributes:
        index: Where each call stands in `records`. Ledgers that grew from one another share it,
            and each ignores the positions past the end of its own records.
        waiting: The calls that have no result yet.
        last_change: The position of the newest record that may have changed things.
        fresh_from: Records from here on have had no change and no user message after them.
    """

    records: Log[_Record] = field(factory=Log)
    index: dict[str, list[int]] = field(factory=dict)
    waiting: tuple[ToolCall, ...] = ()
    last_change: int = -1
    fresh_from: int = 0


class Ledger:
    """An immutable record of tool calls and their results, with repeats collapsed.

    `tools` says which calls only read. A tool that it does not describe may change things.
    """

    def __init__(self, tools: Tools = ()) -> None:
        self._tools = tools
        self._progress = _Progress()

    @classmethod
    def from_messages(cls, history: Iterable[Message], tools: Tools = ()) -> "Ledger":
        """The ledger of `history`."""
        return cls(tools).add(*history)

    def add(self, *messages: Message) -> "Ledger":
        """This ledger with what `messages` add. It costs only those messages."""
        before, changes_things = self._progress, changing_tools(self._tools)
        waiting, last_change, fresh_from = [*before.waiting], before.last_change, before.fresh_from
        added: list[_Record] = []
        for message in messages:
            if isinstance(message, ToolResult):
                ended = [(call, message)] if (call := take_call(waiting, message)) else []
            else:
                ended = [(call, unknown_outcome(call)) for call in waiting]
                waiting = list(message.tool_calls if isinstance(message, Assistant) else ())
            for call, result in ended:
                if changes_things(call.name):
                    last_change = fresh_from = len(before.records) + len(added)
                added.append(_Record(call_text(call), call, result))
            if is_request(message):
                fresh_from = len(before.records) + len(added)

        records = before.records.extended(added)
        shared = records.grew_from(before.records)
        index = before.index if shared else {}
        for position in range(len(before.records) if shared else 0, len(records)):
            index.setdefault(records[position].key, []).append(position)
        grown = Ledger(self._tools)
        grown._progress = _Progress(records, index, tuple(waiting), last_change, fresh_from)
        return grown

    def get(self, name: str, args: JsonObject | None = None) -> LedgerEntry | None:
        """The entry for this call, whatever the order of its arguments, or None."""
        positions = self._positions(call_text(ToolCall("", name, args or {})))
        return self._entry(positions) if positions else None

    def reusable(self, call: ToolCall) -> ToolResult | None:
        """An earlier result that may stand in for running `call` again.

        That is a success of a `cache=True` tool, with neither a user message nor a call that may
        change things since.
        """
        if not any(
            isinstance(t, ToolSpec) and t.name == call.name and t.cache for t in self._tools
        ):
            return None
        positions = self._positions(call_text(call))
        if not positions or positions[-1] < self._progress.fresh_from:
            return None
        result = self._progress.records[positions[-1]].result
        return None if result.is_error else result

    def render(self) -> str:
        """A line `tool(args) = result` for each distinct call, ordered by their newest results."""
        lines = []
        for positions in sorted(self._calls(), key=lambda positions: positions[-1]):
            entry = self._entry(positions)
            line = f"{self._progress.records[positions[-1]].key} = {_outcome(entry.result)}"
            if entry.count > 1:
                line += f" [{entry.count} calls]"
            if entry.earlier:
                line += f" [earlier: {' | '.join(map(_outcome, reversed(entry.earlier)))}]"
            if entry.outdated:
                line += OUTDATED
            # A tool's output must not be able to start a line of its own.
            lines.append("\\n".join(line.splitlines()))
        return "\n".join(lines)

    def __iter__(self) -> Iterator[LedgerEntry]:
        return map(self._entry, self._calls())

    def __len__(self) -> int:
        return len(self._calls())

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Ledger) else NotImplemented

    def __repr__(self) -> str:
        return f"<Ledger of {len(self._progress.records)} calls>"

    def __getstate__(self) -> dict[str, object]:
        # The shared index names the calls of other ledgers too, so a copy gets its own.
        own = {self._progress.records[positions[0]].key: positions for positions in self._calls()}
        return {**vars(self), "_progress": evolve(self._progress, index=own)}

    def _positions(self, key: str) -> list[int]:
        positions = self._progress.index.get(key, [])
        return positions[: bisect_left(positions, len(self._progress.records))]

    def _calls(self) -> list[list[int]]:
        """The positions of each distinct call's records."""
        return list(filter(None, map(self._positions, list(self._progress.index))))

    def _entry(self, positions: list[int]) -> LedgerEntry:
        records = [self._progress.records[position] for position in positions]
        call, result = records[-1].call, records[-1].result
        changes_things = changing_tools(self._tools)(call.name)
        distinct = {_outcome(record.result): record.result for record in records}
        del distinct[_outcome(result)]
        return LedgerEntry(
            name=call.name,
            args=call.args,
            result=result,
            count=len(records),
            earlier=tuple(distinct.values()) if changes_things else (),
            outdated=not changes_things and positions[-1] < self._progress.last_change,
        )


def _outcome(result: ToolResult) -> str:
    text = full_text(result) or "(empty)"
    return f"ERROR {text}" if result.is_error else text
