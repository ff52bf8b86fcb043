"""Tool calls on the wire: their arguments as text, and ids that a provider accepts."""

import json
import re
from functools import lru_cache
from typing import Any
from zlib import crc32

from loom.message import ToolCall
from loom.wire._native import Hints, make_native
from loom.wire._reading import Wire

_strict_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode

ILLEGAL_IN_ID = re.compile(r"[^a-zA-Z0-9_-]")
"""Matches a character that Claude rejects in a call's id, and OpenAI in a function's name."""

MAX_ID_LENGTH = 64
"""The length of the longest call id that every provider accepts."""


def read_call(
    format: str, id: str, name: str, arguments: object, extra: Wire | None = None, **hints: Any
) -> ToolCall:
    """Make a call from the `arguments` that a model wrote, which need not be valid JSON.

    `extra` and `hints` are kept for `format`, as in `make_native`.
    """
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


def arguments_text(call: ToolCall, hints: Hints) -> str:
    """Write a call's arguments: in the model's own spelling, unless they have been changed."""
    if "spelling" in hints and call.malformed_args is None:
        text: str = hints["spelling"][0]
        if json.loads(text.strip() or "{}") == call.args:
            return text
    return call.args_json


@lru_cache(1024)
def legal_name(name: str) -> str:
    """Rewrite a function's name so that OpenAI accepts it. Gemini's may hold dots and colons."""
    return legal_id(name, plain=True)


def function_name(call: ToolCall, hints: Hints) -> str:
    """Choose the name to send: a legal one, unless this very format gave the call its name."""
    return call.name if "any_name" in hints else legal_name(call.name)


def legal_id(id: str, *, plain: bool = False) -> str:
    """Rewrite an id that is empty or too long. With `plain`, also one with unusual characters."""
    if 0 < len(id) <= MAX_ID_LENGTH and not (plain and ILLEGAL_IN_ID.search(id)):
        return id
    return f"{ILLEGAL_IN_ID.sub('_', id[:30]) or 'call'}_{crc32(id.encode(errors='replace')):08x}"


class CallIds:
    """Gives the calls of one request ids that are legal and distinct.

    Each id depends only on those before it, so it stays the same as a window grows, and the prompt
    cache keeps hitting.
    """

    def __init__(self, *, plain: bool = False) -> None:
        self._plain = plain
        self._uses: dict[str, int] = {}
        self._waiting: dict[str, list[str]] = {}  # The ids sent for this exchange's calls.
        self._answered = False

    def for_call(self, id: str, *, as_read: bool = False) -> str:
        """Choose the id to send for a call. `as_read` keeps one that this very format gave."""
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
        """Return the id that was sent for the oldest unanswered call with this `id`."""
        self._answered = True
        waiting = self._waiting.get(id)
        return waiting.pop(0) if waiting else legal_id(id, plain=self._plain)
