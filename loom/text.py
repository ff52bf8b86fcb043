"""Turning text in any script into search terms."""

import json
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

import regex
from Stemmer import Stemmer  # type: ignore[import-not-found]

__all__ = ["iter_terms", "terms"]

# Text is first cut into runs, at spaces and at punctuation that no identifier holds.
_SEPARATORS = r"""\s!"#$%&'()*,;<=>?\[\]^`{|}~、。，"""
_RUN = re.compile(
    rf"""
    \\\\                            # An escaped backslash, which does not escape what follows.
    | \\?[^\\{_SEPARATORS}]{{1,256}}  # Bounded, as normalising a row of marks is quadratic.
    | [{_SEPARATORS}]{{32}}           # Skipping a long gap in one step would hold the GIL.
    """,
    re.VERBOSE,
)
_UNICODE_ESCAPES = re.compile(r"\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4}){0,255}")
_LONGEST_CACHED_RUN = 40

# Each search with `regex` says `concurrent=False`. It would otherwise drop the GIL and take it back
# so often that a waiting event loop never got its turn.

# Scripts that do not put spaces around words. Korean does, but joins particles to them.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+"
_TOKEN = regex.compile(
    rf"(?P<unspaced>[{_UNSPACED}]+)|{_WORD}(?:[-_./:@+]+{_WORD})*|\p{{So}}", regex.VERSION1
)
_HAN = regex.compile(r"\p{Han}")

# Where an identifier is split, coarsest first: `src/get_user.py`, `get_user.py`, `get_user`.
_JOINTS = (re.compile(r"[/:@]+"), re.compile(r"\.+"), re.compile(r"[-_+]+"))
_INNER_JOINT = regex.compile(
    r"(?<=\p{Ll})(?=\p{Lu})|(?<=\p{Lu})(?=\p{Lu}\p{Ll}{2})|(?<=\p{L})(?=\d)|(?<=\d)(?=\p{L})"
)
_MOST_INNER_PARTS = 5  # A word with more is a hash or an encoding, whose parts mean nothing.

# Soft hyphens, joiners, emoji styles and the Arabic stretching stroke only change how text looks.
_DECORATION = regex.compile(r"(?!\u200b)[\p{Cf}\p{Variation_Selector}\u0640]")
# Marks that writers often leave out. In other scripts a mark is a vowel, and й is its own letter.
_OPTIONAL_MARKS = regex.compile(
    r"(?<=[\p{Latin}\p{Greek}\p{Arabic}\p{Hebrew}\d])\p{M}+|(?<=\p{Cyrillic})[\u0300\u0301\u0308]+"
)
_LETTER_VARIANTS = str.maketrans("øłđıىیک", "oldiييك")
_DIGIT = re.compile(r"\d")

# By the first word of a letter's Unicode name.
_STEMMERS = {
    "ARABIC": "arabic",
    "ARMENIAN": "armenian",
    "CYRILLIC": "russian",
    "DEVANAGARI": "hindi",
    "GREEK": "greek",
    "LATIN": "english",
    "TAMIL": "tamil",
}


def terms(text: str) -> list[str]:
    """The search terms of `text`, in order and with repeats.

    Case, accents and word endings are dropped, so "Cafés" and "cafe" give the same term. An
    identifier such as `src/main.py` or `getUser` gives itself and then its parts. Chinese,
    Japanese, Korean and Thai give overlapping pairs of characters.
    """
    return list(iter_terms(text))


def iter_terms(text: str) -> Iterator[str]:
    """As `terms`, one at a time. Other threads get their turn while a long text is read."""
    text = _UNICODE_ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)
    for match in _RUN.finditer(text):
        run = match[0]
        yield from _cached_run_terms(run) if len(run) <= _LONGEST_CACHED_RUN else _run_terms(run)


def _run_terms(run: str) -> tuple[str, ...]:
    if run.startswith(("\\n", "\\r", "\\t")):
        # `\notes` is a line break and "otes" in a repr, but a folder in a Windows path.
        return _run_terms(run[2:]) + _run_terms(run[1:]) if run[2:] else ()
    if not run.isascii():
        run = unicodedata.normalize("NFKC", _DECORATION.sub("", run, concurrent=False))
        run = _DIGIT.sub(lambda digit: str(int(digit[0])), run)
    found: list[str] = []
    for token in _TOKEN.finditer(run, concurrent=False):
        found += _pairs(token[0]) if token["unspaced"] else _whole_and_parts(token[0])
    return tuple(found)


_cached_run_terms = lru_cache(maxsize=1 << 15)(_run_terms)


def _pairs(characters: str) -> list[str]:
    """Each pair of neighbours, and each Chinese character, since one alone is often a word."""
    if len(characters) == 1:
        return [characters]
    pairs = [characters[start : start + 2] for start in range(len(characters) - 1)]
    return pairs + _HAN.findall(characters, concurrent=False)


def _whole_and_parts(token: str) -> list[str]:
    if token.isalnum() and token.isascii():
        if token.isdigit() or (token.isalpha() and token[1:].islower()):
            return [_term(token)]  # Most words have no parts, and looking for them is slow.
    else:
        for joint in _JOINTS:
            if len(parts := joint.split(token)) > 1:
                trimmed = (part.strip("-_.+") for part in parts)  # `a/../__b__` gives `a` and `b`.
                inner = (term for part in trimmed if part for term in _whole_and_parts(part))
                return [_fold(token), *inner]
    parts = _INNER_JOINT.split(token, concurrent=False)
    if 1 < len(parts) <= _MOST_INNER_PARTS:
        return [_term(token), *(_term(part) for part in parts if len(part) > 1)]
    return [_term(token)]


def _term(word: str) -> str:
    word = _fold(word)
    script = unicodedata.name(word[0], "").partition(" ")[0]
    if script not in _STEMMERS or _DIGIT.search(word):
        return word
    # Threads cannot share a stemmer, and one without a cache costs little to make.
    stem: str = Stemmer(_STEMMERS[script], 0).stemWord(word)
    return stem or word


def _fold(word: str) -> str:
    """`word` without case and optional marks."""
    if word.isascii():
        return word.lower()
    bare = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFD", word), concurrent=False).casefold()
    return unicodedata.normalize("NFC", bare).translate(_LETTER_VARIANTS)
