"""Splitting text into pieces: the sentences and lines that are quoted whole or not at all."""

import re
from collections.abc import Iterator

from attrs import Factory, define, frozen
from sentencex import segment  # type: ignore[import-untyped]

from loom.memory._digest.literals import has_escapes, unescaped, with_strings_joined
from loom.message.counting import estimate_tokens

SHORT = 300
"""Text of up to this many characters is never split."""

_LONGEST_RECORD = 900  # characters, in a line with all that is indented under it
# The sentence splitter takes quadratic time on some text, so it reads this much at once.
_SPLITTER_READS = 1500
_DEEPEST = 24  # parents above a piece
_SURROGATE = re.compile("[\ud800-\udfff]")
_LETTER = re.compile(r"[^\W\d_]")
_LEAST_ESCAPED_BREAKS = 4
_UNFINISHED_PROSE = re.compile(r"(?:(?: [^\W\d_]++,?){3}|[\u0e00-\u0e7f\u3040-\u9fff，、]{4})$")
_PROSE_GOING_ON = re.compile(
    r"\s*+(?:[^\W\d_]++(?:[,.]? [^\W\d_]++|[.!?]$)|[\u0e00-\u0e7f\u3040-\u9fff]{4})"
)
_FINISHED = re.compile(r"""[.!?:;。！？：؟।]["')”」*]*$""")
_FIELD = re.compile(r"[\w -]{1,30}: ")
_LISTED = re.compile(r"\s*+(?:[-*•+] |\d++[.)] |\|)")
_HEADING = re.compile(r"(#{1,6}|\+\+\+) |diff --git ")  # of a section, or of a file in a diff
_FALSE_END = re.compile(
    r"""
    (?<!\S)(?:\d\d?|[^\W\d_])\.[ ]                      # "3. Mai", "z. B."
    | (?<!\w)[^\W\d_]{2,3}\.[ ](?=\d)                   # "Nr. 5"
    | \b(?:approx|bzw|est|excl|incl|inkl|max|min)\.[ ]  # The splitter lacks these.
    | [.!?](?=[!-~])                                    # "../src"
    """,
    re.VERBOSE,
)
# A line that closes an element which holds others: a closing tag alone, or one after another.
_CLOSING_TAG = re.compile(r"(?:^|</\w{1,60}>)</\w{1,60}>$")
_OPENING_TAG = re.compile(r"<([\w:-]{1,60})[\s>]")
_BETWEEN_ELEMENTS = re.compile(r"</([\w:-]{1,60})>\s*+(?=<\1[\s>])")
_QUOTED_CELL = re.compile(r'"[^"]*+"')
_BETWEEN_RECORDS = re.compile(r"(?<=[})]), (?=[{(])")


@frozen
class Piece:
    """A sentence, a line or a record.

    Attributes:
        text: What is shown, with its indent. It may have several lines.
        parent: The index of the piece that this one makes no sense without, such as its heading.
        separator: What stood between the piece before and this one.
        is_row: Whether it is one of many alike, rather than a statement about the whole.
    """

    text: str
    parent: int | None = None
    separator: str = "\n"
    is_row: bool = False


def split_text(text: str, *, longest: int = SHORT, is_prose: bool = False) -> list[Piece]:
    """`text` as pieces. A line is split into sentences only if it is over `longest` characters.

    The lines of one record are one piece. The parent of a piece is the line that it is indented
    under, or else what introduces it: the sentence before a list or a block of code, the header of
    a table, or the heading of its section.
    `is_prose` says that a person wrote the text, so that any unfinished line goes on in the next.
    """
    lines = list(_lines(text, is_prose))
    indents = [len(line) - len(line.lstrip()) for line in lines]
    pieces: list[Piece] = []
    above: list[_Line] = []  # the line that is open at each indent
    outline = _Outline()
    start = 0
    while start < len(lines):
        end = _end_of_block(lines, indents, start)
        is_row = start > 0 and _is_same_row(lines[start - 1], lines[start])
        introduction = _parent(above, lines[start], indents[start])
        parent = _within_depth(pieces, outline.place(lines[start], len(pieces), introduction))
        block = "\n".join(lines[start:end])
        is_record = end > start + 1 or (block.startswith("<") and len(block) <= _LONGEST_RECORD)
        separator = "\n"
        for sentence in [block] if is_record or len(block) <= longest else sentences(block):
            pieces.append(Piece(sentence.rstrip(), parent, separator))
            separator = " " if sentence[-1].isspace() else ""
        above.append(_Line(block.lstrip(), indents[start], len(pieces) - 1, introduction, is_row))
        start = end
    return pieces


def _within_depth(pieces: list[Piece], parent: int | None) -> int | None:
    """`parent`, or None if it ends a chain that is too long to quote with every piece."""
    above = parent
    for _ in range(_DEEPEST):
        if above is None:
            return parent
        above = pieces[above].parent
    return None


@define
class _Outline:
    """The sections, and the block of code, that are open at some line of a text.

    Attributes:
        headings: The index of the piece that heads each section, by its level.
        fence: The index of the piece that opened the block of code.
        closed_at: The index of the piece that closed the last block, which introduces nothing.
    """

    headings: dict[int, int] = Factory(dict)
    fence: int | None = None
    closed_at: int | None = None

    def place(self, line: str, index: int, parent: int | None) -> int | None:
        """The parent of `line`, which starts piece `index` and would otherwise have `parent`."""
        if line.startswith("```") and line.count("```") == 1:
            if self.fence is not None:
                parent, self.fence, self.closed_at = self.fence, None, index
                return parent
            self.fence = index
            if index - 1 not in (-1, self.closed_at):
                return index - 1
            return max(self.headings.values(), default=None)
        if self.fence is None and (marks := _HEADING.match(line)):
            level = len(marks[1] or "")
            self.headings = {n: piece for n, piece in self.headings.items() if n < level}
            section = max(self.headings.values(), default=None)
            self.headings[level] = index
            return section
        # The nearest one leads on to the others.
        nearest = (*self.headings.values(), self.fence, parent)
        return max((piece for piece in nearest if piece is not None), default=None)


@frozen
class _Line:
    """A line that later ones may depend on, with its last piece and that piece's parent."""

    text: str
    indent: int
    piece: int
    parent: int | None
    is_row: bool


def _parent(above: list[_Line], line: str, indent: int) -> int | None:
    """The piece that `line` depends on. It drops from `above` the lines that `line` closes."""
    while above and above[-1].indent > indent:
        above.pop()
    if not above or above[-1].indent < indent:
        return above[-1].piece if above else None
    previous = above.pop()
    if _is_same_row(previous.text, line):
        # The first row of a table is its header.
        return previous.parent if previous.is_row else previous.piece
    if previous.text.endswith((":", "：")) and not _LISTED.match(previous.text) and not indent:
        return previous.piece
    if _LISTED.match(line):
        return previous.parent if _LISTED.match(previous.text) else previous.piece
    # A plain line ends a list or a table, and a new introduction ends the last one.
    is_fresh = _LISTED.match(previous.text) or previous.is_row or line.endswith((":", "："))
    return (above[-1].piece if above else None) if is_fresh else previous.parent


def _is_same_row(line: str, following: str) -> bool:
    """Whether two lines are rows of a table, by having the same cells."""
    if line.startswith("|"):
        return following.startswith("|")
    line, following = _QUOTED_CELL.sub("", line), _QUOTED_CELL.sub("", following)
    is_data = ", " not in line and not line.startswith("\t")
    return is_data and any(line.count(mark) == following.count(mark) >= 2 for mark in ",\t|")


def sentences(text: str) -> Iterator[str]:
    """The sentences of `text`, in any script, each with the spaces that follow it."""
    start = 0
    for end in _sentence_ends(text):
        # The number of a list item belongs to the sentence after it.
        is_number = end - start <= 8 and not _LETTER.search(text, start, end)
        false_ends = _FALSE_END.finditer(text, max(end - 9, 0), end + 1)
        if not is_number and all(found.end() != end for found in false_ends):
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


def _lines(text: str, is_prose: bool) -> Iterator[str]:
    """The lines that are not blank. Lines of wrapped prose are given together, as one."""
    wrapped: list[str] = []
    for line in map(str.rstrip, _short_lines(text)):
        if wrapped and not (line and _is_wrapped(wrapped[-1], line, is_prose)):
            yield "\n".join(wrapped)
            wrapped = []
        if line:
            wrapped.append(line)
    if wrapped:
        yield "\n".join(wrapped)


def _short_lines(text: str, indent: str = "") -> Iterator[str]:
    """The lines of `text`. A long one is broken at its escaped line breaks, or between records."""
    for line in with_strings_joined(text).splitlines():
        if len(line) <= SHORT:
            yield indent + line
        elif line.count("\\n") >= _LEAST_ESCAPED_BREAKS and has_escapes(line):
            # What a string held goes under the line that opened it.
            first, _, rest = unescaped(line).partition("\n")
            yield from _short_lines(first, indent)
            yield from _short_lines(rest, indent + " " * (2 + len(line) - len(line.lstrip())))
        else:
            yield from (indent + part for part in _records_in(line))


def _records_in(line: str) -> list[str]:
    """`line` cut between the records of a repr, or between the outermost repeats of an element."""
    repeated = set(_BETWEEN_ELEMENTS.findall(line))
    outermost = next((tag[1] for tag in _OPENING_TAG.finditer(line) if tag[1] in repeated), None)
    if outermost is None:
        return _BETWEEN_RECORDS.split(line)
    return re.split(rf"(?<=</{outermost}>)\s*+(?=<{outermost}[\s>])", line)


def _is_wrapped(line: str, following: str, is_prose: bool) -> bool:
    """Whether `line` is prose that was broken in the middle of a sentence."""
    if is_prose and following.lstrip()[0].islower() and not _FINISHED.search(line[-8:]):
        return not _LISTED.match(line)
    return bool(_UNFINISHED_PROSE.search(line[-40:]) and _PROSE_GOING_ON.match(following))


def _end_of_block(lines: list[str], indents: list[int], start: int) -> int:
    """Where the piece ends that begins at `start`. It never ends inside a short record."""
    end = _end_of_record(lines, indents, start) or start + 1
    # Indented lines are seldom worth reading alone, so short neighbours are joined.
    while indents[start] and indents[end : end + 1] == [indents[start]]:
        following = _end_of_record(lines, indents, end)
        if (
            not following
            or _LISTED.match(lines[end])
            or sum(map(len, lines[start:following])) > SHORT
        ):
            break
        end = following
    return end


def _end_of_record(lines: list[str], indents: list[int], start: int) -> int | None:
    """The end of the line at `start` and of those that belong to it, or None if that is far off.

    They are the lines indented under it, the other `name: value` lines of a run, or the tags up to
    the one that closes them.
    """
    is_field, is_tag = _FIELD.match(lines[start].lstrip()), lines[start].startswith("<")
    size = len(lines[start]) - indents[start]
    for end in range(start + 1, len(lines)):
        line = lines[end][indents[start] :]
        goes_on = indents[end] == indents[start] and (
            (is_field and _FIELD.match(line) and not line.startswith(is_field[0]))
            or (is_tag and line.startswith("<") and not _CLOSING_TAG.search(lines[end - 1]))
        )
        if not (goes_on or indents[end] > indents[start]):
            return end
        if (size := size + len(line) + 1) > _LONGEST_RECORD:
            return None
    return len(lines)


def has_list(text: str) -> bool:
    """Whether `text` lists three things or more, as the steps of a plan do."""
    return sum(bool(_LISTED.match(line)) for line in text.splitlines()) >= 3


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
