"""Anthropic's Messages API: turns, ids, and which thinking may still be sent."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import evolve

from loom.message.blocks import Block, Opaque, Text, Thinking, ToolCall
from loom.message.errors import WireFormatError
from loom.message.messages import Assistant, Message, StopReason, System, ToolResult, User
from loom.message.spec import ToolSpec
from loom.message.thinking import STALE, Prefix, digest
from loom.message.wire import anthropic_blocks as blocks
from loom.message.wire import media
from loom.message.wire.anthropic_blocks import FORMAT
from loom.message.wire.calls import CallIds
from loom.message.wire.native import hints_of, keep, restored, unknown
from loom.message.wire.reading import (
    Item,
    Wire,
    content_parts,
    copied,
    only_messages,
    read_each,
    string,
)
from loom.message.wire.turns import (
    EMPTY,
    Turn,
    add_turn,
    as_user_text,
    instruction_blocks,
    messages_of,
    steps_of,
)

_KINDS: dict[str, type[System | User | Assistant]] = {
    "user": User,
    "assistant": Assistant,
    "system": System,
}
_INPUTS = (User, ToolResult)


def from_anthropic(
    messages: Iterable[Item],
    system: str | Iterable[Item] | None = None,
    *,
    after: Sequence[Message] = (),
    tools: Sequence[ToolSpec | Item] | None = None,
) -> tuple[Message, ...]:
    """Read Anthropic messages: dicts, or the SDK's objects.

    To read a reply, give the window that it answers as `after`, and the `tools` that were sent.
    `to_anthropic` then knows exactly when the reply's thinking may be sent again.
    """
    history: list[Message] = []
    if isinstance(system, str):
        history.append(System(system))
    elif system is not None:
        content = list(read_each(system, "Anthropic system block", blocks.read_block))
        history.append(System(content, native=keep(FORMAT, list=True)))
    read = messages_of(FORMAT, read_each(messages, "Anthropic message", _read_turn), _same_side)
    history += read
    is_fragment = not after and read and type(read[0]) is Assistant
    if is_fragment or Thinking not in {type(b) for message in read for b in message.content}:
        return tuple(history)
    request = _write([*after, *history], tools, stamp_from=len(after))
    return tuple(request.history[len(after) :])


def to_anthropic(
    history: Iterable[Message], tools: Sequence[ToolSpec | Item] | None = None
) -> Wire:
    """Write a request's "messages" and, if there are instructions, its "system".

    Thinking is left out where something ahead of it has changed. Give the request's `tools` for
    a change in them to count too.
    """
    request = _write(only_messages(history), tools)
    for turn in request.bare:
        if len(content := turn["content"]) == 1 and len(content[0]) == 2 and "text" in content[0]:
            turn["content"] = content[0]["text"]
    return request.body()


def to_anthropic_blocks(history: Iterable[Message], tools: Sequence[Item]) -> Wire:
    """As `to_anthropic`, with no bare strings, so that a cache breakpoint reshapes nothing."""
    body = _write(list(history), tools).body()
    if isinstance(body.get("system"), str):
        body["system"] = [{"type": "text", "text": body["system"]}]
    return body


def write_tool(tool: ToolSpec) -> Wire:
    described = {"description": tool.description} if tool.description else {}
    return {"name": tool.name, **described, "input_schema": {"type": "object", **tool.parameters}}


def allows_thinking_budget(messages: Sequence[Wire]) -> bool:
    """False in a tool turn that does not open with thinking, where a manual budget is rejected."""
    opening = None
    for turn in reversed(messages):
        content = turn["content"]
        kinds = ["text"] if isinstance(content, str) else [block["type"] for block in content]
        if turn["role"] == "assistant":
            opening = kinds[0] if kinds else "text"
        elif turn["role"] == "user" and set(kinds) != {"tool_result"}:
            if opening not in (None, "thinking", "redacted_thinking"):
                return False
            if "tool_result" not in kinds:
                break
    return opening in (None, "thinking", "redacted_thinking")


def _is_instruction(message: Message) -> bool:
    return type(message) is System and "outer" not in hints_of(message.native, FORMAT)


def _same_side(first: Message, second: Message) -> bool:
    return type(first) is type(second) or (type(first) in _INPUTS and type(second) in _INPUTS)


def _read_turn(data: Wire) -> Turn:
    role, content = string(data, "role"), data.get("content")
    if role not in _KINDS:
        raise WireFormatError(f"the role {role!r} is not user, assistant or system")
    if "tool_calls" in data:
        raise WireFormatError("`tool_calls` is a field of OpenAI's format; use from_openai")
    hints: Wire = {"inline": True} if role == "system" else {}
    is_reply = data.get("type") == "message" and ("usage" in data or "model" in data)
    if len(data) > 2 and not is_reply:
        hints["outer"] = unknown(data, ("role", "content"))
    if isinstance(content, str):
        return Turn(_KINDS[role], [Text(content)], hints)
    parts = content_parts(content)
    pieces: list[Block | ToolResult] = [
        blocks.read_result(part)
        if part.get("type") == "tool_result" and role == "user"
        else blocks.read_block(part, alone=len(parts) == 1)
        for part in parts
    ]
    if blocks.is_plain(pieces) and not is_reply:
        hints["list"] = True
    return Turn(_KINDS[role], pieces, hints)


def _write(
    history: list[Message], tools: Sequence[ToolSpec | Item] | None, stamp_from: int | None = None
) -> "_Request":
    def tools_digest() -> str:
        sent = [write_tool(t) if isinstance(t, ToolSpec) else copied(t) for t in tools or ()]
        return "" if tools is None else digest([unknown(t, ("cache_control",)) for t in sent])

    request = _Request(history, Prefix(tools_digest), stamp_from, trusting=True)
    if request.saw_change and request.took_on_trust:
        # What is known to have changed for one block has probably changed for the unproven ones.
        known = tools_digest() or _newest_tools(history)
        request = _Request(history, Prefix(lambda: known), stamp_from, trusting=False)
    return request


def _newest_tools(history: list[Message]) -> str:
    marks = (b.prefix or "" for m in reversed(history) for b in m.content if type(b) is Thinking)
    return next(filter(None, (mark.partition(":")[2] for mark in marks)), "")


class _Request:
    """One pass over a history. From `stamp_from` on, thinking is given its prefix, not checked."""

    def __init__(
        self, history: list[Message], prefix: Prefix, stamp_from: int | None, *, trusting: bool
    ) -> None:
        self.history = list(history)
        self.turns: list[Wire] = []
        self.bare: list[Wire] = []  # The turns whose lone text may be written as a string.
        self.saw_change = self.took_on_trust = False
        self._prefix, self._trusting = prefix, trusting
        self._stamp_from = len(history) if stamp_from is None else stamp_from
        self._ids = CallIds(plain=True)
        self._server_calls: set[str] = set()
        start = next((i for i, m in enumerate(history) if not _is_instruction(m)), len(history))
        self.system = self._system(history[:start])
        for index in range(start, len(history)):
            message = history[index]
            hints = hints_of(message.native, FORMAT)
            if isinstance(message, Assistant):
                self._assistant(index, message, hints)
            elif isinstance(message, ToolResult):
                result = blocks.write_result(message, self._ids.for_result(message.call_id))
                self._add("user", [result], hints)
            elif isinstance(message, User):
                content = blocks.write_input(message.content) or [{"type": "text", "text": EMPTY}]
                self._add("user", content, hints)
            elif "outer" in hints and not message.content:  # It changes a setting, such as effort.
                self.turns.append(restored({"role": "system", "content": []}, hints, "outer"))
            elif "inline" in hints and self._takes_system(index):
                self._add("system", blocks.write_input(message.content), hints)
            elif message.text.strip():
                self._add("user", [{"type": "text", "text": as_user_text(message)}], {})

    def body(self) -> Wire:
        system = {} if self.system is None else {"system": self.system}
        return {**system, "messages": self.turns}

    def _system(self, messages: list[Message]) -> str | list[Wire] | None:
        content = blocks.write_input(instruction_blocks(FORMAT, messages))
        text = "\n\n".join([block["text"] for block in content if block.get("type") == "text"])
        self._prefix.pending += ("system", {"text": text})
        if any("list" in hints_of(m.native, FORMAT) for m in messages):
            return content
        return content if any(len(block) > 2 for block in content) else text or None

    def _add(self, role: str, content: list[Wire], hints: Mapping[str, Any]) -> None:
        if role != "assistant":
            self._prefix.pending += (role, *content)
        opened = content and add_turn(self.turns, role, "content", content, hints, True)
        if opened and "list" not in hints:
            self.bare.append(self.turns[-1])

    def _takes_system(self, index: int) -> bool:
        history = self.history
        later = (history[i] for i in range(index, len(history)) if type(history[i]) is not System)
        after_user = bool(self.turns) and self.turns[-1]["role"] != "assistant"
        return after_user and not isinstance(next(later, None), User | ToolResult)

    def _assistant(self, index: int, message: Assistant, hints: Mapping[str, Any]) -> None:
        stamped: list[Block] | None = [] if index >= self._stamp_from else None
        pending = self._prefix.pending
        for step, step_hints in steps_of(message, hints):
            content = []
            for block in step:
                if stamped is not None:
                    if isinstance(block, Thinking):
                        block = evolve(block, prefix=self._prefix.mark())
                    stamped.append(block)
                if data := self._output(index, block):
                    content.append(data)
                    pending += ("assistant", data)
            self._add("assistant", content, step_hints)
        if stamped is not None:
            self.history[index] = evolve(message, content=stamped)

    def _output(self, index: int, block: Block) -> Wire | None:
        if isinstance(block, Text):
            return blocks.write_text(block)
        if isinstance(block, ToolCall):
            return blocks.write_call(block, self._ids)
        if isinstance(block, Thinking):
            sent = blocks.is_signed(block) and (index >= self._stamp_from or self._holds(block))
            return blocks.write_thinking(block) if sent else None
        if isinstance(block, Opaque):
            data: Wire = copied(block.data)
            return data if block.format == FORMAT and self._is_paired(index, data) else None
        return blocks.write_text(Text(media.stand_in(block)))

    def _holds(self, block: Thinking) -> bool:
        if block.prefix == STALE:
            return False
        verdict = self._prefix.compare(block.prefix)
        self.saw_change |= verdict == "changed"
        self.took_on_trust |= verdict == "unproven"
        return verdict == "same" or (verdict == "unproven" and self._trusting)

    def _is_paired(self, index: int, data: Wire) -> bool:
        """False for half of a server tool's exchange, as a cut or an interruption leaves it."""
        if str(data.get("type")).endswith("_tool_result") and "tool_use_id" in data:
            # A finished reply at the very end is being read back, not sent.
            last = self.history[-1]
            is_paused = isinstance(last, Assistant) and last.stop_reason is StopReason.PAUSE
            is_final = index == len(self.history) - 1 and not is_paused
            return is_final or str(data["tool_use_id"]) in self._server_calls
        id = str(data.get("id"))
        if data.get("type") in blocks.SERVER_CALLS and self._is_abandoned(index, id):
            return False
        self._server_calls.add(id)
        return True

    def _is_abandoned(self, index: int, id: str) -> bool:
        """Whether the user speaks again before this server call has its result."""
        for later in map(self.history.__getitem__, range(index, len(self.history))):
            if isinstance(later, User):
                return True
            if id in (b.data.get("tool_use_id") for b in later.content if type(b) is Opaque):
                break
        return False
