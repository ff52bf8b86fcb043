"""The rule for conflicts: an update may not lose a sibling's change, nor its own."""

from collections.abc import Iterator
from typing import Any

from loom.codec import Log
from loom.graph._parts import ABSENT, Address, appended, differing_keys, equal, may_conflict, parts


def lost_changes(base: Any, theirs: Any, ours: Any, both: Any) -> Iterator[Address]:
    """Yield the parts where `both` is just one side's value, though the other side changed it.

    Args:
        base: The state without either change.
        theirs: `base` with the siblings' changes.
        ours: The update applied to `base`.
        both: The update applied to `theirs`.
    """
    if theirs is ours or theirs is base or (ours is base and both is theirs):
        return
    sides = [side for side in map(parts, (base, theirs, ours, both)) if side is not None]
    if len(sides) == 4 and type(base) is type(theirs) is type(ours) is type(both):
        own_keys, merged_keys = differing_keys(sides[0], sides[2]), differing_keys(*sides[1::2])
        for key in dict.fromkeys(own_keys + merged_keys):
            if may_conflict(both, key):
                for address in lost_changes(*(side.get(key, ABSENT) for side in sides)):
                    yield (key, *address)
    elif not equal(theirs, ours) and (
        (equal(both, ours) and not _includes(both, base, theirs))
        or (equal(both, theirs) and not _includes(both, base, ours))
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
