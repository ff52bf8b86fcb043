"""OpenAI's Chat Completions format, which many other servers copy.

Its hints (see `loom.wire._native`):

- On a message, "content" is "list", "null" or "absent", and "role" is "developer" or "function".
- On a text or thinking block, "field" names the message's field that held it, and "refusal" marks
  a refusal part.
- On a call, "custom" and "legacy" mark a custom tool and the old `function_call`. "inner" has the
  function's unknown fields, "spelling" the arguments' exact text, and "any_name" keeps the name.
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
    Note,
    Opaque,
    Role,
    StopReason,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolSpec,
    User,
    WireFormatError,
)
from loom.message.history import checked_messages
from loom.wire._calls import arguments_text, function_name, legal_id, read_call
from loom.wire._files import (
    PDF,
    File,
    Spelling,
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
    content_parts,
    json_copy,
    nested,
    optional_string,
    read_each,
    string,
)
from loom.wire._replies import make_reply, read_openai_usage

__all__ = [
    "FORMAT",
    "REASONING_FIELDS",
    "from_openai",
    "is_reasoning",
    "read_completion",
    "to_openai",
    "write_function",
]

FORMAT = "openai"
"""The name of this format in `Native` and `Opaque`."""

REASONING_FIELDS = ("reasoning_content", "reasoning")
"""The fields in which compatible servers return a model's thinking."""

# How the notes that a trim must keep begin. Strict servers refuse any field that could mark them.
_NOTE_OPENINGS: dict[Note, str] = {
    "summary": "[Summary of the earlier conversation, written by a model. ",
    "digest": "[Record of earlier events",
}

# Fields of an assistant message that are held as a block, so that counters price them.
_OPAQUE_REASONING = ("reasoning_details", "thinking_blocks")
_OPAQUE_FIELDS = (*_OPAQUE_REASONING, "audio")
_PLAIN_CLASSES: dict[str, type[System | User | Assistant]] = {
    "system": System,
    "user": User,
    "assistant": Assistant,
}
_ROLES = {role: role.value for role in Role}
_STOP_REASONS = {
    "stop": StopReason.END,
    "eos": StopReason.END,
    "tool_calls": StopReason.TOOL_CALLS,
    "function_call": StopReason.TOOL_CALLS,
    "length": StopReason.MAX_TOKENS,
    "model_length": StopReason.MAX_TOKENS,
    "content_filter": StopReason.REFUSAL,
    "sensitive": StopReason.REFUSAL,
}
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}


def from_openai(messages: Iterable[Item]) -> tuple[Message, ...]:
    """Read a list of Chat Completions messages, as dicts or as the SDK's objects.

    A whole completion in the list is read as its first choice, with its usage and stop reason.
    A summary or a digest of Loom's is known by its heading, and read as a note.

    Raises:
        WireFormatError: with the index of an item that is not in this format.
    """
    return _with_notes(list(read_each(messages, "OpenAI message", _read_message)))


def to_openai(history: Iterable[Message]) -> list[Written]:
    """Write `history` as a list of Chat Completions messages.

    Each is a plain dict, and type checkers accept the list wherever the SDK's own TypedDicts
    are expected.

    Raises:
        ConfigError: if `history` holds anything but Loom's messages.
    """
    written: list[Wire] = []
    files: list[Wire] = []  # Results hold only text, so their files follow in a user message.
    for message in checked_messages(history):
        if files and not isinstance(message, ToolResult):
            written.append({"role": "user", "content": files})
            files = []
        if data := _write_plain(message):
            written.append(data)
            continue
        hints = hints_of(message.native, FORMAT)
        if isinstance(message, Assistant):
            data = _write_assistant(message, hints)
            if len(data) == 2 and data["content"] is None and "content" not in hints:
                continue
        elif isinstance(message, ToolResult):
            data = _write_result(message, hints, files)
        else:
            role = hints.get("role") or ("user" if isinstance(message, User) else "system")
            data = {"role": role, "content": _write_content(message.content, hints)}
        if hints:
            if hints.get("content") == "absent" and not data["content"]:
                del data["content"]
            with_unknown_fields(data, hints)
        written.append(data)
    if files:
        written.append({"role": "user", "content": files})
    return cast("list[Written]", written)


def read_completion(response: Wire) -> Assistant:
    """Read the first choice of a whole response. Raises WireFormatError if there is none."""
    choices = as_dicts(response.get("choices"), "choices")
    if not choices:
        raise WireFormatError("`choices` is empty")
    # Servers add many empty fields, which others refuse when the message is sent back.
    message = nested(choices[0], "message")
    fields = {key: value for key, value in message.items() if value not in (None, "", [], {})}
    if message.get("reasoning_content") == "":  # DeepSeek refuses a call that comes back without.
        fields["reasoning_content"] = ""
    reason = optional_string(choices[0], "finish_reason") or "stop"
    stop = _STOP_REASONS.get(reason, StopReason.OTHER)
    return make_reply(
        [_read_assistant({"content": None, **fields, "role": "assistant"})],
        StopReason.REFUSAL if fields.get("refusal") else stop,
        read_openai_usage(response, "prompt_tokens", "completion_tokens"),
        response.get("model"),
    )


def is_reasoning(block: Block) -> bool:
    """Whether `block` holds only reasoning: Thinking, or a compatible server's own form of it."""
    if isinstance(block, Opaque) and block.format == FORMAT:
        fields = block.data.keys()
        return block.data.get("type") == "thinking" or fields <= set(_OPAQUE_REASONING)
    return isinstance(block, Thinking)


def write_function(tool: ToolSpec) -> Wire:
    """Describe a tool as a function, in the form that both of OpenAI's formats use."""
    described = {"description": tool.description} if tool.description else {}
    return {"name": tool.name, **described, "parameters": {"type": "object", **tool.parameters}}


def _with_notes(history: list[Message]) -> tuple[Message, ...]:
    """Mark the first message that begins as a summary does, and likewise for a digest.

    A user can type a heading too, so the newest user message is always left as the request.
    """
    users = [(index, message) for index, message in enumerate(history) if type(message) is User]
    for note, opening in _NOTE_OPENINGS.items():
        for index, message in users[:-1]:
            if message.text.startswith(opening):
                history[index] = evolve(message, note=note)
                break
    return tuple(history)


def _read_message(data: Wire) -> Message:
    role, content = data.get("role"), data.get("content")
    if role is None and "choices" in data:
        return read_completion(data)
    if type(content) is str and len(data) == 2 and string(data, "role") in _PLAIN_CLASSES:
        return _PLAIN_CLASSES[data["role"]](content)  # The commonest message, read quickly.
    if role == "assistant":
        return _read_assistant(data)
    if role in ("tool", "function"):
        return _read_result(data)
    blocks, form = _read_content(data)
    if role not in ("user", "system", "developer"):
        raise WireFormatError(
            f"the role {string(data, 'role')!r} is not system, developer, user, assistant or tool"
        )
    if form == "absent":
        raise WireFormatError("`content` is missing")
    extra = unknown_fields(data, ("role", "content"))
    native = make_native(FORMAT, extra, content=form, role=role == "developer" and role)
    if role == "user":
        return User(blocks, native=native)
    return System(blocks, native=native)


def _read_result(data: Wire) -> ToolResult:
    blocks, form = _read_content(data)
    if data["role"] == "function":  # The old form, which has the function's name and no id.
        extra = unknown_fields(data, ("role", "content"))
        native = make_native(FORMAT, extra, content=form, role="function")
        return ToolResult(blocks, string(data, "name"), native=native)
    extra = unknown_fields(data, ("role", "content", "tool_call_id"))
    native = make_native(FORMAT, extra, content=form) if extra or form else None
    return ToolResult(blocks, string(data, "tool_call_id"), native=native)


def _read_content(data: Wire) -> tuple[list[Block], str | None]:
    """Read the blocks, and the hint "content" if Loom would write them in another form."""
    content = data.get("content")
    if isinstance(content, str):
        return [Text(content)], None
    if content is None:
        return [], "null" if "content" in data else "absent"
    blocks = [_read_part(part) for part in content_parts(content)]
    if all(type(block) is Text for block in blocks):
        usual = len(blocks) > 1 and data.get("role") != "assistant"
    else:
        usual = data.get("role") == "user"
    return blocks, None if usual else "list"


def _read_part(part: Wire) -> Block:
    kind = string(part, "type")
    if kind in ("text", "refusal"):
        native = make_native(
            FORMAT, unknown_fields(part, ("type", kind)), refusal=kind == "refusal"
        )
        return Text(string(part, kind), native=native)
    if kind == "image_url":
        url = part[kind] if isinstance(part.get(kind), str) else string(nested(part, kind), "url")
        return read_file(FORMAT, part, _write_file, Image, url, "url")
    if kind == "input_audio":
        audio = nested(part, kind)
        media_type = f"audio/{audio.get('format', 'wav')}".replace("mp3", "mpeg")
        payload = string(audio, "data")
        return read_file(FORMAT, part, _write_file, Audio, payload, "base64", media_type)
    if kind == "file" and "file" in part:
        file = nested(part, kind)
        data, name = file.get("file_data"), file.get("filename")
        spelling: Spelling = "url" if str(data).startswith("http") else "base64"
        return read_file(FORMAT, part, _write_file, Document, data, spelling, name=name)
    if kind in ("tool_use", "tool_result"):
        raise WireFormatError(f"`{kind}` is a block of Anthropic's format; use from_anthropic")
    return Opaque(FORMAT, json_copy(part))


def _read_assistant(data: Wire) -> Assistant:
    blocks, form = _read_content(data)
    calls = data.get("tool_calls")
    extra = unknown_fields(
        data, ("role", "content", "tool_calls") if calls else ("role", "content")
    )
    if extra:
        for field in REASONING_FIELDS:
            if extra.get(field) and isinstance(extra[field], str):
                blocks.insert(
                    0, Thinking(extra.pop(field), native=make_native(FORMAT, field=field))
                )
        if fields := {field: extra.pop(field) for field in _OPAQUE_FIELDS if extra.get(field)}:
            blocks.append(Opaque(FORMAT, fields))
        if extra.get("refusal") and isinstance(extra["refusal"], str):
            blocks.append(Text(extra.pop("refusal"), native=make_native(FORMAT, field="refusal")))
        if extra.get("function_call"):
            old = nested(extra, "function_call")
            name = string(old, "name")
            blocks.append(read_call(FORMAT, name, name, old.get("arguments"), legacy=True))
            del extra["function_call"]
    if calls:
        blocks += [_read_call(call) for call in as_dicts(calls, "tool_calls")]
        form = None if form == "null" else form
    return Assistant(
        blocks, native=make_native(FORMAT, extra, content=form) if extra or form else None
    )


def _read_call(data: Wire) -> ToolCall:
    id = string(data, "id")
    if data.get("type") == "custom":
        custom = nested(data, "custom")
        native = make_native(FORMAT, unknown_fields(data, ("id", "type", "custom")), custom=True)
        return ToolCall(id, string(custom, "name"), {"input": custom.get("input")}, native=native)
    function = nested(data, "function")
    name, arguments = string(function, "name"), function.get("arguments")
    if len(data) == 3 and len(function) == 2 and "type" in data:
        return read_call(FORMAT, id, name, arguments)
    extra = unknown_fields(data, ("id", "type", "function"))
    inner = unknown_fields(function, ("name", "arguments"))
    return read_call(FORMAT, id, name, arguments, extra, inner=inner)


def _write_plain(message: Message) -> Wire | None:
    """Write the commonest message quickly: one text, with no hints. None for any other."""
    content = message.content
    if message.native or len(content) != 1 or type(block := content[0]) is not Text or block.native:
        return None
    if isinstance(message, ToolResult):
        return {"role": "tool", "tool_call_id": legal_id(message.call_id), "content": block.text}
    return {"role": _ROLES[message.role], "content": block.text}


def _write_content(blocks: Sequence[Block], hints: Hints) -> str | list[Wire] | None:
    form = hints.get("content")
    if form != "list":
        if not blocks:
            return None if form else ""
        if len(blocks) == 1 and type(blocks[0]) is Text:
            return blocks[0].text
    return [_write_part(block) for block in blocks]


def _write_part(block: Block) -> Wire:
    if isinstance(block, Text):
        hints = hints_of(block.native, FORMAT)
        kind = "refusal" if "refusal" in hints else "text"
        return with_unknown_fields({"type": kind, kind: block.text}, hints)
    part = write_attachment(FORMAT, block, _write_file)
    return part or {"type": "text", "text": placeholder_text(block)}


def _write_file(file: File) -> Wire | None:
    if isinstance(file, Image) and is_public(file):
        return {"type": "image_url", "image_url": {"url": url_of(file)}}
    media_type = media_type_of(file)
    if file.data is not None and media_type in _AUDIO_FORMATS:
        audio = {"data": file.data, "format": _AUDIO_FORMATS[media_type]}
        return {"type": "input_audio", "input_audio": audio}
    if file.data is not None and media_type == PDF:
        name = file.name or "document.pdf"
        return {"type": "file", "file": {"file_data": url_of(file), "filename": name}}
    return None


def _write_result(message: ToolResult, hints: Hints, files: list[Wire]) -> Wire:
    content = _write_content(message.content, hints)
    if "role" in hints:
        return {"role": hints["role"], "content": content}
    id = legal_id(message.call_id)
    parts = content if isinstance(content, list) and "content" not in hints else []
    if moved := [part for part in parts if part["type"] != "text"]:
        files += [{"type": "text", "text": f"Returned by tool call {id}:"}, *moved]
        texts = [part["text"] for part in parts if part["type"] == "text"]
        content = "\n".join(texts) or "The result is attached below."
    return {"role": "tool", "tool_call_id": id, "content": content}


def _write_assistant(message: Assistant, hints: Hints) -> Wire:
    data: Wire = {"role": "assistant", "content": None}
    parts: list[Wire] | None = [] if hints.get("content") == "list" else None
    for block in message.content:
        if isinstance(block, ToolCall):
            _write_call(block, data)
        elif isinstance(block, Opaque) and block.format != FORMAT:
            continue
        elif isinstance(block, Opaque) and "type" not in block.data:
            data.update(json_copy(block.data))
        elif isinstance(block, Text | Thinking) and "field" in hints_of(block.native, FORMAT):
            data[hints_of(block.native, FORMAT)["field"]] = block.text
        elif isinstance(block, Thinking):
            continue
        elif parts is not None:
            parts.append(_write_part(block))
        else:
            text = block.text if isinstance(block, Text) else placeholder_text(block)
            data["content"] = (data["content"] or "") + text
    if parts is not None:
        data["content"] = parts
    return data


def _write_call(call: ToolCall, message: Wire) -> None:
    hints = hints_of(call.native, FORMAT)
    if "custom" in hints:
        kind, body = "custom", {"name": call.name, "input": call.args.get("input", call.args_json)}
    else:
        kind = "function"
        body = {"name": function_name(call, hints), "arguments": arguments_text(call, hints)}
    if "legacy" in hints:
        message["function_call"] = body
    else:
        data = {
            "id": legal_id(call.id),
            "type": kind,
            kind: with_unknown_fields(body, hints, "inner"),
        }
        message.setdefault("tool_calls", []).append(with_unknown_fields(data, hints))
