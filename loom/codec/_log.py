"""An immutable sequence that grows at its end without copying what it holds."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from threading import Lock
from typing import TypeVar, overload

T = TypeVar("T")


class Lineage:
    """A token shared by the logs that grew from one another, to key a cache weakly.

    Of two logs with the same lineage, the shorter one is the start of the longer one.
    """

    __slots__ = ("__weakref__",)


class Log(Sequence[T]):
    """An immutable sequence that reads and compares like a tuple, and is cheap to add to.

    `extended` costs only the new items, and so does saving a state that holds the result. Logs
    that grew from one another share one list, and each sees its own length of it. A log can be
    shared between threads, and a pickle or a copy of it holds only its own items.
    """

    __slots__ = ("_items", "_length", "_lineage", "_lock")

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items = list(items)
        self._length = len(self._items)
        self._lineage = Lineage()
        self._lock = Lock()

    @property
    def lineage(self) -> Lineage:
        """The token that this log shares with those that it grew from, or that grew from it."""
        return self._lineage

    def extended(self, items: Iterable[T]) -> "Log[T]":
        """Return this log with `items` at its end. Extending one log a second time copies it."""
        added = tuple(items)
        with self._lock:
            newest = len(self._items) == self._length
            if newest:
                self._items.extend(added)
        if not newest:
            return Log(self[:] + added) if added else self
        grown: Log[T] = Log.__new__(Log)
        grown._items, grown._length = self._items, self._length + len(added)
        grown._lineage, grown._lock = self._lineage, self._lock
        return grown

    def grew_from(self, earlier: "Log[T]") -> bool:
        """Whether this log is known, without looking at any item, to begin with `earlier`."""
        return self._items is earlier._items and self._length >= earlier._length

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[T, ...]: ...
    def __getitem__(self, index: int | slice) -> T | tuple[T, ...]:
        if isinstance(index, slice):
            start, stop, step = index.indices(self._length)
            if step == 1:
                return tuple(self._items[start:stop])
            return tuple(self._items[i] for i in range(start, stop, step))
        if not -self._length <= index < self._length:
            raise IndexError("log index out of range")
        return self._items[index if index >= 0 else index + self._length]

    def __iter__(self) -> Iterator[T]:
        return islice(self._items, self._length)

    def __add__(self, items: Iterable[T]) -> "Log[T]":
        return self.extended(items)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Log | tuple | list):
            return NotImplemented
        if len(other) != self._length:
            return False
        return (isinstance(other, Log) and self.grew_from(other)) or list(self) == list(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __reduce__(self) -> tuple[type["Log[T]"], tuple[tuple[T, ...]]]:
        # The shared list may go on with the items of a longer log, which may be another user's.
        return Log, (self[:],)

    def __repr__(self) -> str:
        return f"Log({list(self)!r})"
