"""Messages as text, and shortening the ones that are too large, with a visible mark."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Literal, TypeAlias

from attrs import evolve, frozen

from loom.codec import JsonObject
from loom.message._messages import (
    Assistant,
    Block,
    Document,
    Message,
    Opaque,
    Text,
    Thinking,
    ToolCall,
    brief,
    compact_json,
)
from loom.message.counting import TokenCounter

__all__ = [
    "Side",
    "TextSplitter",
    "block_text",
    "brief",
    "clip",
    "clip_together",
    "compact_json",
    "full_text",
]

TextSplitter: TypeAlias = Callable[[str], Sequence[str]]
"""A function that splits a text into the pieces that clipping must keep whole."""

Side: TypeAlias = Literal["start", "end", "both"]
"""The part of a text that clipping keeps."""

_SHORT_ARGUMENT = 200  # Arguments of up to this many characters are never cut.
# Where a text may be cut, best first, and the share of the kept text that may be lost to get there.
_BREAKS = (
    (re.compile(r"\n"), 0.2),
    (re.compile(r"""\n|[.!?؟।۔።]["'”’»)\]]{0,3}\s|[。！？][」』”’）]{0,3}"""), 0.5),
    (re.compile(r"\s"), 0.2),
)


def block_text(block: Block) -> str:
    """Show a block as text. A file is shown by its name, and thinking is left out."""
    if isinstance(block, Text):
        return block.text
    if isinstance(block, ToolCall):
        return f"{block.name}({block.args_json})"
    if isinstance(block, Thinking):
        return ""
    if isinstance(block, Opaque):
        return compact_json(block.data)
    if isinstance(block, Document) and (text := block.plain_text) is not None:
        return text
    label = (block.name or block.url or "")[:200]
    return f"[{type(block).__name__.lower()} {label}".rstrip() + "]"


def full_text(message: Message) -> str:
    """Show a whole message as text, its calls included, with each block on a new line."""
    content = message.content
    if len(content) == 1 and type(content[0]) is Text:
        return content[0].text
    return "\n".join(filter(None, map(block_text, content)))


def clip(
    message: Message,
    tokens: int,
    counter: TokenCounter,
    *,
    keep: Side = "both",
    splitter: TextSplitter | None = None,
    reference: str = "",
) -> Message | None:
    """Shorten `message` to at most `tokens`. Returns None if not even the mark of the cut fits.

    Args:
        keep: The part of each text that stays. "both" keeps the start and a shorter end.
        splitter: Gives the pieces to keep whole. Without it, a text is cut at the end of a line
            or a sentence, or failing that between words.
        reference: The name under which the whole message can be recalled. The mark shows it.
    """
    if counter(message) <= tokens:
        return message
    piece_ends = cache(partial(_piece_ends, splitter)) if splitter else None
    shorten = _Clipper(keep, piece_ends, reference).message
    best = shorten(message, 0)
    if counter(best) > tokens:
        return None
    # Find the most characters that fit, to within 2%. Starting from the small end means that a
    # huge text is not counted again.
    fits, too_many, longest = 0, max(tokens, 16), len(full_text(message))
    while counter(longer := shorten(message, too_many)) <= tokens:
        if too_many >= longest:
            return longer
        best, fits, too_many = longer, too_many, too_many * 2
    while too_many - fits > max(1, fits // 64):
        middle = (fits + too_many) // 2
        if counter(longer := shorten(message, middle)) <= tokens:
            best, fits = longer, middle
        else:
            too_many = middle
    return best


def clip_together(
    messages: Sequence[Message],
    tokens: int,
    counter: TokenCounter,
    *,
    splitter: TextSplitter | None = None,
    references: Sequence[str] = (),
) -> tuple[Message, ...] | None:
    """Fit all of `messages` in `tokens`. Small ones stay whole, and large ones share the rest.

    `references` has one entry for each message: see `clip`. Returns None if they cannot all fit.
    """
    references = references or [""] * len(messages)
    sizes = list(map(counter, messages))
    least = [
        min(size, counter(_Clipper("both", None, reference).message(message, 0)))
        for message, size, reference in zip(messages, sizes, references, strict=True)
    ]
    spare = tokens - sum(least)
    if spare < 0:
        return None
    clipped = list(messages)
    for done, i in enumerate(sorted(range(len(sizes)), key=lambda i: sizes[i] - least[i])):
        share = least[i] + spare // (len(sizes) - done)
        fitted = clip(messages[i], share, counter, splitter=splitter, reference=references[i])
        if fitted is None:
            return None
        clipped[i] = fitted
        spare -= counter(fitted) - least[i]
    return tuple(clipped)


@frozen
class _Clipper:
    """Cuts each text in a message to a number of characters, and marks the cuts."""

    keep: Side
    piece_ends: Callable[[str], list[int]] | None
    reference: str

    def message(self, message: Message, length: int) -> Message:
        if type(message) is not Assistant:
            text = full_text(message)
            if len(text) <= length:  # The text fits, so it was the files that were too large.
                return evolve(message, content=f"{text}\n{self._mark('clipped')}")
            return evolve(message, content=self._text(text, length))
        blocks: list[Block] = []
        for block in message.content:
            if type(block) is ToolCall:
                blocks.append(self._call(block, length))
            elif isinstance(block, Thinking | Opaque):
                continue  # A provider checks these, so they cannot be cut, and some come in pairs.
            elif (text := block_text(block)).strip():
                blocks.append(Text(self._text(text, length)))
        return evolve(message, content=blocks)

    def _call(self, call: ToolCall, length: int) -> ToolCall:
        written, short = call.args_json, max(length, _SHORT_ARGUMENT)
        if len(written) <= short:
            return call
        args: JsonObject
        if length and call.args:
            texts = {k: v if isinstance(v, str) else compact_json(v) for k, v in call.args.items()}
            args = {
                key: call.args[key] if len(text) <= short else self._text(text, length)
                for key, text in texts.items()
            }
        else:
            args = {"clipped": self._text(written, length)}
        return evolve(call, args=args, malformed_args=None)

    def _text(self, text: str, length: int) -> str:
        if len(text) <= length:
            return text
        if not length:  # The shortest mark, so that a reply of very many calls can still fit.
            return f"[clipped {self.reference}]" if self.reference else "[clipped]"
        start = {"start": length, "end": 0, "both": length - length // 4}[self.keep]
        end = len(text) - (length - start)
        if self.piece_ends:
            ends = self.piece_ends(text)
            start, end = ends[bisect_right(ends, start) - 1], ends[bisect_left(ends, end)]
        else:
            start, end = _break_before(text, start), _break_after(text, end)
        mark = self._mark(f"{end - start} characters clipped")
        return "\n".join(filter(None, (text[:start].rstrip(), mark, text[end:])))

    def _mark(self, what: str) -> str:
        return f"[… {what}; recall {self.reference} …]" if self.reference else f"[… {what} …]"


def _break_before(text: str, offset: int) -> int:
    """Move a cut back to a natural break, if one is near."""
    for pattern, share in _BREAKS:
        earliest = offset - int(offset * share)
        if ends := [found.end() for found in pattern.finditer(text, earliest, offset)]:
            return ends[-1]
    return offset


def _break_after(text: str, offset: int) -> int:
    """Move a cut forward to a natural break, if one is near."""
    for pattern, share in _BREAKS:
        latest = offset + int((len(text) - offset) * share)
        if found := pattern.search(text, offset - 1, latest):
            return found.end()
    return offset


def _piece_ends(splitter: TextSplitter, text: str) -> list[int]:
    """List the offsets at which `splitter` allows a cut, both ends of the text included."""
    ends, reach = [0], len(text)
    for piece in splitter(text):
        # The splitter may have dropped its separators, so each piece is looked up.
        start = text.find(piece, ends[-1], ends[-1] + len(piece) + reach)
        if start < 0:
            # It rewrites its pieces. Searching the whole text for each would be quadratic.
            start, reach = ends[-1], 200
        ends.append(min(start + len(piece), len(text)))
    return [*ends, len(text)]
