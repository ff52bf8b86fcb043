"""Pydantic AI's messages as Loom's, and a window of them back again.

A response is one Loom message, and so is each part of a request that the model reads.
"""

from base64 import b64decode
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from attrs import evolve
from pydantic_ai import messages as host
from pydantic_core import to_jsonable_python

from loom.integrations._mirror import Shown
from loom.message import (
    Assistant,
    Audio,
    Block,
    Document,
    Image,
    Media,
    Message,
    Native,
    Opaque,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Usage,
    User,
)
from loom.message.clip import block_text
from loom.message.thinking import STALE
from loom.wire import File, hints_of, read_call

FORMAT = "pydantic-ai"
UNPROMPTED = "loom_unprompted"  # In the metadata of the first response of a run with no prompt.
_MEDIA: dict[str, type[File]] = {"image": Image, "audio": Audio}
_FILES = (
    host.AudioUrl,
    host.BinaryContent,
    host.DocumentUrl,
    host.ImageUrl,
    host.UploadedFile,
    host.VideoUrl,
)
# Records of changed tools, settings and instructions, which hold for the rest of a conversation.
_STANDING = (
    host.CapabilityLoadDeltaPart,
    host.InstructionBaselinePart,
    host.InstructionCapabilityPart,
    host.InstructionDeltaPart,
    host.ModelSettingsDeltaPart,
    host.ToolAvailabilityDeltaPart,
)


class FlatHistory(NamedTuple):
    """A Pydantic AI history, split into entries that each become one Loom message.

    Attributes:
        history: The original messages.
        entries: The responses, and the parts of the requests.
        owners: For each entry, the index in `history` of the message that it came from.
        standing: The parts that every window must hold, each with the index of its message.
    """

    history: Sequence[host.ModelMessage]
    entries: list[Any]
    owners: list[int]
    standing: list[tuple[int, host.ModelRequestPart]]


class ToolContent(NamedTuple):
    """What a tool added through `ToolReturn(content=...)`. The host stores it as a user prompt."""

    part: host.UserPromptPart


class HostRun(NamedTuple):
    """A run, and whether the user opened it with a prompt rather than only with approvals."""

    id: str | None
    has_prompt: bool


def from_pydantic_ai(history: Iterable[host.ModelMessage]) -> tuple[Message, ...]:
    """Convert Pydantic AI's messages to Loom's: one for a response, one for each request's part.

    An agent's `instructions` are not among them, nor are records of changed tools and settings.
    """
    return tuple(read_entry(entry, None) for entry in flatten([*history]).entries)


def flatten(history: Sequence[host.ModelMessage], run: HostRun | None = None) -> FlatHistory:
    """Split a history into entries. `run` is the run in progress, which has no response yet."""
    flat = FlatHistory(history, [], [], [])
    for index, message in enumerate(history):
        entries: Any = message.parts if isinstance(message, host.ModelRequest) else (message,)
        added = _tool_content(history, index, run) if len(entries) > 1 else ()
        for entry in entries:
            if isinstance(entry, _STANDING):
                flat.standing.append((index, entry))
            else:
                flat.entries.append(ToolContent(entry) if added and id(entry) in added else entry)
                flat.owners.append(index)
    return flat


def _tool_content(
    history: Sequence[host.ModelMessage], index: int, run: HostRun | None
) -> list[int]:
    """The ids of the user prompts in the request at `index` that were written by tools.

    Pydantic AI does not mark them, so this goes by time: a tool's prompt is made after a result,
    and one that the user enqueues while tools run is made before it. The user's prompt that opens
    a new run is also made after the results, but it comes last in the request.
    """
    request = history[index]
    times = [p.timestamp.timestamp() for p in request.parts if isinstance(p, host.ToolReturnPart)]
    prompts = [p for p in request.parts if isinstance(p, host.UserPromptPart)]
    added = [id(p) for p in prompts if times and p.timestamp.timestamp() >= min(times)]
    if not added:
        return added
    calling = _nearest_response(history, range(index, -1, -1))
    if answer := _nearest_response(history, range(index, len(history))):
        run = HostRun(answer.run_id, UNPROMPTED not in (answer.metadata or {}))
    run_id, has_prompt = run or HostRun(None, True)
    same_run = calling and calling.run_id and calling.run_id == (request.run_id or run_id)
    return added[:-1] if has_prompt and not same_run else added


def _nearest_response(
    history: Sequence[host.ModelMessage], places: range
) -> host.ModelMessage | None:
    return next((history[place] for place in places if history[place].kind == "response"), None)


def state_of(entry: Any) -> object:
    """The parts of an entry that an edit would change, to compare with an earlier copy."""
    if isinstance(entry, host.ModelResponse):
        return [*map(vars, entry.parts)]
    return [vars(entry.part)] if type(entry) is ToolContent else vars(entry)


def read_entry(entry: Any, id: str | None) -> Message:
    """Convert one of `FlatHistory.entries` to a message with the given id."""
    match entry:
        case host.ModelResponse(usage=used):
            cached = used.cache_read_tokens, used.cache_write_tokens
            usage = Usage(used.input_tokens, used.output_tokens, *cached)
            blocks = [_read_output(part, place) for place, part in enumerate(entry.parts)]
            return Assistant(blocks, id=id, usage=usage if usage.input_tokens else None)
        case host.SystemPromptPart():
            return System(entry.content, id=id)
        case host.UserPromptPart():
            return User(_read_input(entry.content), id=id)
        case ToolContent(part):
            return User(_read_input(part.content), id=id, note="context")
        case host.SpeechPart():
            return User(entry.transcript or "", id=id)
        case host.BaseToolReturnPart():
            content = _read_input(entry.content_items(mode="str", wrap_if_error=False))
            return ToolResult(
                content, entry.tool_call_id, id=id, is_error=entry.outcome != "success"
            )
        case host.CapabilityPart():
            return User(_read_input(entry.model_content()), id=id, note="context")
    # What remains is the framework's own word, such as a request to retry.
    text = entry.model_response() if hasattr(entry, "model_response") else entry.content or ""
    if getattr(entry, "tool_name", None):
        return ToolResult(text, entry.tool_call_id, id=id, is_error=True)
    return User(text, id=id, note="context")


def _read_input(content: object) -> list[Block]:
    blocks: list[Block] = []
    for item in content if isinstance(content, list | tuple) else [content]:
        match item:
            case str() | host.TextContent():
                text = item if isinstance(item, str) else item.content
                blocks.append(Text(f"\n{text}" if blocks else text))
            case host.BinaryContent():
                kind = _MEDIA.get(item.media_type.partition("/")[0], Document)
                blocks.append(kind(data=item.base64, media_type=item.media_type))
            case host.ImageUrl() | host.AudioUrl() | host.DocumentUrl() | host.VideoUrl():
                blocks.append(_MEDIA.get(item.kind.removesuffix("-url"), Document)(url=item.url))
            case host.UploadedFile():
                blocks.append(Document(url=item.file_id))
    return blocks


def _read_output(part: host.ModelResponsePart, place: int) -> Block:
    """A block that records its part's index, so that a shortened response can reuse the part."""
    native = Native(FORMAT, {"part": place})
    match part:
        case host.TextPart():
            return Text(part.content, native=native)
        case host.ThinkingPart():
            return Thinking(part.content, part.signature, native=native)
        case host.ToolCallPart():
            call = read_call(FORMAT, part.tool_call_id, part.tool_name, part.args_as_json_str())
            return evolve(call, native=native)
        case host.FilePart(content=file):
            kind = _MEDIA.get(file.media_type.partition("/")[0], Document)
            return kind(data=file.base64, media_type=file.media_type, native=native)
    sent = {name: getattr(part, name, None) for name in ("args", "content", "encrypted_content")}
    data = to_jsonable_python(sent, fallback=repr, bytes_mode="base64")
    return Opaque(FORMAT, {"part": place, **data})


def write_window(window: Iterable[Shown], flat: FlatHistory) -> list[host.ModelMessage]:
    """The messages to send. Those that stand whole in the window are the host's own objects."""
    written: list[host.ModelMessage] = []
    parts: list[host.ModelRequestPart] = []
    names: dict[str, str] = {}
    standing = flat.standing[::-1]
    owner: host.ModelMessage | None = None

    def end_request(before: int) -> None:
        while standing and standing[-1][0] < before:
            parts.append(standing.pop()[1])
        if not parts:
            return
        if not isinstance(owner, host.ModelRequest):
            written.append(host.ModelRequest(parts.copy()))
        elif [*map(id, parts)] == [*map(id, owner.parts)]:
            written.append(owner)
        else:
            written.append(replace(owner, parts=parts.copy()))
        parts.clear()

    for message, position, intact in window:
        entry: Any = None if position is None else flat.entries[position]
        if isinstance(message, Assistant) and position is not None:
            end_request(before=flat.owners[position])
            written.append(entry if intact else _write_response(message, entry))
            names, owner = {call.id: call.name for call in message.tool_calls}, None
            continue
        entry = entry.part if type(entry) is ToolContent else entry
        parts.append(entry if intact else _write_part(message, entry, names))
        if position is not None:
            owner = flat.history[flat.owners[position]]
    end_request(before=len(flat.history))
    return written


def _write_part(message: Message, part: Any, names: dict[str, str]) -> host.ModelRequestPart:
    """A part for a message that Memory wrote, or changed from the original `part`."""
    if isinstance(message, System):
        return host.SystemPromptPart(message.text)
    content = write_content(message.content, _files_of(part))
    if not isinstance(message, ToolResult):
        return host.UserPromptPart(content)
    # A plain part, since a typed one may not hold clipped text.
    result = host.ToolReturnPart(names[message.call_id], content, message.call_id)
    return replace(result, outcome="failed") if message.is_error else result


def _files_of(part: Any) -> list[host.UserContent]:
    """The files in a part of a request, if there is such a part."""
    content = getattr(part, "content", None)
    items = content if isinstance(content, list | tuple) else [content]
    return [item for item in items if isinstance(item, _FILES)]


def files_in(entries: Iterable[Any]) -> list[host.UserContent]:
    """The files that users and tools put in these entries."""
    parts = (entry.part if type(entry) is ToolContent else entry for entry in entries)
    return [file for part in parts for file in _files_of(part)]


def write_content(
    blocks: Sequence[Block], originals: Iterable[host.UserContent]
) -> str | list[host.UserContent]:
    """Text and files as Pydantic AI's content.

    A file is taken from `originals` if it is there, since those hold more than Loom reads.
    """
    if not any(isinstance(block, Media) for block in blocks):
        return User(blocks).text
    by_source = {_source(_read_input(file)[0]): file for file in originals}
    content: list[host.UserContent] = []
    for block in blocks:
        if isinstance(block, Text):
            content.append(block.text.removeprefix("\n"))
        elif isinstance(block, Image | Audio | Document):
            content.append(by_source.get(_source(block)) or _write_file(block))
    return content


def _source(file: Block) -> str | None:
    assert isinstance(file, Media)
    return file.url or file.data


def _write_file(file: File) -> host.UserContent:
    if file.data is None:
        return block_text(file)
    media_type = file.media_type or "application/octet-stream"
    return host.BinaryContent(b64decode(file.data), media_type=media_type)


def _write_response(message: Assistant, response: Any) -> host.ModelResponse:
    by_claude = "claude" in (response.model_name or "")
    parts = []
    for block in message.content:
        hints: Any = block.data if isinstance(block, Opaque) else hints_of(block.native, FORMAT)
        if "part" not in hints:
            assert isinstance(block, Text)  # Only clipping makes new blocks.
            parts.append(host.TextPart(block.text))
            continue
        part = response.parts[hints["part"]]
        if isinstance(block, ToolCall) and block != _read_output(part, hints["part"]):
            part = replace(part, args=block.args_json)
        stale = isinstance(block, Thinking) and block.prefix == STALE
        if not (stale and (by_claude or part.provider_name == "anthropic")):
            parts.append(part)
    rewritten: host.ModelResponse = replace(response, parts=parts)
    return rewritten
