"""Finding messages in a log by words and identifiers."""

import re
from collections import defaultdict
from collections.abc import Sequence
from heapq import nlargest
from math import log

from loom.message import Message, Text, ToolCall
from loom.message.clip import block_text

REFERENCE = re.compile(r"\W*m(\d{1,12})\W*")
_WORD = re.compile(r"\w+(?:[./@:+-]\w+)*")
_MOST_TERMS = 32
_FULL_SCANS = 3  # only the rarest terms are looked for in every message
_SHORTLIST = 300
_PART_OF_A_WORD = 0.3


def _terms(query: str) -> list[str]:
    return list(dict.fromkeys(_WORD.findall(query) or query.split()))[:_MOST_TERMS]


def snippets(text: str, query: str, reach: int = 150) -> str:
    """The stretches of `text` around the phrase and its first terms, on one line."""
    starts: list[int] = []
    for term in [query.strip(), *sorted(_terms(query), key=len, reverse=True)[:3]]:
        hit = re.search(re.escape(term), text, re.IGNORECASE)
        if hit and all(abs(hit.start() - start) > reach for start in starts):
            starts.append(hit.start())
    spans = [(max(start - reach, 0), start + 2 * reach) for start in sorted(starts or [0])]
    parts = [" ".join(text[start:end].split()) for start, end in spans]
    return "… " * (spans[0][0] > 0) + " … ".join(parts) + " …" * (spans[-1][1] < len(text))


def _fold(message: Message) -> str:
    text = ""
    for block in message.content:
        if type(block) is Text:
            text += f"{block.text}\n"
        elif type(block) is ToolCall:  # A repr has the same words as JSON, in a third of the time.
            text += f"{block.name} {block.malformed_args or block.args}\n"
        else:
            text += f"{block_text(block)}\n"
    object.__setattr__(message, "_folded", text := text.casefold())
    return text


def search(messages: Sequence[Message], query: str, limit: int) -> list[int]:
    """The places of the best matches. Rare terms count most, then the phrase, then recency."""
    phrase = query.strip().casefold()
    terms = _terms(phrase)
    if not terms:
        return []
    texts = [getattr(message, "_folded", None) or _fold(message) for message in messages]
    sample = texts[:: max(1, len(texts) // 100)]
    commonness = {term: sum(term in text for text in sample) for term in terms}
    terms.sort(key=lambda term: (commonness[term], -len(term)))

    scores: defaultdict[int, float] = defaultdict(float)
    places: Sequence[int] = range(len(texts))
    scans = 0
    for term in terms:
        everywhere = len(places) == len(texts)
        found = [place for place in places if term in texts[place]]
        holders = len(found) if everywhere else commonness[term] * len(texts) / len(sample)
        weight = log(1 + len(texts) / (1 + holders))
        # The literal comes first so that the search can skip ahead to it.
        whole = re.compile(rf"{re.escape(term)}(?<![^\W_].{{{len(term)}}})(?![^\W_])").search
        probe = found[:: len(found) // 30] if len(found) > _SHORTLIST else ()
        common = 2 * sum(bool(whole(texts[place])) for place in probe) > len(probe)
        for place in found:
            scores[place] += weight if common or whole(texts[place]) else weight * _PART_OF_A_WORD
        scans += bool(found)
        if everywhere and (scans >= _FULL_SCANS or len(scores) > 10 * _SHORTLIST):
            places = _best(scores, max(limit, _SHORTLIST))
    if len(terms) > 1:
        for place in [place for place in scores if phrase in texts[place]]:
            scores[place] *= 2
    return _best(scores, limit)


def _best(scores: dict[int, float], limit: int) -> list[int]:
    return [
        place
        for _, place in nlargest(
            limit, zip(reversed(scores.values()), reversed(scores), strict=True)
        )
    ]
