"""What differs between databases: how to connect, and a few words of SQL."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol, TypeVar

T = TypeVar("T")


class Sql(Protocol):
    """Runs a statement with `:name` parameters and the driver's `{WORDS}`, and gives its rows."""

    def __call__(self, statement: str, values: Mapping[str, object] = ..., /) -> list[Any]: ...


class Driver(Protocol):
    """Every method blocks, and is called from worker threads."""

    name: str
    """The database, for messages. It holds no password."""

    lanes: int
    """How many transactions are worth running at once."""

    owns_database: ClassVar[bool]
    """Whether tables that are not Loom's make the database someone else's."""

    def open(self, set_up: Callable[[], None], create: bool) -> None:
        """Connect and call `set_up`. Nothing may be written before that has accepted the data."""

    def transact(self, work: Callable[[Sql], T], atomic: bool) -> T:
        """Run `work`, as one write transaction if `atomic`, and again if the connection drops."""

    def scrub(self) -> None:
        """Remove the copies of deleted data that the database's files still hold."""

    def close(self) -> None: ...
