"""The digest: a bounded record, in whole pieces, of what has left the window.

The default writer fills it in this order: what the user said, the calls that changed things, then
the records and sentences that are worth most for their size.
"""

import heapq
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import log
from typing import Protocol

from anyio import to_thread
from attrs import Factory, define, frozen

from loom.memory._conversation import Conversation
from loom.memory._ledger import Tools, call_text, reference
from loom.memory._pieces import sentences
from loom.memory._quotes import Kind, Numbered, Quote, identifiers, quotes_of
from loom.message import TokenCounter, ToolResult, User
from loom.message.clip import full_text
from loom.message.counting import estimate_tokens
from loom.message.history import exchange_start
from loom.text import terms

_SAID, _CALLS = "Said earlier:", "Tool calls already made:"
_ENTRY = re.compile(
    r"^m(\d+) (user:|system:|[^\n]*? =(?= )|[^\n:]*:) (.*(?:\n> .*)*)", re.MULTILINE
)

_HEADINGS = 25  # tokens
_ROOM_IN_ONE_MESSAGE = 1500  # tokens

# The most that each of the first two steps may take, as shares of the digest.
_USER_SHARE = 0.5
_CHANGES_SHARE = 0.25
_LONGEST_KEPT_CALL = 2500  # characters; a plan or a to-do list is shorter than this
_NEW_WORDING = 0.4  # A sentence is routine unless this share of its word pairs is new.
_RARE = 3  # A word that at most this many remarks use shows that they are about one thing.

# What a piece is worth: 1, plus these for matching the recent talk and for each new identifier.
_RELEVANCE = 1.0
_IDENTIFIER = 4.0
_RECENT_MESSAGES = 6
_FRESH = 8
_AGEING = 0.5
_CROWDING = 0.25
_MENTIONS = 0.5
_FLAT_COST = 10
_SHORT_CALL = 60
_SHORT_SHARE = 0.8
_USUAL_SHARE = 0.5
_USEFUL_DIGEST = 1400
_READ_PER_TOKEN = 50  # characters of old messages that are weighed, for each token of the digest


@frozen(kw_only=True)
class DigestMaterial:
    """What a `DigestWriter` works from. Each message comes after its number, as in "m12".

    Attributes:
        conversation: The conversation before this compaction.
        previous: The text that the writer gave last time.
        leaving: The messages that leave the window now, oldest first.
        staying: The messages that stay in it.
        tools: The tools of the request. A `ToolSpec` says whether a call may change things.
        tokens: The most that the new text may take, by `token_counter`.
    """

    conversation: Conversation
    previous: str
    leaving: Sequence[Numbered]
    staying: Sequence[Numbered]
    tools: Tools
    tokens: int
    token_counter: TokenCounter


class DigestWriter(Protocol):
    """Writes the text that stands in a window for the messages that have left it."""

    async def write(self, material: DigestMaterial) -> str:
        """The new digest. If it is over `material.tokens`, Memory drops its first lines."""


@frozen
class QuotingDigestWriter:
    """The default `DigestWriter`. It quotes whole sentences, lines and records, with no model."""

    async def write(self, material: DigestMaterial) -> str:
        """The new digest, written in a worker thread."""
        return await to_thread.run_sync(lambda: "\n".join(write_sections(material)).strip())


def write_sections(material: DigestMaterial) -> tuple[str, str]:
    """The digest's two sections: what was said, and the calls. Either may be empty."""
    quotes = _candidates(material)
    scale = _estimate_scale(material, quotes)
    # A counter that counts messages would let the digest grow without end.
    room = min(material.tokens * scale, max(4 * material.tokens, _ROOM_IN_ONE_MESSAGE))
    selection = _Selection(room=int(room) - _HEADINGS)
    selection.shown_identifiers.update(*(identifiers(full_text(m)) for _, m in material.staying))
    # Every token is paid for on each request, so the digest usually stops short of its room.
    usual = min(selection.room, max(selection.room * _USUAL_SHARE, _USEFUL_DIGEST * scale))
    _choose_remarks(selection, [q for q in quotes if q.kind is Kind.USER], _USER_SHARE * usual)
    _choose_changes(selection, [q for q in quotes if q.kind is Kind.CHANGE], _CHANGES_SHARE * usual)
    _choose_short_calls(selection, quotes)
    selection.room = int(min(selection.room, max(usual, selection.used + usual / 4)))
    _choose_by_worth(selection, _worth_reading(quotes, selection.room, material), material.staying)
    # The selection went by estimates. The caller's counter has the last word.
    while True:
        sections = _render(selection, material)
        excess = material.token_counter(User("\n".join(sections))) - material.tokens
        if excess <= 0 or not selection.chosen:
            return sections if excess <= 0 else ("", "")
        selection.give_back(excess * scale)


def _candidates(material: DigestMaterial) -> list[Quote]:
    """Quotes of what is leaving, of what left lately, and of what the last digest quoted.

    Reading the originals again lets a record return when the talk comes back to it.
    """
    conversation = material.conversation
    messages, layout = conversation.messages, conversation.view.layout
    first = layout.first(messages)
    start, unread = max(layout.cut, first), _READ_PER_TOKEN * material.tokens
    while start > first and unread > 0:
        start = exchange_start(messages, start - 1)
        unread -= (
            40
            + len(full_text(messages[start]))
            + len(messages[min(start + 1, len(messages) - 1)].text)
        )
    known = dict(conversation.numbered(range(start, layout.cut)))

    forgotten = []
    for match in _ENTRY.finditer(material.previous):
        number, label, text = int(match[1]), match[2], match[3].replace("\n> ", "\n")
        position = layout.position(number)
        if position is not None and position < len(messages):
            known.update(
                conversation.numbered(range(exchange_start(messages, position), position + 1))
            )
        else:
            kind = Kind.USER if label in ("user:", "system:") else Kind.OTHER
            forgotten.append(Quote(number, kind, label, text, is_copy=True))

    staying = dict(material.staying)
    known |= dict(material.leaving) | staying
    quotes = _collapse_repeats(quotes_of(sorted(known.items()), material.tools))
    quotes = [quote for quote in quotes if quote.number not in staying]
    return sorted([*forgotten, *quotes], key=lambda quote: quote.number)


def _collapse_repeats(quotes: Iterable[Quote]) -> list[Quote]:
    """Keep the newest of each repeated call. A change with another result is another fact."""
    newest: dict[object, Quote] = {}
    counts = Counter[object]()
    last_change = -1
    for quote in quotes:
        key: object = quote
        if quote.call:
            key = call_text(quote.call), quote.text if quote.kind is Kind.CHANGE else None
        newest[key] = quote
        counts[key] += 1
        if quote.kind is Kind.CHANGE:
            last_change = quote.number
    for key, quote in newest.items():
        if counts[key] > 1:
            quote.notes += f" [{counts[key]} calls]"
        if quote.kind is Kind.READ and quote.number < last_change:
            quote.notes += " [may be outdated]"
    return list(newest.values())


def _estimate_scale(material: DigestMaterial, quotes: Sequence[Quote]) -> float:
    """How many estimated tokens make one of the counter's, for text like this."""
    sample = "\n".join(f"{quote.label} {quote.text[:200]}" for quote in quotes[-30:])
    return (estimate_tokens(sample) + 3) / max(material.token_counter(User(sample)), 1)


@define
class _Selection:
    """The pieces chosen so far, and the estimated tokens that they take out of `room`."""

    room: int
    used: int = 0
    chosen: dict[Quote, set[int]] = Factory(dict)
    shown_identifiers: set[str] = Factory(set)
    _steps: list[tuple[Quote, set[int], int]] = Factory(list)

    def missing(self, quote: Quote, indexes: Iterable[int]) -> set[int]:
        """The pieces to add, for these to be shown."""
        return quote.with_needs(indexes) - self.chosen.get(quote, set())

    def cost(self, quote: Quote, added: Iterable[int]) -> int:
        label = 0 if quote in self.chosen else quote.label_tokens
        return label + sum(quote.contents[index].tokens for index in added)

    def take(self, quote: Quote, indexes: Iterable[int], limit: float) -> bool:
        """Add these pieces if the total stays within `limit`, and say whether it did."""
        added = self.missing(quote, indexes)
        cost = self.cost(quote, added)
        if self.used + cost > min(limit, self.room):
            return False
        self.used += cost
        self.chosen.setdefault(quote, set()).update(added)
        self.shown_identifiers.update(*(quote.contents[index].identifiers for index in added))
        self._steps.append((quote, added, cost))
        return True

    def take_whole(self, quote: Quote, limit: float) -> bool:
        # No token is this long on average, so a far larger text need not be split to be refused.
        may_fit = len(quote.text) <= 12 * (limit - self.used)
        return may_fit and self.take(quote, range(len(quote.pieces)), limit)

    def give_back(self, tokens: float) -> None:
        """Undo the latest steps, until they have freed `tokens`."""
        while self._steps and tokens > 0:
            quote, added, cost = self._steps.pop()
            self.chosen[quote] -= added
            if not self.chosen[quote]:
                del self.chosen[quote]
            tokens -= cost


def _choose_remarks(selection: _Selection, remarks: Sequence[Quote], limit: float) -> None:
    """Take what the user said in new words, newest first, so that corrections outlast the rest.

    A remark is routine if later ones repeat its wording. It is then left to compete with the other
    pieces, unless it returns to the subject of an earlier remark, which it may correct.
    """
    words = {remark: set(terms(remark.text)) for remark in remarks}
    uses = Counter(word for used in words.values() for word in used)
    about = {remark: {word for word in words[remark] if uses[word] <= _RARE} for remark in remarks}
    later_wording: set[tuple[str, str]] = set()
    novel = {remark for remark in reversed(remarks) if _adds_wording(remark.text, later_wording)}
    wanted, subjects = [], set[str]()
    for remark in remarks:
        if remark in novel or about[remark] & subjects:
            wanted.append(remark)
        if remark in novel:
            subjects |= about[remark]

    left_out: set[str] = set()
    for remark in reversed(wanted):
        # One long remark may take only half of what is left.
        share = selection.used + max(limit - selection.used, 0) * (
            1 if remark is wanted[0] else 0.6
        )
        if about[remark] & left_out or not (
            selection.take_whole(remark, max(share, min(limit, selection.used + 60)))
            or _take_new_sentences(selection, remark, share)
        ):
            left_out |= about[remark]
    # Nothing later may bring back a remark whose correction is missing.
    for remark in remarks:
        remark.is_barred = remark not in selection.chosen and remark in novel


def _adds_wording(text: str, known: set[tuple[str, str]]) -> bool:
    """Whether a sentence of `text` is mostly word pairs that `known` lacks. It adds them."""
    adds = False
    for sentence in sentences(text):
        words = [word for word in terms(sentence) if not any(map(str.isdigit, word))]
        pairs = set(pairwise(["", *words, ""]))
        adds = adds or len(pairs - known) >= _NEW_WORDING * len(pairs)
        known |= pairs
    return adds


def _take_new_sentences(selection: _Selection, remark: Quote, limit: float) -> bool:
    """Take what fits of a long remark, without its repeats, from both ends inward."""
    count = len(remark.pieces)
    wording: set[tuple[str, str]] = set()
    for index in sorted(range(count), key=lambda index: min(index, count - 1.5 - index)):
        if limit - selection.used < 4:
            break
        if _adds_wording(remark.pieces[index].text, wording):
            selection.take(remark, [index], limit)
    return remark in selection.chosen


def _choose_changes(selection: _Selection, changes: Sequence[Quote], tokens: float) -> None:
    """Take the calls that may have changed things, each with its outcome, newest first.

    The newest call of each tool goes ahead of the rest, and keeps its arguments whole.
    """
    limit = selection.used + tokens
    newest = {quote.call.name: quote for quote in changes if quote.call}
    for quote in sorted(newest.values(), key=lambda quote: -quote.number):
        assert quote.call
        brief, whole = quote.label, call_text(quote.call)
        if len(whole) <= _LONGEST_KEPT_CALL:
            quote.label = whole + brief[brief.rindex(" =") :]
        if not selection.take(quote, quote.lead or [0], limit):
            quote.label = brief
            selection.take(quote, quote.lead or [0], limit)
    for quote in reversed(changes):
        if limit - selection.used < quote.label_tokens:
            break
        selection.take(quote, quote.lead or [0], limit)


def _choose_short_calls(selection: _Selection, quotes: Sequence[Quote]) -> None:
    """Take the calls that fit on a short line with their results, newest first.

    Such a line costs less than making the call again, so these may widen the digest.
    """
    limit = _SHORT_SHARE * selection.room
    for quote in reversed(quotes):
        is_short = quote.call and len(quote.label) + len(quote.text) <= 2 * _SHORT_CALL
        if is_short and not selection.take_whole(quote, limit):
            break


def _worth_reading(quotes: Sequence[Quote], room: int, material: DigestMaterial) -> list[Quote]:
    """The newest quotes and those of the last digest, so that a compaction's work is bounded."""
    cited = {int(match[1]) for match in _ENTRY.finditer(material.previous)}
    unread = _READ_PER_TOKEN * room
    read = []
    for quote in reversed(quotes):
        if (unread > 0 or quote.number in cited) and not quote.is_barred:
            read.append(quote)
            unread -= min(len(quote.text) + 40, _READ_PER_TOKEN * room // 4)
    return read[::-1]


def _choose_by_worth(
    selection: _Selection, quotes: Sequence[Quote], staying: Sequence[Numbered]
) -> None:
    """Fill the rest with the pieces that are worth most per token.

    Worth comes from matching the recent talk and from identifiers that are not shown yet, and it
    falls with age. An identifier counts for more the more messages have held it.
    """
    talk = [full_text(m) for _, m in staying if not isinstance(m, ToolResult)]
    talk = [*(quote.label + quote.text for quote in quotes if not quote.call), *talk]
    recent = frozenset(terms("\n".join(text[:2000] for text in talk[-_RECENT_MESSAGES:])))
    contents = [content for quote in quotes for content in quote.contents]
    holders = Counter(term for content in contents for term in content.terms & recent)
    rarity = {term: log(len(contents) / n) / log(len(contents) + 1) for term, n in holders.items()}
    held = {quote: frozenset().union(*(c.identifiers for c in quote.contents)) for quote in quotes}
    mentions = Counter(name for quote in quotes for name in held[quote] | identifiers(quote.label))
    weight: dict[Quote, float] = {
        quote: (1 + age / _FRESH) ** -_AGEING / (1 + len(held[quote])) ** _CROWDING
        for age, quote in enumerate(reversed(quotes))
    }
    shown_texts: set[str] = set()

    def worth_per_token(quote: Quote, index: int) -> float:
        added = selection.missing(quote, [index])
        if not added or (len(quote.pieces) > 1 and quote.pieces[index].text in shown_texts):
            return 0.0
        names = frozenset().union(*(quote.contents[i].identifiers for i in added))
        matched = frozenset().union(*(quote.contents[i].terms & recent for i in added))
        worth: float = 1 + _RELEVANCE * sum(sorted(rarity[term] for term in matched))
        worth += _IDENTIFIER * sum(
            sorted(mentions[name] ** _MENTIONS for name in names - selection.shown_identifiers)
        )
        return weight[quote] * worth / (selection.cost(quote, added) + _FLAT_COST)

    # A piece is worth less once others show its identifiers, so each is weighed again in its turn.
    queue = [
        (-worth_per_token(quote, index), -order, index)
        for order, quote in enumerate(quotes)
        for index in range(len(quote.pieces))
    ]
    heapq.heapify(queue)
    while queue and selection.room - selection.used > 5:
        before, order, index = heapq.heappop(queue)
        quote = quotes[-order]
        worth = worth_per_token(quote, index)
        if 0 < worth < -before * 0.9:
            heapq.heappush(queue, (-worth, order, index))
        elif worth:
            is_new = quote not in selection.chosen
            if selection.take(quote, [index], selection.room):
                shown_texts.add(quote.pieces[index].text)
                # Its label and lead are paid for now, which makes its other pieces cheaper.
                for other in range(len(quote.pieces)) if is_new else ():
                    heapq.heappush(queue, (-worth_per_token(quote, other), order, other))


def _render(selection: _Selection, material: DigestMaterial) -> tuple[str, str]:
    conversation = material.conversation
    messages, layout = conversation.messages, conversation.view.layout
    said, calls, covered = list[str](), list[str](), set[int]()
    for quote in sorted(selection.chosen, key=lambda quote: quote.number):
        is_call = quote.call or (quote.is_copy and quote.label.endswith("="))
        (calls if is_call else said).append(quote.render(selection.chosen[quote]))
        covered.add(quote.number)
        covered.update(n for n, _ in conversation.referenced(reference(quote.number)) or ())
    hidden = layout.number(len(messages)) - layout.first(messages) - len(material.staying)
    if said:
        said.insert(0, _SAID)
    if hidden > len(covered):
        said.append(f"({hidden - len(covered)} earlier messages are left out.)")
    return "\n".join(said), "\n".join([_CALLS, *calls] if calls else ())
