"""Token counters."""

import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

from attrs import frozen

from loom.errors import ConfigError
from loom.message._errors import VocabularyError
from loom.message._messages import (
    Audio,
    Document,
    Image,
    Message,
    Opaque,
    Text,
    Thinking,
    ToolCall,
    compact_json,
)

__all__ = [
    "DEFAULT_COUNTER",
    "ApproximateCounter",
    "TiktokenCounter",
    "TokenCounter",
    "count_tokens",
    "estimate_tokens",
]

_LETTERS = bytes(97 if chr(byte).isalpha() and byte < 128 else 32 for byte in range(256))
_LONGER_THAN_A_WORD = b"a" * 32
_PIECE = 1 << 16


@cache
def _pair_costs() -> list[int]:
    """Hundredths of a token, by the two bytes read as one native 16-bit number."""
    with open(os.path.join(os.path.dirname(__file__), "pair_costs.bin"), "rb") as table:
        costs = zlib.decompress(table.read())
    if sys.byteorder == "big":
        costs = b"".join(costs[first::256] for first in range(256))
    return list(costs)


def estimate_tokens(text: str) -> int:
    if not text:
        return 0
    data = text.encode("utf-8", "surrogatepass")
    costs = _pair_costs()
    hundredths = 0
    for start in range(0, len(data), _PIECE):
        piece = data[start : start + _PIECE + 1]
        pairs = piece[: len(piece) & ~1] + piece[1 : len(piece) - 1 | 1]
        hundredths += sum([costs[pair] for pair in memoryview(pairs).cast("H")])
    # Cheap pairs stay cheap only inside words: "ererer…" is not one long token.
    unbroken = data.translate(_LETTERS).count(_LONGER_THAN_A_WORD) if len(data) > 64 else 0
    return max(1 + (hundredths + 50) // 100, 9 * unbroken)


if TYPE_CHECKING:
    from tiktoken import Encoding

TokenCounter: TypeAlias = Callable[[Message], int]

_FRAMING = 3  # the tokens around each message and each call
_MEDIA = {Image: 1600, Audio: 2000, Document: 3000}
# A data URL, or the base64 of a PNG, JPEG, GIF, WebP, WAV or PDF file.
_EMBEDDED_FILE = re.compile(r'(?:;base64,|"(?:iVBOR|/9j/|R0lGO|UklGR|JVBER))[\w+/=-]{2000,}')
_COUNTERS_REMEMBERED = 8


def count_tokens(messages: Iterable[Message], counter: TokenCounter) -> int:
    """The size of `messages`. Each is counted once per counter, and remembers the result."""
    total = 0
    for message in messages:
        known = getattr(message, "_counts", ())
        for used, size in known:
            if used is counter or used == counter:
                total += size
                break
        else:
            size = counter(message)
            remembered = ((counter, size), *known[: _COUNTERS_REMEMBERED - 1])
            object.__setattr__(message, "_counts", remembered)
            total += size
    return total


def _price(message: Message, tokens: Callable[[str], int]) -> int:
    total = _FRAMING
    for block in message.content:
        if isinstance(block, Text):
            total += tokens(block.text)
        elif isinstance(block, ToolCall):
            total += _FRAMING + tokens(block.name) + tokens(block.args_json)
        elif isinstance(block, Thinking):
            # Hidden reasoning travels in the signature, so its length is the only guide.
            total += max(tokens(block.text), len(block.signature or "") // 4)
        elif isinstance(block, Opaque):
            rest, files = _EMBEDDED_FILE.subn("", compact_json(block.data))
            total += tokens(rest) + files * _MEDIA[Image]
        elif isinstance(block, Document) and (text := block.plain_text) is not None:
            total += tokens(text)
        else:
            total += _MEDIA[type(block)]
    return total


@frozen
class ApproximateCounter:
    """Estimates tokens in any language, erring high. It needs no network."""

    def __call__(self, message: Message) -> int:
        return _price(message, estimate_tokens)


@frozen
class TiktokenCounter:
    """Counts text exactly, in one of OpenAI's encodings. The first count loads the vocabulary."""

    encoding: str = "o200k_base"

    def __call__(self, message: Message) -> int:
        return _price(message, self._tokens)

    def _tokens(self, text: str) -> int:
        encode = _load(self.encoding).encode_ordinary
        if len(text) < _LONGEST_BLANK:
            return len(encode(text))
        # tiktoken's splitter overflows its stack on about a million blanks in a row.
        cuts = [
            cut
            for run in re.finditer(rf"(?<!\s)\s{{{_LONGEST_BLANK},}}", text)
            for cut in range(run.start() + _LONGEST_BLANK, run.end(), _LONGEST_BLANK)
        ]
        return sum(len(encode(text[a:b])) for a, b in zip([0, *cuts], [*cuts, None], strict=True))


_LONGEST_BLANK = 1 << 19


@cache
def _load(encoding: str) -> "Encoding":
    import tiktoken

    if encoding not in (known := tiktoken.list_encoding_names()):
        raise ConfigError(f"tiktoken has no encoding {encoding!r}. It has: {', '.join(known)}.")
    try:
        return tiktoken.get_encoding(encoding)
    except (OSError, ValueError) as error:
        raise VocabularyError(
            f"tiktoken could not load the {encoding} vocabulary, which it downloads on first use. "
            "Set TIKTOKEN_CACHE_DIR to a folder filled on a machine with a network, "
            "or use ApproximateCounter, which needs none."
        ) from error


DEFAULT_COUNTER: TokenCounter = ApproximateCounter()
