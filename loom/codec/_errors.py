"""The codec's error."""

from collections.abc import Iterator
from contextlib import contextmanager

from loom.errors import LoomError


class CodecError(LoomError, ValueError):
    """A type cannot be stored, or a value or stored data does not match its declared type.

    `problem` says what is wrong, and `where` is the path to it, such as `Order.lines[1]`.
    """

    def __init__(self, problem: str, where: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.where = where

    def under(self, step: str) -> "CodecError":
        """Put `step` (a class's name, `.field` or `[index]`) before the path, and return self."""
        self.where = step + self.where
        return self

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}" if self.where else self.problem


@contextmanager
def within(step: str) -> Iterator[None]:
    """Put `step` before the path of an error in the block. Too slow for a loop over items."""
    try:
        yield
    except CodecError as error:
        error.under(step)
        raise
