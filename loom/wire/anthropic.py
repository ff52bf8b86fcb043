"""Anthropic's Messages format.

Its hints, beside those of `loom.wire._turns`:

- On a message, "list" says that one text came in a list, and "inline" marks a system message that
  came among the turns.
- On a result, "content" is "list" or "absent".
- On a block, "spacer" marks blank text that Claude wrote, "redacted" marks encrypted thinking, and
  "own_id" keeps a call's long id.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Literal, Self

from attrs import evolve

from loom.message import (
    Assistant,
    Block,
    Document,
    Image,
    Message,
    Opaque,
    StopReason,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    User,
    WireFormatError,
)
from loom.message.history import checked_messages
from loom.message.thinking import STALE
from loom.wire._calls import ILLEGAL_IN_ID, MAX_ID_LENGTH, CallIds, read_call
from loom.wire._files import (
    PDF,
    File,
    Spelling,
    is_public,
    media_type_of,
    placeholder_text,
    read_file,
    text_of,
    write_attachment,
)
from loom.wire._native import Hints, hints_of, make_native, unknown_fields, with_unknown_fields
from loom.wire._reading import (
    Item,
    Wire,
    content_parts,
    json_copy,
    nested,
    optional_nested,
    optional_string,
    read_each,
    string,
    token_count,
)
from loom.wire._turns import (
    EMPTY,
    Turn,
    add_turn,
    as_user_text,
    instruction_blocks,
    messages_of,
    turns_of,
)

__all__ = [
    "FORMAT",
    "SERVER_CALLS",
    "allows_thinking_budget",
    "from_anthropic",
    "is_signed",
    "read_block",
    "to_anthropic",
    "to_anthropic_blocks",
    "write_thinking",
    "write_tool",
]

FORMAT = "anthropic"
"""The name of this format in `Native` and `Opaque`."""

SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
"""The types of the calls that Anthropic runs itself. Their results come in the reply."""

_CLASSES: dict[str, type[System | User | Assistant]] = {
    "user": User,
    "assistant": Assistant,
    "system": System,
}
_STOP_REASONS = {
    "end_turn": StopReason.END,
    "stop_sequence": StopReason.END,
    "tool_use": StopReason.TOOL_CALLS,
    "max_tokens": StopReason.MAX_TOKENS,
    "model_context_window_exceeded": StopReason.MAX_TOKENS,
    "refusal": StopReason.REFUSAL,
    "pause_turn": StopReason.PAUSE,
}
_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")


def from_anthropic(
    messages: Iterable[Item],
    system: str | Iterable[Item] | None = None,
    *,
    after: Sequence[Message] = (),
    tools: Sequence[ToolSpec | Item] | None = None,
) -> tuple[Message, ...]:
    """Read a list of Anthropic messages, as dicts or as the SDK's objects.

    A whole response in the list is read with its usage and stop reason.

    Args:
        system: The request's instructions.
        after: When reading a reply, the window that it answers. With it, `to_anthropic` knows
            exactly when the reply's thinking may be sent again.
        tools: The tools that were sent with that window.

    Raises:
        WireFormatError: with the index of an item that is not in this format.
    """
    history: list[Message] = []
    if isinstance(system, str):
        history.append(System(system))
    elif system is not None:
        content = list(read_each(system, "Anthropic system block", read_block))
        history.append(System(content, native=make_native(FORMAT, list=True)))
    read = messages_of(FORMAT, read_each(messages, "Anthropic message", _read_turn), _same_side)
    history += read
    # A reply with nothing before it gives no way to tell what its thinking answered.
    is_fragment = not after and read and type(read[0]) is Assistant
    if is_fragment or Thinking not in {type(b) for message in read for b in message.content}:
        return tuple(history)
    request = _write([*after, *history], tools, stamp_from=len(after))
    return tuple(request.history[len(after) :])


def to_anthropic(
    history: Iterable[Message], tools: Sequence[ToolSpec | Item] | None = None
) -> Wire:
    """Write `history` as a request's "messages" and, if there are instructions, its "system".

    Thinking is left out if something ahead of it has changed. Pass the request's `tools` so that a
    change in them counts too.

    Raises:
        ConfigError: if `history` holds anything but Loom's messages.
    """
    request = _write(checked_messages(history), tools)
    for turn in request.bare:
        if len(content := turn["content"]) == 1 and len(content[0]) == 2 and "text" in content[0]:
            turn["content"] = content[0]["text"]
    return request.body()


def to_anthropic_blocks(history: Iterable[Message], tools: Sequence[Item]) -> Wire:
    """Like `to_anthropic`, but content is always a list, whose blocks can take breakpoints."""
    body = _write(list(history), tools).body()
    if isinstance(body.get("system"), str):
        body["system"] = [{"type": "text", "text": body["system"]}]
    return body


def read_block(data: Wire, *, alone: bool = False) -> Block:
    """Read one content block other than a tool result. `alone` says that it is its turn's only one.

    Raises WireFormatError if a block of a known type is malformed.
    """
    kind = string(data, "type")
    if kind == "text":
        text = string(data, "text")
        if len(data) == 2 and not text.isspace():
            return Text(text)
        # Claude itself writes white space between cited passages, and takes it back.
        spacer = text.isspace() and not alone
        return Text(
            text, native=make_native(FORMAT, unknown_fields(data, ("type", "text")), spacer=spacer)
        )
    if kind == "tool_use":
        id, name, args = string(data, "id"), string(data, "name"), data.get("input")
        extra = unknown_fields(data, ("type", "id", "name", "input"))
        if isinstance(args, dict):
            is_long = len(id) > MAX_ID_LENGTH and not ILLEGAL_IN_ID.search(id)
            return ToolCall(id, name, args, native=make_native(FORMAT, extra, own_id=is_long))
        return read_call(FORMAT, id, name, args, extra)
    if kind == "thinking":
        native = make_native(FORMAT, unknown_fields(data, ("type", "thinking", "signature")))
        return Thinking(
            string(data, "thinking"), optional_string(data, "signature") or None, native=native
        )
    if kind == "redacted_thinking":
        native = make_native(FORMAT, unknown_fields(data, ("type", "data")), redacted=True)
        return Thinking("", string(data, "data"), native=native)
    if kind in ("image", "document") and nested(data, "source").get("type") != "content":
        return _read_file(data, Image if kind == "image" else Document)
    return Opaque(FORMAT, json_copy(data))


def is_signed(block: Thinking) -> bool:
    """Whether Claude wrote the block. Other providers' reasoning is never sent to it."""
    return bool(block.signature) and (block.native is None or block.native.format == FORMAT)


def write_thinking(block: Thinking) -> Wire:
    """Write a thinking block for which `is_signed` is true."""
    hints = hints_of(block.native, FORMAT)
    if "redacted" in hints:
        return with_unknown_fields({"type": "redacted_thinking", "data": block.signature}, hints)
    data = {"type": "thinking", "thinking": block.text, "signature": block.signature}
    return with_unknown_fields(data, hints)


def write_tool(tool: ToolSpec) -> Wire:
    """Describe a tool for a request's "tools"."""
    described = {"description": tool.description} if tool.description else {}
    return {"name": tool.name, **described, "input_schema": {"type": "object", **tool.parameters}}


def allows_thinking_budget(messages: Sequence[Wire]) -> bool:
    """Whether a request with these `messages`, in Anthropic's format, may set a thinking budget.

    Claude rejects a budget in the middle of a tool loop whose first reply does not open with
    thinking, as happens when a trim has removed it.
    """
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


def _read_file(data: Wire, kind: type[File]) -> Block:
    source = nested(data, "source")
    spellings: dict[object, Spelling] = {"url": "url", "text": "text"}
    spelling = spellings.get(string(source, "type"), "base64")
    payload = source.get("url" if spelling == "url" else "data")
    media_type = source.get("media_type") or ("text/plain" if spelling == "text" else None)
    name = data.get("title")
    return read_file(FORMAT, data, _write_file, kind, payload, spelling, media_type, name)


def _read_result(data: Wire) -> ToolResult:
    content, failed = data.get("content"), data.get("is_error") is True
    form = None
    blocks: list[Block]
    if isinstance(content, str):
        blocks = [Text(content)]
    elif content is None:
        blocks, form = [], "absent"
    else:
        blocks = [read_block(block) for block in content_parts(content)]
        form = "list" if not blocks or _is_plain(blocks) else None
    extra = unknown_fields(
        data, ("type", "tool_use_id", "content", *(["is_error"] if failed else []))
    )
    native = make_native(FORMAT, extra, content=form)
    return ToolResult(blocks, string(data, "tool_use_id"), is_error=failed, native=native)


def _is_plain(blocks: list[Block] | list[Block | ToolResult]) -> bool:
    """Whether Loom writes these blocks as a bare string."""
    return len(blocks) == 1 and type(blocks[0]) is Text and blocks[0].native is None


def _write_text(block: Text) -> Wire | None:
    text = block.text
    if block.native is None:
        return {"type": "text", "text": text} if text and not text.isspace() else None
    hints = hints_of(block.native, FORMAT)
    if not text or (text.isspace() and "spacer" not in hints):
        return None
    return with_unknown_fields({"type": "text", "text": text}, hints)


def _write_input(blocks: Iterable[Block]) -> list[Wire]:
    """Write the blocks of a user message or a result."""
    written = []
    for block in blocks:
        if isinstance(block, Text):
            data = _write_text(block)
        else:
            data = write_attachment(FORMAT, block, _write_file)
            data = data or _write_text(Text(placeholder_text(block)))
        if data:
            written.append(data)
    return written


def _write_file(file: File) -> Wire | None:
    media_type = media_type_of(file)
    source: Wire
    if (text := text_of(file)) is not None:
        source = {"type": "text", "media_type": "text/plain", "data": text}
    elif media_type not in (_IMAGE_TYPES if isinstance(file, Image) else (PDF,)):
        return None
    elif file.data is not None:
        source = {"type": "base64", "media_type": media_type, "data": file.data}
    elif is_public(file):
        source = {"type": "url", "url": file.url}
    else:
        return None
    if isinstance(file, Image):
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, **({"title": file.name} if file.name else {})}


def _write_result(message: ToolResult, id: str) -> Wire:
    hints = hints_of(message.native, FORMAT)
    data: Wire = {"type": "tool_result", "tool_use_id": id}
    blocks = message.content
    if message.is_error:
        data["is_error"] = True
    if (
        len(blocks) == 1
        and type(blocks[0]) is Text
        and not (blocks[0].native or "content" in hints)
    ):
        data["content"] = blocks[0].text
    elif blocks or hints.get("content") != "absent":
        data["content"] = _write_input(blocks)
    if message.is_error and not data.get("content"):
        data["content"] = "Error"  # The API rejects an error that has no content.
    return with_unknown_fields(data, hints)


def _write_call(call: ToolCall, ids: CallIds) -> Wire:
    hints = hints_of(call.native, FORMAT)
    id = ids.for_call(call.id, as_read="own_id" in hints)
    data = {"type": "tool_use", "id": id, "name": call.name, "input": json_copy(call.args)}
    return with_unknown_fields(data, hints)


def _is_instruction(message: Message) -> bool:
    return type(message) is System and "outer" not in hints_of(message.native, FORMAT)


def _same_side(first: Message, second: Message) -> bool:
    return type(first) is type(second) or {type(first), type(second)} == {User, ToolResult}


def _read_turn(data: Wire) -> Turn:
    role, content = string(data, "role"), data.get("content")
    if role not in _CLASSES:
        raise WireFormatError(f"the role {role!r} is not user, assistant or system")
    if "tool_calls" in data:
        raise WireFormatError("`tool_calls` is a field of OpenAI's format; use from_openai")
    hints: Wire = {"inline": True} if role == "system" else {}
    is_response = data.get("type") == "message" and ("usage" in data or "model" in data)
    if len(data) > 2 and not is_response:
        hints["outer"] = unknown_fields(data, ("role", "content"))
    pieces: list[Block | ToolResult]
    if isinstance(content, str):
        pieces = [Text(content)]
    else:
        parts = content_parts(content)
        pieces = [
            _read_result(part)
            if part.get("type") == "tool_result" and role == "user"
            else read_block(part, alone=len(parts) == 1)
            for part in parts
        ]
        if _is_plain(pieces) and not is_response:
            hints["list"] = True
    reason = optional_string(data, "stop_reason") if is_response else None
    if not reason:
        return Turn(_CLASSES[role], pieces, hints)
    stop = _STOP_REASONS.get(reason, StopReason.OTHER)
    return Turn(_CLASSES[role], pieces, hints, stop, _read_usage(data), data.get("model"))


def _read_usage(response: Wire) -> Usage | None:
    counts = optional_nested(response, "usage")
    if not counts:
        return None
    read = token_count(counts, "cache_read_input_tokens")
    written = token_count(counts, "cache_creation_input_tokens")
    total = token_count(counts, "input_tokens") + read + written
    return Usage(total, token_count(counts, "output_tokens"), read, written)


def _fingerprint(value: object) -> str:
    return sha256(_canonical_json(value).encode()).hexdigest()[:24]


class _Prefix:
    """A running fingerprint of the request so far, for `Thinking.prefix`.

    It has the form "messages:tools", where the second half is empty if the tools are unknown.
    Claude ignores cache breakpoints and the division into turns, so the fingerprint does too.
    Stored thinking holds these fingerprints, so the way they are computed must not change.
    """

    def __init__(self, tools_fingerprint: Callable[[], str]) -> None:
        self._tools_fingerprint = tools_fingerprint
        self._tools: str | None = None
        self._messages = ""
        # Hashing is put off until it is needed, which in a history without thinking is never.
        self._unhashed: list[tuple[str, Sequence[Wire]]] = []

    def add(self, role: str, blocks: Sequence[Wire]) -> None:
        self._unhashed.append((role, blocks))

    def fingerprint(self) -> str:
        for role, blocks in self._unhashed:
            for block in blocks:
                hashed = {key: block[key] for key in block if key != "cache_control"}
                self._messages = _fingerprint((self._messages, role, hashed))
        self._unhashed.clear()
        if self._tools is None:
            self._tools = self._tools_fingerprint()
        return f"{self._messages}:{self._tools}"

    def compare(self, earlier: str | None) -> Literal["same", "changed", "unproven"]:
        """Say whether the request so far is the one that had the fingerprint `earlier`."""
        if earlier is None:
            return "unproven"
        messages, _, tools = self.fingerprint().partition(":")
        earlier_messages, _, earlier_tools = earlier.partition(":")
        if messages != earlier_messages or (tools and earlier_tools and tools != earlier_tools):
            return "changed"
        return "same" if tools == earlier_tools else "unproven"


def _write(
    history: list[Message], tools: Sequence[ToolSpec | Item] | None, stamp_from: int | None = None
) -> "_Request":
    """Write a request. If `stamp_from` is given, fingerprint the thinking from that index on."""

    def tools_fingerprint() -> str:
        if tools is None:
            return ""
        sent = [write_tool(t) if isinstance(t, ToolSpec) else json_copy(t) for t in tools]
        return _fingerprint([unknown_fields(tool, ("cache_control",)) for tool in sent])

    request = _Request(history, _Prefix(tools_fingerprint), stamp_from, trusting=True).write()
    if request.saw_change and request.took_on_trust:
        # What is known to have changed for one block has probably changed for the unproven ones.
        known = tools_fingerprint() or _newest_tools(history)
        request = _Request(history, _Prefix(lambda: known), stamp_from, trusting=False).write()
    return request


def _newest_tools(history: list[Message]) -> str:
    """Find the fingerprint of the tools that the newest thinking was written with, or ""."""
    prefixes = (b.prefix for m in reversed(history) for b in m.content if type(b) is Thinking)
    return next(filter(None, (prefix.partition(":")[2] for prefix in prefixes if prefix)), "")


class _Request:
    """Writes a history as a request, and decides which of its thinking Claude would accept.

    Thinking from the index `stamp_from` on has only just been read, so it is given its prefix in
    `history` and not checked. `trusting` sends thinking whose prefix cannot be checked.
    """

    def __init__(
        self, history: list[Message], prefix: _Prefix, stamp_from: int | None, *, trusting: bool
    ) -> None:
        self.history = list(history)
        self.system: str | list[Wire] | None = None
        self.turns: list[Wire] = []
        self.bare: list[Wire] = []  # The turns whose lone text may be written as a string.
        self.saw_change = self.took_on_trust = False
        self._prefix, self._trusting = prefix, trusting
        self._stamp_from = len(history) if stamp_from is None else stamp_from
        self._ids = CallIds(plain=True)
        self._server_calls: set[str] = set()

    def write(self) -> Self:
        history = self.history
        start = next((i for i, m in enumerate(history) if not _is_instruction(m)), len(history))
        self.system = self._system(history[:start])
        for index in range(start, len(history)):
            message = history[index]
            hints = hints_of(message.native, FORMAT)
            if isinstance(message, Assistant):
                self._assistant(index, message, hints)
            elif isinstance(message, ToolResult):
                result = _write_result(message, self._ids.for_result(message.call_id))
                self._add("user", [result], hints)
            elif isinstance(message, User):
                content = _write_input(message.content) or [{"type": "text", "text": EMPTY}]
                self._add("user", content, hints)
            elif "outer" in hints and not message.content:  # It changes a setting, such as effort.
                setting = with_unknown_fields({"role": "system", "content": []}, hints, "outer")
                self.turns.append(setting)
            elif "inline" in hints and self._takes_system(index):
                self._add("system", _write_input(message.content), hints)
            elif message.text.strip():
                self._add("user", [{"type": "text", "text": as_user_text(message)}], {})
        return self

    def body(self) -> Wire:
        system = {} if self.system is None else {"system": self.system}
        return {**system, "messages": self.turns}

    def _system(self, messages: list[Message]) -> str | list[Wire] | None:
        content = _write_input(instruction_blocks(FORMAT, messages))
        text = "\n\n".join([block["text"] for block in content if block.get("type") == "text"])
        self._prefix.add("system", [{"text": text}])
        if any("list" in hints_of(m.native, FORMAT) for m in messages):
            return content
        return content if any(len(block) > 2 for block in content) else text or None

    def _add(self, role: str, content: list[Wire], hints: Hints) -> None:
        if role != "assistant":  # A reply's blocks were added to the prefix one by one.
            self._prefix.add(role, tuple(content))
        opened = content and add_turn(self.turns, role, "content", content, hints, True)
        if opened and "list" not in hints:
            self.bare.append(self.turns[-1])

    def _takes_system(self, index: int) -> bool:
        """Whether a system turn is allowed here: after the user's turn, and before the reply."""
        history = self.history
        later = (history[i] for i in range(index, len(history)) if type(history[i]) is not System)
        after_user = bool(self.turns) and self.turns[-1]["role"] != "assistant"
        return after_user and not isinstance(next(later, None), User | ToolResult)

    def _assistant(self, index: int, message: Assistant, hints: Hints) -> None:
        stamped: list[Block] | None = [] if index >= self._stamp_from else None
        for blocks, turn_hints in turns_of(message, hints):
            content = []
            for block in blocks:
                if stamped is not None:
                    if isinstance(block, Thinking):
                        block = evolve(block, prefix=self._prefix.fingerprint())
                    stamped.append(block)
                if data := self._output(index, block):
                    content.append(data)
                    self._prefix.add("assistant", (data,))
            self._add("assistant", content, turn_hints)
        if stamped is not None:
            self.history[index] = evolve(message, content=stamped)

    def _output(self, index: int, block: Block) -> Wire | None:
        if isinstance(block, Text):
            return _write_text(block)
        if isinstance(block, ToolCall):
            return _write_call(block, self._ids)
        if isinstance(block, Thinking):
            sent = is_signed(block) and (index >= self._stamp_from or self._is_still_valid(block))
            return write_thinking(block) if sent else None
        if isinstance(block, Opaque):
            data: Wire = json_copy(block.data)
            return data if block.format == FORMAT and self._is_paired(index, data) else None
        return _write_text(Text(placeholder_text(block)))

    def _is_still_valid(self, block: Thinking) -> bool:
        if block.prefix == STALE:
            return False
        verdict = self._prefix.compare(block.prefix)
        self.saw_change |= verdict == "changed"
        self.took_on_trust |= verdict == "unproven"
        return verdict == "same" or (verdict == "unproven" and self._trusting)

    def _is_paired(self, index: int, data: Wire) -> bool:
        """False for a server tool's call or result whose other half was trimmed or never came."""
        if str(data.get("type")).endswith("_tool_result") and "tool_use_id" in data:
            # A finished reply at the very end is being read back, not sent.
            last = self.history[-1]
            is_paused = isinstance(last, Assistant) and last.stop_reason is StopReason.PAUSE
            is_final = index == len(self.history) - 1 and not is_paused
            return is_final or str(data["tool_use_id"]) in self._server_calls
        id = str(data.get("id"))
        if data.get("type") in SERVER_CALLS and self._is_abandoned(index, id):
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
