"""mypy must accept this file. It reports a needless ignore, so each one marks a rejection."""

from typing import assert_type

from attrs import evolve, frozen

from loom.graph import (
    END,
    Builder,
    Command,
    Interrupt,
    Snapshot,
    Update,
    retry,
    runtime,
    timeout,
)
from loom.storage import Store


@frozen
class State:
    total: int = 0


@frozen
class Other:
    name: str = ""


async def good(state: State) -> Command[State]:
    assert_type(await runtime().save(Update[State](lambda s: evolve(s, total=1))), State)
    if state.total:
        return Interrupt("sure?", Update(lambda s: evolve(s, total=0)))
    return Update(lambda s: evolve(s, total=s.total + 1))


async def narrow(state: State) -> Update[State]:
    return Update(lambda s: s)


async def misspelt(state: State) -> Command[State]:
    return Update(lambda s: evolve(s, totl=1))  # type: ignore[call-arg]


async def misread(state: State) -> Command[State]:
    return Update(lambda s: evolve(s, total=s.totl))  # type: ignore[attr-defined]


async def mistyped(state: State) -> Command[State]:
    return Update(lambda s: evolve(s, total="1"))  # type: ignore[arg-type]


async def foreign(state: Other) -> Command[Other]:
    return None


def is_named(state: Other) -> bool:
    return bool(state.name)


async def measure(state: State, word: str) -> Command[State]:
    return Update(lambda s: evolve(s, total=s.total + len(word)))


def numbers(state: State) -> list[int]:
    return [state.total]


async def use(store: Store) -> None:
    builder = Builder(State).add_node("a", good, middleware=[retry()]).add_node("b", narrow)
    builder.with_middleware(timeout(1)).add_conditional_edge("a", END, lambda s: s.total > 1)
    builder.add_route_edge("a", lambda s: s.total > 1, {True: END, False: "a"})
    builder.add_node("c", foreign)  # type: ignore[arg-type]
    builder.add_conditional_edge("a", END, is_named)  # type: ignore[arg-type]
    builder.add_route_edge("a", is_named, {True: END})  # type: ignore[arg-type]
    inner = Builder(Other).build()
    builder.add_node("d", inner)  # type: ignore[arg-type]
    builder.add_subgraph(
        "e", inner, enter=lambda s: Other(str(s.total)), leave=lambda s, o: State(len(o.name))
    )
    builder.add_map("f", measure, over=lambda s: ["a", "b"])
    builder.add_map("g", measure, over=numbers)  # type: ignore[misc]
    assert_type(runtime().deps(Other), Other)
    graph = builder.build()
    assert_type(await graph.update("t", Update(lambda s: evolve(s, total=1))), Snapshot[State])
    assert_type(await graph.execute(Update(lambda s: evolve(s, total=1))), Snapshot[State])
    await graph.execute(Update(lambda s: evolve(s, totl=1)))  # type: ignore[call-arg]
    await graph.resume("t", Update(lambda s: evolve(s, total="")))  # type: ignore[arg-type]
    await graph.execute(Other())  # type: ignore[arg-type]
    assert_type(await store.get(("a",), "b", Other), Other | None)
