"""Shortening messages that are too large, with a visible mark."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Literal, TypeAlias

from attrs import evolve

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
from loom.message.counting import TokenCounter, count_tokens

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
Side: TypeAlias = Literal["start", "end", "both"]


def block_text(block: Block) -> str:
    """A block as a reader would see it. Media is named, and thinking stays private."""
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
    """All that a message says, its calls included."""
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
    """As much of `message` as fits in `tokens`, or None if not even the mark does."""
    if count_tokens((message,), counter) <= tokens:
        return message
    shorten = _Shortener(message, keep, splitter, reference)
    best = shorten(0)
    if counter(best) > tokens:
        return None
    # Sizes grow from the small end, so a huge text is never counted again.
    low, high = 0, max(tokens, 16)
    while counter(longer := shorten(high)) <= tokens:
        if high >= shorten.most:
            return longer
        best, low, high = longer, high, high * 2
    while high - low > (1 if splitter else max(1, low // 64)):
        middle = (low + high) // 2
        if counter(longer := shorten(middle)) <= tokens:
            best, low = longer, middle
        else:
            high = middle
    return best


def clip_together(
    messages: Sequence[Message],
    tokens: int,
    counter: TokenCounter,
    *,
    splitter: TextSplitter | None = None,
    references: Sequence[str] = (),
) -> tuple[Message, ...] | None:
    """Fit all of `messages` in `tokens`. Small ones stay whole, and large ones share the rest."""
    references = references or [""] * len(messages)
    sizes = [count_tokens((message,), counter) for message in messages]
    least = [
        min(size, counter(_Shortener(message, "both", None, reference)(0)))
        for message, size, reference in zip(messages, sizes, references, strict=True)
    ]
    spare = tokens - sum(least)
    if spare < 0:
        return None
    clipped = list(messages)
    for done, i in enumerate(sorted(range(len(sizes)), key=lambda i: sizes[i] - least[i])):
        share = least[i] + spare // (len(sizes) - done)
        fitted = clip(messages[i], share, counter, splitter=splitter, reference=references[i])
        assert fitted is not None  # the share covers its least size
        clipped[i] = fitted
        spare -= count_tokens((fitted,), counter) - least[i]
    return tuple(clipped)


class _Shortener:
    """Gives a message with each of its texts cut to so many characters."""

    def __init__(
        self, message: Message, keep: Side, splitter: TextSplitter | None, reference: str
    ) -> None:
        self.message, self.keep, self.splitter, self.reference = message, keep, splitter, reference
        self.hint = reference and f"; recall {reference}"
        self.whole = full_text(message)
        self.most = len(self.whole)
        self._breaks: dict[str, list[int]] = {}

    def __call__(self, size: int) -> Message:
        if type(self.message) is not Assistant:
            if size >= self.most:  # the text fits, so what was too large is its media
                return evolve(self.message, content=f"{self.whole}\n[… clipped{self.hint} …]")
            return evolve(self.message, content=self.text(self.whole, size))
        blocks: list[Block] = []
        for block in self.message.content:
            if type(block) is ToolCall:
                blocks.append(self.call(block, size))
            elif isinstance(block, Thinking | Opaque):
                continue  # A provider checks these, so they cannot be cut, and some come in pairs.
            elif (text := block_text(block)).strip():
                blocks.append(Text(self.text(text, size)))
        return evolve(self.message, content=blocks)

    def call(self, call: ToolCall, size: int) -> ToolCall:
        written = call.args_json
        if len(written) <= max(size, 200):
            return call
        args: JsonObject
        if size and call.args:
            texts = {k: v if isinstance(v, str) else compact_json(v) for k, v in call.args.items()}
            args = {
                key: call.args[key] if len(text) <= max(size, 200) else self.text(text, size)
                for key, text in texts.items()
            }
        else:
            args = {"clipped": self.text(written, size)}
        return evolve(call, args=args, malformed_args=None)

    def text(self, text: str, size: int) -> str:
        if len(text) <= size:
            return text
        if not size:  # The shortest mark, for a reply of very many calls.
            return f"[clipped {self.reference}]" if self.reference else "[clipped]"
        head = {"start": size, "end": 0, "both": size - size // 4}[self.keep]
        tail = len(text) - (size - head)
        if self.splitter:
            if text not in self._breaks:
                self._breaks[text] = _piece_edges(text, self.splitter(text))
            head = max(edge for edge in self._breaks[text] if edge <= head)
            tail = min(edge for edge in self._breaks[text] if edge >= tail)
        mark = f"[… {tail - head} characters clipped{self.hint} …]"
        return "\n".join(filter(None, (text[:head], mark, text[tail:])))


def _piece_edges(text: str, pieces: Sequence[str]) -> list[int]:
    """Where the pieces end in `text`, whether or not the splitter kept its separators."""
    ends = accumulate(
        pieces, lambda at, piece: max(at, text.find(piece, at)) + len(piece), initial=0
    )
    return [*ends, len(text)]
