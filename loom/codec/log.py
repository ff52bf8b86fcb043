"""An immutable sequence that grows at its end without copying what it holds."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from threading import Lock
from typing import TypeVar, overload

T = TypeVar("T")

_growing = Lock()


class Log(Sequence[T]):
    """Reads and compares like a tuple, but `extended` costs only the new items.

    Logs that grew from one another share one list, and each sees its own length of it.
    """

    __slots__ = ("_items", "_length")

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items = list(items)
        self._length = len(self._items)

    def extended(self, items: Iterable[T]) -> "Log[T]":
        """This log with `items` at its end. Extending one log a second time copies it."""
        added = tuple(items)
        grown: Log[T] = Log.__new__(Log)
        with _growing:
            newest = len(self._items) == self._length
            grown._items = self._items if newest else self._items[: self._length]
            grown._items += added
        grown._length = self._length + len(added)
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

    def __repr__(self) -> str:
        return f"Log({list(self)!r})"
