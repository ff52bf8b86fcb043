"""Prepares a stored thread to go on: matches it to the graph, and applies the caller's update."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol, Self, runtime_checkable

from attrs import evolve

from loom.codec import Json
from loom.errors import ConfigError
from loom.graph._commands import START, SubgraphUpdate, Update
from loom.graph._errors import CheckpointError, blame
from loom.graph._merge import Change, ParallelStep, applied
from loom.graph._parts import Address, carry_over, equal, part_at, with_part_at
from loom.graph._progress import Plan, Progress, item_names


@runtime_checkable
class _KeepsCopies(Protocol):
    """A state whose parts are copied into its other fields and its pauses, as an agent's is."""

    def updated_from(self, before: Self) -> Self: ...

    def pause_value(self, value: Json) -> Json: ...


def match_nodes(
    plan: Plan, progress: Progress, thread: str, prefix: str = "", outer_state: object = None
) -> None:
    """Check that this graph has the nodes that a thread stopped at, and put them in its order."""
    for name in progress.nodes + progress.waiting:
        if not _has_node(plan, name, progress.children.get(name)):
            raise CheckpointError(
                f"Thread {thread!r} stopped at node {prefix + name!r}, which this graph no longer "
                "has. Nothing was changed: put the node back, or execute with restart=True."
            )
    progress.nodes = tuple(sorted(progress.nodes, key=plan.wiring.order.__getitem__))
    progress.unfinished = {name: None for name in progress.nodes if name in progress.unfinished}
    state = progress.branch.state if progress.branch else outer_state
    if progress.old_marks and not progress.parallel:
        progress.parallel = _step_from_marks(progress, state, prefix)
    for name, child in progress.children.items():
        if not child.is_map:
            step = progress.parallel
            view = step.views.get(name, step.base) if step else state
            match_nodes(plan.subgraphs[name].plan, child, thread, f"{prefix}{name}/", view)


def _has_node(plan: Plan, name: str, child: Progress | None) -> bool:
    """Say whether `name` is still the kind of node that left the progress `child`."""
    if child is None:
        return name in plan.nodes
    if child.is_map or name not in plan.subgraphs:
        return child.is_map and name in plan.maps
    return child.known and (child.branch is None) == (plan.subgraphs[name].enter is None)


def _step_from_marks(progress: Progress, merged: Any, prefix: str) -> ParallelStep:
    """Work out the views of a parallel step that version 1 of the format saved.

    It kept marks, `[node's path, address, outright, start, stop]`. If a node only appended, its
    items are `[start:stop]` of the merged sequence. Any other change becomes part of the base.
    """
    step = ParallelStep(merged, dict.fromkeys(progress.unfinished, merged))
    spans_at: dict[Address, dict[str, range]] = {}
    for path, address, _, start, stop in progress.old_marks:
        spans_at.setdefault(tuple(address), {})[path.removeprefix(prefix)] = range(start, stop)
    for address, spans in spans_at.items():
        whole = part_at(merged, address)
        with suppress(Exception):  # The state's class may refuse the shorter sequence.
            if not all(spans.values()) or len(whole) != max(span.stop for span in spans.values()):
                continue
            kept = whole[: min(span.start for span in spans.values())]
            step.base = with_part_at(step.base, address, type(whole)(kept))
            for name, view in step.views.items():
                own = spans.get(name, range(0))
                items = type(whole)(kept + whole[own.start : own.stop])
                step.views[name] = with_part_at(view, address, items)
                later = progress.nodes[progress.nodes.index(name) + 1 :]
                count = sum(len(spans.get(node, ())) for node in later)
                step.later_items.setdefault(address, {})[name] = count
    return step


def answer(plan: Plan, progress: Progress, update: Update[Any]) -> None:
    """Apply the update given to `resume` or `update`, and pass on what it changed."""
    if isinstance(update, SubgraphUpdate):
        plan, progress = _state_owner(plan, progress, update.subgraph)

    def change(state: Any) -> object:
        new = update.apply(state)
        return new.updated_from(state) if isinstance(new, _KeepsCopies) else new

    branch = progress.branch
    assert branch is not None
    before = branch.state
    branch.state = applied(change, before, START)
    try:
        _pass_on(plan, progress, before, branch.state, change)
        _refresh_pauses(progress, branch.state)
    except Exception as error:
        blame(START, error)


def _refresh_pauses(progress: Progress, outer_state: object) -> None:
    """Let each pause show what the state now holds, so that it keeps nothing that was removed."""
    state = progress.branch.state if progress.branch else outer_state
    if isinstance(state, _KeepsCopies):
        for name, pause in progress.paused.items():
            progress.paused[name] = evolve(pause, value=state.pause_value(pause.value))
    for child in progress.children.values():
        _refresh_pauses(child, state)


def _state_owner(plan: Plan, progress: Progress, path: str) -> tuple[Plan, Progress]:
    """Find the graph whose state the subgraph at `path` works on."""
    owner = plan, progress
    for name in path.split("/"):
        under_way = [child for child in progress.children if child in plan.subgraphs]
        if name not in under_way:
            inside = ", ".join(map(repr, under_way)) or "none"
            raise ConfigError(
                f"The thread is not in a subgraph named {name!r}. It is in: {inside}."
            )
        plan, progress = plan.subgraphs[name].plan, progress.children[name]
        if progress.branch:
            owner = plan, progress
    return owner


def _pass_on(
    plan: Plan, progress: Progress, before: Any, after: Any, change: Change | None
) -> None:
    """Bring a change of the state to the views, subgraphs and maps inside `progress`."""

    def untouched(address: Address) -> bool:
        return equal(part_at(before, address), part_at(after, address))

    def updated(view: Any) -> Any:
        # The update may set what a sibling has set already, which only applying it can show.
        with suppress(Exception):  # It may also need something that only a sibling has added.
            view = applied(change, view, START) if change else view
        return carry_over(view, before, after, append=False)

    seen = dict.fromkeys(progress.children, (before, after))
    if step := progress.parallel:
        old_base, old_views = step.base, step.views
        step.base = updated(old_base)
        step.views = {name: updated(view) for name, view in old_views.items()}
        # Items that are appended to a part that the caller changed come after that change.
        step.later_items = {at: counts for at, counts in step.later_items.items() if untouched(at)}
        seen = {n: (old_views.get(n, old_base), step.views.get(n, step.base)) for n in seen}
    for name, child in progress.children.items():
        if child.is_map:
            assert child.parallel is not None
            items = plan.maps[name](child.parallel.base)
            _pass_on(plan, child, *seen[name], change)
            _follow_items(child, items, plan.maps[name](child.parallel.base))
            continue
        subgraph = plan.subgraphs[name]
        if subgraph.enter and child.branch:
            own = child.branch.state
            child.branch.state = carry_over(own, *map(subgraph.enter, seen[name]), append=True)
            _pass_on(subgraph.plan, child, own, child.branch.state, None)
        else:
            _pass_on(subgraph.plan, child, *seen[name], change)


def _follow_items(progress: Progress, old: Sequence[Any], new: Sequence[Any]) -> None:
    """Match a map's progress to its changed list, so that finished items stay finished."""
    step = progress.parallel
    if step is None or equal(old, new) or len(old) != len(progress.nodes):
        return
    unmatched, names = list(new), {}
    for position, item in enumerate(old):
        with suppress(ValueError):
            found = unmatched.index(item)
            unmatched[found], names[str(position)] = object(), str(found)

    def renamed(by_name: dict[str, Any]) -> dict[str, Any]:
        return {names[name]: value for name, value in by_name.items() if name in names}

    finished = {names[name] for name in names if name not in progress.unfinished}
    progress.nodes = item_names(len(new))
    progress.unfinished = {name: None for name in progress.nodes if name not in finished}
    progress.paused, step.views = renamed(progress.paused), renamed(step.views)
    step.later_items = {}
