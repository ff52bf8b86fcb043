"""Finding what a later step is likely to need of a text: identifiers, figures and field names."""

import json
import re
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

SCANNED = 80_000  # characters read of a huge text, from its two ends
_JSON_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\[nrt"\\/]')
_WORD = re.compile(
    r"""
    ( (?:\.{1,2}/|\.(?=\w)|-(?=\d)|[\w$€£\#/~@]) [\w./@+~-]*    # a word, a figure or a path
      (?::[\d/][\w./@+~:?=&%-]*)? )                           # the rest of a time or a URL
    ( ["']:\ ? | :\  | = )?                                   # what makes it a field's name
    """,
    re.VERBOSE,
)
_FIGURE = re.compile(r"[$€£#-]?(\d{1,3}|\d+\.\d+)")
_IDENTIFIER = re.compile(r"\d|\w[@_]\w|/\w")
_NUMBERED = re.compile(r"\d\d|/")
_NAME = re.compile(r"\w\.\w\w|[a-z][A-Z]|\w-\w|^[A-Z]{3}")
_LONGEST_TERM = 200


class Kind(IntEnum):
    IDENTIFIER = 0  # HAT170, src/app.py, max_retries
    NAME = 1  # parseArgs, dual-band, a field's name
    VALUE = 2  # a figure, or a plain word after a field's name


class Term(NamedTuple):
    text: str
    field: str
    kind: Kind


def one_line(text: str) -> str:
    """`text` without its line breaks, and without its quotes if it is long JSON."""
    if len(text) > SCANNED:
        text = f"{text[: SCANNED * 3 // 4]} … {text[-SCANNED // 4 :]}"
    if len(text) > 160 and text.lstrip().startswith(("{", "[")):
        text = unquoted(text)
    return " ".join(text.split())


def unquoted(json_text: str) -> str:
    text = _JSON_ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), json_text)
    return text.replace('": ', ": ").replace('":', ": ").replace('"', "")


def opening(text: str, size: int) -> str:
    """The first `size` characters of `text` or fewer, cut between words where it has any."""
    if len(text) <= size:
        return text
    gap = text.rfind(" ", size // 2, size + 1)
    return text[: gap if gap > 0 else size] + " …"


def find_terms(text: str) -> list[Term]:
    """The distinct terms of `text`, in order. They are found again in `join_terms`' output."""
    found: dict[object, Term] = {}
    label, label_end = "", -3
    for match in _WORD.finditer(text):
        word = match[1].rstrip(".-")
        field = label if match.start() - label_end <= 2 else ""
        label = ""
        if match[2] and word[:1].isalpha():
            label, label_end, field = word, match.end(), ""
            kind = Kind.IDENTIFIER if _NUMBERED.search(word) else Kind.NAME
        elif word.isalpha() and word.islower():
            if not field:
                continue
            kind = Kind.VALUE
        elif _FIGURE.fullmatch(word):
            kind = Kind.VALUE
        elif len(word) > 2 and _IDENTIFIER.search(word):
            kind = Kind.IDENTIFIER
        elif _NAME.search(word):
            kind = Kind.NAME
        elif field:
            kind = Kind.VALUE
        else:
            continue
        if len(word) <= _LONGEST_TERM:
            found.setdefault((field, word) if kind is Kind.VALUE else word, Term(word, field, kind))
    fields = {term.field for term in found.values()}
    return [
        t for t in found.values() if t.kind is Kind.IDENTIFIER or t.field or t.text not in fields
    ]


def join_terms(terms: Iterable[Term]) -> str:
    """Terms as `field=text`. An identifier explains itself once its field has been named."""
    named = {""}
    words = []
    for text, field, kind in terms:
        words.append(f"{field}={text}" if field and (kind or field not in named) else text)
        named.add(field)
    return " ".join(words)
