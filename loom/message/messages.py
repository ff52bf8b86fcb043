"""The four kinds of message."""

from collections.abc import Iterable
from enum import StrEnum
from typing import ClassVar, Literal, TypeAlias, get_args

from attrs import converters, field, frozen

from loom.codec import JsonObject
from loom.errors import ConfigError
from loom.message.blocks import Block, Native, Text, ToolCall, brief, own_copy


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
