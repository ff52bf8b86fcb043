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
from loom.message.wire.reading import (
    Item,
    Wire,
    as_dicts,
    copied,
    optional_string,
    read_each,
    string,
)


def from_openai_responses(items: str | Iterable[Item]) -> tuple[Message, ...]:
    """Read Responses items, of input or of output: dicts, or the SDK's objects."""
    if isinstance(items, str):
        return (User(items),)
    history: list[Message] = []
    run: list[Block] = []
    item_ids: list[object] = []

    def end_run(*, followed: bool) -> None:
        if run:
            reasoned = any(type(block) is Thinking for block in run)
            dangling = followed and type(run[-1]) is Thinking
            native = keep(FORMAT, chain=reasoned and item_ids.copy(), dangling=dangling)
            history.append(Assistant(run, native=native))
            run.clear()
            item_ids.clear()

    def read(item: Wire) -> None:
        if (message := _read_input(item)) is None:
            run.extend(_read_output(item, after_text=bool(run) and type(run[-1]) is Text))
            item_ids.append(optional_string(item, "id"))
        else:
            end_run(followed=True)
            history.append(message)

    read_each(items, "Responses item", read)
    end_run(followed=False)
    return tuple(history)


def to_openai_responses(history: Iterable[Message]) -> list[Wire]:
    """Write Responses input items."""
    items: list[Wire] = []
    ids = CallIds()
    item_ids: set[object] = set()
    custom_calls: set[str] = set()
    messages = list(history)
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
            item: Wire = {"call_id": ids.for_call(block.id), "name": block.name}
            if "custom" in hints:
                item.update(type="custom_tool_call", input=block.args.get("input", block.args_json))
                custom_calls.add(item["call_id"])
            else:
                item.update(type="function_call", arguments=arguments_text(block, hints))
            run.append(restored(item, hints))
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
