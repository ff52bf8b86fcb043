"""Choosing the pieces that a digest quotes. `select` gives the order of precedence."""

import heapq
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import fsum, log

from attrs import Factory, define

from loom.memory._digest.pieces import sentences
from loom.memory._digest.quotes import Kind, Quote, identifiers, names_in
from loom.memory._ledger import call_text
from loom.message import Message, ToolResult
from loom.message.clip import full_text
from loom.message.counting import estimate_tokens
from loom.text import terms

# The most that each step may take, as shares of the digest's usual size.
_USER_SHARE = 0.4
_CHANGES_SHARE = 0.4
_POSSIBLE_CHANGES_SHARE = 0.15  # where no tool is marked read-only, so most "changes" are reads
_NAMES_SHARE = 0.5
_SHORT_CALLS_SHARE = 0.8  # of the whole room

_LONGEST_KEPT_CALL = 2500  # characters; a plan or a to-do list is shorter than this
_SHORT_CALL = 90  # characters, with its result
_SHORT_REMARK = 60  # tokens
_NEW_WORDING = 0.4  # A sentence is routine unless this share of its word pairs is new.
_RARE = 3  # A word that at most this many remarks use shows that they are about one thing.

# What a piece is worth, besides 1 for each rare word that it shares with the recent talk.
_BASE_WORTH = 0.3
_IDENTIFIER_WORTH = 8
_REPLY_DISCOUNT = 0.3  # The model's own replies mostly repeat its results.
_SUBJECT_PREMIUM = 3
_RECENT_MESSAGES = 6
_FRESH = 8  # Worth starts to fall after this many newer quotes.
_FLAT_COST = 10  # tokens added to each piece's size, so that scraps are not the best buy


@define
class Selection:
    """The pieces and names chosen so far, and the estimated tokens that they use."""

    used: int = 0
    chosen: dict[Quote, set[int]] = Factory(dict)
    names: list[str] = Factory(list)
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
        return self.add(quote, self.missing(quote, indexes), limit)

    def add(self, quote: Quote, added: set[int], limit: float) -> bool:
        """As `take`, for exactly these pieces. With none, the quote shows only its label."""
        cost = self.cost(quote, added)
        if self.used + cost > limit:
            return False
        self.used += cost
        self.chosen.setdefault(quote, set()).update(added)
        self.shown_identifiers.update(*(quote.contents[index].identifiers for index in added))
        self._steps.append((quote, added, cost))
        return True

    def take_whole(self, quote: Quote, limit: float) -> bool:
        # Tokens are far shorter than this, so a huge text need not be split to be refused.
        may_fit = len(quote.text) <= 12 * (limit - self.used)
        return may_fit and self.take(quote, range(len(quote.pieces)), limit)

    def give_back(self, tokens: float) -> None:
        """Undo the latest choices of pieces, and then of names, until they have freed `tokens`."""
        while self._steps and tokens > 0:
            quote, added, cost = self._steps.pop()
            if left := self.chosen.pop(quote, set()) - added:
                self.chosen[quote] = left
            tokens -= cost
        while self.names and tokens > 0:
            tokens -= _name_tokens(self.names.pop())


def select(
    quotes: Sequence[Quote],
    recent: Sequence[Quote],
    staying: Sequence[Message],
    *,
    usual: float,
    room: float,
    reads_are_known: bool,
) -> Selection:
    """Fill a digest of about `usual` tokens, and at most `room`.

    Args:
        quotes: All that may be quoted, oldest first.
        recent: Those of them whose every piece is worth weighing.
        staying: The messages that stay in the window, and so need not be repeated.
        reads_are_known: Whether any tool is marked as one that changes nothing.
    """
    everything = Selection()
    is_abridged = any(quote.call and "…" in quote.label for quote in quotes)
    if not is_abridged and all(everything.take_whole(quote, usual) for quote in quotes):
        return everything

    selection = Selection()
    in_sight = "\n".join(map(full_text, staying))
    selection.shown_identifiers.update(*map(identifiers, in_sight.splitlines()))

    user_share = _USER_SHARE if any(quote.call for quote in quotes) else 2 * _USER_SHARE
    remarks = [quote for quote in quotes if quote.kind is Kind.USER]
    outlasted = _choose_remarks(selection, remarks, user_share * usual)
    changes_share = _CHANGES_SHARE if reads_are_known else _POSSIBLE_CHANGES_SHARE
    changes = [quote for quote in quotes if quote.kind is Kind.CHANGE]
    _choose_changes(selection, changes, min(selection.used + changes_share * usual, room))
    _choose_short_calls(selection, quotes, _SHORT_CALLS_SHARE * room)

    limit = min(max(usual, selection.used + usual / 4), room)
    recent = [quote for quote in recent if quote not in outlasted]
    names = _ranked_names(recent, in_sight, most=int(usual))
    for_names = min(sum(map(_name_tokens, names)), _NAMES_SHARE * usual)
    _choose_by_worth(selection, recent, _recent_talk(recent, staying), limit - for_names)
    _choose_names(selection, names, limit)
    return selection


def _choose_remarks(selection: Selection, remarks: Sequence[Quote], limit: float) -> set[Quote]:
    """Take what the user said in new words, newest first, so that a correction outlasts the rest.

    A remark is routine if later ones repeat its wording. It is left to compete with other pieces,
    unless it returns to the subject of an earlier remark, which it may correct.

    Returns the remarks that found no room. No later step may take them without their corrections.
    """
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
    return set(wanted).difference(selection.chosen)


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


def _choose_changes(selection: Selection, changes: Sequence[Quote], limit: float) -> None:
    """Take the calls that may have changed things, each with its outcome, newest first.

    The newest call of each tool goes ahead of the rest and keeps its arguments whole, which is
    how a plan or a to-do list survives.
    """
    newest = {quote.call.name: (quote, call_text(quote.call)) for quote in changes if quote.call}
    for quote, whole in sorted(newest.values(), key=lambda pair: -pair[0].number):
        brief = quote.label
        if len(whole) <= _LONGEST_KEPT_CALL and not quote.is_copy:
            quote.label = whole + brief[brief.rindex(" =") :]
        if not _take_outcome(selection, quote, limit):
            quote.label = brief
            if not _take_outcome(selection, quote, limit):
                selection.add(quote, set(), limit)  # The model must at least know that it was made.
    for quote in reversed(changes):
        if limit - selection.used < _FLAT_COST:
            break
        _take_outcome(selection, quote, limit)


def _take_outcome(selection: Selection, quote: Quote, limit: float) -> bool:
    has_room = limit - selection.used > estimate_tokens(quote.label)
    return has_room and selection.take(quote, quote.lead or range(len(quote.pieces))[:2], limit)


def _choose_short_calls(selection: Selection, quotes: Sequence[Quote], limit: float) -> None:
    """Take the calls that fit on a short line with their results, newest first.

    Such a line costs less than making the call again, so these may widen the digest.
    """
    for quote in reversed(quotes):
        is_short = quote.call and len(quote.label) + len(quote.text) <= _SHORT_CALL
        if is_short and not selection.take_whole(quote, limit):
            break


def _recent_talk(quotes: Sequence[Quote], staying: Sequence[Message]) -> set[str]:
    """The terms of the last few messages that are not results."""
    talk = [quote.text for quote in quotes if not quote.call]
    talk += [full_text(message) for message in staying if not isinstance(message, ToolResult)]
    return {term for text in talk[-_RECENT_MESSAGES:] for term in terms(text[:2000])}


def _choose_by_worth(
    selection: Selection, quotes: Sequence[Quote], talk: set[str], limit: float
) -> None:
    """Take the records and sentences that are worth most for their size."""
    appraiser = _Appraiser.of(selection, quotes, talk)
    queue: list[tuple[float, int, int]] = []

    # What it costs to open each quote. Room only shrinks, so one that is too dear stays so.
    opening = [selection.cost(q, selection.missing(q, ())) for q in appraiser.newest_first]

    def may_fit(age: int, index: int) -> bool:
        quote, left = appraiser.newest_first[age], limit - selection.used
        is_open = quote in selection.chosen
        return quote.contents[index].tokens <= left and (is_open or opening[age] <= left)

    def enqueue(age: int, indexes: Iterable[int]) -> None:
        for index in indexes:
            if may_fit(age, index) and (worth := appraiser.worth_per_token(age, index)):
                heapq.heappush(queue, (-worth, age, index))

    for age, quote in enumerate(appraiser.newest_first):
        enqueue(age, quote.distinct)
    while queue and limit - selection.used > _FLAT_COST:
        queued_at, age, index = heapq.heappop(queue)
        if not may_fit(age, index):
            continue
        quote = appraiser.newest_first[age]
        is_opened = quote not in selection.chosen
        if appraiser.worth_per_token(age, index) < -0.9 * queued_at:
            enqueue(age, [index])  # Other pieces have shown its identifiers since.
        elif selection.take(quote, [index], limit):
            appraiser.shown_texts.add(quote.pieces[index].text)
            if is_opened:  # Its label is paid for now, which makes its other pieces cheaper.
                enqueue(age, quote.distinct)


@define
class _Appraiser:
    """Says what a piece would add to a selection.

    Attributes:
        rarity: For each term of the recent talk, how few pieces hold it, from 0 to 1.
        mentions: For each identifier, how many quotes hold it.
        subjects: The calls that looked up something which the recent talk names.
    """

    selection: Selection
    newest_first: Sequence[Quote]
    rarity: dict[str, float]
    mentions: Counter[str]
    subjects: set[Quote]
    shown_texts: set[str] = Factory(set)

    @classmethod
    def of(cls, selection: Selection, quotes: Sequence[Quote], talk: set[str]) -> "_Appraiser":
        contents = [content for quote in quotes for content in quote.contents]
        holders = Counter(term for content in contents for term in talk.intersection(content.terms))
        rarity = {t: log(len(contents) / n) / log(len(contents) + 1) for t, n in holders.items()}
        mentions = Counter[str]()
        for quote in quotes:
            held = (content.identifiers for content in quote.contents)
            mentions.update(set(identifiers(quote.label)).union(*held))
        arguments = {
            quote: {*identifiers(quote.label.casefold())} for quote in quotes if quote.call
        }
        calls = Counter(name for names in arguments.values() for name in names)
        # An identifier that many calls take, such as the user's own, singles out none of them.
        named = {name for name in talk if 0 < calls[name] < _RARE}
        subjects = {quote for quote, names in arguments.items() if names & named}
        return cls(selection, quotes[::-1], rarity, mentions, subjects)

    def worth_per_token(self, age: int, index: int) -> float:
        """Worth comes from matching the recent talk, and from identifiers that are not shown yet.

        An identifier counts for more in a piece that matches, and the more messages have held it.
        """
        quote, selection = self.newest_first[age], self.selection
        added = selection.missing(quote, [index])
        if not added or (len(quote.pieces) > 1 and quote.pieces[index].text in self.shown_texts):
            return 0.0
        contents = [quote.contents[i] for i in added]
        matched = self.rarity.keys() & {term for content in contents for term in content.terms}
        relevance = fsum(self.rarity[term] for term in matched)
        new = {name for c in contents for name in c.identifiers} - selection.shown_identifiers
        worth = _BASE_WORTH + relevance
        worth += _IDENTIFIER_WORTH * (1 + relevance) * sum(self.mentions[name] for name in new)
        worth *= _SUBJECT_PREMIUM if quote in self.subjects else 1
        worth *= (1 if quote.call else _REPLY_DISCOUNT) / (1 + age / _FRESH) ** 0.3
        return float(worth / (selection.cost(quote, added) + _FLAT_COST))


def _ranked_names(quotes: Sequence[Quote], in_sight: str, *, most: int) -> list[str]:
    """The identifiers that describe themselves, those held most often and most lately first."""
    scores: dict[str, float] = {}
    for age, quote in enumerate(reversed(quotes)):
        used = names_in(quote.call.args_json) if quote.call else ()
        for names, weight in ((used, 2), (names_in(quote.text), 1)):
            for name in names:
                # One of a few is likelier to be wanted than one of hundreds.
                score = weight / (1 + age / _FRESH) / len(names) ** 0.25
                scores[name] = scores.get(name, 0) + score
    shown = set(names_in(in_sight))
    names = [name for name in scores if name not in shown]
    return heapq.nlargest(most, names, key=lambda n: scores[n] / (_name_tokens(n) + _FLAT_COST))


def _choose_names(selection: Selection, names: Sequence[str], limit: float) -> None:
    """List the paths and names that no chosen piece shows."""
    shown = "\n".join(quote.render(chosen) for quote, chosen in selection.chosen.items())
    for name in names:
        if selection.used + _name_tokens(name) > limit:
            break
        if name not in shown:
            selection.used += _name_tokens(name)
            selection.names.append(name)
            shown += f"\n{name}"


def _name_tokens(name: str) -> int:
    return estimate_tokens(name) + 1
