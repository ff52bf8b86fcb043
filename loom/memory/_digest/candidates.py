"""Gathering what a digest may quote, from a bounded part of the log."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from attrs import frozen

from loom.memory._conversation import Conversation
from loom.memory._digest.identifiers import identifiers
from loom.memory._digest.quotes import Kind, Quote
from loom.memory._digest.sources import Numbered, entries_in, may_be_a_plan, quotes_of
from loom.memory._ledger import OUTDATED, Tools, call_text, changing_tools
from loom.message import Assistant, Message
from loom.message.history import exchange_start, unit_end

_SUBJECT = 100  # characters; the start of a result names what it is about


@frozen
class Candidates:
    """The quotes that a digest is chosen from, each list oldest first.

    Attributes:
        recent: What has left the window lately or leaves it now, and what the last digest quoted.
        hidden: Those, and any older remarks, plans and changes that leave now.
        staying: What stays in the window, and so need not be repeated.
    """

    hidden: Sequence[Quote]
    recent: Sequence[Quote]
    staying: Sequence[Quote]


def gather(
    conversation: Conversation,
    previous: str,
    leaving: Iterable[Numbered],
    staying: Iterable[Numbered],
    tools: Tools,
    reach: int,
) -> Candidates:
    """The candidates for the digest after `previous`. It looks back `reach` characters."""
    entries = list(entries_in(previous, tools))
    layout = conversation.view.layout
    forgotten = [entry for entry in entries if layout.position(entry.number) is None]
    cited = {entry.number for entry in entries}

    in_sight = dict(staying)
    messages = dict(conversation.numbered(_to_read_again(conversation, cited, reach)))
    messages.update(leaving)
    horizon = _horizon(messages, reach)
    messages |= in_sight

    def is_recent(quote: Quote) -> bool:
        return quote.number >= horizon or quote.number in cited

    quotes = _without_repeats(
        quote
        for quote in quotes_of(((n, messages[n]) for n in sorted(messages)), tools)
        if is_recent(quote) or quote.number in in_sight or _has_precedence(quote)
    )
    quotes = sorted([*forgotten, *quotes], key=lambda quote: quote.number)
    _mark_outdated(quotes, tools)
    hidden = [quote for quote in quotes if quote.number not in in_sight]
    shown = [quote for quote in quotes if quote.number in in_sight]
    return Candidates(hidden, [*filter(is_recent, hidden)], shown)


def _horizon(messages: Mapping[int, Message], reach: int) -> int:
    """The number of the oldest message within `reach` characters of the newest."""
    unread = reach
    for number in sorted(messages, reverse=True):
        unread -= min(_size(messages[number]), reach // 4)  # One huge result hides no others.
        if unread <= 0:
            return number
    return 0


def _has_precedence(quote: Quote) -> bool:
    return quote.kind in (Kind.USER, Kind.CHANGE) or may_be_a_plan(quote)


def _to_read_again(conversation: Conversation, cited: Iterable[int], reach: int) -> set[int]:
    """The positions of what left the window within `reach`, and of the cited messages.

    Reading the originals again lets a record return when the talk comes back to it.
    """
    log, layout = conversation.messages, conversation.view.layout
    start, first = layout.cut, layout.first(log)
    while start > first and reach > 0:
        start -= 1
        reach -= _size(log[start])
    positions = set(range(exchange_start(log, start), layout.cut)) if start < layout.cut else set()
    for position in map(layout.position, cited):
        if position is not None and position < len(log):
            # The whole exchange is read, or its other calls would seem to have had no result.
            start = exchange_start(log, position)
            positions.update(range(start, unit_end(log, start)))
    return positions


def _size(message: Message) -> int:
    """Roughly the characters of a message, and some for its label."""
    calls = message.tool_calls if isinstance(message, Assistant) else ()
    return len(message.text) + sum(len(str(call.args)) for call in calls) + 40


def _without_repeats(quotes: Iterable[Quote]) -> list[Quote]:
    """Keep the newest of each repeated call. A change with another result is another fact."""
    newest: dict[object, Quote] = {}
    counts = Counter[object]()
    for quote in quotes:
        key: object = quote
        if quote.call:
            key = call_text(quote.call), quote.text if quote.kind is Kind.CHANGE else None
        newest[key] = quote
        counts[key] += 1
        if counts[key] > 1:
            quote.notes = f" [{counts[key]} calls]"
    return list(newest.values())


def _mark_outdated(quotes: Sequence[Quote], tools: Tools) -> None:
    """Mark the results that a later change may have overtaken.

    That is any result of a read-only tool, and any other about something that the change named.
    """
    changes_things = changing_tools(tools)
    has_changed, changed = False, set[str]()
    for quote in reversed(quotes):
        if quote.call is None:
            continue
        is_old_read = has_changed and not changes_things(quote.call.name)
        is_overtaken = is_old_read or changed.intersection(identifiers(quote.text[:_SUBJECT]))
        if is_overtaken and not quote.text.endswith(OUTDATED):
            quote.notes += OUTDATED
        if quote.kind is Kind.CHANGE:
            has_changed = True
            changed.update(identifiers(quote.label))
