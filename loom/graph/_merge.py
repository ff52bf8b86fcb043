"""Merges the updates of parallel branches into one state.

Each branch has a view: the state that the step began with, plus its own updates. An update is
applied to its branch's view and to the merged state, and comparing the two shows whether a change
was lost. That needs only values from the siblings, so it works the same after a pause or a crash,
when their functions are gone.

An update is merged when it arrives, so that it can be saved at once. If updates arrived out of
node order, they are merged again in node order when the branches have ended. Updates from before a
pause cannot be merged again, so `LaterItems` remembers where each unfinished node's items belong.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

from attrs import Factory, define

from loom.codec import Log
from loom.errors import LoomError
from loom.graph._errors import NodeError, UpdateConflictError, blame
from loom.graph._parts import (
    ABSENT,
    Address,
    appended,
    changed_addresses,
    differing_keys,
    equal,
    may_conflict,
    part_at,
    parts,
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
    """

    base: Any
    views: dict[str, Any] = Factory(dict)
    later_items: LaterItems = Factory(dict)


class Branch:
    """A line of work and the state that it sees. Outside parallel steps, `merge` is None."""

    def __init__(self, state: Any, name: str = "", merge: "Merge | None" = None) -> None:
        self.state = self.start = state
        self.name, self.merge = name, merge
        self.changes: list[Change] = []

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

    def view(self) -> Any:
        """Return the state, making it again if it was dropped to save memory."""
        return self.replay(self.start) if self.state is None else self.state


class _Sides(NamedTuple):
    """One update seen from four sides: whole states, or the same part of each.

    Attributes:
        before: The branch's view without the update.
        after: The branch's view with it.
        theirs: The merged state without the update.
        both: The merged state with it.
    """

    before: Any
    after: Any
    theirs: Any
    both: Any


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
        unfinished: Collection[str],
        prefix: str,
    ) -> None:
        self._parent, self._step, self._unfinished, self._prefix = parent, step, unfinished, prefix
        self._rank = {name: rank for rank, name in enumerate(nodes)}
        self._state_at_start, self._later_items_at_start = parent.state, step.later_items
        self._saved_earlier = [n for n in nodes if n in step.views or n not in unfinished]
        self._branches: dict[str, Branch] = {}
        self._last_rank, self._arrived_in_order = 0, True
        if parent.merge is not None:
            # To the step around this one, all of these branches are one update of `parent`.
            parent.changes.append(self._replay)

    def start_branch(self, name: str) -> Branch:
        """Make the branch of an unfinished node, with the view that it had."""
        self._branches[name] = Branch(self._step.views.get(name, self._step.base), name, self)
        return self._branches[name]

    def add(self, branch: Branch, change: Change | None, before: Any) -> None:
        """Merge the update that took a branch's view from `before` to `branch.state`."""
        merged, later_items = None, dict(self._step.later_items)
        if change is not None:
            # A failure may be due to the order of arrival, so node order has the last word.
            with suppress(LoomError):
                merged = self._merged(self._parent.state, later_items, branch, change, before)
        if merged is None:
            self._merge_in_node_order()
        else:
            self._publish(merged, later_items, change)
        self._step.views[branch.name] = branch.state
        self._arrived_in_order &= self._rank[branch.name] >= self._last_rank
        self._last_rank = self._rank[branch.name]

    def close(self) -> None:
        """Put the updates in node order, now that no branch is running."""
        if not self._arrived_in_order:
            self._merge_in_node_order()

    def _merge_in_node_order(self) -> None:
        merged, later_items = self._state_at_start, dict(self._later_items_at_start)
        for branch in self._in_node_order():
            merged = self._merged(merged, later_items, branch, branch.replay, branch.start)
        self._publish(merged, later_items, None)

    def _publish(self, merged: Any, later_items: LaterItems, change: Change | None) -> None:
        """Make `merged` the parent's state. If a step around this one refuses, nothing changes."""
        self._parent.move_to(merged, change)
        self._step.later_items = {
            address: {name: count for name, count in counts.items() if name in self._unfinished}
            for address, counts in later_items.items()
        }

    def _in_node_order(self) -> list[Branch]:
        changed = [branch for branch in self._branches.values() if branch.changes]
        return sorted(changed, key=lambda branch: self._rank[branch.name])

    def _replay(self, state: Any) -> Any:
        for branch in self._in_node_order():
            state = applied(branch.replay, state, self._prefix + branch.name)
        return state

    def _merged(
        self, theirs: Any, later_items: LaterItems, branch: Branch, change: Change, before: Any
    ) -> Any:
        """Apply a branch's `change` to the merged state `theirs`, and update `later_items`."""
        name, rank = branch.name, self._rank[branch.name]
        merged = applied(change, theirs, self._prefix + name)
        states = _Sides(before, branch.view(), theirs, merged)
        for address in _lost_changes(states):
            raise self._conflict(name, address)
        for address in changed_addresses(theirs, states.both):
            sides = _Sides(*(part_at(state, address) for state in states))
            counts = later_items.pop(address, {})
            if type(sides.theirs) is not type(sides.both):
                continue
            later = counts.get(name, 0)
            if added := appended(sides.theirs, sides.both):
                ordered = _with_items_in_order(merged, address, change, sides, later)
                merged, counts = (merged, {}) if ordered is None else (ordered, counts)
                earlier = takewhile(lambda other: self._rank[other] < rank, self._unfinished)
                later_items[address] = counts | {n: counts.get(n, 0) + len(added) for n in earlier}
            elif _loses_later_items(sides, later) and may_conflict(theirs, address):
                # The update was aimed at the end of the sequence as its own branch sees it.
                try:
                    merged = with_part_at(merged, address, _edited_in_place(sides, later))
                except Exception:
                    raise self._conflict(name, address) from None
                later_items[address] = {n: count for n, count in counts.items() if count <= later}
        return merged

    def _conflict(self, name: str, address: Address) -> UpdateConflictError:
        """Name the siblings that changed the part, or else those that an earlier run saved."""
        rivals = [
            branch.name
            for branch in self._in_node_order()
            if branch.name != name
            and not equal(part_at(branch.start, address), part_at(branch.view(), address))
        ]
        nodes = {name, *(rivals or self._saved_earlier)[:MAX_RIVALS]}
        paths = [self._prefix + node for node in sorted(nodes, key=self._rank.__getitem__)]
        return UpdateConflictError(address, paths)


def _with_items_in_order(
    state: Any, address: Address, change: Change, sides: _Sides, later: int
) -> Any:
    """Move the items that `change` has appended in front of the `later` items of later nodes.

    Returns None if they must stay at the end, because they or their order depend on the siblings.
    """
    added = sides.both[len(sides.theirs) :]
    own = appended(sides.before, sides.after)
    if own is not None and not later:
        return state
    with suppress(Exception):  # The state's class, or the update, may refuse the new order.
        ordered = _edited_in_place(sides, later)
        # Branches inside this one may have put the items in the middle of its view.
        in_view = equal(own, added) or (own is None and all(item in ordered for item in added))
        state = with_part_at(state, address, ordered)
        # An update that sorts would undo the move, and then its order is the one that counts.
        stays = appended(ordered, part_at(change(state), address)) is not None
        if in_view and stays and len(ordered) == len(sides.both):
            return state
    return None


def _edited_in_place(sides: _Sides, later: int) -> Any:
    """Repeat the edit at the end of a branch's sequence in the merged one, before `later` items.

    Raises ValueError if the merged sequence does not have the edited items there.
    """
    before, after, theirs, _ = sides
    same = len(before)
    if appended(before, after) is None:
        same = len(list(takewhile(bool, map(equal, before, after))))
    stop = len(theirs) - later
    start = stop - (len(before) - same)
    if start < 0 or not equal(theirs[start:stop], before[same:]):
        raise ValueError("a sibling has changed the same items")
    return type(theirs)(theirs[:start] + after[same:] + theirs[stop:])


def _loses_later_items(sides: _Sides, later: int) -> bool:
    return later > 0 and not all(item in sides.both for item in sides.theirs[-later:])


def _lost_changes(sides: _Sides) -> Iterator[Address]:
    """Yield the parts where `both` is just one side's value, though the other side changed it."""
    before, after, theirs, both = sides
    if theirs is after or theirs is before or (after is before and both is theirs):
        return
    inner = [side for side in map(parts, sides) if side is not None]
    if len(inner) == len(sides) and len(set(map(type, sides))) == 1:
        for key in dict.fromkeys(differing_keys(*inner[:2]) + differing_keys(*inner[2:])):
            if may_conflict(both, (key,)):
                for address in _lost_changes(_Sides(*(side.get(key, ABSENT) for side in inner))):
                    yield (key, *address)
    elif not equal(theirs, after) and (
        (equal(both, after) and not _includes(both, before, theirs))
        or (equal(both, theirs) and not _includes(both, before, after))
    ):
        yield ()


def _includes(value: Any, before: Any, after: Any) -> bool:
    """Say whether `value` shows the change from `before` to `after`, perhaps among others."""
    if equal(before, after):
        return True
    if not type(value) is type(before) is type(after):
        return False
    if isinstance(value, set | frozenset):
        return bool(after - before <= value and value.isdisjoint(before - after))
    if not isinstance(value, tuple | list | Log):
        return False
    if added := appended(before, after):
        gained = appended(before, value) or ()
        return all(item in gained for item in added)
    only_removed = len(after) < len(before) and _is_subsequence(after, before)
    return only_removed and _is_subsequence(value, after)


def _is_subsequence(items: Any, whole: Any) -> bool:
    rest = iter(whole)
    return all(item in rest for item in items)
