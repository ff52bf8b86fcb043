"""Choosing what a digest keeps of the user's words."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from loom.memory._digest.pieces import sentences
from loom.memory._digest.quotes import Kind, Quote
from loom.memory._digest.selection import Selection
from loom.memory._digest.sources import REPLY
from loom.text import terms

_SHORT_REMARK = 60  # tokens
_NEW_WORDING = 1 / 3  # A sentence is routine unless this share of its word pairs is new.
_RARE = 3  # A word that at most this many remarks use shows that they are about one thing.


def choose_remarks(
    selection: Selection, quotes: Sequence[Quote], limit: float, most: float
) -> set[Quote]:
    """Take what the user said in new words, newest first, so that a correction outlasts the rest.

    A remark is routine if later ones repeat its wording. It is left to compete with other pieces,
    unless it returns to the subject of an earlier remark, which it may correct.

    They take up to `limit` tokens, or up to `most` if that is enough for all of them.

    Returns the remarks that found no room, and the replies that they answer. No later step may
    take those without what may correct them.
    """
    remarks = [quote for quote in quotes if quote.kind is Kind.USER]
    words = {remark: set(terms(remark.text)) for remark in remarks}
    uses = Counter(word for used in words.values() for word in used)
    subject = {
        remark: {word for word in words[remark] if uses[word] <= _RARE} for remark in remarks
    }
    later_wording: set[tuple[str, str]] = set()
    novel = {remark for remark in reversed(remarks) if _adds_wording(remark.text, later_wording)}
    wanted, subjects = [], set[str]()
    for remark in remarks:
        if remark in novel or subject[remark] & subjects:
            wanted.append(remark)
        if remark in novel:
            subjects |= subject[remark]

    trial = Selection()
    if all(trial.take_whole(remark, most) for remark in wanted):
        for remark in wanted:
            selection.take_whole(remark, most)
        return set()

    subjects_left_out: set[str] = set()
    for remark in reversed(wanted):
        # A long remark leaves some room for those before it.
        left = limit - selection.used
        share = left if remark is wanted[0] else max(left * 0.6, min(left, _SHORT_REMARK))
        share += selection.used
        if subject[remark] & subjects_left_out:
            subjects_left_out |= subject[remark]
        elif not (
            selection.take_whole(remark, share) or _take_new_sentences(selection, remark, share)
        ):
            if left < 2 * _SHORT_REMARK:
                break  # A shorter remark from before this one may be what it corrects.
            subjects_left_out |= subject[remark]
    outlasted = set(wanted).difference(selection.chosen)
    answered = {a for a, b in pairwise(quotes) if b in outlasted and a.label == REPLY}
    return outlasted | answered


def _adds_wording(text: str, known: set[tuple[str, str]]) -> bool:
    """Whether a sentence of `text` has many word pairs that `known` lacks. It adds them there."""
    adds = False
    for sentence in sentences(text):
        words = [word for word in terms(sentence) if not any(map(str.isdigit, word))]
        pairs = set(pairwise(["", *words, ""]))
        adds = adds or len(pairs - known) >= _NEW_WORDING * len(pairs)
        known |= pairs
    return adds


def _take_new_sentences(selection: Selection, remark: Quote, limit: float) -> bool:
    """Take what fits of a long remark without its repeats, from its end and start inward."""
    if limit - selection.used <= remark.label_tokens:
        return False
    last = len(remark.pieces) - 1
    wording: set[tuple[str, str]] = set()
    for index in sorted(range(last, -1, -1), key=lambda index: min(index, last - index)):
        if _adds_wording(remark.pieces[index].text, wording):
            selection.take(remark, [index], limit)
    return remark in selection.chosen
