"""An estimate of a text's tokens that needs no vocabulary.

Each pair of neighbouring UTF-8 bytes has a cost: roughly, the chance that a token starts between
them. Pairs tell English from Finnish, words from base64, and one script from another.
`tools/fit_pair_costs.py` makes the table.
"""

import os
import sys
import zlib
from functools import cache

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
