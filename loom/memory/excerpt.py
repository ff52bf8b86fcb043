"""Finding what a later step is likely to need of a text: identifiers, figures and field names."""

import json
import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

SCANNED = 80_000  # characters read of a huge text, from its two ends
_JSON_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\[nrt"\\/]')
_WORD = re.compile(
    r"""
    ( (?:\.{1,2}/|\.(?=\w)|-(?=\d)|[\w$€£\#/~@]) [\w./@+~-]*    # a word, a figure or a path
      (?::[\d/][\w./@+~:?=&%-]*)? )                           # the rest of a time or a URL
    ( ["']:\t? | :\t | = )?                                   # what makes it a field's name
    """,
    re.VERBOSE,
)
_FIGURE = re.compile(r"[$€£#-]?(\d{1,3}|\d+\.\d+)")
_IDENTIFIER = re.compile(r"\d|\w[@_]\w|/\w")
_NUMBERED = re.compile(r"\d\d|/")
_NAME = re.compile(r"\w\.\w\w|[a-z][A-Z]|\w-\w|^[A-Z]{3}")
_JSON_STRING = re.compile(r'"([^"\\]*(?:\\.[^"\\]*)*)"?(: ?)?')
_LONGEST_TERM = 200
_SHORT_STRING, _OPENING, _EXCERPT = 60, 100, 480  # characters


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
    if len(text) > 160 and _is_json(text):
        text = unquoted(text)
    return " ".join(text.split())


def unquoted(json_text: str, longest: int | None = None) -> str:
    """JSON without its escapes. Only long prose keeps its quotes, and is cut to `longest`."""

    def plain(string: re.Match[str]) -> str:
        text = string[1]
        if "\\" in text:
            text = _JSON_ESCAPE.sub(lambda e: json.loads(f'"{e[0]}"'), text).replace('"', "'")
        if len(text) > _SHORT_STRING and " " in text:
            text = f'"{opening(text, longest or len(text))}"'
        return f"{text}: " if string[2] else text

    return _JSON_STRING.sub(plain, json_text)


def opening(text: str, size: int) -> str:
    """The first `size` characters of `text` or fewer, cut between words where it has any."""
    if len(text) <= size:
        return text
    gap = text.rfind(" ", size // 2, size + 1)
    return text[: gap if gap > 0 else size] + " …"


def find_terms(text: str) -> list[Term]:
    """The distinct terms of `text`, in order."""
    # A field's name and its value stay in one chunk. Most chunks have been met before.
    chunks = dict.fromkeys(text.replace(": ", ":\t").replace(",", " ").split(" "))
    found: dict[object, Term] = {}
    for chunk in chunks:
        for term in _short_chunk_terms(chunk) if len(chunk) < 100 else _chunk_terms(chunk):
            found.setdefault(term if term.kind is _VALUE else term.text, term)
    return list(found.values())


def _chunk_terms(chunk: str) -> tuple[Term, ...]:
    terms: list[Term] = []
    label, label_end = "", -3
    for match in _WORD.finditer(chunk):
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
        if len(word) <= _LONGEST_TERM and not (match[2] and word.isalpha() and word.islower()):
            # A field's name is a term of its own only until it has a value to stand with.
            if terms and terms[-1] == (field, "", Kind.NAME):
                terms.pop()
            terms.append(Term(word, field, kind))
    return tuple(terms)


_short_chunk_terms = lru_cache(maxsize=4096)(_chunk_terms)
_VALUE = Kind.VALUE


def excerpt(text: str) -> str:
    """A short form of a result. JSON keeps its fields and loses its long strings. Other text keeps
    its opening, then its identifiers and figures."""
    if _is_json(text):
        fields = unquoted(text[: 50 * _EXCERPT], _SHORT_STRING // 2)
        return opening(" ".join(fields.split()), _EXCERPT)
    line = one_line(text[: 50 * _EXCERPT])
    lead = opening(line, _OPENING)
    terms = [
        f"{field}={word}" if field else word
        for word, field, kind in find_terms(line)
        if (field or kind is not Kind.NAME) and word not in lead
    ]
    return opening(" ".join([lead, *terms]), _EXCERPT // 2)


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "[{", '["', "[\n", "[ "))
