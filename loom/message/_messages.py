"""Messages, the blocks that they are made of, and the description of a tool."""

import json
from binascii import a2b_base64
from collections.abc import Callable, Iterable
from copy import deepcopy
from enum import StrEnum
from typing import Any, ClassVar, Literal, TypeAlias, final, get_args

from attrs import converters, field, frozen

from loom.codec import JsonObject
from loom.errors import ConfigError

_encode_compactly = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def compact_json(value: object) -> str:
    """Write `value` as JSON with no spaces, and with non-ASCII characters unescaped."""
    return _encode_compactly(value)


def brief(text: str, limit: int = 60) -> str:
    """Quote the first `limit` characters of `text`, for a repr or an error message."""
    return repr(text if len(text) <= limit else text[: limit - 1] + "…")


def _own_copy(data: JsonObject) -> JsonObject:
    """Copy a mapping, so that the caller's later changes cannot reach a message."""
    # Most values are strings and numbers, on which deepcopy spends ten times as long.
    return {k: v if isinstance(v, str | int) else deepcopy(v) for k, v in data.items()}


@frozen
class Native:
    """What a provider sent with a message or block that Loom's classes have no field for.

    The converters set it, and send it again only in the wire format named by `format`.
    """

    format: str
    fields: JsonObject = field(hash=False, repr=False)


@final
@frozen(repr=False)
class Text:
    """A block of text."""

    text: str
    native: Native | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return f"Text({brief(self.text)})"


@frozen(repr=False, kw_only=True)
class Media:
    """The fields of a file. A message holds one of the subclasses: Image, Audio or Document.

    Attributes:
        url: Where the provider can fetch the file.
        data: The file's content, in base64.
        media_type: Such as "image/png". When it is None, the converters guess.
        name: The file's name.
        tokens: What your model charges for the file, in place of Loom's estimate.

    Raises:
        ConfigError: if neither `url` nor `data` is given, or `tokens` is no whole number.
    """

    url: str | None = None
    data: str | None = None
    media_type: str | None = None
    name: str | None = None
    native: Native | None = None
    tokens: int | None = None

    def __attrs_post_init__(self) -> None:
        if self.url is None and self.data is None and self.native is None:
            raise ConfigError(f"{type(self).__name__} needs a url or base64 data.")
        if self.tokens is not None and (not isinstance(self.tokens, int) or self.tokens < 1):
            raise ConfigError(f"A file's tokens are a positive whole number, not {self.tokens!r}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({brief(self.name or self.url or self.media_type or '')})"


@final
@frozen(repr=False)
class Image(Media):
    """A picture, given by `url` or as base64 `data`."""


@final
@frozen(repr=False)
class Audio(Media):
    """A sound recording, given by `url` or as base64 `data`."""


@final
@frozen(repr=False)
class Document(Media):
    """Any other file, such as a PDF or a video, given by `url` or as base64 `data`."""

    @property
    def plain_text(self) -> str | None:
        """The content of a text file that was given as `data`. None for any other document."""
        if self.data is None or not (self.media_type or "").startswith("text/"):
            return None
        try:
            return a2b_base64(self.data).decode("utf-8", "replace")
        except ValueError:
            return None


@final
@frozen(repr=False)
class Thinking:
    """A model's reasoning.

    Attributes:
        signature: The provider's proof that it wrote the reasoning, or the reasoning encrypted.
        prefix: Identifies the request that the model was answering. See `loom.message.thinking`.
    """

    text: str
    signature: str | None = None
    prefix: str | None = field(default=None, kw_only=True, eq=False)
    native: Native | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return f"Thinking({brief(self.text)})"


@final
@frozen(repr=False)
class ToolCall:
    """A model's call to the tool `name`. The `ToolResult` with the same id answers it.

    If the model wrote something other than a JSON object, `args` is empty and `malformed_args`
    holds what it wrote.
    """

    id: str
    name: str
    args: JsonObject = field(factory=dict, converter=_own_copy, hash=False)
    malformed_args: str | None = field(default=None, kw_only=True)
    native: Native | None = field(default=None, kw_only=True)

    @property
    def args_json(self) -> str:
        """The arguments as compact JSON, or as the model wrote them if they are malformed."""
        if self.malformed_args is not None:
            return self.malformed_args
        return compact_json(self.args)

    def __repr__(self) -> str:
        return f"ToolCall({self.id!r}, {self.name!r}, {brief(self.args_json)})"


@final
@frozen(repr=False)
class Opaque:
    """A provider's block that Loom does not understand. It is sent only in its own `format`."""

    format: str
    data: JsonObject = field(hash=False)

    def __repr__(self) -> str:
        return f"Opaque({self.format!r}, {brief(compact_json(self.data))})"


Block: TypeAlias = Text | Image | Audio | Document | Thinking | ToolCall | Opaque
"""One part of a message's content."""


class Role(StrEnum):
    """Who a message is from. Each class of message has one role."""

    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


class StopReason(StrEnum):
    """Why a model ended its reply. After PAUSE, invoke it again with the reply appended."""

    END = "end"
    TOOL_CALLS = "tool_calls"
    MAX_TOKENS = "max_tokens"
    REFUSAL = "refusal"
    PAUSE = "pause"
    OTHER = "other"


@frozen
class Usage:
    """What a provider billed for one reply. `input_tokens` includes the two cache figures."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0


_BLOCK_CLASSES = frozenset(get_args(Block))


def _as_blocks(content: str | Iterable[Block]) -> tuple[Block, ...]:
    if isinstance(content, str):
        return (Text(content),)
    blocks: tuple[Any, ...] = tuple(content) if hasattr(content, "__iter__") else (content,)
    for block in blocks:
        if type(block) not in _BLOCK_CLASSES:
            advice = " Blocks cannot be subclassed." if isinstance(block, Block) else ""
            raise ConfigError(
                "A message holds a string or a list of blocks such as Text and Image, "
                f"not {type(block).__name__}.{advice}"
            )
    return blocks


class _SizeCache:
    """Room for `cached_size`. It is no attrs field, so it is never compared, copied or stored."""

    __slots__ = ("_sizes",)
    _sizes: dict[str, int]


@frozen(repr=False)
class _Message(_SizeCache):
    """The fields that every message has.

    Attributes:
        content: The blocks. A string is taken as one `Text` block.
        id: Your own name for the message. It is sent to no provider.
        metadata: Your own JSON data. It is stored with the message, and sent to no provider.
        pinned: Whether every window must hold the message.
    """

    role: ClassVar[Role]

    content: tuple[Block, ...] = field(converter=_as_blocks)
    id: str | None = field(default=None, kw_only=True)
    metadata: JsonObject | None = field(
        default=None, kw_only=True, hash=False, converter=converters.optional(_own_copy)
    )
    pinned: bool = field(default=False, kw_only=True)
    native: Native | None = field(default=None, kw_only=True)

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            raise ConfigError(
                f"{cls.__name__} cannot subclass one of Loom's messages, since only System, User, "
                "Assistant and ToolResult can be stored and sent. Keep your own data in metadata=."
            )

    @property
    def text(self) -> str:
        """The text blocks, joined with nothing between them."""
        content = self.content
        if len(content) == 1 and type(content[0]) is Text:
            return content[0].text
        return "".join([block.text for block in content if type(block) is Text])

    def __repr__(self) -> str:
        match self.content:
            case (Text(text),):
                shown = brief(text)
            case blocks:
                shown = f"[{', '.join(map(repr, blocks[:4]))}{', …' if blocks[4:] else ''}]"
        for name in ("call_id", "is_error", "note", "pinned"):
            if value := getattr(self, name, None):
                shown += f", {name}={value!r}"
        return f"{type(self).__name__}({shown})"


@final
@frozen(repr=False)
class System(_Message):
    """A message from the application. Those that open a history are its instructions."""

    role: ClassVar[Role] = Role.SYSTEM


Note: TypeAlias = Literal["summary", "digest", "ledger", "context"]
"""The kinds of message that Loom itself writes on the user's side."""


@final
@frozen(repr=False)
class User(_Message):
    """What the user wrote, as a string or a list of blocks.

    If `note` is set, Loom wrote the message. A note is never taken for the user's request.
    """

    role: ClassVar[Role] = Role.USER

    note: Note | None = field(default=None, kw_only=True)


@final
@frozen(repr=False)
class Assistant(_Message):
    """A model's reply: text, thinking and tool calls. A client sets the attributes below.

    Attributes:
        stop_reason: Why the reply ended. MAX_TOKENS means that it was cut off.
        usage: What the provider billed for it.
        model: The model that wrote it, as the provider names it. Comparisons ignore it.
    """

    role: ClassVar[Role] = Role.ASSISTANT

    stop_reason: StopReason | None = field(default=None, kw_only=True)
    usage: Usage | None = field(default=None, kw_only=True)
    model: str | None = field(default=None, kw_only=True, eq=False)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls in the reply, in order."""
        return tuple([block for block in self.content if type(block) is ToolCall])


@final
@frozen(repr=False)
class ToolResult(_Message):
    """What a tool returned for the call `call_id`. `is_error` says that the call failed."""

    role: ClassVar[Role] = Role.TOOL

    call_id: str
    is_error: bool = field(default=False, kw_only=True)


Message: TypeAlias = System | User | Assistant | ToolResult
"""Any message. The four classes are immutable, and cannot be subclassed."""


def cached_size(message: Message, key: str, measure: Callable[[Message], int]) -> int:
    """Return `measure(message)`, which is computed only once for each message and `key`."""
    sizes = getattr(message, "_sizes", None)
    if sizes is not None and key in sizes:
        return message._sizes[key]
    size = measure(message)
    object.__setattr__(message, "_sizes", {**(sizes or {}), key: size})
    return size


@frozen
class ToolSpec:
    """What a model is told about a tool, and what the ledger may assume about it.

    Attributes:
        parameters: The JSON schema of the arguments.
        read_only: The tool changes nothing.
        cache: The tool changes nothing, and a repeated call may be answered from the ledger.
    """

    name: str
    description: str = ""
    parameters: JsonObject = field(
        factory=lambda: {"type": "object", "properties": {}}, hash=False, repr=False
    )
    read_only: bool = field(default=False, kw_only=True)
    cache: bool = field(default=False, kw_only=True)

    @property
    def changes_things(self) -> bool:
        """Whether a call may have effects, so that it is not safe to repeat."""
        return not (self.read_only or self.cache)
