"""The adapters beside their hosts' own means, with simulated models that answer at once."""

import gc
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import anyio
from agents.extensions import ToolOutputTrimmer
from langchain.agents.middleware import (
    AgentMiddleware,
    ModelRequest,
    ModelResponse,
    SummarizationMiddleware,
)
from langchain_core import messages as lc
from langchain_core.messages.utils import count_tokens_approximately
from pydantic_ai.capabilities import ProcessHistory

from benchmarks.harness import Row
from loom.integrations import MemoryCapability, MemoryFilter, MemoryMiddleware
from loom.memory import Memory
from tests.integrations.hosts import ChatModel, LangChain, OpenAIAgents, PydanticAI

BUDGET = 4000
TURNS = 50
MODEL = ChatModel(answer=None)


def line(n: int) -> str:
    return f"Turn {n}: the router RT-{n:05} drops the connection about {n % 9} times an hour."


def chat(size: int) -> list[Any]:
    kinds = itertools.cycle([lc.HumanMessage, lc.AIMessage])
    return [next(kinds)(line(n), id=str(n)) for n in range(size)]


def trimmed(request: Any) -> Any:
    window = lc.trim_messages(
        request.messages, max_tokens=BUDGET, token_counter=count_tokens_approximately
    )
    return request.override(messages=window)


class Trimming(AgentMiddleware):
    """LangChain's way to a window that leaves the stored history whole."""

    def wrap_model_call(self, request: Any, handler: Any) -> Any:
        return handler(trimmed(request))

    async def awrap_model_call(self, request: Any, handler: Any) -> Any:
        return await handler(trimmed(request))


def turn(middleware: Any, history: list[Any], state: Any) -> tuple[float, Any]:
    """Seconds in the middleware alone for one request, and the state that it leaves."""
    request = ModelRequest(model=MODEL, messages=history, state={"messages": [], **state})
    start = time.process_time()
    reply = middleware.wrap_model_call(request, lambda sent: ModelResponse(sent.messages))
    seconds = time.process_time() - start
    window = getattr(reply, "model_response", reply).result
    assert window[-1] is history[-1] and len(window) < 250
    return seconds, reply.command.update if hasattr(reply, "command") else state


def turns(make: Callable[[], Any], size: int) -> dict[str, float]:
    history, middleware = chat(size + 2 * TURNS), make()
    start = history[: size - 1]
    _, state = turn(middleware, start, {})
    stored = min(turn(make(), start, state)[0] for _ in range(3))
    spent = 0.0
    for end in range(size + 1, len(history), 2):
        seconds, state = turn(middleware, history[:end], state)
        spent += seconds
    return {
        "each turn": spent / TURNS,
        "the first turn after a restart": stored,
    }


def quiet(host: Any) -> Any:
    host.record = lambda *sent: None
    return host


def read(page: int) -> str:
    """Read one page."""
    return " ".join(line(page * 26 + n) for n in range(26))


def newest_rounds(messages: list[Any]) -> list[Any]:
    """A history processor that keeps the request and seven rounds, which is about the budget."""
    return messages if len(messages) <= 15 else [messages[0], *messages[-14:]]


def hosts(memory: Memory) -> dict[str, dict[str, Callable[[], Any]]]:
    """For each host, a way to make an agent with Loom, and with each of the host's own means."""
    writer = ChatModel(answer=lambda messages: lc.AIMessage("So far, so good."))
    limits: dict[str, Any] = {"trigger": ("tokens", BUDGET), "keep": ("tokens", BUDGET // 4)}
    return {
        "LangChain": {
            "Loom": lambda: LangChain(MemoryMiddleware(memory), read=read),
            "trim_messages": lambda: LangChain(Trimming(), read=read),
            "SummarizationMiddleware": lambda: LangChain(
                SummarizationMiddleware(writer, **limits), read=read
            ),
        },
        "Pydantic AI": {
            "Loom": lambda: PydanticAI(MemoryCapability(memory), read=read),
            "ProcessHistory": lambda: PydanticAI(ProcessHistory(newest_rounds), read=read),
        },
        "OpenAI Agents SDK": {
            "Loom": lambda: OpenAIAgents(MemoryFilter(memory), read=read),
            "ToolOutputTrimmer": lambda: OpenAIAgents(ToolOutputTrimmer(), read=read),
        },
    }


async def loop(makers: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each agent's CPU seconds for one call of a tool loop: the best of three runs."""
    seconds = dict.fromkeys(makers, float("inf"))
    for _ in range(3):
        for name, make in makers.items():
            host = quiet(make())
            gc.collect()
            start = time.process_time()
            history = await host.ask_async(f"read {rounds}")
            seconds[name] = min(seconds[name], (time.process_time() - start) / (rounds + 1))
            assert host.as_loom(history[-1:])[0].text == "Done."
    return seconds


def rows() -> Iterator[Row]:
    gc.freeze()  # Or a collection that falls into a turn walks all of the hosts' modules.
    memory = Memory(BUDGET)
    for name, makers in hosts(memory).items():
        peers = anyio.run(loop, makers, 100)
        yield Row(f"{name}: a call in a loop of 100, host included", peers.pop("Loom"), peers=peers)
    for size in (200, 20_000):
        ours, peer = turns(lambda: MemoryMiddleware(memory), size), turns(Trimming, size)
        for kind, seconds in ours.items():
            work = f"LangChain's middleware alone, {size:,} messages: {kind}"
            yield Row(work, seconds, peers={"trim_messages": peer[kind]})
