"""LangChain's messages, as `model_dump`, `messages_to_dict` and `dumpd` save them."""

from collections.abc import Iterator, Sequence

from loom.cli._formats import describe
from loom.cli._logs.log import Entry, as_text, file_block, objects, reading_at, string
from loom.message import (
    Assistant,
    Block,
    Message,
    Opaque,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    User,
    WireFormatError,
    from_openai,
)
from loom.wire import Wire, read_call
from loom.wire.anthropic import read_block

_FORMAT = "langchain"
_KINDS = ("human", "ai", "system", "tool", "chat")
_KIND_OF_ROLE = {"user": "human", "assistant": "ai", "developer": "system"}
_FILES = ("image", "image_url", "audio", "video", "file", "media")
# Some providers' calls stand in the content as well as in `tool_calls`.
_CALLS = ("tool_use", "tool_call", "function_call")


def is_message(data: object) -> bool:
    """Whether `data` is a message in one of the three layouts."""
    return _unwrapped(data) is not None


def _unwrapped(data: object) -> tuple[str, Wire] | None:
    """The kind of a message, and its fields."""
    if not isinstance(data, dict):
        return None
    kind, fields = data.get("type"), data.get("data", data)
    if "lc" in data and isinstance(data.get("id"), list) and data["id"]:
        kind, fields = data["id"][-1], data.get("kwargs")
    if not (isinstance(kind, str) and isinstance(fields, dict) and "content" in fields):
        return None
    kind = kind.removesuffix("Chunk").removesuffix("Message").lower()
    return (kind, fields) if kind in _KINDS and ("role" in fields) == (kind == "chat") else None


def read(place: str, items: Sequence[object]) -> Iterator[Entry]:
    """Read a list of messages."""
    for index, item in enumerate(items):
        with reading_at(f"{place}: message {index}"):
            if (unwrapped := _unwrapped(item)) is None:
                raise WireFormatError(f"expected a LangChain message, but found {describe(item)}")
            message = _message(*unwrapped)
        yield Entry(f"message {index}", message)


def _message(kind: str, fields: Wire) -> Message:
    if kind == "chat":
        role = string(fields, "role")
        kind = _KIND_OF_ROLE.get(role, role)
    content = fields["content"]
    blocks = [_block(part) for part in (content if isinstance(content, list) else [content])]
    match kind:
        case "system":
            return System(blocks)
        case "human":
            return User(blocks)
        case "tool":
            failed = fields.get("status") == "error"
            return ToolResult(blocks, string(fields, "tool_call_id"), is_error=failed)
        case "ai":
            calls = _listed_calls(fields) or [b for b in blocks if type(b) is ToolCall]
            said = [b for b in blocks if type(b) is not ToolCall and b != Text("")]
            return Assistant([*said, *calls])
    raise WireFormatError(f"Loom has no message for the role {kind[:60]!r}")


def _listed_calls(fields: Wire) -> Sequence[ToolCall]:
    keys = ("tool_calls", "invalid_tool_calls")
    if calls := [call for key in keys for call in objects(fields.get(key) or [], key)]:
        return [_call(call) for call in calls]
    extra = fields.get("additional_kwargs")
    if isinstance(extra, dict) and extra.get("tool_calls"):  # Early versions kept them only here.
        (reply,) = from_openai([{"role": "assistant", "tool_calls": extra["tool_calls"]}])
        return [block for block in reply.content if type(block) is ToolCall]
    return []


def _call(call: Wire) -> ToolCall:
    arguments = next((call[key] for key in ("args", "input", "arguments") if key in call), None)
    if "function" in call:
        raise WireFormatError(
            "a call has OpenAI's `function` where LangChain has `name` and `args`"
        )
    id = call.get("call_id") or call.get("id") or ""
    return read_call(_FORMAT, str(id), str(call.get("name") or ""), arguments)


def _block(part: object) -> Block:
    if not (isinstance(part, dict) and isinstance(kind := part.get("type"), str)):
        return as_text(part)
    if kind in ("text", "text-plain") and "text" in part:
        return Text(string(part, "text"))
    if kind in _CALLS:
        return _call(part)
    if kind in ("thinking", "reasoning") and isinstance(part.get(kind), str):
        return Thinking(part[kind])
    if "source" in part:
        return read_block(part)
    if kind in _FILES:
        url = part.get("image_url") or part.get("url")
        url = url.get("url") if isinstance(url, dict) else url
        data = part.get("base64") or part.get("data")
        return file_block(part, kind, part.get("mime_type"), url, data)
    return Opaque(_FORMAT, part)
