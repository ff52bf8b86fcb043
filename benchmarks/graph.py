"""The graph in memory: one step, parallel branches, a map and streaming."""

import operator
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, TypedDict

import anyio
import pydantic_graph
from attrs import evolve, frozen
from burr import core as burr
from langgraph import graph as langgraph
from langgraph.types import Send

from benchmarks.harness import Row, race
from loom.graph import END, START, Builder, Graph, NodeFinished, Update

STEPS = 2000

Work = Callable[[], Awaitable[object]]


@frozen
class State:
    count: int = 0
    items: tuple[int, ...] = ()


class TheirState(TypedDict):
    count: int
    items: Annotated[list[int], operator.add]


@dataclass
class Tally:
    count: int = 0


def loom_loop(steps: int) -> Graph[State]:
    async def add(_: State) -> Update[State]:
        return Update(lambda s: evolve(s, count=s.count + 1))

    builder = Builder(State).add_node("add", add).add_edge(START, "add").with_max_steps(steps)
    routes = {True: "add", False: END}
    return builder.add_route_edge("add", lambda s: s.count < steps, routes).build()


def langgraph_loop(*, asynchronous: bool):
    def add(state: TheirState) -> dict:
        return {"count": state["count"] + 1}

    def route(state: TheirState) -> str:
        return "add" if state["count"] < STEPS else langgraph.END

    async def add_async(state: TheirState) -> dict:
        return add(state)

    async def route_async(state: TheirState) -> str:
        return route(state)

    builder = langgraph.StateGraph(TheirState).add_node("add", add_async if asynchronous else add)
    builder.add_conditional_edges("add", route_async if asynchronous else route)
    return builder.set_entry_point("add").compile().with_config(recursion_limit=STEPS + 1)


async def burr_loop() -> int:
    @burr.action(reads=["count"], writes=["count"])
    def add(state: burr.State) -> burr.State:
        return state.update(count=state["count"] + 1)

    more = burr.Condition.lmda(lambda state: state["count"] < STEPS, ["count"])
    builder = burr.ApplicationBuilder().with_actions(add=add, end=burr.Result("count"))
    builder = builder.with_transitions(("add", "add", more), ("add", "end"))
    application = builder.with_state(count=0).with_entrypoint("add").build()
    return application.run(halt_after=["end"])[2]["count"]


@dataclass
class Add(pydantic_graph.BaseNode[Tally, None, int]):
    async def run(
        self, ctx: pydantic_graph.GraphRunContext[Tally]
    ) -> "Add | pydantic_graph.End[int]":
        ctx.state.count += 1
        return Add() if ctx.state.count < STEPS else pydantic_graph.End(ctx.state.count)


def pydantic_loop() -> Work:
    builder = pydantic_graph.GraphBuilder(state_type=Tally, input_type=Add, output_type=int)
    builder.add(builder.node(Add), builder.edge_from(builder.start_node).to(Add))
    graph = builder.build()
    return lambda: graph.run(state=Tally(), inputs=Add())


def loom_fan(width: int) -> Work:
    builder = Builder(State)
    for index in range(width):

        async def branch(_: State, index: int = index) -> Update[State]:
            return Update(lambda s: evolve(s, items=(*s.items, index)))

        builder.add_node(f"n{index}", branch).add_sequence(START, f"n{index}", END)
    graph = builder.build()

    async def run() -> list[int]:
        return list((await graph.execute(State())).state.items)

    return run


def langgraph_fan(width: int) -> Work:
    builder = langgraph.StateGraph(TheirState)
    for index in range(width):

        async def branch(_: TheirState, index: int = index) -> dict:
            return {"items": [index]}

        builder.add_node(f"n{index:04}", branch).add_edge(langgraph.START, f"n{index:04}")
    graph = builder.compile()

    async def run() -> list[int]:
        return (await graph.ainvoke({"items": []}))["items"]

    return run


def loom_map(width: int) -> Work:
    async def each(_: State, index: int) -> Update[State]:
        return Update(lambda s: evolve(s, items=(*s.items, index)))

    builder = Builder(State).add_map("each", each, over=lambda _: range(width))
    graph = builder.add_sequence(START, "each", END).build()

    async def run() -> list[int]:
        return list((await graph.execute(State())).state.items)

    return run


def langgraph_map(width: int) -> Work:
    async def each(index: int) -> dict:
        return {"items": [index]}

    async def spread(_: TheirState) -> list[Send]:
        return [Send("each", index) for index in range(width)]

    builder = langgraph.StateGraph(TheirState).add_node("each", each)
    graph = builder.add_conditional_edges(langgraph.START, spread).compile()

    async def run() -> list[int]:
        return (await graph.ainvoke({"items": []}))["items"]

    return run


async def compare(work: str, expected: object, per: int, runs: dict[str, Work], **target) -> Row:
    for name, run in runs.items():
        assert await run() == expected, name
    return await race(work, runs, per=per, **target)


async def measure() -> list[Row]:
    ours = loom_loop(STEPS)
    plain, asynchronous = langgraph_loop(asynchronous=False), langgraph_loop(asynchronous=True)

    async def count(graph: Graph[State]) -> int:
        return (await graph.execute(State())).state.count

    async def count_theirs() -> int:
        return plain.invoke({"count": 0})["count"]

    async def listen() -> int:
        async with ours.stream(State()) as events:
            return sum([isinstance(event, NodeFinished) async for event in events])

    async def listen_to_theirs() -> int:
        return len([e async for e in asynchronous.astream({"count": 0}, stream_mode="updates")])

    loops = {"Loom": lambda: count(ours), "Burr": burr_loop, "pydantic-graph": pydantic_loop()}
    loops["LangGraph"] = count_theirs
    streams = {"Loom": listen, "LangGraph": listen_to_theirs}
    fans = {"Loom": loom_fan(100), "LangGraph": langgraph_fan(100)}
    found = [
        await compare("A step, in a loop of 2,000", STEPS, STEPS, loops, at_least=5),
        await compare("A streamed step", STEPS, STEPS, streams),
        await compare("100 parallel branches", list(range(100)), 1, fans),
    ]
    for width in (10, 1000):
        maps = {"Loom": loom_map(width), "LangGraph": langgraph_map(width)}
        found.append(await compare(f"`add_map` over {width:,} items", list(range(width)), 1, maps))
    return found


def rows() -> Iterable[Row]:
    return anyio.run(measure)
