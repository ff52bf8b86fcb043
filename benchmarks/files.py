"""A `fit` that meets a new file, which it prices, or a huge result, which it clips."""

from collections.abc import Iterator

import anyio
from attrs import evolve

from benchmarks.chats import chat
from benchmarks.harness import Row, cpu
from loom.memory import Conversation, Memory
from loom.message import Assistant, Media, ToolCall, ToolResult, User
from tests.message.files import pdf, picture, recording


async def new_file(name: str, file: Media) -> Row:
    conversation = Conversation([User([evolve(file)])])
    return Row(name, await cpu(lambda: Memory(5_000_000).fit(conversation)))


async def large_result(megabytes: int) -> Row:
    text = " ".join(message.text for message in chat(7000 * megabytes, tools=True))
    result = ToolResult(text[: megabytes * 10**6], "c")
    conversation = Conversation([User("Go"), Assistant([ToolCall("c", "read")]), result])
    return Row(f"A result of {megabytes} MB", await cpu(lambda: Memory(8000).fit(conversation)))


def rows() -> Iterator[Row]:
    for file in (picture(), pdf(1), recording(1)):  # So that no row pays for an import.
        anyio.run(new_file, "", file)
    files = {
        "An image of 100 kB": picture(padding=10**5),
        "An image of 15 MB": picture(padding=15 * 10**6),
        "A PDF of 2 pages": pdf(2),
        "A PDF of 100 pages": pdf(100),
        "A recording of 10 minutes": recording(600),
    }
    for name, file in files.items():
        yield anyio.run(new_file, name, file)
    yield anyio.run(large_result, 1)
    yield anyio.run(large_result, 10)
