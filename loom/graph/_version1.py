"""Resumes a parallel step that version 1 of the format saved.

Version 1 kept no views. It kept marks, `[node's path, address, outright, start, stop]`, which say
that a node changed a part of the merged state. If the node only appended, its items are
`[start:stop]`, and the views can be worked out. For any other change the old value is gone.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from loom.graph._commands import Update
from loom.graph._errors import UpdateConflictError
from loom.graph._merge import ParallelStep, applied
from loom.graph._parts import Address, equal, part_at, with_part_at
from loom.graph._progress import Progress


def step_from_marks(progress: Progress, merged: Any, prefix: str) -> ParallelStep:
    """Take the marked appends off `merged`, and give each unfinished node its own back."""
    step = ParallelStep(merged, dict.fromkeys(progress.unfinished, merged))
    for address, marks in _by_address(progress.old_marks):
        whole = part_at(merged, address)
        spans = {path.removeprefix(prefix): span for path, _, _, *span in marks}
        with suppress(Exception):  # The state's class may refuse the shorter sequence.
            if not all(stop for _, stop in spans.values()) or len(whole) != marks[-1][4]:
                continue
            kept = whole[: marks[0][3]]
            step.base = with_part_at(step.base, address, type(whole)(kept))
            for name, view in step.views.items():
                own = whole[slice(*spans.get(name, (0, 0)))]
                step.views[name] = with_part_at(view, address, type(whole)(kept + own))
                later = progress.nodes[progress.nodes.index(name) + 1 :]
                count = sum(stop - start for n, (start, stop) in spans.items() if n in later)
                step.later_items.setdefault(address, {})[name] = count
            for name in spans:
                step.authors.setdefault(address[0], []).append(name)
            progress.old_marks = [mark for mark in progress.old_marks if mark not in marks]
    return step


def check_marks(progress: Progress, update: Update[Any], view: Any, path: str) -> None:
    """Refuse an update that overwrites a sibling's marked change.

    Without the old value, an overwrite shows in that applying it again changes nothing more.
    """
    once = applied(update.apply, view, path)
    for author, address, *_ in progress.old_marks:
        value = part_at(once, address)
        changed = author != path and not equal(value, part_at(view, address))
        if changed and equal(value, part_at(applied(update.apply, once, path), address)):
            raise UpdateConflictError(address, sorted([author, path]))


def _by_address(marks: list[Any]) -> Iterator[tuple[Address, list[Any]]]:
    ordered = sorted(marks, key=lambda mark: repr(mark[1]))
    return ((tuple(key), list(group)) for key, group in groupby(ordered, lambda mark: mark[1]))
