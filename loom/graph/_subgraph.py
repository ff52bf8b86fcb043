"""Nodes that run other nodes: subgraphs and maps."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from loom.graph._commands import START, Command, Node, Update
from loom.graph._errors import CheckpointError
from loom.graph._merge import Branch, ParallelStep
from loom.graph._progress import Plan, Progress, Subgraph, item_names
from loom.graph._step import PAUSED_INSIDE, NodeCall, Runner, begin, current_call

# Middleware wraps a map's function once, as a node, so the item has to reach it another way.
_current_item: ContextVar[Any] = ContextVar("loom_map_item")


def subgraph_node(subgraph: Subgraph) -> Node[Any]:
    """Make the node that runs a subgraph, or goes on from where it stopped."""
    plan, enter, leave = subgraph.plan, subgraph.enter, subgraph.leave

    def start(state: object, prefix: str) -> Progress:
        if enter is None:
            return begin(plan, Progress(None), state, prefix)
        state = enter(state)
        if type(state) is not plan.state_type:
            raise TypeError(
                f"enter gave a {type(state).__name__}, not a {plan.state_type.__name__}"
            )
        return begin(plan, Progress(Branch(state), entered=state), state, prefix)

    async def node(state: object) -> Command[Any]:
        runner = _inner_runner(plan, partial(start, state))
        await runner.advance()
        if not runner.progress.done:
            return PAUSED_INSIDE
        result = runner.branch.state
        return Update(lambda parent: leave(parent, result)) if leave else None

    return node


def item_node(function: Callable[[Any, Any], Awaitable[Command[Any]]]) -> Node[Any]:
    """Make a node that calls a map's function with the item that is being run."""
    return lambda state: function(state, _current_item.get())


def map_node(each: Node[Any], over: Callable[[Any], Sequence[Any]], at_once: int) -> Node[Any]:
    """Make the node that runs `each`, which came from `item_node`, on the unfinished items."""

    async def run_item(item: object, state: object) -> Command[Any]:
        _current_item.set(item)
        return await each(state)

    async def node(state: object) -> Command[Any]:
        call = _running_call()
        earlier = call.runner.progress.children.get(call.name)
        base = earlier.parallel.base if earlier and earlier.parallel else state
        items = over(base)
        if earlier and len(items) != len(earlier.nodes):
            raise CheckpointError(
                f"The map began with {len(earlier.nodes):,} items, and `over` now gives "
                f"{len(items):,}. It must depend on the state alone. Restore it, or execute with "
                "restart=True."
            )

        def start(prefix: str) -> Progress:
            step = call.runner.progress.step
            fresh = Progress(None, step, parallel=ParallelStep(base), is_map=True)
            fresh.begin_step(item_names(len(items)))
            return fresh

        runner = _inner_runner(call.runner.plan, start)
        progress = runner.progress
        nodes = {name: partial(run_item, items[int(name)]) for name in progress.unfinished}
        await runner.run_branches(nodes, at_once)
        return PAUSED_INSIDE if progress.unfinished else None

    return node


def list_items(over: Callable[[Any], Iterable[Any]], state: object) -> Sequence[Any]:
    """List a map's items, refusing what would be listed differently by another process."""
    items = over(state)
    if isinstance(items, set | frozenset | str):
        raise TypeError(f"over must give a list or a tuple of items, not a {type(items).__name__}")
    return tuple(items)


def admit(plan: Plan, state: object) -> None:
    """Let the nodes that the input reaches first refuse it, by raising."""
    if not _has_admits(plan):
        return
    for name in plan.wiring.follow(START, state, ""):
        if name in plan.admits:
            plan.admits[name](state)
        elif (subgraph := plan.subgraphs.get(name)) and _has_admits(subgraph.plan):
            admit(subgraph.plan, subgraph.enter(state) if subgraph.enter else state)


def _has_admits(plan: Plan) -> bool:
    return bool(plan.admits) or any(_has_admits(inner.plan) for inner in plan.subgraphs.values())


def _running_call() -> NodeCall:
    call = current_call.get()
    assert call is not None
    return call


def _inner_runner(plan: Plan, start: Callable[[str], Progress]) -> Runner:
    """Make the runner for the inside of the running node, which `start(prefix)` begins."""
    call = _running_call()
    outer = call.runner
    prefix = f"{outer.prefix}{call.name}/"
    if call.name not in outer.progress.children:
        outer.progress.children[call.name] = start(prefix)
    progress = outer.progress.children[call.name]
    for inner in progress.walk():
        inner.paused.clear()  # Middleware may be running the node again after a failure.
    in_parallel = outer.in_parallel or call.branch.merge is not None
    return Runner(outer.run, plan, progress, progress.branch or call.branch, prefix, in_parallel)
