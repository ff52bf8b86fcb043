"""Finding the identifiers in a text, which a later call may need letter for letter."""

import re
from functools import lru_cache
from typing import NamedTuple

_WORD = re.compile(
    r"""
    ( \w{2,12}://[^\s"'<>`]+                                  # a URL
    | (?:[\w-]+:+(?=[\w\\/]))*                                # or 10:, C: or arn:aws:, then
      (?:\.{1,2}/|\.(?=\w)|[\w$€£\#/\\~@]) [\w./\\@+~-]*      # a word, a figure or a path,
      (?:(?<=\d),\d{3}(?!\d)[\d.]*)* )                        # with its thousands
    ( ["']?:\t | = )?                                         # what makes it a field's name
    """,
    re.VERBOSE,
)
_FIGURE = re.compile(r"[$€£#]?(\d{1,3}|[\d,]+\.\d+)")
_MEASURE = re.compile(r"[\d.]+[a-zµ]{1,2}|[\d-]*T?\d\d:\d\d[\d:.+Z-]*")
_IDENTIFIER = re.compile(r"\d|\w[@_\\]\w|/\w")
_NUMBERED = re.compile(r"\d\d|/")
_NAME = re.compile(r"\w\.\w\w|[a-z][A-Z]|\w-\w|^[A-Z]{3}$")
_RUN = re.compile(r"[^\W_]+")
_LONGEST_TERM = 300


class Term(NamedTuple):
    """A name, a time of day, a measure or a short number is `weak`: calls seldom quote those."""

    text: str
    weak: bool


def find_terms(text: str) -> list[Term]:
    """The distinct terms of a text that is on one line, in order."""
    # A field's name and its value stay in one chunk. Most chunks have been met before.
    found: dict[str, Term] = {}
    for chunk in dict.fromkeys(text.replace(": ", ":\t").split(" ")):
        for term in _short_chunk_terms(chunk) if len(chunk) < 100 else _chunk_terms(chunk):
            found.setdefault(term.text, term)
    return list(found.values())


class Shape(NamedTuple):
    """What identifiers of one kind share. All paths have one shape."""

    punctuation: str
    numbered: bool
    rough_length: int


@lru_cache(maxsize=4096)
def shape(text: str) -> Shape:
    if "/" in text:
        return Shape("/", False, 0)
    return Shape(_RUN.sub("x", text), any(map(str.isdigit, text)), len(text).bit_length())


def _chunk_terms(chunk: str) -> tuple[Term, ...]:
    terms = []
    label_end = -3
    for match in _WORD.finditer(chunk):
        word, labelled = _trimmed(match[1]), match.start() - label_end <= 2
        if match[2]:
            label_end = match.end()
        if not 2 < len(word) <= _LONGEST_TERM or _FIGURE.fullmatch(word):
            continue
        if _IDENTIFIER.search(word):
            short_number = word.isdigit() and len(word) < 6 and not labelled
            field_name = match[2] and not _NUMBERED.search(word)
            terms.append(Term(word, bool(short_number or field_name or _MEASURE.fullmatch(word))))
        elif _NAME.search(word):
            terms.append(Term(word, True))
    return tuple(terms)


_short_chunk_terms = lru_cache(maxsize=4096)(_chunk_terms)


def _trimmed(word: str) -> str:
    """`word` without the punctuation of the sentence or the data around it."""
    word = word.rstrip(".,;:]}\\-")
    return word.rstrip(")") if word.endswith(")") and "(" not in word else word
