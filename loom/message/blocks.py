"""The parts that a message is made of."""

import json
from binascii import a2b_base64
from copy import deepcopy
from typing import TypeAlias

from attrs import field, frozen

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
