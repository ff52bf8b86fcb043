"""Merges the updates of parallel branches into one state.

Each branch has a view: the state that the step began with, plus its own updates. An update is
applied twice, to its branch's view and to the merged state, and `lost_changes` compares the two.
That needs only values from the siblings, so it works the same after a pause or a crash, when
their functions are gone.

Updates are merged as they arrive, so that each can be saved at once. When the branches have
ended, the updates that are still at hand are merged again in node order.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, TypeAlias

from attrs import Factory, define

from loom.errors import LoomError
from loom.graph._conflicts import lost_changes
from loom.graph._errors import NodeError, UpdateConflictError, blame
from loom.graph._parts import (
    SEQUENCES,
    Address,
    appended,
    changed_addresses,
    equal,
    part_at,
    with_part_at,
)

Change: TypeAlias = Callable[[Any], Any]
"""The function of an `Update`."""

LaterItems: TypeAlias = dict[Address, dict[str, int]]
"""For a sequence and an unfinished node, how many items at the end came from later nodes."""

MAX_RIVALS = 8
"""The most siblings that a conflict names."""


def applied(change: Change, state: Any, path: str) -> Any:
    """Return the changed state. A failure is blamed on the node at `path`."""
    try:
        changed = change(state)
    except Exception as error:
        blame(path, error)
    if type(changed) is not type(state):
        found, expected = type(changed).__name__, type(state).__name__
        raise NodeError(path, f"its Update gave a {found}, not a {expected}")
    return changed


@define(eq=False)
class ParallelStep:
    """What a checkpoint keeps of an unfinished parallel step, beside the merged state.

    Attributes:
        base: The state that the step began with.
        views: The views of the unfinished nodes that have changed something.
        later_items: Lets appended items end up in node order, whenever they arrive.
        authors: For a field, some of the nodes that changed it, to name in a conflict.
    """

    base: Any
    views: dict[str, Any] = Factory(dict)
    later_items: LaterItems = Factory(dict)
    authors: dict[str, list[str]] = Factory(dict)


class Branch:
    """A line of work and the state that it sees. Outside parallel steps, `merge` is None."""

    def __init__(self, state: Any, name: str = "", merge: "Merge | None" = None) -> None:
        self.state = self.start = state
        self.name, self.merge = name, merge
        self.changes: list[Change] = []
        self.has_branches = False

    def apply(self, change: Change, path: str) -> None:
        """Apply an update of the node at `path`. If that raises, nothing has changed."""
        state = applied(change, self.state, path)
        if self.merge is None:
            self.state = state
            return
        self.changes.append(change)
        try:
            self.move_to(state, change)
        except LoomError:
            self.changes.pop()
            raise

    def move_to(self, state: Any, change: Change | None) -> None:
        """Take on a state that `change` led to. None means that no single update did."""
        before, self.state = self.state, state
        if self.merge is not None:
            try:
                self.merge.add(self, change, before)
            except LoomError:
                self.state = before
                raise

    def replay(self, state: Any) -> Any:
        """Apply all of this branch's updates to another state."""
        for change in self.changes:
            state = change(state)
        return state


class Merge:
    """Keeps `parent.state` merged while the unfinished branches of a step run.

    Args:
        parent: The branch that the step runs on.
        step: What earlier runs left of this step. It is kept up to date.
        nodes: All of the step's nodes, in node order.
        unfinished: Those that have not finished, in node order. It shrinks as they do.
        prefix: The path of the subgraph or map that the nodes are in.
    """

    def __init__(
        self,
        parent: Branch,
        step: ParallelStep,
        nodes: Sequence[str],
        unfinished: Iterable[str],
        prefix: str,
    ) -> None:
        self._parent, self._step, self._unfinished, self._prefix = parent, step, unfinished, prefix
        self._rank = {name: rank for rank, name in enumerate(nodes)}
        self._start, self._later_items_at_start = parent.state, step.later_items
        self._branches: dict[str, Branch] = {}
        self._changed: set[tuple[str, Address]] = set()
        self._last_rank, self._arrived_in_order = 0, True
        if parent.merge is not None:
            parent.changes.append(self._replay)
            parent.has_branches = True

    def start_branch(self, name: str) -> Branch:
        """Make the branch of an unfinished node, with the view that it had."""
        self._branches[name] = Branch(self._step.views.get(name, self._step.base), name, self)
        return self._branches[name]

    def finish_branch(self, branch: Branch) -> None:
        """Drop a finished node's view. A map may have thousands, each as large as the state."""
        self._step.views.pop(branch.name, None)
        if not branch.has_branches:
            branch.state = None

    def add(self, branch: Branch, change: Change | None, before: Any) -> None:
        """Merge the update that took a branch's view from `before` to `branch.state`."""
        merged, later_items = None, _copied(self._step.later_items)
        if change is not None:
            # A failure may be due to the order of arrival, so node order has the last word.
            with suppress(LoomError):
                merged = self._merged(
                    self._parent.state, later_items, branch.name, change, before, branch.state
                )
        if merged is None:
            change, (merged, later_items) = None, self._merged_in_node_order()
        self._parent.move_to(merged, change)
        self._step.later_items, self._step.views[branch.name] = later_items, branch.state
        rank = self._rank[branch.name]
        self._arrived_in_order &= rank >= self._last_rank and not branch.has_branches
        self._last_rank = rank

    def close(self) -> None:
        """Put the updates in node order, now that no branch is running."""
        if not self._arrived_in_order:
            merged, later_items = self._merged_in_node_order()
            self._parent.move_to(merged, None)
            self._step.later_items = later_items

    def _in_node_order(self) -> list[Branch]:
        changed = [branch for branch in self._branches.values() if branch.changes]
        return sorted(changed, key=lambda branch: self._rank[branch.name])

    def _replay(self, state: Any) -> Any:
        for branch in self._in_node_order():
            state = applied(branch.replay, state, self._prefix + branch.name)
        return state

    def _merged_in_node_order(self) -> tuple[Any, LaterItems]:
        merged, later_items = self._start, _copied(self._later_items_at_start)
        for branch in self._in_node_order():
            name, view = branch.name, branch.state
            if view is None:
                view = applied(branch.replay, branch.start, self._prefix + name)
            merged = self._merged(merged, later_items, name, branch.replay, branch.start, view)
        return merged, later_items

    def _merged(
        self, theirs: Any, later_items: LaterItems, name: str, change: Change, base: Any, ours: Any
    ) -> Any:
        """Apply `change`, which took node `name` from `base` to `ours`, to the merged state."""
        both = applied(change, theirs, self._prefix + name)
        for address in lost_changes(base, theirs, ours, both):
            raise self._conflict(name, address)
        rank = self._rank[name]
        for address in list(changed_addresses(theirs, both)):
            self._record_author(name, address)
            old = part_at(theirs, address)
            if type(old) not in SEQUENCES:
                continue
            counts = later_items.pop(address, {})
            later = counts.get(name, 0)
            if added := appended(old, part_at(both, address)):
                views = part_at(base, address), part_at(ours, address)
                ordered = _inserted(both, address, change, added, later, *views)
                both, counts = (both, {}) if ordered is None else (ordered, counts)
                for earlier in takewhile(lambda n: self._rank[n] < rank, self._unfinished):
                    counts[earlier] = counts.get(earlier, 0) + len(added)
                later_items[address] = counts
            elif later and not all(item in part_at(both, address) for item in old[-later:]):
                # The update was aimed at the end of the sequence as this node sees it.
                try:
                    both = _sparing(theirs, both, address, change, later)
                except Exception as error:
                    raise self._conflict(name, address) from error
                later_items[address] = {n: count for n, count in counts.items() if count <= later}
        return both

    def _record_author(self, name: str, address: Address) -> None:
        self._changed.add((name, address))
        authors = self._step.authors.setdefault(str(address[0]) if address else "", [])
        if name not in authors and len(authors) < MAX_RIVALS:
            authors.append(name)

    def _conflict(self, name: str, address: Address) -> UpdateConflictError:
        rivals = [
            other
            for other, changed in self._changed
            if other != name and changed[: len(address)] == address[: len(changed)]
        ]
        rivals = rivals or self._step.authors.get(str(address[0]) if address else "", [])
        ordered = sorted(self._rank.keys() & rivals, key=self._rank.__getitem__)
        nodes = sorted({name, *ordered[:MAX_RIVALS]}, key=self._rank.__getitem__)
        return UpdateConflictError(address, [self._prefix + node for node in nodes])


def _copied(later_items: LaterItems) -> LaterItems:
    return {address: dict(counts) for address, counts in later_items.items()}


def _inserted(
    state: Any, address: Address, change: Change, added: Any, later: int, before: Any, after: Any
) -> Any:
    """Move the items that `change` has just `added` in front of `later` items of later nodes.

    `before` and `after` are the sequence in the node's own view. Returns None if the items must
    stay at the end, because they or their order depend on what the siblings added.
    """
    if not type(before) is type(after) is type(whole := part_at(state, address)):
        return None
    if (own := appended(before, after)) is not None:
        if not later:
            return state
        replaced, fits = 0, equal(own, added)
    else:
        # Branches inside this one have put the items before some that it already had.
        pairs = zip(before, after, strict=False)
        same = sum(1 for _ in takewhile(lambda pair: equal(*pair), pairs))
        own, replaced = after[same:], len(before) - same
        fits = len(own) == replaced + len(added) and all(item in own for item in added)
    stop = len(whole) - len(added) - later
    start = stop - replaced
    if not fits or start < 0 or not equal(whole[start:stop], before[len(before) - replaced :]):
        return None
    ordered = type(whole)(whole[:start] + own + whole[stop : stop + later])
    with suppress(Exception):  # The state's class, or the update, may refuse the new order.
        state = with_part_at(state, address, ordered)
        # An update that sorts would undo the move, and then its order is the one that counts.
        if appended(ordered, part_at(change(state), address)) is not None:
            return state
    return None


def _sparing(theirs: Any, both: Any, address: Address, change: Change, later: int) -> Any:
    """Apply `change` to a sequence without its last `later` items, and put those back."""
    whole = part_at(theirs, address)
    shorter = with_part_at(theirs, address, type(whole)(whole[:-later]))
    return with_part_at(both, address, part_at(change(shorter), address) + whole[-later:])
