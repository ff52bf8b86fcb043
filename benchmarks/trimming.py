"""Trimming and counting, beside LangChain."""

import time
from collections.abc import Callable, Iterator

import tiktoken
from attrs import evolve
from langchain_core import messages as lc
from langchain_core.messages.utils import count_tokens_approximately

from benchmarks.chats import chat
from benchmarks.harness import Row, best
from loom.integrations import to_langchain
from loom.message import (
    ApproximateCounter,
    TiktokenCounter,
    ToolResult,
    TrimConfig,
    repair,
    trim_messages,
    validate,
)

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
        start = time.perf_counter()
        trim(histories[0])
        first.append(time.perf_counter() - start)
        start = time.perf_counter()
        for history in histories[1:]:
            window = trim(history)
        later.append((time.perf_counter() - start) / (len(histories) - 1))
    return min(first), min(later), [message.text for message in window]


def compare(size: int, exact: bool, at_least: float) -> Iterator[Row]:
    config = TrimConfig(token_counter=TiktokenCounter() if exact else ApproximateCounter())

    def make() -> list:
        return chat(size + 2 * TURNS)

    ours = turns(lambda history: trim_messages(history, 4000, config), make, size)
    peer = their_trim(their_tiktoken if exact else count_tokens_approximately)
    theirs = turns(peer, lambda: to_langchain(make()), size)
    # The two estimates differ, so their windows agree only on where they end.
    assert ours[2] == theirs[2] if exact else ours[2][-20:] == theirs[2][-20:]
    work = f"Trim {size:,} messages to 4,000 tokens, {'tiktoken' if exact else 'estimated'}"
    yield Row(f"{work}: each turn", ours[1], peers={"LangChain": theirs[1]}, at_least=at_least)
    yield Row(f"{work}: first call", ours[0], peers={"LangChain": theirs[0]})


def rows() -> Iterator[Row]:
    for size in (200, 1900, 20_000):
        yield from compare(size, False, 10 if size == 1900 else 1)
        yield from compare(size, True, 10 if size == 1900 else 1)
    for size in (2000, 20_000):
        history = chat(size, tools=True)
        yield Row(f"validate, {size:,} messages", best(lambda h=history: validate(h)))
        yield Row(f"repair, {size:,} messages", best(lambda h=history: repair(h)))
    text = " ".join(message.text for message in history)
    for megabytes in (1, 10):
        result = ToolResult((text * 3)[: megabytes * 10**6], "c")
        for counter in (ApproximateCounter(), TiktokenCounter()):
            work = f"{type(counter).__name__}, a {megabytes} MB result"
            yield Row(work, best(lambda c=counter, r=result: c(evolve(r)), 2))
