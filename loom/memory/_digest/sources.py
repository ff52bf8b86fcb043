"""Turning messages into quotes, each credited to whoever wrote it."""

import re
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from attrs import evolve

from loom.codec import Json
from loom.memory._digest.pieces import SHORT, has_list
from loom.memory._digest.quotes import Kind, Quote, unquoted
from loom.memory._inner_calls import InnerCall
from loom.memory._ledger import Tools, call_text, paired
from loom.message import Assistant, Message, Text, ToolCall, ToolResult, ToolSpec, User
from loom.message.clip import block_text, compact_json, full_text

Numbered: TypeAlias = tuple[int, Message]
"""A message, after the number that references give it."""

REPLY = "assistant:"
"""The label of the model's own words."""

_LONGEST_ARGUMENT = 160  # characters, in a call's label
_LONGEST_QUOTED_ARGUMENT = 100_000  # A longer one is data that the model did not write.
_LOOKUP = re.compile(r"(?i:fetch|find|get|glob|grep|list|lookup|ls|read|search|view)(?![a-z])")
_ENTRY = re.compile(r"^m(\d+) ([a-z ,]+:|[^\n]*?\) (?:=|was given:)) (.*(?:\n> .*)*)", re.MULTILINE)


def quotes_of(messages: Iterable[Numbered], tools: Tools = ()) -> Iterator[Quote]:
    """A quote for each speaker's text in `messages`, and for each call with its result."""
    for number, message, call in paired(messages):
        if isinstance(message, ToolResult):
            yield from _inner_changes(number, message)
            text = full_text(message).strip() or "(empty)"
            error = " ERROR" if message.is_error else ""
            if call is None:
                yield Quote(number, Kind.OTHER, f"tool result:{error}", text)
            else:
                yield Quote(number, _kind(call, tools), f"{_brief(call)} ={error}", text, call)
            continue
        note = message.note if isinstance(message, User) else None
        directs = note is None and not isinstance(message, Assistant)
        said = "\n".join(block.text for block in message.content if isinstance(block, Text))
        if said.strip():
            speaker = "note" if note else message.role.value
            yield Quote(number, Kind.USER if directs else Kind.OTHER, f"{speaker}:", said.strip())
        for block in message.content:
            if isinstance(block, ToolCall):
                yield from _long_arguments(number, block)
            elif not isinstance(block, Text) and (text := block_text(block).strip()):
                yield Quote(number, Kind.OTHER, "attachment:", text)


def entries_in(digest: str, tools: Tools = ()) -> Iterator[Quote]:
    """A copy of each quote that an earlier digest shows."""
    for entry in _ENTRY.finditer(digest):
        number, label, text = int(entry[1]), entry[2], unquoted(entry[3])
        if label.endswith("="):
            call = ToolCall("", label.partition("(")[0])
            yield Quote(number, _kind(call, tools), label, text, call, is_copy=True)
        else:
            kind = Kind.USER if label in ("user:", "system:") else Kind.OTHER
            yield Quote(number, kind, label, text, is_copy=True)


def may_be_a_plan(quote: Quote) -> bool:
    """Whether the quote is a reply of the model's that holds a list."""
    return quote.label == REPLY and has_list(quote.text)


def _kind(call: ToolCall, tools: Tools) -> Kind:
    """Whether the call changes things. Where no `ToolSpec` says, the tool's name is the guess."""
    for tool in tools:
        if isinstance(tool, ToolSpec) and tool.name == call.name:
            return Kind.CHANGE if tool.changes_things else Kind.READ
    return Kind.READ if _LOOKUP.match(call.name) else Kind.CHANGE


def _inner_changes(number: int, result: ToolResult) -> Iterator[Quote]:
    """The changes that a tool made through other tools. Its reads are left to `recall`."""
    for inner in InnerCall.all_in(result):
        if inner.changes_things:
            label = f"{_brief(inner.call)} ={' ERROR' * inner.is_error}"
            yield Quote(number, Kind.CHANGE, label, inner.result.strip() or "(empty)", inner.call)


def _long_arguments(number: int, call: ToolCall) -> Iterator[Quote]:
    """What the model wrote through a call, such as a file, and the call's label leaves out."""
    for value in call.args.values() if len(str(call.args)) > SHORT else ():
        text = value.strip() if isinstance(value, str) else compact_json(value)
        if _LONGEST_ARGUMENT < len(text) <= _LONGEST_QUOTED_ARGUMENT:
            yield Quote(number, Kind.OTHER, f"{_brief(call)} was given:", text)


def _brief(call: ToolCall) -> str:
    """The call, with each long argument left out whole."""

    def shortened(value: Json) -> Json:
        if len(compact_json(value)) <= _LONGEST_ARGUMENT:
            return value
        if isinstance(value, dict):
            return {key: shortened(field) for key, field in list(value.items())[:12]} | (
                {"…": "…"} if len(value) > 12 else {}
            )
        if isinstance(value, list | tuple):
            return [*map(shortened, value[:3]), *(["…"] if len(value) > 3 else [])]
        return "…"

    whole = call_text(call)
    if len(whole) <= SHORT:
        return whole
    args = {name: shortened(value) for name, value in call.args.items()}
    brief = call_text(evolve(call, args=args, malformed_args=None))
    if args and len(brief) <= 2 * SHORT:
        return brief
    return call_text(ToolCall("", call.name[:64])).removesuffix(")") + "…)"
