"""The input and output items of OpenAI's Responses API.

Neighbouring items on the model's side are read as one assistant message, so that a trim never
separates reasoning from what it led to. The hints (see `loom.wire._native`):

- On an input, "list" says that one text came in a list, "role" is "developer", and "bare" marks an
  unknown item that has a role but is no message.
- On a reply with reasoning, "chain" lists its items' ids, and "dangling" says that it ended on
  reasoning and was accepted so.
- On a reply's text, "opens" marks the start of an item, "outer" has that item's unknown fields,
  "listed" says that the text was a part in a list, and "refusal" marks a refusal.
- On thinking, "item" is the reasoning item with each text replaced by its length.
- On a call, "custom" marks a custom tool and "own_id" keeps a repeated id. "spelling" has the
  arguments' exact text, and "any_name" keeps the name.
"""

from collections.abc import Iterable, Sequence
from typing import cast

from attrs import evolve

from loom.message import (
    Assistant,
    Audio,
    Block,
    Document,
    Image,
    Message,
    Native,
    Opaque,
    StopReason,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    User,
    WireFormatError,
)
from loom.message.history import checked_messages
from loom.wire._calls import MAX_ID_LENGTH, CallIds, arguments_text, function_name, read_call
from loom.wire._files import (
    PDF,
    File,
    Spelling,
    from_template,
    is_file,
    is_public,
    media_type_of,
    placeholder_text,
    read_file,
    url_of,
    write_attachment,
)
from loom.wire._native import Hints, hints_of, make_native, unknown_fields, with_unknown_fields
from loom.wire._reading import (
    Item,
    Wire,
    Written,
    as_dicts,
    json_copy,
    optional_nested,
    optional_string,
    read_each,
    string,
)
from loom.wire._replies import make_reply, read_openai_usage

__all__ = ["FORMAT", "from_openai_responses", "read_response", "to_openai_responses"]

FORMAT = "openai_responses"
"""The name of this format in `Native` and `Opaque`."""

_INCOMPLETE = {"max_output_tokens": StopReason.MAX_TOKENS, "content_filter": StopReason.REFUSAL}
_GAP = "\n\n"  # Between the pieces of a reasoning item.


def from_openai_responses(items: str | Iterable[Item]) -> tuple[Message, ...]:
    """Read a list of Responses items, of input or of output, as dicts or as the SDK's objects.

    A whole response in the list is read as one reply, with its usage and stop reason. A string in
    place of the list is one user message.

    Raises:
        WireFormatError: with the index of an item that is not in this format.
    """
    if isinstance(items, str):
        return (User(items),)
    history: list[Message] = []
    reply = _ReplyItems()
    for item, read in read_each(items, "Responses item", _read_item):
        if isinstance(read, list):
            if reply.is_answered and not _is_answer(item):
                history += reply.end(followed=False)
            reply.add(item, read)
        else:
            history += (*reply.end(followed=True), read)
    return (*history, *reply.end(followed=False))


def to_openai_responses(history: Iterable[Message]) -> list[Written]:
    """Write `history` as a list of Responses input items.

    Each is a plain dict, and type checkers accept the list wherever the SDK's own TypedDicts
    are expected.

    Raises:
        ConfigError: if `history` holds anything but Loom's messages.
    """
    items: list[Wire] = []
    ids = CallIds()
    item_ids: set[object] = set()
    custom_calls: set[str] = set()
    messages = checked_messages(history)
    for index, message in enumerate(messages, 1):
        hints = hints_of(message.native, FORMAT)
        if isinstance(message, Assistant):
            reply = _write_reply(message, ids, custom_calls)
            if any("id" in item for item in reply) or hints:
                reply = _accepted(reply, hints, item_ids, last=index == len(messages))
            items += reply
        elif isinstance(message, ToolResult):
            id = ids.for_result(message.call_id)
            kind = "custom_tool_call_output" if id in custom_calls else "function_call_output"
            output = _write_content(message.content, hints)
            items.append(
                with_unknown_fields({"type": kind, "call_id": id, "output": output}, hints)
            )
        elif "bare" in hints and len(message.content) == 1 and type(message.content[0]) is Opaque:
            items.append(json_copy(message.content[0].data))
        else:
            role = hints.get("role") or ("user" if isinstance(message, User) else "system")
            content = _write_content(message.content, hints)
            items.append(with_unknown_fields({"role": role, "content": content}, hints))
    return cast("list[Written]", items)


def read_response(response: Wire) -> Assistant:
    """Read a whole response as one reply. Raises WireFormatError if its output is malformed."""
    output = as_dicts(response.get("output"), "output")
    read = from_openai_responses(output)
    texts = (block for message in read for block in message.content if type(block) is Text)
    if response.get("status") not in (None, "", "completed"):
        reason = optional_string(optional_nested(response, "incomplete_details"), "reason")
        stop = _INCOMPLETE.get(reason or "", StopReason.OTHER)
    elif any("refusal" in hints_of(text.native, FORMAT) for text in texts):
        stop = StopReason.REFUSAL
    else:
        stop = StopReason.END
    usage = read_openai_usage(response, "input_tokens", "output_tokens")
    return make_reply(read, stop, usage, response.get("model"))


def _read_content(item: Wire, key: str) -> tuple[list[Block], bool]:
    """Read the blocks under `key`, and whether they need the hint "list"."""
    if not isinstance(item.get(key), list | tuple):
        return [Text(string(item, key))], False
    blocks = [_read_input_part(part) for part in as_dicts(item[key], key)]
    return blocks, not blocks or (len(blocks) == 1 and type(blocks[0]) is Text)


def _read_input_part(part: Wire) -> Block:
    kind = string(part, "type")
    if kind == "input_text":
        return Text(
            string(part, "text"), native=make_native(FORMAT, unknown_fields(part, ("type", "text")))
        )
    if kind == "input_image":
        return read_file(FORMAT, part, _write_file, Image, part.get("image_url"), "url")
    if kind == "input_file":
        spelling: Spelling = "url" if part.get("file_url") else "base64"
        payload, name = part.get("file_url") or part.get("file_data"), part.get("filename")
        return read_file(FORMAT, part, _write_file, Document, payload, spelling, name=name)
    return Opaque(FORMAT, json_copy(part))


def _write_content(blocks: Sequence[Block], hints: Hints) -> str | list[Wire]:
    if "list" not in hints:
        if not blocks:
            return ""
        if len(blocks) == 1 and type(blocks[0]) is Text:
            return blocks[0].text
    return [_write_input_part(block) for block in blocks]


def _write_input_part(block: Block) -> Wire:
    if isinstance(block, Text):
        return with_unknown_fields(
            {"type": "input_text", "text": block.text}, hints_of(block.native, FORMAT)
        )
    part = write_attachment(FORMAT, block, _write_file)
    return part or {"type": "input_text", "text": placeholder_text(block)}


def _write_file(file: File) -> Wire | None:
    media_type = media_type_of(file)
    if isinstance(file, Audio) or media_type.startswith("video/") or not is_public(file):
        return None
    if isinstance(file, Image):
        return {"type": "input_image", "image_url": url_of(file), "detail": "auto"}
    if file.data is None:
        return {"type": "input_file", "file_url": file.url}
    if file.name is None and media_type != PDF:
        return None
    name = file.name or "document.pdf"
    return {"type": "input_file", "file_data": url_of(file), "filename": name}


def _read_output_part(part: Wire, hints: Wire) -> Block:
    """Read one part of an assistant item. `hints` say how to put the item together again."""
    kind = string(part, "type")
    if kind not in ("output_text", "input_text", "text", "refusal"):
        return Opaque(FORMAT, {"part": json_copy(part), **hints})
    key = "refusal" if kind == "refusal" else "text"
    native = make_native(FORMAT, unknown_fields(part, (key,)), refusal=kind == "refusal", **hints)
    return Text(string(part, key), native=native)


def _write_output_part(block: Block, hints: Hints) -> Wire:
    if isinstance(block, Text):
        return with_unknown_fields({"refusal" if "refusal" in hints else "text": block.text}, hints)
    part: Wire = json_copy(hints["part"])
    return part


def _read_picture(item: Wire) -> Block | None:
    """Read an item with a screenshot or a generated image as an Image, to price it as one."""
    output = item.get("output")
    if isinstance(output, dict) and isinstance(url := output.get("image_url"), str):
        return read_file(FORMAT, item, _write_file, Image, url, "url")
    if item.get("type") == "image_generation_call" and isinstance(data := item.get("result"), str):
        return read_file(FORMAT, item, _write_file, Image, data, "base64")
    return None


def _read_reasoning(item: Wire) -> Thinking:
    """Join the texts of a reasoning item. The item is kept with their lengths in their place."""
    signature = optional_string(item, "encrypted_content") or None
    rest = unknown_fields(item, ("encrypted_content",) if signature else ())
    texts = []
    for piece in _pieces(rest):
        texts.append(string(piece, "text"))
        piece["text"] = len(texts[-1])
    return Thinking(_GAP.join(texts), signature, native=Native(FORMAT, {"item": rest}))


def _write_reasoning(block: Thinking) -> Wire:
    item: Wire = json_copy(hints_of(block.native, FORMAT)["item"])
    start = 0
    for piece in _pieces(item):
        end = start + piece["text"]
        piece["text"], start = block.text[start:end], end + len(_GAP)
    if block.signature:
        item["encrypted_content"] = block.signature
    return item


def _pieces(item: Wire) -> list[Wire]:
    lists = [as_dicts(item.get(key) or [], key) for key in ("summary", "content")]
    return [piece for pieces in lists for piece in pieces if "text" in piece]


class _ReplyItems:
    """Collects neighbouring items on the model's side into one assistant message.

    A built-in tool that the application runs, such as a shell, has its call and its output in the
    same message. The message ends there, so that a long loop can be trimmed between its rounds.
    """

    def __init__(self) -> None:
        self.is_answered = False
        self._blocks: list[Block] = []
        self._ids: list[object] = []
        self._call_ids: set[str] = set()

    def add(self, item: Wire, blocks: list[Block]) -> None:
        match self._blocks[-1:], blocks:
            case [Text()], [Text(text, native=None)]:  # It is not to be joined to the last item.
                blocks = [Text(text, native=make_native(FORMAT, opens=True))]
            case _, [ToolCall(id) as call] if len(id) <= MAX_ID_LENGTH:
                if id in self._call_ids:  # Some servers restart their ids in each reply.
                    native = make_native(FORMAT, **hints_of(call.native, FORMAT), own_id=True)
                    blocks = [evolve(call, native=native)]
                self._call_ids.add(id)
        self._blocks += blocks
        self._ids.append(item.get("id"))
        self.is_answered = _is_answer(item)

    def end(self, *, followed: bool) -> tuple[Assistant, ...]:
        """Finish the message, if there is one. `followed` says that an input comes next."""
        blocks, ids = self._blocks, self._ids
        if not blocks:
            return ()
        self._blocks, self._ids, self.is_answered = [], [], False
        if Thinking not in map(type, blocks):
            return (Assistant(blocks),)
        dangling = followed and type(blocks[-1]) is Thinking
        return (Assistant(blocks, native=make_native(FORMAT, chain=ids, dangling=dangling)),)


def _is_answer(item: Wire) -> bool:
    """Whether the application wrote this output. The server gives its own an id."""
    is_output = str(item.get("type")).endswith(("_output", "_approval_response"))
    return is_output and (not item.get("id") or item["type"] == "local_shell_call_output")


def _read_item(item: Wire) -> tuple[Wire, Message | list[Block]]:
    if "type" not in item and isinstance(item.get("output"), list):
        return item, read_response(item)
    return item, _read_input(item) or _read_output(item)


def _read_input(item: Wire) -> Message | None:
    """Read an item on the application's side. None if it is on the model's side."""
    role, kind = item.get("role"), item.get("type")
    if kind in ("function_call_output", "custom_tool_call_output"):
        blocks, is_list = _read_content(item, "output")
        extra = unknown_fields(item, ("type", "call_id", "output"))
        native = make_native(FORMAT, extra, list=is_list)
        return ToolResult(blocks, string(item, "call_id"), native=native)
    if role == "tool" or "tool_calls" in item:
        raise WireFormatError("this is a Chat Completions message; use from_openai")
    if role in (None, "assistant"):
        return None
    if role not in ("user", "system", "developer"):
        raise WireFormatError(f"the role {role!r} is not system, developer, user or assistant")
    if kind in (None, "message"):
        blocks, is_list = _read_content(item, "content")
        extra = unknown_fields(item, ("role", "content"))
        native = make_native(FORMAT, extra, list=is_list, role=role == "developer" and role)
    else:
        blocks, native = [Opaque(FORMAT, json_copy(item))], make_native(FORMAT, bare=True)
    return User(blocks, native=native) if role == "user" else System(blocks, native=native)


def _read_output(item: Wire) -> list[Block]:
    kind = item.get("type")
    optional_string(item, "id")
    if kind == "function_call":
        extra = unknown_fields(item, ("type", "call_id", "name", "arguments"))
        id, name = string(item, "call_id"), string(item, "name")
        return [read_call(FORMAT, id, name, item.get("arguments"), extra)]
    if kind == "custom_tool_call":
        native = make_native(
            FORMAT, unknown_fields(item, ("type", "call_id", "name", "input")), custom=True
        )
        args = {"input": item.get("input")}
        return [ToolCall(string(item, "call_id"), string(item, "name"), args, native=native)]
    if kind == "reasoning":
        return [_read_reasoning(item)]
    if kind is None and "role" not in item and "id" not in item:
        raise WireFormatError("it has neither a `role` nor a `type`")
    content = item.get("content")
    if kind not in (None, "message") or content in (None, []):
        return [_read_picture(item) or Opaque(FORMAT, json_copy(item))]
    outer = unknown_fields(item, ("role", "content"))
    if isinstance(content, str):
        native = make_native(FORMAT, outer=outer, opens=bool(outer or not content))
        return [Text(content, native=native)]
    return [
        _read_output_part(part, {"listed": True} | ({} if i else {"opens": True, "outer": outer}))
        for i, part in enumerate(as_dicts(content, "content"))
    ]


def _write_reply(message: Assistant, ids: CallIds, custom_calls: set[str]) -> list[Wire]:
    items: list[Wire] = []
    for block in message.content:
        if isinstance(block, Opaque):
            if block.format == FORMAT and "part" in block.data:
                _add_part(items, block, block.data)
            elif block.format == FORMAT:
                items.append(json_copy(block.data))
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
            items.append(with_unknown_fields(item, hints))
        elif "part" in hints and is_file(block):
            items.append(from_template(hints["part"], block))
        elif not isinstance(block, Thinking):
            _add_part(items, block, hints)
        elif hints:
            items.append(_write_reasoning(block))
    return items


def _add_part(items: list[Wire], block: Block, hints: Hints) -> None:
    content: str | list[Wire]
    if "listed" in hints:
        content = [_write_output_part(block, hints)]
    else:
        content = block.text if isinstance(block, Text) else placeholder_text(block)
    last = items[-1] if items and "opens" not in hints else {}
    if "role" in last and type(last.get("content")) is type(content):
        last["content"] += content
    elif content or hints:
        items.append(with_unknown_fields({"role": "assistant", "content": content}, hints, "outer"))


def _accepted(items: list[Wire], hints: Hints, seen: set[object], *, last: bool) -> list[Wire]:
    """Drop what the API would reject from a reply's items.

    It accepts reasoning only with the very items that it came with, and accepts each id only once
    (`seen`). If either fails, the reply goes without its reasoning and its ids.
    """
    chain = [item.get("id") for item in items]
    if chain != list(hints.get("chain", chain)) or not seen.isdisjoint(chain):
        # Reasoning and hosted tools' items cannot go without their ids.
        kept = (
            i for i in items if i.get("call_id") or "role" in i or i.get("type") == "compaction"
        )
        return [unknown_fields(item, ("id",)) for item in kept]
    seen.update(filter(None, chain))
    while items and items[-1].get("type") == "reasoning" and not (last or "dangling" in hints):
        items.pop()  # It led to nothing, which is rejected too.
    return items
