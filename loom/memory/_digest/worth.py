"""Choosing the records, sentences and names that the model is likeliest to need again.

A piece's *chance* of being needed rises with the words that it shares with the recent talk, and
falls with its age. Its *worth* is that chance times the identifiers that it would add, or that
recent calls took from it.
"""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from math import fsum, log, sqrt

from attrs import Factory, define, frozen

from loom.memory._digest.identifiers import identifiers, names_in
from loom.memory._digest.quotes import Kind, Quote
from loom.memory._digest.selection import Selection, name_tokens
from loom.message import Assistant, Message, ToolResult
from loom.message.clip import full_text
from loom.text import terms

_RECENT_TALK = 24  # messages, results aside
_RECENT_CALLS = 600  # messages
_LONGEST_ARGUMENT = 400  # characters; a longer one is a text that the model wrote

# Each of these is the count at which a weight has halved.
_TALK_FADES = 4  # newer messages
_ARGUMENTS_FADE = 20  # newer messages
_QUOTES_FADE = 4  # newer quotes
_ROWS_FADE = 6  # pieces of the same quote that are already chosen

_RELEVANCE_WEIGHT = 3
_CHANGE_WEIGHT = 0.5  # What a change has returned is mostly done with.
_REPLY_WEIGHT = 0.2  # The model's own replies mostly repeat its results.
_IN_USE_WEIGHT = 2  # for all of a result that calls are taking their arguments from

# An identifier that the window lacks is worth 1.
_PLAIN_WORTH = 0.05  # of any piece
_IN_USE_WORTH = 2  # of an identifier that a call has just taken, in the record that gave it
_NAME_WORTH = 2
_FLAT_COST = 10  # tokens added to each size, so that scraps are not the best buy
_USUAL_TERMS = 10  # in a piece


@frozen
class Focus:
    """What a conversation is about now.

    Attributes:
        words: The terms of the recent talk. Those of the newest message weigh 1.
        arguments: The identifiers and names that calls took. Each recent use adds up to 1.
    """

    words: Mapping[str, float]
    arguments: Mapping[str, float]

    @classmethod
    def of(cls, messages: Sequence[Message]) -> "Focus":
        talk = [m for m in reversed(messages[-_RECENT_CALLS:]) if not isinstance(m, ToolResult)]
        words: dict[str, float] = {}
        for age, message in enumerate(talk[:_RECENT_TALK]):
            for term in terms(full_text(message)[:2000]):
                words.setdefault(term, _faded(age, _TALK_FADES))
        arguments: dict[str, float] = {}
        for age, message in enumerate(talk):
            for call in message.tool_calls if isinstance(message, Assistant) else ():
                values = map(str, call.args.values())
                text = "\n".join(value for value in values if len(value) <= _LONGEST_ARGUMENT)
                for name in (*identifiers(text), *names_in(text)):
                    arguments[name] = arguments.get(name, 0) + _faded(age, _ARGUMENTS_FADE)
        return cls(words, arguments)


def _faded(age: int, halved_at: int) -> float:
    return 1 / (1 + age / halved_at)


def choose_by_worth(
    selection: Selection, quotes: Sequence[Quote], focus: Focus, limit: float, *, for_names: float
) -> None:
    """Fill `selection` up to `limit` with what is worth most for its size.

    Names need no sentence around them, so they are listed alone, in at most `for_names` tokens.
    """
    newest_first = quotes[::-1]
    in_use = _in_use(newest_first, focus)
    chances = _chances(newest_first, focus, in_use)
    pieces = _PieceQueue(selection, newest_first, chances, in_use)
    for age in range(len(newest_first)):
        pieces.offer(age)
    for name, worth in _ranked_names(newest_first, chances, focus):
        pieces.take_those_above(worth, limit)
        if limit - selection.used <= _FLAT_COST:
            break
        if name not in selection.shown_identifiers:
            for_names -= selection.add_name(name, min(limit, selection.used + for_names))
    pieces.take_those_above(0, limit)


def relevances(quotes: Sequence[Quote], words: Mapping[str, float]) -> list[tuple[float, ...]]:
    """How well each piece of each quote matches `words`. A word that no other holds adds 1."""
    wanted = frozenset(words)
    contents = [content for quote in quotes for content in quote.contents]
    holders = Counter(term for content in contents for term in wanted.intersection(content.terms))
    pieces = len(contents) + 5  # Among very few pieces, even a word that all hold is rare.
    weights = {term: words[term] * log(pieces / n, pieces) for term, n in holders.items()}

    def relevance(held: Sequence[str]) -> float:
        # A long piece shares more words by chance.
        length = max(len(held) / _USUAL_TERMS, 1)
        return fsum(map(weights.__getitem__, wanted.intersection(held))) / sqrt(length)

    return [tuple(relevance(content.terms) for content in quote.contents) for quote in quotes]


def _in_use(quotes: Sequence[Quote], focus: Focus) -> list[Mapping[str, float]]:
    """For each quote of records, its identifiers that recent calls took, each weighing up to 1.

    The order that an item came from is needed again even if the item's id is in sight. An
    identifier that many records hold, such as the user's own, singles out none of them.
    """
    taken = [
        [
            name
            for content in quote.contents
            for name in content.identifiers
            if name in focus.arguments
        ]
        if any(piece.is_row for piece in quote.pieces)
        else []
        for quote in quotes
    ]
    holders = Counter(name for names in taken for name in names)
    return [{n: min(focus.arguments[n], 1) / holders[n] for n in names} for names in taken]


def _chances(
    newest_first: Sequence[Quote], focus: Focus, in_use: Sequence[Mapping[str, float]]
) -> list[tuple[float, ...]]:
    """The chance of each piece of each quote. Only their ratios mean anything."""
    chances = []
    newer_from = Counter[str]()
    for age, matches in enumerate(relevances(newest_first, focus.words)):
        quote = newest_first[age]
        # One search among many is soon overtaken, but the only profile that was read is not.
        chance = _faded(age, _QUOTES_FADE) ** 0.3 * _faded(newer_from[quote.source], 1) ** 0.6
        newer_from[quote.source] += 1
        chance *= 1 + _IN_USE_WEIGHT * min(fsum(in_use[age].values()), 1)
        chance *= _CHANGE_WEIGHT if quote.kind is Kind.CHANGE else 1
        chance *= _REPLY_WEIGHT if quote.call is None and "(" not in quote.label else 1
        # Of pieces that match alike, the first go first, as lists mostly put the best there.
        chances.append(
            tuple(
                chance * (1 + _RELEVANCE_WEIGHT * match) * _faded(i, 10) ** 0.1
                for i, match in enumerate(matches)
            )
        )
    return chances


def _ranked_names(
    quotes: Sequence[Quote], chances: Sequence[Sequence[float]], focus: Focus
) -> list[tuple[str, float]]:
    """Each name with its worth for a token, best first. A call's argument counts however old."""
    best = {name: 0.0 for name in focus.arguments if names_in(name)}
    for quote, of_pieces in zip(quotes, chances, strict=True):
        for content, chance in zip(quote.contents, of_pieces, strict=True):
            for name in content.names:
                best[name] = max(best.get(name, 0), chance / sqrt(len(content.names)))

    def worth(name: str) -> float:
        chance = best[name] + focus.arguments.get(name, 0)
        return _NAME_WORTH * chance / (name_tokens(name) + _FLAT_COST)

    return sorted(((name, worth(name)) for name in best), key=lambda pair: -pair[1])


@define
class _PieceQueue:
    """The pieces that a selection could still take, by their worth for a token.

    A piece is queued at what it is worth alone. It is priced with the label and the other pieces
    that it needs only when it reaches the front, which most never do.
    """

    selection: Selection
    quotes: Sequence[Quote]
    chances: Sequence[Sequence[float]]
    in_use: Sequence[Mapping[str, float]]
    _heap: list[tuple[float, int, int]] = Factory(list)
    _shown_texts: set[str] = Factory(set)

    def offer(self, age: int) -> None:
        """Queue the pieces of one quote."""
        quote = self.quotes[age]
        for index in quote.distinct:
            alone = self._worth(age, index) / (quote.contents[index].tokens + _FLAT_COST)
            heapq.heappush(self._heap, (-alone, age, index))

    def take_those_above(self, least: float, limit: float) -> None:
        """Take pieces, best first, while they are worth more than `least` and `limit` has room."""
        selection, heap = self.selection, self._heap
        while heap and -heap[0][0] > least and limit - selection.used > _FLAT_COST:
            queued_at, age, index = heapq.heappop(heap)
            quote = self.quotes[age]
            if quote.contents[index].tokens > limit - selection.used:
                continue
            is_repeat = len(quote.pieces) > 1 and quote.pieces[index].text in self._shown_texts
            if is_repeat or not (added := selection.missing(quote, [index])):
                continue
            if (cost := selection.cost(quote, added)) > limit - selection.used:
                continue
            worth = fsum(self._worth(age, piece) for piece in added) / (cost + _FLAT_COST)
            if worth < -0.9 * queued_at:
                heapq.heappush(heap, (-worth, age, index))
                continue
            is_first = quote not in selection.chosen
            selection.add(quote, added, limit)
            self._shown_texts.add(quote.pieces[index].text)
            if is_first:  # Its label is paid for now, which makes its other pieces cheaper.
                self.offer(age)

    def _worth(self, age: int, index: int) -> float:
        quote, selection = self.quotes[age], self.selection
        held = quote.contents[index].identifiers
        if index == 0 and quote.call:  # The label shows the call's arguments.
            held = tuple(dict.fromkeys((*held, *identifiers(quote.label))))
        worth = _PLAIN_WORTH
        for name in held:
            worth += name not in selection.shown_identifiers
            worth += _IN_USE_WORTH * self.in_use[age].get(name, 0)
        if quote.pieces[index].is_row:  # Few of a long table's rows will be needed.
            worth *= _faded(len(selection.chosen.get(quote, ())), _ROWS_FADE)
        return self.chances[age][index] * worth
