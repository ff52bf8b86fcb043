"""Tool calls on the wire: their arguments as text, and ids that a provider accepts."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from zlib import crc32

from loom.message import ToolCall
from loom.wire._native import make_native
from loom.wire._reading import Wire

_strict_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode
ILLEGAL_IN_ID = re.compile(r"[^a-zA-Z0-9_-]")
MAX_ID_LENGTH = 64


def read_call(
    format: str, id: str, name: str, arguments: object, extra: Wire | None = None, **hints: Any
) -> ToolCall:
    """A call from its arguments as a model wrote them, which may be anything."""
    if legal_name(name) != name:
        hints["any_name"] = True  # Compatible servers take names that OpenAI does not.
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    try:
        args = json.loads(text) if text.strip() else {}
        if type(args) is dict:
            if _strict_json(args) != text and text is arguments:
                hints["spelling"] = [text]  # A prompt cache hits only on the very same text.
            native = make_native(format, extra, **hints) if extra or hints else None
            return ToolCall(id, name, args, native=native)
    except (ValueError, RecursionError):
        hints.pop("spelling", None)
    return ToolCall(id, name, malformed_args=text, native=make_native(format, extra, **hints))


def arguments_text(call: ToolCall, hints: Mapping[str, Any]) -> str:
    if "spelling" in hints and call.malformed_args is None:
        text: str = hints["spelling"][0]
        if json.loads(text.strip() or "{}") == call.args:
            return text
    return call.args_json


@lru_cache(1024)
def legal_name(name: str) -> str:
    """A function's name as OpenAI takes it. Gemini's may hold dots and colons."""
    return legal_id(name, plain=True)


def function_name(call: ToolCall, hints: Mapping[str, Any]) -> str:
    return call.name if "any_name" in hints else legal_name(call.name)


def legal_id(id: str, *, plain: bool = False) -> str:
    """`id`, unless it is empty, too long or, with `plain`, more than letters, digits, _ and -."""
    if 0 < len(id) <= MAX_ID_LENGTH and not (plain and ILLEGAL_IN_ID.search(id)):
        return id
    return f"{ILLEGAL_IN_ID.sub('_', id[:30]) or 'call'}_{crc32(id.encode(errors='replace')):08x}"


class CallIds:
    """Distinct, legal ids. Each depends only on those before it, so a growing window keeps them."""

    def __init__(self, *, plain: bool = False) -> None:
        self._plain = plain
        self._uses: dict[str, int] = {}
        self._waiting: dict[str, list[str]] = {}
        self._answered = False

    def for_call(self, id: str, *, as_read: bool = False) -> str:
        """`as_read` keeps an id that is unusual, but came from this very format."""
        if self._answered:
            self._answered = False
            self._waiting.clear()
        sent = legal = id if as_read else legal_id(id, plain=self._plain)
        while sent in self._uses and not as_read:
            self._uses[legal] += 1
            sent = f"{legal[:54]}_{self._uses[legal]}"
        self._uses.setdefault(sent, 1)
        self._waiting.setdefault(id, []).append(sent)
        return sent

    def for_result(self, id: str) -> str:
        self._answered = True
        waiting = self._waiting.get(id)
        return waiting.pop(0) if waiting else legal_id(id, plain=self._plain)
