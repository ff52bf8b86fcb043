"""Quoting, just before a new request, the earlier messages that it asks about."""

from collections.abc import Iterator, Sequence

from loom.memory._conversation import Conversation
from loom.memory._digest.pieces import sentences
from loom.memory._digest.quotes import Quote, best_pieces, identifiers, quoted, quotes_of
from loom.memory._ledger import reference
from loom.memory._search.words import Match
from loom.message import Assistant, Message, ToolResult
from loom.message.counting import estimate_tokens
from loom.message.history import exchange_start, is_request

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
_CORRECTION_REACH = 12  # messages
_MOST_LOOKUPS = 2
_LONGEST_LOOKUP = 1500  # characters
_QUESTION_MARKS = ("?", "？", "؟")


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
    query = log[request].text
    others = _without_repeats(log, query, matches)
    has_hidden_result = any(
        match.position not in whole and isinstance(log[match.position], ToolResult)
        for match in others
    )
    return bool(has_hidden_result and identifiers(query)) or _stands_out(
        query,
        [match for match in others if match.position not in whole],
        [match for match in others if match.position in whole],
    )


def _shown_whole(conversation: Conversation) -> set[int]:
    """The positions of the messages that the window shows, and has not clipped."""
    layout = conversation.view.layout
    return {*layout.positions(conversation.messages)}.difference(dict(layout.clipped))


def _without_repeats(log: Sequence[Message], query: str, matches: Sequence[Match]) -> list[Match]:
    """Leave out repeats of the request: an earlier "Yes, go on" says nothing about this one."""
    return [match for match in matches if log[match.position].text != query]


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


def quotation(
    conversation: Conversation, request: int, matches: Sequence[Match], tokens: int
) -> str:
    """The matches that are out of sight, quoted in about `tokens`.

    One of them must be strong, and clearly stronger than all that the window shows. Failing that,
    only the results of calls that looked up an identifier in the request are quoted.
    """
    log, layout = conversation.messages, conversation.view.layout
    query = log[request].text
    whole = _shown_whole(conversation)
    already = "\n".join([layout.shown, *(text for _, text in layout.brought_back)])
    shown: list[Match] = []
    hidden: list[tuple[Match, str]] = []
    for match in _without_repeats(log, query, matches):
        lines = []
        wanted = f"{query}\n{match.passage}"  # A match by meaning may share no word with the query.
        if match.position not in whole:
            lines = list(_new_lines(conversation, match.position, wanted, already, tokens // 2))
        hidden += [(match, line) for line in lines]
        if lines and len(hidden) <= _LEADING:
            hidden += _next_remark(conversation, match, whole, already)
        if not lines:
            shown.append(match)

    if not _stands_out(query, [match for match, _ in hidden[:_LEADING]], shown):
        hidden = _lookups(
            conversation, query, [m for m in matches if m.position not in whole], already
        )
    tokens -= estimate_tokens(_HEADING)
    chosen = []
    for match, line in {line: (match, line) for match, line in hidden}.values():
        if (cost := estimate_tokens(line) + 1) > tokens:
            break
        chosen.append((match.position, line))
        tokens -= cost
    chosen.sort(key=lambda entry: entry[0])
    return "\n".join([_HEADING, *(line for _, line in chosen)]) if chosen else ""


def _next_remark(
    conversation: Conversation, match: Match, whole: set[int], already: str
) -> list[tuple[Match, str]]:
    """What the user said next after a remark of theirs, since it may be a correction."""
    log = conversation.messages
    later = range(match.position + 1, min(match.position + _CORRECTION_REACH, len(log)))
    position = next((position for position in later if is_request(log[position])), None)
    if position is None or position in whole or not is_request(log[match.position]):
        return []
    lines = _new_lines(conversation, position, "", already, _LONGEST_QUOTE // 2)
    return [(Match(position, 0.0), line) for line in lines]


def _lookups(
    conversation: Conversation, query: str, matches: Sequence[Match], already: str
) -> list[tuple[Match, str]]:
    """The short results of calls that took an identifier in `query`, unless `already` has them."""
    log, named, found = conversation.messages, set(identifiers(query)), []
    for match in matches if named else ():
        if isinstance(log[match.position], ToolResult):
            found += [
                (match, quote)
                for quote in _quotes_at(conversation, match.position)
                if quote.call and named.intersection(identifiers(quote.label))
            ]
    # An identifier that many calls took, such as the user's own, singles out none of them.
    return [
        (match, quote.render(range(len(quote.pieces))))
        for match, quote in (found if len(found) <= _MOST_LOOKUPS else ())
        if len(quote.text) <= _LONGEST_LOOKUP and f"\n{reference(quote.number)} " not in already
    ]


def _quotes_at(conversation: Conversation, position: int) -> Iterator[Quote]:
    """The quotes of one message. A call is quoted only with its result."""
    log, number = conversation.messages, conversation.view.layout.number(position)
    exchange = conversation.numbered(range(exchange_start(log, position), position + 1))
    for quote in quotes_of(exchange):
        if quote.number == number and (quote.call is None or isinstance(log[position], ToolResult)):
            yield quote


def _new_lines(
    conversation: Conversation, position: int, query: str, already: str, tokens: int
) -> Iterator[str]:
    """The parts of a message that match `query`, unless `already` shows them."""
    for quote in _quotes_at(conversation, position):
        chosen = best_pieces(quote, query, min(tokens, _LONGEST_QUOTE) - quote.label_tokens)
        if any(quoted(quote.pieces[index].text) not in already for index in chosen):
            yield quote.render(chosen)
