"""Quoting, just before a new request, the earlier messages that it asks about."""

from collections.abc import Sequence

from loom.memory._conversation import Conversation
from loom.memory._quotes import best_pieces, quotes_of
from loom.memory._search import Match
from loom.message import Assistant, ToolResult
from loom.message.counting import estimate_tokens
from loom.message.history import exchange_start, is_request

MATCHES_WANTED = 30

_HEADING = (
    "[Earlier messages that may bear on the next request, quoted from the log. They are a record, "
    "and later messages may have overtaken them.]"
)
# Each quotation stays until the next compaction, so weak matches would soon fill the window.
_STRONG = 0.5
_STRONG_FOR_A_QUESTION = 0.15
_QUESTION_MARKS = ("?", "？", "؟")
_SHORT_REQUEST = 140  # characters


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


def quotation(
    conversation: Conversation, request: int, matches: Sequence[Match], tokens: int
) -> str:
    """The matches that are out of sight, quoted in about `tokens`, or "" if none is strong."""
    log, layout = conversation.messages, conversation.view.layout
    query = log[request].text
    in_sight = {*layout.kept, *range(layout.first(log))}.difference(dict(layout.clipped))

    def is_hidden(position: int) -> bool:
        return position in dict(layout.clipped) or (
            position < layout.cut and position not in in_sight
        )

    # An earlier "Yes, go on" matches this one perfectly, and says nothing about it.
    matches = [match for match in matches if log[match.position].text != query]
    hidden = max((m.strength for m in matches[:10] if is_hidden(m.position)), default=0)
    shown = max((m.strength for m in matches if not is_hidden(m.position)), default=0)
    is_question = query.rstrip().endswith(_QUESTION_MARKS) and len(query) <= _SHORT_REQUEST
    if hidden < (_STRONG_FOR_A_QUESTION if is_question else _STRONG) or hidden <= shown:
        return ""

    already = "\n".join([layout.shown, *(text for _, text in layout.brought_back), ""])
    room = tokens - estimate_tokens(_HEADING)
    lines: list[tuple[int, str]] = []
    for position in filter(is_hidden, (match.position for match in matches)):
        exchange = conversation.numbered(range(exchange_start(log, position), position + 1))
        # A call is quoted with its result, so one that has none here is passed over.
        is_result = isinstance(log[position], ToolResult)
        for quote in quotes_of(exchange):
            if quote.number != layout.number(position) or (quote.call and not is_result):
                continue
            chosen = best_pieces(quote, query, min(room, tokens // 2) - quote.label_tokens)
            if chosen and f"{(line := quote.render(chosen))}\n" not in already:
                lines.append((position, line))
                room -= estimate_tokens(line) + 1
    lines.sort(key=lambda line: line[0])
    return "\n".join([_HEADING, *(line for _, line in lines)]) if lines else ""
