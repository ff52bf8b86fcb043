"""Short forms of a text, on one line. Every cut is marked with an ellipsis."""

import json
import re
from itertools import groupby

SCANNED = 80_000  # characters read of a huge text, from its two ends
_JSON_STRING = re.compile(r'"([^"\\]*(?:\\.[^"\\]*)*)"?(: ?)?')
# Half of a surrogate pair stays an escape, since it could not be sent as a character.
_JSON_ESCAPE = re.compile(
    r'\\ud[89ab]\w\w\\ud[c-f]\w\w|\\u(?!d[89a-f])[0-9a-f]{4}|(?-i:\\[nrt"\\/])', re.IGNORECASE
)
_TELLING = re.compile(r"\d|\w[@_/\\]\w")
_FIELD_LINE = re.compile(r"\w(: |=)\S")
_SHORT_STRING, _OPENING, _EXCERPT = 60, 100, 480  # characters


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
            text = _JSON_ESCAPE.sub(_unescape, text).replace('"', "'")
        if len(text) > _SHORT_STRING and " " in text:
            text = f'"{opening(text, longest or len(text))}"'
        return f"{text}: " if string[2] else text

    return _JSON_STRING.sub(plain, json_text.replace(',"', ', "'))


def opening(text: str, size: int) -> str:
    """The first `size` characters of `text` or fewer, cut between words where it has any."""
    if len(text) <= size + 2:
        return text
    gap = text.rfind(" ", size // 2, size + 1)
    return text[: gap if gap > 0 else size].removesuffix(" …") + " …"


def both_ends(text: str, size: int) -> str:
    """As `opening`, but with a third for the end, where a request often has its point."""
    if len(text) <= size + 4:
        return text
    end = text[-(size // 3) :]
    return f"{opening(text, size - len(end))} {end.partition(' ')[2] or end}"


def excerpt(text: str) -> str:
    """JSON keeps its fields and loses its long strings. Other text keeps its opening, its short
    `field: value` lines, and its words that hold identifiers or figures."""
    text = text[: 20 * _EXCERPT]
    if _is_json(text):
        return opening(" ".join(unquoted(text, _SHORT_STRING // 2).split()), _EXCERPT)
    words: list[str] = []
    wanted: list[bool] = []
    length = 0
    for line in text.splitlines():
        whole = len(line) <= _SHORT_STRING and _FIELD_LINE.search(line) is not None
        for word in line.split():
            telling = not word.isalpha() and _TELLING.search(word) is not None
            if telling and words and words[-1].endswith(":"):
                wanted[-1] = True
            words.append(word)
            wanted.append(whole or telling or length < _OPENING)
            length += len(word) + 1 if wanted[-1] else 0
        if length > _EXCERPT:
            break
    runs = groupby(zip(wanted, words, strict=True), key=lambda pair: pair[0])
    parts = [" ".join(word for _, word in run) if kept else "…" for kept, run in runs]
    return opening(" ".join(parts), _EXCERPT // 2)


def _unescape(escape: re.Match[str]) -> str:
    try:
        return str(json.loads(f'"{escape[0]}"'))
    except ValueError:
        return escape[0]


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "[{", '["', "[\n", "[ "))
