"""Measuring messages in tokens."""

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
from loom.message._files import LARGEST_IMAGE_TOKENS, file_tokens
from loom.message._messages import (
    Block,
    Document,
    Message,
    Opaque,
    Text,
    Thinking,
    ToolCall,
    cached_size,
    compact_json,
)
from loom.message.history import check_message

if TYPE_CHECKING:
    from tiktoken import Encoding

__all__ = [
    "DEFAULT_COUNTER",
    "ApproximateCounter",
    "TiktokenCounter",
    "TokenCounter",
    "count_tokens",
    "estimate_tokens",
]

TokenCounter: TypeAlias = Callable[[Message], int]
"""A function that gives the size of one message. Budgets are in the same unit."""

_FRAMING_TOKENS = 3  # What a provider puts around each message and each call.
# A data URL, or the base64 of a PNG, JPEG, GIF, WebP, WAV or PDF file.
_EMBEDDED_FILE = re.compile(r'(?:;base64,|"(?:iVBOR|/9j/|R0lGO|UklGR|JVBER))[\w+/=-]{2000,}')
# tiktoken's splitter overflows its stack on about a million blanks in a row.
_MOST_BLANKS = 1 << 19


def count_tokens(messages: Iterable[Message], counter: TokenCounter) -> int:
    """Add up the sizes of `messages`.

    Loom's counters measure each message once and remember the size. Any other counter is called
    every time, so its answers may change.
    """
    return sum(map(counter, messages))


@frozen
class ApproximateCounter:
    """The default counter. It estimates tokens in any language, errs high, and needs no network."""

    def __call__(self, message: Message) -> int:
        """Estimate the size of `message`. Raises ConfigError if it is not one of Loom's."""
        return cached_size(message, "estimate", _estimate_message)


DEFAULT_COUNTER: TokenCounter = ApproximateCounter()
"""The counter that is used wherever none is given."""


@frozen
class TiktokenCounter:
    """Counts text exactly, in one of OpenAI's encodings. The first count loads the vocabulary."""

    encoding: str = "o200k_base"

    def __call__(self, message: Message) -> int:
        """Count the tokens of `message`.

        Raises:
            ConfigError: if tiktoken has no such encoding, or `message` is not one of Loom's.
            VocabularyError: if the vocabulary is not cached and cannot be downloaded.
        """
        return cached_size(message, self.encoding, self._count_message)

    def _count_message(self, message: Message) -> int:
        return _message_tokens(message, self._count_text)

    def _count_text(self, text: str) -> int:
        encode = _load_encoding(self.encoding).encode_ordinary
        if len(text) < _MOST_BLANKS:
            return len(encode(text))
        cuts = [
            cut
            for blanks in re.finditer(rf"(?<!\s)\s{{{_MOST_BLANKS},}}", text)
            for cut in range(blanks.start() + _MOST_BLANKS, blanks.end(), _MOST_BLANKS)
        ]
        return sum(len(encode(text[a:b])) for a, b in zip([0, *cuts], [*cuts, None], strict=True))


@cache
def _load_encoding(name: str) -> "Encoding":
    import tiktoken

    if name not in (known := tiktoken.list_encoding_names()):
        raise ConfigError(f"tiktoken has no encoding {name!r}. It has: {', '.join(known)}.")
    try:
        return tiktoken.get_encoding(name)
    except (OSError, ValueError) as error:
        raise VocabularyError(
            f"tiktoken could not load the {name} vocabulary, which it downloads on first use. "
            "Set TIKTOKEN_CACHE_DIR to a folder filled on a machine with a network, "
            "or use ApproximateCounter, which needs none."
        ) from error


def _estimate_message(message: Message) -> int:
    return _message_tokens(message, estimate_tokens)


def _message_tokens(message: Message, count_text: Callable[[str], int]) -> int:
    check_message(message)
    return _FRAMING_TOKENS + sum([_block_tokens(block, count_text) for block in message.content])


def _block_tokens(block: Block, count_text: Callable[[str], int]) -> int:
    if isinstance(block, Text):
        return count_text(block.text)
    if isinstance(block, ToolCall):
        return _FRAMING_TOKENS + count_text(block.name) + count_text(block.args_json)
    if isinstance(block, Thinking):
        # Hidden reasoning travels in the signature, so its length is the only guide.
        return max(count_text(block.text), len(block.signature or "") // 4)
    if isinstance(block, Opaque):
        rest, files = _EMBEDDED_FILE.subn("", compact_json(block.data))
        return count_text(rest) + files * LARGEST_IMAGE_TOKENS
    if block.tokens is not None:
        return block.tokens
    if isinstance(block, Document) and (text := block.plain_text) is not None:
        return count_text(text)
    return file_tokens(block)


_CHUNK_BYTES = 1 << 16  # A large text is read in chunks, to bound the memory that it takes.
_LETTERS_TO_A = bytes(ord("a" if bytes([byte]).isalpha() else " ") for byte in range(256))
_LONGER_THAN_A_WORD = b"a" * 32


def estimate_tokens(text: str) -> int:
    """Estimate the tokens in `text` without a vocabulary, erring high.

    Each pair of neighbouring UTF-8 bytes has a cost: roughly, the chance that a token starts
    between them. Pairs tell English from Finnish, words from base64, and one script from another.
    """
    if not text:
        return 0
    data = text.encode("utf-8", "surrogatepass")
    costs = _pair_costs()
    hundredths = 0
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES + 1]
        # The pairs that start at even offsets, then those at odd ones, as 16-bit numbers.
        even, odd = len(chunk) // 2, (len(chunk) - 1) // 2
        pairs = memoryview(chunk[: 2 * even] + chunk[1 : 1 + 2 * odd]).cast("H")
        hundredths += sum([costs[pair] for pair in pairs])
    # Cheap pairs stay cheap only inside words: "ererer…" is not one long token.
    long_runs = data.translate(_LETTERS_TO_A).count(_LONGER_THAN_A_WORD) if len(data) > 64 else 0
    return max(1 + (hundredths + 50) // 100, 9 * long_runs)


@cache
def _pair_costs() -> list[int]:
    """Load the cost of each pair in hundredths of a token. `tools/fit_pair_costs.py` fits them."""
    with open(os.path.join(os.path.dirname(__file__), "pair_costs.bin"), "rb") as table:
        costs = zlib.decompress(table.read())
    if sys.byteorder == "big":  # The table is indexed by little-endian numbers.
        costs = b"".join(costs[first::256] for first in range(256))
    return list(costs)
