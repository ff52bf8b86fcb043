"""Applies a caller's update to an unfinished thread, so that every node under way sees it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from loom.errors import ConfigError
from loom.graph._commands import START, SubgraphUpdate, Update
from loom.graph._errors import blame
from loom.graph._merge import Change, applied
from loom.graph._parts import carry_over, equal, part_at
from loom.graph._progress import Plan, Progress, item_names


def answer(plan: Plan, progress: Progress, update: Update[Any]) -> None:
    """Apply the update given to `resume` or `update`, and pass on what it changed."""
    if isinstance(update, SubgraphUpdate):
        plan, progress = _state_owner(plan, progress, update.subgraph)
    branch = progress.branch
    assert branch is not None
    before = branch.state
    branch.state = applied(update.apply, before, START)
    try:
        _pass_on(plan, progress, before, branch.state, update.apply)
    except Exception as error:
        blame(START, error)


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

    def untouched(address: Any) -> bool:
        return equal(part_at(before, address), part_at(after, address))

    def updated(view: Any) -> Any:
        # The update may set what a sibling has set already, which only applying it can show.
        with suppress(Exception):  # It may also need something that only a sibling has added.
            view = applied(change, view, START) if change else view
        return carry_over(view, before, after, append=False)

    # A part that the caller changed is no longer any branch's, and their updates come after it.
    progress.old_marks = [mark for mark in progress.old_marks if untouched(mark[1])]
    seen = dict.fromkeys(progress.children, (before, after))
    if step := progress.parallel:
        old_base, old_views = step.base, step.views
        step.base = updated(old_base)
        step.views = {name: updated(view) for name, view in old_views.items()}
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
    step.later_items, step.authors = {}, {}
