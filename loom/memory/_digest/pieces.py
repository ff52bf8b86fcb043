"""Splitting text into pieces: the sentences and lines that are quoted whole or not at all."""

import re
from collections.abc import Iterator

from attrs import frozen
from sentencex import segment  # type: ignore[import-untyped]

from loom.message.counting import estimate_tokens

SHORT = 300
"""Text of up to this many characters is never split."""

# The sentence splitter takes quadratic time on some text, so it reads this much at once.
_SPLITTER_READS = 1500
_SURROGATE = re.compile("[\ud800-\udfff]")
_LETTER = re.compile(r"[^\W\d_]")
# A repr or a JSON string holds its line breaks as escapes, however many times it was escaped.
_ESCAPED_BREAK = re.compile(r"(?<!\\)\\++n")
_LEAST_ESCAPED_BREAKS = 4
_UNFINISHED_PROSE = re.compile(r"(?: [^\W\d_]++,?){3}$")
_PROSE_GOING_ON = re.compile(r"\s*+[^\W\d_]++(?:[,.]? [^\W\d_]++|[.!?]$)")
_FIELD = re.compile(r"[\w -]{1,30}: ")
_LIST_ITEM = re.compile(r"\s*+(?:[-*]|\d++\.) [^:]*+$|\s*+\d++\. ")
_BETWEEN_RECORDS = re.compile(r"(?<=[})]), (?=[{(])")


@frozen
class Piece:
    """A sentence, a line or a record.

    Attributes:
        text: What is shown. It may have several lines.
        parent: The index of the piece that this one makes no sense without, such as its heading.
        separator: What stood between the piece before and this one.
        is_row: Whether it is one of many alike, rather than a statement about the whole.
    """

    text: str
    parent: int | None = None
    separator: str = "\n"
    is_row: bool = False


def split_text(text: str, *, longest: int = SHORT) -> list[Piece]:
    """`text` as pieces. A line is split into sentences only if it is over `longest` characters.

    Indented lines are seldom worth reading alone, so neighbouring ones are joined into short
    blocks, and each block has the line that it is indented under as its parent.
    """
    lines = list(_lines(text))
    indents = [len(line) - len(line.lstrip()) for line in lines]
    pieces: list[Piece] = []
    headings: list[tuple[int, int]] = []  # the indent and piece of each line that is still open
    start = 0
    while start < len(lines):
        end = _end_of_block(lines, indents, start)
        parent = None
        for line in range(start, end):
            while headings and headings[-1][0] >= indents[line]:
                headings.pop()
            if line == start and headings:
                parent = headings[-1][1]
            headings.append((indents[line], len(pieces)))
        block = "\n".join(line[indents[start] :] for line in lines[start:end])
        separator = "\n"
        for sentence in sentences(block) if len(block) > longest else [block]:
            pieces.append(Piece(sentence.strip(), parent, separator))
            separator = " " if sentence[-1].isspace() else ""
        start = end
    return pieces


def sentences(text: str) -> Iterator[str]:
    """The sentences of `text`, in any script, each with the spaces that follow it."""
    start = 0
    for end in _sentence_ends(text):
        # The number of a list item belongs to the sentence after it.
        if end - start > 8 or _LETTER.search(text, start, end):
            yield text[start:end]
            start = end
    if text[start:].strip():
        yield text[start:]


def _sentence_ends(text: str) -> Iterator[int]:
    readable = _SURROGATE.sub("?", text).replace("\n", " ")
    start = 0
    while start < len(text):
        stretch = readable[start : start + _SPLITTER_READS]
        offset = 0
        # The last sentence may go on beyond this stretch, so the next one starts with it.
        for sentence in segment("en", stretch)[:-1]:
            offset = stretch.index(sentence, offset) + len(sentence)
            yield start + offset
        if start + len(stretch) == len(text):
            return
        start += offset or len(stretch) // 2


def _lines(text: str) -> Iterator[str]:
    """The lines that are not blank. Lines of wrapped prose are given together, as one."""
    wrapped: list[str] = []
    for line in text.splitlines():
        parts = [line]
        if len(line) > SHORT:
            parts = _ESCAPED_BREAK.split(line)
            if len(parts) <= _LEAST_ESCAPED_BREAKS:
                parts = _BETWEEN_RECORDS.split(line)
        for part in map(str.rstrip, parts):
            if wrapped and not (part and _is_wrapped(wrapped[-1], part)):
                yield "\n".join(wrapped)
                wrapped = []
            if part:
                wrapped.append(part)
    if wrapped:
        yield "\n".join(wrapped)


def _is_wrapped(line: str, following: str) -> bool:
    """Whether `line` is prose that was broken in the middle of a sentence."""
    return bool(_UNFINISHED_PROSE.search(line[-40:]) and _PROSE_GOING_ON.match(following))


def _end_of_block(lines: list[str], indents: list[int], start: int) -> int:
    """Where the short block ends that begins at `start`."""
    end, size = start + 1, len(lines[start]) - indents[start]
    while end < len(lines) and indents[end] >= indents[start]:
        is_sibling = indents[end] == indents[start]
        # Lines at the margin stand alone, as in a listing, unless they are the fields of a record.
        if is_sibling and not (
            indents[end] or (_FIELD.match(lines[start]) and _FIELD.match(lines[end]))
        ):
            break
        if is_sibling and _LIST_ITEM.match(lines[end]):
            break
        size += len(lines[end]) - indents[start] + 1
        if size > SHORT:
            break
        end += 1
    return end


def opening_of(text: str, tokens: int) -> str:
    """As many whole lines or sentences from the start of `text` as about `tokens` hold."""
    if estimate_tokens(text) <= tokens:
        return text
    kept = ""
    for piece in split_text(text, longest=0):
        tokens -= estimate_tokens(piece.text) + 2
        if tokens < 0:
            break
        kept += piece.separator + piece.text
    return f"{kept.strip()} …" if kept else ""
