"""Shrinking a text to what a later step is likely to need: identifiers, figures and field names."""

import json
import re
from functools import cached_property

_SCANNED = 40_000  # characters read from each end of a huge text
_JSON_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\[nrt"\\/]')
_TERM = re.compile(r"([\w$€£#/~][\w./@+~-]*(?::[\d/][\w./@+~:?=&%-]*)?)(: |=)?")
_FIGURE = re.compile(r"[$€£#]?[\d.]+")
_CODED = re.compile(r"\d|\w/\w|@")
_NAME = re.compile(r"\w[_.]\w\w|[a-z][A-Z]|\w-\w+-\w|^[A-Z]{3}")
_LONGEST_TERM = 200


def has_identifiers(text: str) -> bool:
    return _CODED.search(text, 0, _SCANNED) is not None


def _unescape(escape: re.Match[str]) -> str:
    return str(json.loads(f'"{escape[0]}"'))


class Excerpt:
    """A text on one line, at any size. An excerpt of an excerpt is as good as one of the text."""

    def __init__(self, text: str) -> None:
        if len(text) > 2 * _SCANNED:
            text = f"{text[:_SCANNED]} … {text[-_SCANNED:]}"
        if len(text) > 160 and text.lstrip().startswith(('{', '[')):
            text = _JSON_ESCAPE.sub(_unescape, text).replace('":', ": ").replace('"', "")
        self.whole = " ".join(text.split())

    def __len__(self) -> int:
        return len(self.whole)

    def cut(self, size: int, opening: float = 0.15) -> str:
        """About `size` characters: the text's opening, then its most telling terms in order."""
        if len(self.whole) <= size:
            return self.whole
        lead = self.whole[: int(size * opening) + 1]
        lead = lead.rpartition(" ")[0] if " " in lead else ""
        room = size - len(lead) - 2
        chosen = []
        for _, at, end, term in self._terms:
            if end > len(lead) and len(term) < room:
                chosen.append((at, term))
                room -= len(term) + 1
                if room < 5:
                    break
        if not chosen:
            return self.whole[: size - 1] + "…"
        return " ".join([lead, "…", *(term for _, term in sorted(chosen))]).lstrip()

    @cached_property
    def _terms(self) -> list[tuple[int, int, int, str]]:
        """Each distinct term with its field name, as (rank, start, end, text), the best first."""
        terms = []
        seen: set[str] = set()
        labels: set[str] = set()
        label, label_end = "", -1
        for match in _TERM.finditer(self.whole):
            word, start = match[1].rstrip(".-"), match.start()
            field = label if start - label_end <= 1 else ""
            if match[2]:
                label, label_end = word, match.end()
            if _FIGURE.fullmatch(word) and len(word) < 5:
                if not field and len(word) < 3:
                    continue
                rank, word = (3 if field else 5), (f"{field}={word}" if field else word)
                field = ""
            elif _CODED.search(word):
                rank = 0
            elif field and not match[2]:
                rank = 1 if _NAME.search(word) else 3
            elif _NAME.search(word):
                rank = 4 if match[2] else 2
            else:
                continue
            if word in seen or len(word) > _LONGEST_TERM:
                continue
            seen.add(word)
            # An identifier explains itself once its field has been named.
            if field and not match[2] and (rank == 3 or field not in labels):
                labels.add(field)
                word = f"{field}={word}"
            terms.append((rank, start, match.end(1), word))
        return sorted(terms)
