"""Quoting, just before a new request, the earlier messages that it asks about."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from loom.memory._conversation import Conversation
from loom.memory._digest.pieces import sentences
from loom.memory._digest.quotes import Quote, best_pieces, quoted
from loom.memory._digest.sources import quotes_of
from loom.memory._digest.worth import relevances
from loom.memory._search.words import Match
from loom.message import Assistant, Message, ToolResult
from loom.message.clip import full_text
from loom.message.counting import estimate_tokens
from loom.message.history import exchange_start, is_request
from loom.text import terms

MATCHES_WANTED = 30

_HEADING = (
    "[Earlier messages that may bear on the next request, quoted from the log. They are a record, "
    "and later messages may have overtaken them.]"
)
# Each quotation stays until the next compaction, so weak matches would soon fill the window.
_STRONG = 0.75
_STRONG_FOR_A_QUESTION = 0.15
_STRONG_FOR_A_BRIEF = 0.5  # A short request may ask for something without a question mark.
_BRIEF = 200  # characters
_LEAD = 1.1  # A match must be this much stronger than any that the window shows.
_LEADING = 5  # It must also be among this many best ones.
# Any two turns of a chat are somewhat close in meaning, so a match by meaning must stand out.
_CLOSE = 0.25
_CLOSENESS_LEAD = 1.6
_CLOSENESS_LEAD_FOR_A_QUESTION = 1.1
_LONGEST_QUOTE = 200  # tokens
_CHARACTERS_PER_TOKEN = 5  # at most, in usual text
_CORRECTION_REACH = 12  # messages
_RELEVANT = 0.7  # A record must match about as well as by one word that no other record has.
_NEAR_THE_BEST = 0.75
_FOR_RECORDS = 300  # tokens
_LONGEST_RESULT = 20_000  # characters; splitting longer ones for every request would be slow
_QUESTION_MARKS = ("?", "？", "؟")

_Lines: TypeAlias = dict[str, int]
"""Quotes as they are shown, best first, each with the position of its message."""


def new_request(conversation: Conversation) -> int | None:
    """The position of a request that `fit` has not seen yet, and the model has not answered."""
    log, last_fit = conversation.messages, conversation.view.last_fit
    quoted_for = dict(conversation.view.layout.brought_back)
    for position in range(len(log) - 1, (last_fit.length if last_fit else 0) - 1, -1):
        if is_request(log[position]):
            return None if position in quoted_for else position
        if isinstance(log[position], Assistant):
            break
    return None


def may_quote(conversation: Conversation, request: int, matches: Sequence[Match]) -> bool:
    """A quick test that rules out most of the requests for which `quotation` would be empty."""
    log, whole = conversation.messages, _shown_whole(conversation)
    hidden = (match.position for match in matches if match.position not in whole)
    has_hidden_result = any(isinstance(log[position], ToolResult) for position in hidden)
    query = log[request].text
    return has_hidden_result or _may_stand_out(query, _possible_answers(log, query, matches), whole)


def quotation(
    conversation: Conversation, request: int, matches: Sequence[Match], tokens: int
) -> str:
    """The matches that are out of sight, quoted in about `tokens`.

    One of them must be strong, and clearly stronger than all that the window shows. Failing that,
    only the records that the request names are quoted.
    """
    query = conversation.messages[request].text
    lines = _strong_matches(conversation, query, matches, tokens)
    lines = lines or _named_records(conversation, query, matches)
    tokens -= estimate_tokens(_HEADING)
    chosen = []
    for line in lines:
        if (tokens := tokens - estimate_tokens(line) - 1) < 0:
            break
        chosen.append(line)
    chosen.sort(key=lines.__getitem__)
    return "\n".join([_HEADING, *chosen]) if chosen else ""


def _strong_matches(
    conversation: Conversation, query: str, matches: Sequence[Match], tokens: int
) -> _Lines:
    """The parts of the matches that the window lacks, if one of them stands out."""
    log, layout = conversation.messages, conversation.view.layout
    whole, answers = _shown_whole(conversation), _possible_answers(log, query, matches)
    if not _may_stand_out(query, answers, whole):
        return {}
    already = "\n".join([layout.shown, *(text for _, text in layout.brought_back)])
    lines: _Lines = {}
    shown: list[Match] = []
    leading: list[Match] = []
    for match in answers:
        if match.position in whole:
            shown.append(match)
        elif sum(map(len, lines)) < _CHARACTERS_PER_TOKEN * tokens:
            # A match by meaning may share no word with the query.
            wanted = f"{query}\n{match.passage}"
            new = _new_lines(conversation, match.position, wanted, already, tokens // 2)
            lines |= new
            if not new:
                shown.append(match)
            elif len(lines) <= _LEADING:
                leading.append(match)
                lines |= _next_remark(conversation, match.position, whole, already)
    return lines if _stands_out(query, leading, shown) else {}


def _shown_whole(conversation: Conversation) -> set[int]:
    """The positions of the messages that the window shows, and has not clipped."""
    layout = conversation.view.layout
    return {*layout.positions(conversation.messages)}.difference(dict(layout.clipped))


def _possible_answers(log: Sequence[Message], query: str, matches: Sequence[Match]) -> list[Match]:
    """Leave out the user's earlier questions, and repeats of a request such as "Yes, go on"."""

    def only_asks(message: Message) -> bool:
        text = message.text.strip()
        is_question = len(text) <= _BRIEF and text.endswith(_QUESTION_MARKS)
        return is_question and is_request(message) and len([*sentences(text)]) == 1

    return [
        match
        for match in matches
        if log[match.position].text != query and not only_asks(log[match.position])
    ]


def _may_stand_out(query: str, answers: Sequence[Match], whole: set[int]) -> bool:
    """`_stands_out`, before looking at what the digest shows of each match."""
    hidden = [match for match in answers if match.position not in whole]
    return _stands_out(query, hidden, [match for match in answers if match.position in whole])


def _stands_out(query: str, hidden: Sequence[Match], shown: Sequence[Match]) -> bool:
    """Whether a hidden match is strong, and clearly ahead of those shown, in words or meaning."""
    is_brief = len(query) <= _BRIEF and len([*sentences(query)]) <= 2
    is_question = is_brief and any(mark in query for mark in _QUESTION_MARKS)
    bar = _STRONG_FOR_A_QUESTION if is_question else _STRONG_FOR_A_BRIEF if is_brief else _STRONG
    strongest = max((match.strength for match in shown), default=0)
    strong = max(bar, strongest * _LEAD)
    closest = max((match.closeness for match in shown), default=0)
    lead = _CLOSENESS_LEAD_FOR_A_QUESTION if is_question else _CLOSENESS_LEAD
    close = max(_CLOSE, closest * lead)
    return any(match.strength >= strong or match.closeness >= close for match in hidden)


def _next_remark(conversation: Conversation, remark: int, whole: set[int], already: str) -> _Lines:
    """What the user said next after a remark of theirs, since it may be a correction."""
    log = conversation.messages
    later = range(remark + 1, min(remark + _CORRECTION_REACH, len(log)))
    position = next((position for position in later if is_request(log[position])), None)
    if position is None or position in whole or not is_request(log[remark]):
        return {}
    return _new_lines(conversation, position, "", already, _LONGEST_QUOTE // 2)


def _named_records(conversation: Conversation, query: str, matches: Sequence[Match]) -> _Lines:
    """The records that match `query` best, where they hold an identifier that is out of sight.

    A reply that speaks of "the blue kettle" matches as well as its record does, but lacks its id.
    """
    results = {
        quote: match.position
        for match in matches
        if isinstance(conversation.messages[match.position], ToolResult)
        for quote in _quotes_at(conversation, match.position)
        if len(quote.text) <= _LONGEST_RESULT
    }
    scores = dict(zip(results, relevances([*results], dict.fromkeys(terms(query), 1)), strict=True))
    best = {quote: max(scores[quote], default=0) for quote in results}
    least = max(_RELEVANT, _NEAR_THE_BEST * max(best.values(), default=0))
    named = [quote for quote in results if best[quote] >= least]
    in_sight = "\n".join(map(full_text, conversation.window)) if named else ""
    lines: _Lines = {}
    room = _FOR_RECORDS
    for quote in sorted(named, key=lambda quote: -best[quote]):
        near = _NEAR_THE_BEST * best[quote]
        wanted = [
            index
            for index, score in enumerate(scores[quote])
            if score >= near and any(i not in in_sight for i in quote.contents[index].identifiers)
        ]
        if not wanted:
            continue
        line = quote.render(quote.with_needs(wanted))
        if (cost := estimate_tokens(line)) <= room:
            lines[line] = results[quote]
            room -= cost
    return lines


def _quotes_at(conversation: Conversation, position: int) -> Iterator[Quote]:
    """The quotes of one message. A call is quoted only with its result."""
    log, number = conversation.messages, conversation.view.layout.number(position)
    exchange = conversation.numbered(range(exchange_start(log, position), position + 1))
    for quote in quotes_of(exchange):
        if quote.number == number and (quote.call is None or isinstance(log[position], ToolResult)):
            yield quote


def _new_lines(
    conversation: Conversation, position: int, query: str, already: str, tokens: int
) -> _Lines:
    """The parts of a message that match `query`, unless `already` shows them."""
    lines = {}
    for quote in _quotes_at(conversation, position):
        chosen = best_pieces(quote, query, min(tokens, _LONGEST_QUOTE) - quote.label_tokens)
        if any(quoted(quote.pieces[index].text) not in already for index in chosen):
            lines[quote.render(chosen)] = position
    return lines
