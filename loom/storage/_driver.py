"""What differs between databases: how to connect, how to erase, and a few words of SQL."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

from loom.codec import dumps

T = TypeVar("T")


class Sql(Protocol):
    """Runs a statement and returns its rows.

    The statement has `:name` for a parameter, and `{WORD}` for SQL that the driver supplies.
    """

    def __call__(self, statement: str, values: Mapping[str, object] = ..., /) -> list[Any]: ...


def integer_rows(rows: Sequence[Sequence[int]]) -> dict[str, object]:
    """The parameters that `{INTEGER_ROWS}` reads as a table with the columns a, b and c."""
    return {"rows": dumps(rows).decode(), "row_count": len(rows)}


class Driver(Protocol):
    """One kind of database. Every method blocks, so it is called off the event loop."""

    name: str
    """The database, for messages. It holds no password."""

    concurrency: ClassVar[int]
    """How many transactions are worth running at once."""

    owns_database: ClassVar[bool]
    """Whether tables that are not Loom's make the database someone else's."""

    chains_writes: ClassVar[bool]
    """Whether one statement can write to two tables, and commit without another round trip."""

    search_schema: ClassVar[Sequence[str]]
    """The statements that add the store's search index to a database."""

    def open(self, set_up: Callable[[], None], create: bool) -> None:
        """Connect and call `set_up`. Nothing may be written before that has accepted the data."""

    def transact(self, work: Callable[[Sql], T], *, atomic: bool) -> T:
        """Run `work`, as one write transaction if `atomic`, and again if the connection drops."""

    def renew_leases(self, work: Callable[[Sql], object]) -> None:
        """Run `work` without waiting for the application's connections or its event loop."""

    def require_rewrite(self) -> None:
        """Make the next `scrub` rewrite the whole file. Call it in the transaction that erases."""

    def scrub(self) -> None:
        """Remove the copies of deleted data that the database's files still hold."""

    def close(self) -> None:
        """Disconnect. The driver may be opened again."""
