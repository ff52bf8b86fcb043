"""Filling a digest, in its order of precedence."""

from collections.abc import Sequence

from loom.memory._digest.candidates import Candidates
from loom.memory._digest.pieces import has_list
from loom.memory._digest.quotes import Kind, Quote
from loom.memory._digest.records import names_a_file
from loom.memory._digest.remarks import choose_remarks
from loom.memory._digest.selection import Selection
from loom.memory._digest.sources import may_be_a_plan
from loom.memory._digest.worth import Focus, choose_by_worth
from loom.memory._ledger import call_text
from loom.message import ToolCall
from loom.message.counting import estimate_tokens

# The most that each step may take, as shares of the digest's usual size.
_REMARKS_SHARE = 0.3
_REMARKS_SHARE_IN_A_CHAT = 0.8
_ALL_REMARKS_SHARE = 0.5  # if none then has to be left out
_PLAN_SHARE = 0.3
_CHANGES_SHARE = 0.4
_GUESSED_CHANGES_SHARE = 0.15  # A tool such as a shell mostly reads, whatever its name.
_NAMES_SHARE = 0.4
_SHORT_CALLS_SHARE = 0.8  # of the whole room

_LONGEST_KEPT_CALL = 2500  # characters; a plan or a to-do list is shorter than this
_MOST_TOO_LARGE = 20  # After so many calls that do not fit, older ones are not worth splitting.
_SHORT_CALL = 90  # characters, with its result


def select(
    candidates: Candidates, focus: Focus, *, usual: float, room: float, reads_are_known: bool
) -> Selection:
    """Fill a digest of about `usual` tokens, and at most `room`.

    `reads_are_known` says whether any tool is marked as one that changes nothing.
    """
    quotes, staying = candidates.hidden, candidates.staying
    everything = Selection()
    if all(everything.take_whole(quote, usual) for quote in quotes):
        return everything

    selection = Selection.beside(staying)

    def limit(share: float) -> float:
        return min(selection.used + share * usual, room)

    is_chat = not any(quote.call for quote in quotes)
    remarks_share = _REMARKS_SHARE_IN_A_CHAT if is_chat else _REMARKS_SHARE
    most = limit(max(remarks_share, _ALL_REMARKS_SHARE))
    outlasted = choose_remarks(selection, quotes, limit(remarks_share), most)
    plan = _latest_plan([*quotes, *staying])
    if plan and plan not in staying and plan not in outlasted:
        selection.take_whole(plan, limit(_PLAN_SHARE))

    changes = [quote for quote in quotes if quote.kind is Kind.CHANGE]
    for_all = limit(_CHANGES_SHARE if reads_are_known else _GUESSED_CHANGES_SHARE)
    _choose_newest_changes(selection, changes, limit(_CHANGES_SHARE))
    _choose_other_changes(selection, changes, for_all)
    _choose_short_calls(selection, quotes, _SHORT_CALLS_SHARE * room)

    recent = [quote for quote in candidates.recent if quote not in outlasted]
    # However much the steps above took, records get a quarter of the usual size.
    choose_by_worth(
        selection, recent, focus, max(usual, limit(1 / 4)), for_names=_NAMES_SHARE * usual
    )
    return selection


def _latest_plan(quotes: Sequence[Quote]) -> Quote | None:
    """The newest reply that holds a list and that the user has answered, as with "Yes, do that"."""
    is_answered = False
    for quote in sorted(quotes, key=lambda quote: -quote.number):
        is_answered = is_answered or quote.kind is Kind.USER
        if is_answered and may_be_a_plan(quote):
            return quote
    return None


def _choose_newest_changes(selection: Selection, changes: Sequence[Quote], limit: float) -> None:
    """Take the newest call of each tool that changes things, with its outcome.

    It keeps its arguments whole, which is how a to-do list survives. A call with other parameters,
    such as one that ticks off an item, does not replace it.
    """
    newest: dict[tuple[str, ...], tuple[Quote, ToolCall]] = {
        (quote.call.name, *sorted(quote.call.args)): (quote, quote.call)
        for quote in changes
        if quote.call
    }
    for quote, call in sorted(newest.values(), key=lambda pair: -pair[0].number):
        brief, whole = quote.label, call_text(call)
        # What was written to a file can be read again, but a to-do list may name files too.
        is_wanted = _holds_a_list(call) or not names_a_file(call)
        if is_wanted and len(whole) <= _LONGEST_KEPT_CALL and not quote.is_copy:
            quote.label = whole + brief[brief.rindex(" =") :]
        if not _take_outcome(selection, quote, limit):
            quote.label = brief
            if not _take_outcome(selection, quote, limit):
                selection.add(quote, set(), limit)  # The model must at least know that it was made.


def _holds_a_list(call: ToolCall) -> bool:
    return any(
        has_list(value) if isinstance(value, str) else isinstance(value, list | tuple)
        for value in call.args.values()
    )


def _choose_other_changes(selection: Selection, changes: Sequence[Quote], limit: float) -> None:
    """Take calls that changed things, each with its outcome, newest first."""
    too_large = 0
    for quote in reversed(changes):
        too_large += not _take_outcome(selection, quote, limit)
        if too_large > _MOST_TOO_LARGE:
            break


def _take_outcome(selection: Selection, quote: Quote, limit: float) -> bool:
    has_room = limit - selection.used > estimate_tokens(quote.label)
    return has_room and selection.take(quote, quote.lead or range(len(quote.pieces))[:2], limit)


def _choose_short_calls(selection: Selection, quotes: Sequence[Quote], limit: float) -> None:
    """Take the calls that fit whole on a short line with their results, newest first.

    Such a line costs less than making the call again, so these may widen the digest.
    """
    for quote in reversed(quotes):
        is_short = quote.call and len(quote.label) + len(quote.text) <= _SHORT_CALL
        if is_short and "…" not in quote.label and not selection.take_whole(quote, limit):
            break
