"""The input and output items of OpenAI's Responses API.

A run of items on the model's side is one assistant message, so that no cut parts reasoning from
what it led to.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from attrs import evolve

from loom.message.blocks import Block, Opaque, Text, Thinking, ToolCall
from loom.message.errors import WireFormatError
from loom.message.messages import Assistant, Message, System, ToolResult, User
from loom.message.wire import media
from loom.message.wire import openai_responses_parts as parts
from loom.message.wire.calls import MAX_ID_LENGTH, CallIds, arguments_text, function_name, read_call
from loom.message.wire.native import hints_of, keep, restored, unknown
from loom.message.wire.openai_responses_parts import FORMAT
from loom.message.wire.reading import (
    Item,
    Wire,
    as_dicts,
    copied,
    only_messages,
    optional_string,
    read_each,
    string,
)


def from_openai_responses(items: str | Iterable[Item]) -> tuple[Message, ...]:
    """Read Responses items, of input or of output: dicts, or the SDK's objects."""
    if isinstance(items, str):
        return (User(items),)
    history: list[Message] = []
    run = _Run()
    for item, read in read_each(items, "Responses item", _read_item):
        if isinstance(read, list):
            if run.is_answered and not _is_answer(item):
                history += run.end(followed=False)
            run.add(item, read)
        else:
            history += (*run.end(followed=True), read)
    return (*history, *run.end(followed=False))


class _Run:
    """Neighbouring items on the model's side.

    The calls of built-in tools that the application runs, such as a shell, stay in one run with
    their outputs. The run ends there, so that a long loop of them can be cut between its rounds.
    """

    def __init__(self) -> None:
        self.is_answered = False
        self._blocks: list[Block] = []
        self._ids: list[object] = []
        self._call_ids: set[str] = set()

    def add(self, item: Wire, blocks: list[Block]) -> None:
        match self._blocks[-1:], blocks:
            case [Text()], [Text(text, native=None)]:  # It is not to be joined to the last item.
                blocks = [Text(text, native=keep(FORMAT, opens=True))]
            case _, [ToolCall(id) as call] if len(id) <= MAX_ID_LENGTH:
                if id in self._call_ids:  # Some servers restart their ids in each reply.
                    native = keep(FORMAT, **hints_of(call.native, FORMAT), own_id=True)
                    blocks = [evolve(call, native=native)]
                self._call_ids.add(id)
        self._blocks += blocks
        self._ids.append(item.get("id"))
        self.is_answered = _is_answer(item)

    def end(self, *, followed: bool) -> tuple[Assistant, ...]:
        blocks, ids = self._blocks, self._ids
        if not blocks:
            return ()
        self._blocks, self._ids, self.is_answered = [], [], False
        if Thinking not in map(type, blocks):
            return (Assistant(blocks),)
        dangling = followed and type(blocks[-1]) is Thinking
        return (Assistant(blocks, native=keep(FORMAT, chain=ids, dangling=dangling)),)


def _is_answer(item: Wire) -> bool:
    """Whether the application wrote this output. The server gives its own an id."""
    is_output = str(item.get("type")).endswith(("_output", "_approval_response"))
    return is_output and (not item.get("id") or item["type"] == "local_shell_call_output")


def _read_item(item: Wire) -> tuple[Wire, Message | list[Block]]:
    return item, _read_input(item) or _read_output(item)


def to_openai_responses(history: Iterable[Message]) -> list[Wire]:
    """Write Responses input items."""
    items: list[Wire] = []
    ids = CallIds()
    item_ids: set[object] = set()
    custom_calls: set[str] = set()
    messages = only_messages(history)
    for index, message in enumerate(messages, 1):
        hints = hints_of(message.native, FORMAT)
        if isinstance(message, Assistant):
            run = _write_run(message, ids, custom_calls)
            if any("id" in item for item in run) or hints:
                run = _accepted(run, hints, item_ids, last=index == len(messages))
            items += run
        elif isinstance(message, ToolResult):
            id = ids.for_result(message.call_id)
            kind = "custom_tool_call_output" if id in custom_calls else "function_call_output"
            output = parts.write_input(message.content, hints)
            items.append(restored({"type": kind, "call_id": id, "output": output}, hints))
        elif "bare" in hints and len(message.content) == 1 and type(message.content[0]) is Opaque:
            items.append(copied(message.content[0].data))
        else:
            role = hints.get("role") or ("user" if isinstance(message, User) else "system")
            content = parts.write_input(message.content, hints)
            items.append(restored({"role": role, "content": content}, hints))
    return items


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


def _read_output(item: Wire) -> list[Block]:
    kind = item.get("type")
    optional_string(item, "id")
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
        return [parts.read_picture(item) or Opaque(FORMAT, copied(item))]
    outer = unknown(item, ("role", "content"))
    if isinstance(content, str):
        native = keep(FORMAT, outer=outer, opens=bool(outer or not content))
        return [Text(content, native=native)]
    return [
        parts.read_output(part, {"listed": True} | ({} if i else {"opens": True, "outer": outer}))
        for i, part in enumerate(as_dicts(content, "content"))
    ]


def _write_run(message: Assistant, ids: CallIds, custom_calls: set[str]) -> list[Wire]:
    run: list[Wire] = []
    for block in message.content:
        if isinstance(block, Opaque):
            if block.format == FORMAT and "part" in block.data:
                _add_part(run, block, block.data)
            elif block.format == FORMAT:
                run.append(copied(block.data))
            continue
        hints = hints_of(block.native, FORMAT)
        if isinstance(block, ToolCall):
            id = ids.for_call(block.id, as_read="own_id" in hints)
            item: Wire = {"call_id": id, "name": block.name}
            if "custom" in hints:
                item.update(type="custom_tool_call", input=block.args.get("input", block.args_json))
                custom_calls.add(item["call_id"])
            else:
                name, arguments = function_name(block, hints), arguments_text(block, hints)
                item.update(type="function_call", name=name, arguments=arguments)
            run.append(restored(item, hints))
        elif "part" in hints and media.is_file(block):
            run.append(media.from_template(hints["part"], block))
        elif not isinstance(block, Thinking):
            _add_part(run, block, hints)
        elif hints:
            run.append(parts.write_reasoning(block))
    return run


def _add_part(run: list[Wire], block: Block, hints: Mapping[str, Any]) -> None:
    content: str | list[Wire]
    if "listed" in hints:
        content = [parts.write_output(block, hints)]
    else:
        content = block.text if isinstance(block, Text) else media.stand_in(block)
    last = run[-1] if run and "opens" not in hints else {}
    if "role" in last and type(last.get("content")) is type(content):
        last["content"] += content
    elif content or hints:
        run.append(restored({"role": "assistant", "content": content}, hints, "outer"))


def _accepted(
    run: list[Wire], hints: Mapping[str, Any], seen: set[object], *, last: bool
) -> list[Wire]:
    """Reasoning and the ids of the items around it are accepted all together or not at all."""
    chain = [item.get("id") for item in run]
    if chain != list(hints.get("chain", chain)) or not seen.isdisjoint(chain):
        # Reasoning and hosted tools' items cannot go without their ids.
        kept = (i for i in run if i.get("call_id") or "role" in i or i.get("type") == "compaction")
        return [unknown(item, ("id",)) for item in kept]
    seen.update(filter(None, chain))
    while run and run[-1].get("type") == "reasoning" and not (last or "dangling" in hints):
        run.pop()  # It led to nothing, which is rejected too.
    return run
