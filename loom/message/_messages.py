"""Messages, and the blocks that they are made of."""

import json
from binascii import a2b_base64
from collections.abc import Iterable
from copy import deepcopy
from enum import StrEnum
from typing import ClassVar, Literal, TypeAlias, get_args

from attrs import converters, field, frozen

from loom.codec import JsonObject
from loom.errors import ConfigError


def brief(text: str, limit: int = 60) -> str:
    """The repr of the start of `text`."""
    return repr(text if len(text) <= limit else text[: limit - 1] + "…")


def own_copy(data: JsonObject) -> JsonObject:
    """A copy that later changes to the caller's dict cannot reach."""
    return {k: v if isinstance(v, str | int) else deepcopy(v) for k, v in data.items()}


@frozen
class Native:
    """Fields that only one wire format understands. Only that format sends them again."""

    format: str
    fields: JsonObject = field(hash=False, repr=False)


@frozen(repr=False)
class Text:
    text: str
    native: Native | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return f"Text({brief(self.text)})"


@frozen(repr=False, kw_only=True)
class Media:
    """A file, given by `url` or as base64 `data`."""

    url: str | None = None
    data: str | None = None
    media_type: str | None = None
    name: str | None = None
    native: Native | None = None

    def __attrs_post_init__(self) -> None:
        if self.url is None and self.data is None and self.native is None:
            raise ConfigError(f"{type(self).__name__} needs a url or base64 data.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({brief(self.name or self.url or self.media_type or '')})"


@frozen(repr=False)
class Image(Media):
    pass


@frozen(repr=False)
class Audio(Media):
    pass


@frozen(repr=False)
class Document(Media):
    @property
    def plain_text(self) -> str | None:
        """The content, where this is a text file given as data."""
        if self.data is None or not (self.media_type or "").startswith("text/"):
            return None
        try:
            return a2b_base64(self.data).decode("utf-8", "replace")
        except ValueError:
            return None


@frozen(repr=False)
class Thinking:
    """A model's reasoning. `signature` is the provider's seal on it, or its encrypted form.

    `prefix` says what came before the block when it was written: see `loom.message.thinking`.
    """

    text: str
    signature: str | None = None
    prefix: str | None = field(default=None, kw_only=True, eq=False)
    native: Native | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return f"Thinking({brief(self.text)})"


@frozen(repr=False)
class ToolCall:
    """A model's request to run a tool.

    Where the model wrote something other than a JSON object, `args` is empty and
    `malformed_args` holds its text.
    """

    id: str
    name: str
    args: JsonObject = field(factory=dict, converter=own_copy, hash=False)
    malformed_args: str | None = field(default=None, kw_only=True)
    native: Native | None = field(default=None, kw_only=True)

    @property
    def args_json(self) -> str:
        if self.malformed_args is not None:
            return self.malformed_args
        return compact_json(self.args)

    def __repr__(self) -> str:
        return f"ToolCall({self.id!r}, {self.name!r}, {brief(self.args_json)})"


@frozen(repr=False)
class Opaque:
    """A block that Loom does not understand. Only its own wire format sends it again."""

    format: str
    data: JsonObject = field(hash=False)

    def __repr__(self) -> str:
        return f"Opaque({self.format!r}, {brief(compact_json(self.data))})"


Block: TypeAlias = Text | Image | Audio | Document | Thinking | ToolCall | Opaque

compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Role(StrEnum):
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


class StopReason(StrEnum):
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


_BLOCKS = get_args(Block)
_ITERABLES = (tuple, list, Iterable)  # The last alone would do, but is slow to test.


def _blocks(content: str | Iterable[Block]) -> tuple[Block, ...]:
    if isinstance(content, str):
        return (Text(content),)
    blocks = tuple(content) if isinstance(content, _ITERABLES) else (content,)
    for block in blocks:
        if not isinstance(block, _BLOCKS):
            raise ConfigError(
                "A message holds a string or a list of blocks such as Text and Image, "
                f"not {type(block).__name__}."
            )
    return blocks


class _Memo:
    """Room for counting and recall to remember their work. It is no part of a message's value."""

    __slots__ = ("_counts", "_folded")
    _counts: tuple[tuple[object, int], ...]
    _folded: str


@frozen(repr=False)
class _Message(_Memo):
    role: ClassVar[Role]

    content: tuple[Block, ...] = field(converter=_blocks)
    id: str | None = field(default=None, kw_only=True)
    metadata: JsonObject | None = field(
        default=None, kw_only=True, hash=False, converter=converters.optional(own_copy)
    )
    pinned: bool = field(default=False, kw_only=True)
    native: Native | None = field(default=None, kw_only=True)
    # Pinned, or treated so. One slot, since every trim looks for these through the whole history.
    _held: bool = field(init=False, eq=False)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "_held", self.pinned)

    @property
    def text(self) -> str:
        """The text blocks, joined."""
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


@frozen(repr=False)
class System(_Message):
    role: ClassVar[Role] = Role.SYSTEM


@frozen(repr=False)
class User(_Message):
    """What the user wrote or, where `note` is set, a note that Loom wrote on the user's side."""

    role: ClassVar[Role] = Role.USER

    note: Literal["summary", "digest", "ledger", "context"] | None = field(
        default=None, kw_only=True
    )

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "_held", self.pinned or self.note in ("summary", "digest"))


@frozen(repr=False)
class Assistant(_Message):
    role: ClassVar[Role] = Role.ASSISTANT

    stop_reason: StopReason | None = field(default=None, kw_only=True)
    usage: Usage | None = field(default=None, kw_only=True)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple([block for block in self.content if type(block) is ToolCall])


@frozen(repr=False)
class ToolResult(_Message):
    role: ClassVar[Role] = Role.TOOL

    call_id: str
    is_error: bool = field(default=False, kw_only=True)


Message: TypeAlias = System | User | Assistant | ToolResult


@frozen
class ToolSpec:
    """A tool's name, purpose and JSON schema, and what the ledger may assume about it.

    `read_only` tools change nothing. `cache` tools change nothing, and a repeat may be served
    from the ledger.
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
        return not (self.read_only or self.cache)
