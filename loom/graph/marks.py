"""What is kept of a branch's updates when its step is cut short, since functions cannot be.

Updates are pure, so a trial on a stand-in shows whether one only appends, or sets without reading.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from loom.graph.parts import Path, appended, at, changed, equal, forced, put

Change = Callable[[Any], Any]


class Mark(NamedTuple):
    """`node` changed the part at `path`, `outright` if without reading it.

    If it only appended, its items are `[start:stop]`.
    """

    node: str
    path: Path
    outright: bool = False
    start: int = 0
    stop: int = 0


class _Unreadable:
    def __repr__(self, *_: object) -> NoReturn:
        raise TypeError("the update reads this value")

    __bool__ = __eq__ = __hash__ = __repr__


def marks_of(node: str, change: Change, before: Any, after: Any) -> Iterator[Mark]:
    """The marks of one branch alone, whose `change` turns `before` into `after`."""
    paths = [p for p in changed(before, after) if p and all(type(key) in (str, int) for key in p)]
    for path in paths:
        old, new = at(before, path), at(after, path)
        if _only_appends(change, before, path, appended(old, new)):
            yield Mark(node, path, False, len(old), len(new))
        else:
            yield Mark(node, path)
    # Fields only: each trial costs the whole update, and a dict may have thousands of new keys.
    for field in dict.fromkeys(path[:1] for path in paths):
        if sets_outright(change, before, field, at(after, field)):
            yield Mark(node, field, True)


def sets_outright(change: Change, state: Any, path: Path, value: Any) -> bool:
    with suppress(Exception):
        return equal(at(change(put(state, path, _Unreadable(), forced)), path), value)
    return False


def _only_appends(change: Change, state: Any, path: Path, items: Any) -> bool:
    """An update that sorts, bounds, counts or skips duplicates depends on what came before it."""
    if items:
        with suppress(Exception):
            filler = "\0" if type(items) is str else type(items)([_Unreadable()])
            longer = at(state, path) + filler * 1000
            after = at(change(put(state, path, longer, forced)), path)
            return equal(appended(longer, after), items)
    return False


def lift(
    state: Any, marks: Iterable[Mark]
) -> tuple[list[Change], list[tuple[str, Change]], list[Mark]]:
    """How to take the branches' appends off `state` and make them again, and the other marks."""
    groups: dict[Path, list[Mark]] = {}
    for mark in marks:
        groups.setdefault(mark.path, []).append(mark)
    undo, redo, others = [], [], []
    for path, group in groups.items():
        with suppress(Exception):  # The class may refuse the shorter value.
            whole, cut = at(state, path), _cutting(path, group[-1].stop - group[0].start)
            if all(mark.stop for mark in group) and len(whole) == group[-1].stop:
                cut(state)
                undo.append(cut)
                redo += [(m.node, _appending(path, whole[m.start : m.stop])) for m in group]
                continue
        others += [mark._replace(start=0, stop=0) for mark in group]
    return undo, redo, others


def _cutting(path: Path, count: int) -> Change:
    return lambda state: put(state, path, type(whole := at(state, path))(whole[:-count]))


def _appending(path: Path, items: Any) -> Change:
    return lambda state: put(state, path, at(state, path) + items)
