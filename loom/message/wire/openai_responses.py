"""The input and output items of OpenAI's Responses API.

A run of items on the model's side is one assistant message, so that no cut parts reasoning from
what it led to.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from loom.message.blocks import Block, Opaque, Text, Thinking, ToolCall
from loom.message.errors import WireFormatError
from loom.message.messages import Assistant, Message, System, ToolResult, User
from loom.message.wire import media
from loom.message.wire import openai_responses_parts as parts
from loom.message.wire.calls import CallIds, arguments_text, read_call
from loom.message.wire.native import hints_of, keep, restored, unknown
from loom.message.wire.openai_responses_parts import FORMAT
from loom.message.wire.reading import Item, Wire, as_dicts, copied, read_each, string


def from_openai_responses(items: str | Iterable[Item]) -> tuple[Message, ...]:
    """Read Responses items, of input or of output: dicts, or the SDK's objects."""
    if isinstance(items, str):
        return (User(items),)
    history: list[Message] = []
    run: list[Block] = []

    def end_run(*, followed: bool) -> None:
        if run:
            reasoned = any(type(block) is Thinking for block in run)
            dangling = followed and type(run[-1]) is Thinking
            history.append(
                Assistant(run, native=keep(FORMAT, reasoned=reasoned, dangling=dangling))
            )
            run.clear()

    def read(item: Wire) -> None:
        if (message := _read_input(item)) is None:
            run.extend(_read_output(item, after_text=bool(run) and type(run[-1]) is Text))
        else:
            end_run(followed=True)
            history.append(message)

    read_each(items, "Responses item", read)
    end_run(followed=False)
    return tuple(history)


def to_openai_responses(history: Iterable[Message]) -> list[Wire]:
    """Write Responses input items."""
    writer = _Writer()
    messages = list(history)
    for index, message in enumerate(messages, 1):
        hints = hints_of(message.native, FORMAT)
        if isinstance(message, Assistant):
            writer.assistant(message, hints, last=index == len(messages))
        elif isinstance(message, ToolResult):
            writer.result(message, hints)
        elif "bare" in hints:
            writer.items += [copied(b.data) for b in message.content if isinstance(b, Opaque)]
        else:
            role = hints.get("role") or ("user" if isinstance(message, User) else "system")
            content = parts.write_input(message.content, hints)
            writer.add(restored({"role": role, "content": content}, hints))
    return writer.items


def _read_input(item: Wire) -> Message | None:
    """The message for an item that is not on the model's side."""
    role, kind = item.get("role"), item.get("type")
    if kind in ("function_call_output", "custom_tool_call_output"):
        blocks, is_list = parts.read_input(item, "output")
        extra = unknown(item, ("type", "call_id", "output"))
        native = keep(FORMAT, extra, list=is_list)
        return ToolResult(blocks, string(item, "call_id"), native=native)
    if role == "tool" or "tool_calls" in item:
        raise WireFormatError("this is a Chat Completions message; use from_openai")
    if role in (None, "assistant"):
        return None
    if role not in ("user", "system", "developer"):
        raise WireFormatError(f"the role {role!r} is not system, developer, user or assistant")
    if kind in (None, "message"):
        blocks, is_list = parts.read_input(item, "content")
        extra = unknown(item, ("role", "content"))
        native = keep(FORMAT, extra, list=is_list, role=role == "developer" and role)
    else:
        blocks, native = [Opaque(FORMAT, copied(item))], keep(FORMAT, bare=True)
    return User(blocks, native=native) if role == "user" else System(blocks, native=native)


def _read_output(item: Wire, *, after_text: bool) -> list[Block]:
    kind = item.get("type")
    if kind == "function_call":
        extra = unknown(item, ("type", "call_id", "name", "arguments"))
        id, name = string(item, "call_id"), string(item, "name")
        return [read_call(FORMAT, id, name, item.get("arguments"), extra)]
    if kind == "custom_tool_call":
        native = keep(FORMAT, unknown(item, ("type", "call_id", "name", "input")), custom=True)
        args = {"input": item.get("input")}
        return [ToolCall(string(item, "call_id"), string(item, "name"), args, native=native)]
    if kind == "reasoning":
        return [parts.read_reasoning(item)]
    if kind is None and "role" not in item and "id" not in item:
        raise WireFormatError("it has neither a `role` nor a `type`")
    content = item.get("content")
    if kind not in (None, "message") or content in (None, []):
        return [Opaque(FORMAT, copied(item))]
    outer = unknown(item, ("role", "content"))
    if isinstance(content, str):
        native = keep(FORMAT, outer=outer, opens=bool(after_text or outer or not content))
        return [Text(content, native=native)]
    return [
        parts.read_output(part, {"listed": True} | ({} if i else {"opens": True, "outer": outer}))
        for i, part in enumerate(as_dicts(content, "content"))
    ]


class _Writer:
    def __init__(self) -> None:
        self.items: list[Wire] = []
        self._ids = CallIds(unique=True)
        self._item_ids: set[str] = set()
        self._custom_calls: set[str] = set()
        # An item's id is rejected without the reasoning that came before it.
        self._lost_reasoning = False

    def add(self, item: Wire) -> None:
        if (id := item.get("id")) is not None:
            if id in self._item_ids or self._lost_reasoning:
                del item["id"]
            else:
                self._item_ids.add(id)
        self.items.append(item)

    def result(self, message: ToolResult, hints: Mapping[str, Any]) -> None:
        id = self._ids.for_result(message.call_id)
        kind = "custom_tool_call_output" if id in self._custom_calls else "function_call_output"
        output = parts.write_input(message.content, hints)
        self.add(restored({"type": kind, "call_id": id, "output": output}, hints))

    def assistant(self, message: Assistant, hints: Mapping[str, Any], *, last: bool) -> None:
        items, start = self.items, len(self.items)
        self._lost_reasoning = "reasoned" in hints and not any(
            type(block) is Thinking for block in message.content
        )
        for block in message.content:
            if isinstance(block, ToolCall):
                self._call(block)
            elif isinstance(block, Thinking):
                self._reasoning(block)
            elif not isinstance(block, Opaque) or (block.format == FORMAT and "part" in block.data):
                self._part(block, items[-1] if len(items) > start else {})
            elif block.format == FORMAT:
                self._opaque(copied(block.data))
        self._lost_reasoning = False
        if not last and "dangling" not in hints:
            while len(items) > start and items[-1].get("type") == "reasoning":
                items.pop()  # Reasoning that led to nothing is rejected.

    def _opaque(self, item: Wire) -> None:
        """A hosted tool's item needs its id, so it is left out where that would be rejected."""
        is_hosted = "id" in item and not item.get("call_id") and item.get("type") != "compaction"
        if item.get("id") not in self._item_ids and not (is_hosted and self._lost_reasoning):
            self._item_ids.add(item.get("id") or "")
            self.items.append(item)

    def _reasoning(self, block: Thinking) -> None:
        if hints_of(block.native, FORMAT):
            item = parts.write_reasoning(block)
            self._lost_reasoning = item.get("id") in self._item_ids
            if not self._lost_reasoning:
                self.add(item)

    def _call(self, call: ToolCall) -> None:
        hints = hints_of(call.native, FORMAT)
        item: Wire = {"call_id": self._ids.for_call(call.id), "name": call.name}
        if "custom" in hints:
            item.update(type="custom_tool_call", input=call.args.get("input"))
            self._custom_calls.add(item["call_id"])
        else:
            item.update(type="function_call", arguments=arguments_text(call, hints))
        self.add(restored(item, hints))

    def _part(self, block: Block, previous: Wire) -> None:
        hints: Mapping[str, Any]
        hints = block.data if isinstance(block, Opaque) else hints_of(block.native, FORMAT)
        content: str | list[Wire]
        if "listed" in hints:
            content = [parts.write_output(block, hints)]
        else:
            content = block.text if isinstance(block, Text) else media.stand_in(block)
        same_kind = previous.get("role") and type(previous.get("content")) is type(content)
        if same_kind and "opens" not in hints:
            previous["content"] += content
        elif content or hints:
            self.add(restored({"role": "assistant", "content": content}, hints, "outer"))
