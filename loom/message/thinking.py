"""The rule for thinking that is bound to what came before it.

Recent Claude models reject a thinking block once anything ahead of it has changed. So a block
carries a `prefix`, and `to_anthropic` sends it only where that still holds:

- a fingerprint of what was sent ahead of it, where Loom saw that;
- None where Loom did not. Such a block is sent until a window is cut ahead of it;
- `STALE` from then on.
"""

import json
from collections.abc import Callable, Mapping
from typing import Literal

from attrs import evolve

from loom.message._messages import Assistant, Message, Thinking

__all__ = ["STALE", "Prefix", "after_changed_prefix", "digest"]

STALE = "stale"


def after_changed_prefix(message: Message, *, trust_fingerprints: bool = False) -> Message:
    """`message`, equal as a value, as it stands in a window whose earlier part has changed."""
    if type(message) is not Assistant:
        return message
    content = None
    for index, block in enumerate(message.content):
        if type(block) is Thinking and not (trust_fingerprints and block.prefix):
            content = content or list(message.content)
            content[index] = evolve(block, prefix=STALE)
    return message if content is None else evolve(message, content=content)


_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest(value: object) -> str:
    from hashlib import sha256

    return sha256(_canonical(value).encode()).hexdigest()[:24]


class Prefix:
    """A rolling fingerprint of a request, as "messages:tools". Unknown tools are "".

    Blocks wait in `pending`, after their role, so that a history without thinking is never hashed.
    Cache breakpoints and the division into turns do not count, as they do not for the provider.
    """

    def __init__(self, tools: Callable[[], str]) -> None:
        self.pending: list[str | Mapping[str, object]] = []
        self._tools = tools
        self._tools_digest: str | None = None
        self._messages = ""

    def mark(self) -> str:
        role = ""
        for entry in self.pending:
            if isinstance(entry, str):
                role = entry
            else:
                block = {key: entry[key] for key in entry if key != "cache_control"}
                self._messages = digest((self._messages, role, block))
        self.pending.clear()
        if self._tools_digest is None:
            self._tools_digest = self._tools()
        return f"{self._messages}:{self._tools_digest}"

    def compare(self, mark: str | None) -> Literal["same", "changed", "unproven"]:
        if mark is None:
            return "unproven"
        messages, _, tools = self.mark().partition(":")
        marked_messages, _, marked_tools = mark.partition(":")
        if messages != marked_messages or (tools and marked_tools and tools != marked_tools):
            return "changed"
        return "same" if tools == marked_tools else "unproven"
