"""One line of work's view of the state, and how parallel branches' updates are merged."""

from collections.abc import Iterable, Sequence
from typing import Any

from loom.graph.errors import NodeError, UpdateConflictError, blame
from loom.graph.marks import Change, Mark, lift, marks_of, sets_outright
from loom.graph.parts import Path, at, discarded, equal

MAX_REPLAYS = 32
"""Past this many updates in one branch, its saves no longer merge the whole step anew."""


def applied(change: Change, state: Any, node: str) -> Any:
    try:
        changed = change(state)
    except Exception as error:
        blame(node, error)
    if type(changed) is not type(state):
        found, expected = type(changed).__name__, type(state).__name__
        raise NodeError(node, f"its Update gave a {found}, not a {expected}")
    return changed


class Branch:
    """Inside the fans `around` it, a branch keeps its `changes` to apply them after others."""

    __slots__ = ("_memo", "around", "changes", "fan", "node", "state")

    def __init__(self, state: Any, node: str = "", around: "tuple[Fan, ...]" = ()) -> None:
        self.state, self.node, self.around = state, node, around
        self.changes: list[Change] = []
        self.fan: Fan | None = None
        self._memo = (state, 0, state)

    def apply(self, change: Change, node: str) -> None:
        self.state = applied(change, self.state, node)
        if self.around:
            self.changes.append(change)
            for fan in self.around:
                if len(self.changes) > MAX_REPLAYS and fan.unmerged is not None:
                    fan.unmerged.append((change, node))
                else:
                    fan.unmerged = None

    def merge_anew(self) -> None:
        for fan in self.around:
            fan.unmerged = None

    def current(self) -> Any:
        """The state, with what the branches under way have done so far."""
        return self.state if self.fan is None else self.fan.merged()

    def join(self) -> None:
        """Take on what the fan's branches did, or nothing if they conflict."""
        fan, self.fan = self.fan, None
        assert fan is not None
        self.merge_anew()
        fan.unmerged = None
        self.state = fan.merged()
        if self.around:
            self.changes.append(fan.replayed)

    def replayed(self, state: Any) -> Any:
        start, count, result = self._memo
        if start is not state:
            count, result = 0, state
        for change in self.changes[count:]:
            result = applied(change, result, self.node)
        self._memo = (state, len(self.changes), result)
        return result if self.fan is None else self.fan.replayed(result)


class Fan:
    """The branches of one step, in the order in which their nodes were added.

    A step that was cut short goes on from its `marks`: appends go back to the branches that made
    them. Other changes stay in the state, and their marks serve to find conflicts.
    """

    def __init__(self, parent: Branch, nodes: Iterable[str], marks: Iterable[Mark]) -> None:
        self._undo, redo, self._earlier = lift(parent.state, marks)
        self._base = self._state = self._lifted(parent.state)
        self.branches = {node: Branch(self._base, node, (self, *parent.around)) for node in nodes}
        self.unmerged: list[tuple[Change, str]] | None = None
        self._marks: list[Mark] | None = None
        self._marks_alone: dict[str, tuple[object, list[Mark]]] = {}
        for node, change in redo:
            self.branches[node].apply(change, node)

    def _lifted(self, state: Any) -> Any:
        for cut in self._undo:
            state = cut(state)
        return state

    def replayed(self, state: Any) -> Any:
        return _replayed(self.branches.values(), self._lifted(state))

    def merged(self) -> Any:
        unmerged, self.unmerged = self.unmerged, None
        if unmerged is None:
            self._state, self._marks = self._merged_in_order(), None
        for change, node in unmerged or ():
            self._state = applied(change, self._state, node)
        self.unmerged = []
        return self._state

    def _merged_in_order(self) -> Any:
        state = base = self._base
        earlier: list[Branch] = []
        for branch in self.branches.values():
            alone = branch.current()
            if alone is base and not branch.changes:
                continue
            self._check_marks(branch, alone)
            both = alone if state is base else branch.replayed(state)
            for path in discarded(base, state, alone, both):
                _check_other_order(path, base, earlier, branch, both)
            state = both
            earlier.append(branch)
        return state

    def _check_marks(self, branch: Branch, alone: Any) -> None:
        for mark in self._earlier:
            value = at(alone, mark.path)
            if mark.node != branch.node and not equal(value, at(self._base, mark.path)):
                nodes = [node for node in self.branches if node in (mark.node, branch.node)]
                comes_last = mark.outright and nodes[-1] == mark.node
                if comes_last or sets_outright(branch.replayed, self._base, mark.path, value):
                    raise UpdateConflictError(mark.path, nodes)

    def marks(self) -> list[Mark]:
        """The marks of the state that `merged` last gave."""
        if self._marks is None:
            marks, ends = list(self._earlier), dict[Path, int]()
            for branch in self.branches.values():
                for mark in self._marks_of(branch):
                    if mark.stop:
                        start = ends.get(mark.path, mark.start)
                        stop = ends[mark.path] = start + mark.stop - mark.start
                        mark = mark._replace(start=start, stop=stop)
                    marks.append(mark)
            self._marks = list(dict.fromkeys(marks))
        return self._marks

    def _marks_of(self, branch: Branch) -> list[Mark]:
        alone, node = branch.current(), branch.node
        state, marks = self._marks_alone.get(node, (self._base, []))
        if state is not alone:
            marks = list(marks_of(node, branch.replayed, self._base, alone))
            self._marks_alone[node] = (alone, marks)
        return marks


def _replayed(branches: Iterable[Branch], state: Any) -> Any:
    for branch in branches:
        state = branch.replayed(state)
    return state


def _check_other_order(
    path: Path, base: Any, earlier: Sequence[Branch], last: Branch, both: Any
) -> None:
    if not equal(at(_replayed(earlier, last.current()), path), at(both, path)):
        rivals = [b for b in earlier if not equal(at(b.current(), path), at(base, path))]
        raise UpdateConflictError(path, [b.node for b in (*(rivals or earlier), last)])
