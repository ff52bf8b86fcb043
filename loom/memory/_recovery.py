"""Going on after a provider has refused a request for its files, its bytes or its tokens."""

import logging

from anyio import to_thread
from attrs import evolve

from loom.llm import ContextOverflowError, FileRefusedError, RequestTooLargeError
from loom.memory._conversation import Conversation
from loom.memory._files.guesses import diagnosis, next_guess
from loom.memory._files.limits import shown_files, withholding
from loom.memory._fitter import Fitter, size_of
from loom.memory._layout import OUTDATED, Ceiling, Layout, View
from loom.message import TokenCounter

logger = logging.getLogger("loom.memory")

_LEAST_RELIEF = 0.1  # the share of a refused request that a compaction must free to be worth a call
_CEILING_SHARE = 0.8  # of a request that overflowed
_LOWEST_CEILING = 1500  # tokens; no model is smaller
_CEILING_MESSAGES = 200  # After so many the budget is tried again, as the model may have changed.


async def recover(fitter: Fitter, conversation: Conversation, error: Exception) -> Conversation:
    """What `Memory.recover` returns."""
    log = conversation.messages
    cause = await to_thread.run_sync(diagnosis, log, conversation.view.layout, error)
    if not isinstance(cause, FileRefusedError | RequestTooLargeError | ContextOverflowError):
        raise error
    refused, guess = await fitter.measure_aside(conversation), None
    if not isinstance(cause, ContextOverflowError):
        guess = await to_thread.run_sync(next_guess, log, refused.view.layout, cause)
    if guess is None and not isinstance(cause, FileRefusedError):
        if smaller := await _halved(fitter, refused):
            return smaller
        guess = await to_thread.run_sync(_without_dearest_files, refused, fitter.counter)
    if guess is None:
        raise error
    logger.warning("The provider refused a request, so files are left out of it: %s", error)
    retry = await fitter.measure_aside(evolve(refused, view=View(guess, OUTDATED)))
    return await fitter.compact(retry) if size_of(retry).expected > fitter.budget else retry


async def _halved(fitter: Fitter, refused: Conversation) -> Conversation | None:
    """`refused` compacted into half the room that it took, or None if that gains too little."""
    before, least = size_of(refused), await to_thread.run_sync(fitter.least, refused)
    if before.tokens - least < before.tokens * _LEAST_RELIEF:
        return None
    budget = least + (min(before.tokens, fitter.budget) - least) // 2
    smaller = await evolve(fitter, budget=max(budget, 1)).compact(refused)
    if size_of(smaller).tokens >= before.tokens:
        return None
    layout = smaller.view.layout
    ceiling = Ceiling(
        tokens=max(int(before.expected * _CEILING_SHARE), _LOWEST_CEILING),
        until=layout.number(len(smaller.messages)) + _CEILING_MESSAGES,
    )
    return evolve(smaller, view=evolve(smaller.view, layout=evolve(layout, ceiling=ceiling)))


def _without_dearest_files(refused: Conversation, counter: TokenCounter) -> Layout | None:
    """The layout less the dearer half of its files, or None if it shows none."""
    log, layout = refused.messages, refused.view.layout
    files = sorted(shown_files(log, layout), key=lambda file: file.tokens(counter))
    going = [file.withheld("room") for file in files[len(files) // 2 :]]
    return withholding(log, layout, going) if going else None
