"""Lets two versions of a class share stored data. Everything here works on data, not on values.

A stored field that its class lacks is *unknown*. A patch leaves such a field alone while its record
stays under the same field or key. A record that is edited inside a list, or that moves, is written
anew, so its unknown fields must be copied over from the record that it succeeds. That is
the removed record with the same fields, or else with the same first field (usually an id), or else
the one item of a list that it replaces and resembles.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import repeat
from typing import Any

from loom.codec._json import dumps, same_data
from loom.codec._patch import APPEND, BORROW, REMOVE, SET, SPLICE, Patch
from loom.codec._records import Record
from loom.codec._shapes import JSON, Drift, Items, Row, Shape, Table, Union


def diff_data(old: Any, new: Any, shape: Shape) -> Patch | None:
    """Return a patch from the data that another version stored to `new`, or None if they match."""
    if old is new:
        return None
    shape = _without_none(shape)
    if type(old) is type(new) is dict and _can_patch_members(old, new, shape):
        patch: dict[str, Any] = {key: REMOVE for key in old if key not in new}
        for key, item in new.items():
            if key not in old:
                patch[key] = [SET, item]
            elif change := diff_data(old[key], item, _member_shape(shape, key)):
                patch[key] = change
        return patch or None
    if type(old) is type(new) is list and isinstance(shape, Items) and shape.ordered:
        pairs = enumerate(zip(old, new, strict=False))
        changed = (index for index, (a, b) in pairs if diff_data(a, b, shape.item))
        same = next(changed, min(len(old), len(new)))
        return None if len(old) == same == len(new) else [SPLICE, [0, same], {APPEND: new[same:]}]
    return None if same_data(old, new) else [SET, new]


def _can_patch_members(old: dict[str, Any], new: dict[str, Any], shape: Shape) -> bool:
    if isinstance(shape, Table):  # A patch cannot reorder keys.
        kept = [key for key in old if key in new]
        return kept == list(new)[: len(kept)]
    return isinstance(shape, Record) or (isinstance(shape, Union) and old.keys() == new.keys())


def restore_unknown(old: Any, new: Any, shape: Shape) -> None:
    """Copy the unknown fields of `old` into `new`, which is `old` decoded and encoded again."""
    succession = _Succession(lists_align=True)
    succession.replace(old, new, shape)
    succession.settle()


def carry_unknown(data: Any, patch: Patch, shape: Shape, outer: Any = None) -> None:
    """Add to the records that `patch` writes the unknown fields of those that it removes."""
    succession = _Succession(lists_align=False)
    succession.follow(data, patch, shape, outer)
    succession.settle()


class _Found:
    """A record that a change removes or adds, and whether it has been `paired` with another."""

    def __init__(self, data: dict[str, Any], shape: Record) -> None:
        self.data, self.shape, self.paired = data, shape, False

    @cached_property
    def known(self) -> Any:
        """The data without its unknown fields, at any depth."""
        return self.shape.encode(self.shape.decode(self.data, Drift()), 0)


class _Succession:
    """Works out which new record succeeds which old one, and hands on the unknown fields."""

    def __init__(self, *, lists_align: bool) -> None:
        self._lists_align = lists_align
        self._removed: list[_Found] = []
        self._added: list[_Found] = []
        self._swapped: list[tuple[_Found, _Found]] = []

    def follow(self, data: Any, patch: Patch, shape: Shape, outer: Any = None) -> None:
        """Note what a patch replaces, removes and adds."""
        shape = _without_none(shape)
        if isinstance(patch, dict):
            for key, change in patch.items():
                self.follow((data or {}).get(key), change, _member_shape(shape, key), outer)
        elif patch == REMOVE:
            self._removed += _records(data, shape)
        elif patch[0] == SET:
            self.replace(data, patch[1], shape)
        elif patch[0] == BORROW and patch[2]:
            self.follow(outer[patch[1]], patch[2], shape)
        elif patch[0] == APPEND:
            self._added += _records(patch[1], shape)
        elif patch[0] == SPLICE and isinstance(shape, Items):
            self._follow_splice(data, patch[1:], shape)

    def _follow_splice(self, data: list[Any], pieces: list[Any], shape: Items) -> None:
        removed = dict(enumerate(data))
        added: dict[int, Any] = {}
        length = 0
        for piece in pieces:
            if isinstance(piece, dict):
                added.update(enumerate(piece[APPEND], length))
                length += len(piece[APPEND])
            else:
                for index in range(*piece):
                    removed.pop(index, None)
                length += piece[1] - piece[0]
        old = list(_records(list(removed.values()), shape))
        new = list(_records(list(added.values()), shape))
        self._removed += old
        self._added += new
        if removed.keys() == added.keys() and len(old) == len(new) == 1:
            self._swapped.append((old[0], new[0]))

    def replace(self, old: Any, new: Any, shape: Shape) -> None:
        """Note that the data `new` takes the place of `old`."""
        shape = _without_none(shape)
        if type(old) is type(new) is dict and shape is not JSON:
            for key in dict.fromkeys([*old, *new]):
                if isinstance(shape, Record) and key not in shape.fields:
                    new[key] = old[key]
                else:
                    self.replace(old.get(key), new.get(key), _member_shape(shape, key))
        elif type(old) is type(new) is list and len(old) == len(new) and self._aligns(shape):
            for before, after, item in zip(old, new, _item_shapes(shape), strict=False):
                self.replace(before, after, item)
        else:
            self._removed += _records(old, shape)
            self._added += _records(new, shape)

    def _aligns(self, shape: Shape) -> bool:
        """Whether the items at one index of an old and a new array are the same item."""
        ordered = isinstance(shape, Items) and shape.ordered
        return isinstance(shape, Row) or (ordered and self._lists_align)

    def settle(self) -> None:
        """Pair the added records with removed ones, the outermost first."""
        while self._removed and self._added:
            removed, added, swapped = self._removed, self._added, self._swapped
            self._removed, self._added, self._swapped = [], [], []
            self._hand_on(_pairs(removed, added, _all_fields))
            self._hand_on(_pairs(removed, added, _first_field))
            self._hand_on(pair for pair in swapped if _are_alike(*pair))
            # A record that found no partner may still hold records that do.
            for level, inner in ((removed, self._removed), (added, self._added)):
                for found in level:
                    if not found.paired:
                        inner += _inner_records(found.data, found.shape)

    def _hand_on(self, pairs: Iterable[tuple[_Found, _Found]]) -> None:
        for old, new in pairs:
            if not old.paired and not new.paired:
                old.paired = new.paired = True
                self.replace(old.data, new.data, new.shape)


def _pairs(
    removed: list[_Found], added: list[_Found], identify: Callable[[_Found], bytes]
) -> Iterator[tuple[_Found, _Found]]:
    """Pair, in order, the records of one class that `identify` takes for the same."""
    groups: dict[object, tuple[list[_Found], list[_Found]]] = defaultdict(lambda: ([], []))
    shared = {found.shape for found in removed} & {found.shape for found in added}
    for side, records in enumerate((removed, added)):
        for found in records:
            if found.shape in shared and not found.paired:
                groups[found.shape, identify(found)][side].append(found)
    for old, new in groups.values():
        if len(old) == len(new):  # Otherwise there is no telling which one is which.
            yield from zip(old, new, strict=True)


def _all_fields(found: _Found) -> bytes:
    return dumps(found.known)


def _first_field(found: _Found) -> bytes:
    return dumps(found.known.get(next(iter(found.shape.fields), "")))


def _are_alike(old: _Found, new: _Found) -> bool:
    """Whether two records are of one class, and agree in at least half of their fields."""
    agreeing = [name for name, item in new.known.items() if old.known.get(name) == item]
    return old.shape is new.shape and 2 * len(agreeing) >= len(new.known)


def _records(data: Any, shape: Shape) -> Iterator[_Found]:
    """Yield the outermost records in `data`."""
    shape = _without_none(shape)
    if isinstance(shape, Record) and type(data) is dict:
        yield _Found(data, shape)
    elif shape is not JSON:
        yield from _inner_records(data, shape)


def _inner_records(data: Any, shape: Shape) -> Iterator[_Found]:
    if type(data) is dict:
        for key, item in data.items():
            yield from _records(item, _member_shape(shape, key))
    elif type(data) is list:
        for item, inner in zip(data, _item_shapes(shape), strict=False):
            yield from _records(item, inner)


def _without_none(shape: Shape) -> Shape:
    return shape.sole if isinstance(shape, Union) and shape.sole else shape


def _member_shape(shape: Shape, key: str) -> Shape:
    """Return the shape of one member of a JSON object. An unknown field is untyped."""
    if isinstance(shape, Record) and key in shape.fields:
        return shape.fields[key].shape
    if isinstance(shape, Union):
        return shape.tagged.get(key, JSON)
    return shape.item if isinstance(shape, Table) else JSON


def _item_shapes(shape: Shape) -> Iterable[Shape]:
    """Return the shapes of the items of a JSON array."""
    if isinstance(shape, Row):
        return shape.items
    return repeat(shape.item if isinstance(shape, Items) else JSON)
