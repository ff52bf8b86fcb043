"""The adapters beside their hosts' own means, with simulated models that answer at once."""

import gc
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import anyio
from langchain.agents.middleware import (
    ModelRequest,
    ModelResponse,
    SummarizationMiddleware,
    wrap_model_call,
)
from langchain_core import messages as lc
from langchain_core.messages.utils import count_tokens_approximately

from benchmarks.harness import Row, best, best_async
from loom.integrations import MemoryCapability, MemoryMiddleware, from_langchain, to_langchain
from loom.memory import Memory
from loom.message import from_openai
from tests.integrations.hosts import ChatModel, LangChain, PydanticAI, pai

BUDGET = 4000
TURNS = 200
TASK = "read 50"
MODEL = ChatModel(answer=None)


def line(n: int) -> str:
    return f"Turn {n}: the router RT-{n:05} drops the connection about {n % 9} times an hour."


def chat(size: int) -> list[Any]:
    kinds = itertools.cycle([lc.HumanMessage, lc.AIMessage])
    return [next(kinds)(line(n), id=str(n)) for n in range(size)]


@wrap_model_call
def trimming(request: Any, handler: Any) -> Any:
    """LangChain's way to a window that leaves the stored history whole."""
    window = lc.trim_messages(
        request.messages, max_tokens=BUDGET, token_counter=count_tokens_approximately
    )
    return handler(request.override(messages=window))


def turn(middleware: Any, history: list[Any], state: Any) -> tuple[float, Any]:
    """Seconds in the middleware alone for one request, and the state that it leaves."""
    request = ModelRequest(model=MODEL, messages=history, state={"messages": [], **state})
    start = time.perf_counter()
    reply = middleware.wrap_model_call(request, lambda sent: ModelResponse(sent.messages))
    seconds = time.perf_counter() - start
    window = getattr(reply, "model_response", reply).result
    assert window[-1] is history[-1] and len(window) < 250
    return seconds, reply.command.update if hasattr(reply, "command") else state


def turns(make: Callable[[], Any], size: int) -> dict[str, float]:
    history, middleware = chat(size + 2 * TURNS), make()
    start = history[: size - 1]
    _, state = turn(middleware, start, {})
    unseen = min(turn(make(), start, {})[0] for _ in range(3))
    stored = min(turn(make(), start, state)[0] for _ in range(3))
    spent = 0.0
    for end in range(size + 1, len(history), 2):
        seconds, state = turn(middleware, history[:end], state)
        spent += seconds
    return {
        "each turn": spent / TURNS,
        "a process's first turn, with the compaction stored": stored,
        "the first turn ever, which digests the whole history": unseen,
    }


def quiet(host: Any) -> Any:
    host.record = lambda *sent: None
    return host


def langchain_loop(middleware: Callable[[], Any]) -> float:
    hosts = [quiet(LangChain(middleware())) for _ in range(5)]

    def run() -> None:
        assert hosts.pop().ask(TASK)[-1].text == "Done."

    return best(run) / 51


async def pydantic_loop(*capabilities: Any) -> float:
    host = quiet(PydanticAI(*capabilities))
    tasks = (f"{TASK}, take {n}" for n in itertools.count())

    async def run() -> None:
        assert len(await host.ask_async(next(tasks))) == 102

    return await best_async(run) / 51


async def pydantic_turn(size: int, *capabilities: Any) -> float:
    host, history = quiet(PydanticAI(*capabilities)), []
    for n in range(0, size, 2):
        history.append(pai.ModelRequest([pai.UserPromptPart(line(n))]))
        history.append(pai.ModelResponse([pai.TextPart(line(n + 1))]))

    async def run() -> None:
        history[:] = await host.ask_async(line(len(history)), history)

    seconds = await best_async(run)
    assert len(history) == size + 10
    return seconds


def rows() -> Iterator[Row]:
    gc.freeze()  # Or a collection that falls into a turn walks all of the hosts' modules.
    memory = Memory(BUDGET)
    for size in (200, 1900, 20_000):
        ours, peer = turns(lambda: MemoryMiddleware(memory), size), turns(lambda: trimming, size)
        for kind, seconds in ours.items():
            work = f"LangChain middleware, {size:,} messages: {kind}"
            target = 1 if kind == "each turn" else None
            yield Row(work, seconds, peers={"trim_messages": peer[kind]}, at_least=target)

    writer = ChatModel(answer=lambda messages: lc.AIMessage("So far, so good."))
    limits: dict[str, Any] = {"trigger": ("tokens", BUDGET), "keep": ("tokens", BUDGET // 4)}
    yield Row(
        "create_agent, 50 rounds of 2,000 characters: a call, host included",
        langchain_loop(lambda: MemoryMiddleware(memory)),
        peers={
            "trim_messages": langchain_loop(lambda: trimming),
            "SummarizationMiddleware": langchain_loop(
                lambda: SummarizationMiddleware(writer, **limits)
            ),
        },
    )
    yield Row(
        "Pydantic AI, the same loop: a call, host included",
        anyio.run(pydantic_loop, MemoryCapability(memory)),
        peers={"no memory": anyio.run(pydantic_loop)},
    )
    for size in (200, 1900, 20_000):
        yield Row(
            f"Pydantic AI, {size:,} messages: a turn, host included",
            anyio.run(pydantic_turn, size, MemoryCapability(memory)),
            peers={"no memory": anyio.run(pydantic_turn, size)},
        )

    theirs = chat(20_000)
    read = from_openai(lc.convert_to_openai_messages(theirs))
    assert [m.text for m in from_langchain(theirs)] == [m.text for m in to_langchain(read)]
    yield Row("from_langchain, 20,000 messages", best(lambda: from_langchain(theirs)))
    yield Row("to_langchain, 20,000 messages", best(lambda: to_langchain(read)))
    gc.unfreeze()
