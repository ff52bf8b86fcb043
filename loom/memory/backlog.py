"""Bringing a conversation's summary up to date, as far as its model allows."""

import logging
from collections.abc import Iterator, Sequence

from loom.memory.errors import SummaryRefusedError
from loom.memory.summarizer import Summarizer
from loom.memory.summary import Summary
from loom.memory.view import Layout
from loom.message import Message, count_tokens

logger = logging.getLogger("loom.memory")


async def catch_up(
    summarizer: Summarizer, log: Sequence[Message], layout: Layout, cut: int
) -> tuple[Summary | None, int]:
    """The summary, and the place that it reaches: `cut`, unless the model failed on the way."""
    summary, reached = layout.summary, layout.summarized
    start = max(reached, layout.first(log))
    for batch, end in _batches(summarizer, log, start, cut):
        try:
            summary = await summarizer.fold(summary, batch) if batch else summary
        except Exception as error:
            logger.warning("The summarizer failed, so this compaction goes without it: %r", error)
            # A refusal of what had been missed before would only come again, and block the rest.
            if not isinstance(error, SummaryRefusedError) or start >= layout.cut:
                break
        reached = start = end
    return summary, reached


def _batches(
    summarizer: Summarizer, log: Sequence[Message], start: int, stop: int
) -> Iterator[tuple[list[Message], int]]:
    """The readable messages in stretches of about one request, each with its end."""
    config = summarizer.config
    batch: list[Message] = []
    tokens = 0
    for place in range(start, stop):
        if summarizer.may_read(message := log[place]):
            size = count_tokens((message,), config.token_counter)
            if batch and tokens + size > 0.7 * config.context_limit:
                yield batch, place
                batch, tokens = [], 0
            batch.append(message)
            tokens += size
    if start < stop:
        yield batch, stop
