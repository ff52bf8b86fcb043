"""Finding the words that a model could not guess, and may have to pass to a tool."""

import re
from collections.abc import Iterator

NAMES_HEADING = "Other paths and names seen:"

_WORD = re.compile(r"\w[\w./@-]{2,198}\w", re.ASCII)
_DIGIT_OR_AT = re.compile(r"[\d@]")
_AMOUNT_OR_MOMENT = re.compile(r"\d+\.\d\d?|[\d-]+T\d\d")  # Calls seldom take these.
# A key in JSON is passed over: it names a field, and no later call will ask for it.
_NAME = re.compile(
    r"""(?<![\w./@~-])(?:https?://[^\s"'<>)\\]{4,200}+|[\w./@~-]{4,200}+)(?![\w./@~-]|\\*+": ?)"""
)
_ESCAPE = re.compile(r"(?<!\\)\\++[ntr]")
_WORD_OR_EXTENSION = re.compile(r"[^\W\d_]{4}|\.[a-z]{1,3}$")


def identifiers(text: str) -> tuple[str, ...]:
    """The words that mean nothing unless a record or a sentence explains them, such as RF-2291."""
    return tuple(
        word
        for word in dict.fromkeys(_found(_WORD, text))
        if _DIGIT_OR_AT.search(word)
        and not (_AMOUNT_OR_MOMENT.fullmatch(word) or _describes_itself(word))
    )


def names_in(text: str) -> tuple[str, ...]:
    """The words that say what they are: paths, URLs and names from code."""
    if "/" not in text and "_" not in text:
        return ()
    words = dict.fromkeys(word.rstrip(".,;:?-") for word in _found(_NAME, _ESCAPE.sub("\n", text)))
    return tuple(filter(_describes_itself, words))


def _describes_itself(word: str) -> bool:
    # A name with a digit, such as refund_2291, may be the id of something that failed.
    is_name = "/" in word or ("_" in word and not any(map(str.isdigit, word)))
    return is_name and bool(_WORD_OR_EXTENSION.search(word))


def _found(pattern: re.Pattern[str], text: str) -> Iterator[str]:
    # Line by line, since one long search would hold up every other thread.
    return (word for line in text.splitlines() for word in pattern.findall(line))
