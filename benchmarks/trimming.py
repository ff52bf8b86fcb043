"""Trimming, beside LangChain."""

import time
from collections.abc import Callable, Iterator

import tiktoken
from langchain_core import messages as lc
from langchain_core.messages.utils import count_tokens_approximately

from benchmarks.chats import chat
from benchmarks.harness import Row
from loom.integrations import to_langchain
from loom.message import ApproximateCounter, TiktokenCounter, TrimConfig, trim_messages

TURNS = 50


def their_trim(counter: Callable) -> Callable:
    options = {"max_tokens": 4000, "include_system": True, "start_on": "human"}
    return lambda history: lc.trim_messages(history, token_counter=counter, **options)


def their_tiktoken(messages: list) -> int:
    encode = tiktoken.get_encoding("o200k_base").encode_ordinary
    return sum(3 + len(encode(message.content)) for message in messages)


def turns(trim: Callable, make: Callable[[], list], size: int) -> tuple[float, float, list]:
    """Seconds for a first trim and for each later turn's, and the last window."""
    first, later = [], []
    for _ in range(3):
        messages = make()
        histories = [messages[:end] for end in range(size, len(messages), 2)]
        start = time.process_time()
        trim(histories[0])
        first.append(time.process_time() - start)
        start = time.process_time()
        for history in histories[1:]:
            window = trim(history)
        later.append((time.process_time() - start) / (len(histories) - 1))
    return min(first), min(later), [message.text for message in window]


def compare(size: int, exact: bool, at_least: float | None = None) -> Iterator[Row]:
    config = TrimConfig(token_counter=TiktokenCounter() if exact else ApproximateCounter())

    def make() -> list:
        return chat(size + 2 * TURNS)

    ours = turns(lambda history: trim_messages(history, 4000, config), make, size)
    peer = their_trim(their_tiktoken if exact else count_tokens_approximately)
    theirs = turns(peer, lambda: to_langchain(make()), size)
    # The two estimates differ, so their windows agree only on where they end.
    assert ours[2] == theirs[2] if exact else ours[2][-20:] == theirs[2][-20:]
    work = f"{size:,} messages, {'tiktoken' if exact else 'estimated'}"
    yield Row(f"{work}: each turn", ours[1], peers={"LangChain": theirs[1]}, at_least=at_least)
    if not exact:
        yield Row(f"{work}: the first trim", ours[0], peers={"LangChain": theirs[0]})


def rows() -> Iterator[Row]:
    yield from compare(200, exact=False)
    yield from compare(1900, exact=False, at_least=10)
    yield from compare(1900, exact=True, at_least=10)
    yield from compare(20_000, exact=False)
