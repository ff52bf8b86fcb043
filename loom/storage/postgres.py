"""The backend for many workers. It keeps no state in a connection, so it suits any pooler."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from anyio import from_thread
from anyio.lowlevel import EventLoopToken, current_token

from loom.errors import ConfigError, MissingExtraError
from loom.storage.database import Database
from loom.storage.driver import Sql, T
from loom.storage.errors import StorageError, UnavailableError

if TYPE_CHECKING:
    from psycopg_pool import AsyncConnectionPool, ConnectionPool

Source: TypeAlias = "str | ConnectionPool[Any] | AsyncConnectionPool[Any]"

RECONNECT_FOR = 4.0

_WORDS = {
    "NOW": "date_part('epoch', clock_timestamp())",
    "SERIAL": "BIGINT GENERATED ALWAYS AS IDENTITY",
    "TEXT": 'TEXT COLLATE "C"',
    "BYTES": "BYTEA",
    "ITEMS_OF": "SELECT json_array_elements_text",
    "JSON": "JSON",
    "LOCK_ROWS": "FOR UPDATE SKIP LOCKED",
    "LOCK_SCHEMA": "SELECT pg_advisory_xact_lock(1819242349)",
    "LIST_TABLES": "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()",
}
# A process that freezes inside a transaction must not keep its rows locked.
_START_WRITE = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
    "SET LOCAL idle_in_transaction_session_timeout = 5000"
)
# Without these, a server that vanishes is noticed only after many minutes.
_TIMEOUTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "tcp_user_timeout": 20_000,
}


class Postgres(Database):
    """Takes a URL, or an open psycopg pool, which it borrows from and leaves open."""

    def __init__(self, source: Source, *, create: bool = True) -> None:
        try:
            import psycopg  # noqa: F401
        except ImportError as error:
            raise MissingExtraError("Postgres", "postgres") from error
        self._connections = _Connections(source) if isinstance(source, str) else _Borrowed(source)
        super().__init__(_Driver(self._connections), create)

    async def __aenter__(self) -> Self:
        self._connections.token = current_token()
        return await super().__aenter__()


class _Connections:
    """Connections made from a URL. No more are in use at once than there are worker threads."""

    token: EventLoopToken

    def __init__(self, url: str) -> None:
        from psycopg import Error, conninfo

        try:
            given = conninfo.conninfo_to_dict(url)
        except Error:
            # The parser's message quotes the text, and so may quote a password.
            raise ConfigError("That is not a PostgreSQL URL: postgresql://user@host/db") from None
        if "@" in str(given.get("host")) or not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
            raise ConfigError("The URL's host or port is malformed. Percent-encode its password.")
        self.name = f"PostgreSQL at {given.get('host', 'its default host')}"
        self._options: dict[str, Any] = {**_TIMEOUTS, **given, "client_encoding": "UTF8"}
        self._idle: list[Any] = []

    def get(self) -> Any:
        import psycopg

        with suppress(IndexError):
            return self._idle.pop()
        return psycopg.connect(autocommit=True, **self._options)

    def put(self, connection: Any) -> None:
        if connection.closed:
            self.close()  # The others have most likely been dropped too.
        else:
            self._idle.append(connection)

    def finish(self, result: Any) -> Any:
        return result

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


class _Borrowed:
    """Connections from the caller's pool. An async pool's calls are run on its event loop."""

    name = "PostgreSQL"
    token: EventLoopToken

    def __init__(self, pool: Any) -> None:
        if not hasattr(pool, "getconn"):
            raise ConfigError(f"Postgres takes a URL or a psycopg pool, not {type(pool).__name__}.")
        self._pool = pool

    def get(self) -> Any:
        return self.finish(self._pool.getconn())

    def put(self, connection: Any) -> None:
        self.finish(self._pool.putconn(connection))

    def finish(self, result: Any) -> Any:
        if hasattr(result, "__await__"):
            return from_thread.run(lambda: result, token=self.token)
        return result

    def close(self) -> None:
        pass


class _Driver:
    lanes = 4
    owns_database: ClassVar[bool] = False

    def __init__(self, connections: _Connections | _Borrowed) -> None:
        self.name, self._connections = connections.name, connections
        self._patience = 0.0

    def open(self, set_up: Callable[[], None], create: bool) -> None:
        self._patience = 0.0  # A wrong address or password should fail at once.
        set_up()
        self._patience = RECONNECT_FOR

    def transact(self, work: Callable[[Sql], T], atomic: bool) -> T:
        import psycopg

        deadline, delay = None, 0.005
        while True:
            try:
                with self._transaction(atomic) as sql:
                    return work(sql)
            except psycopg.Error as error:
                reason = str(error).partition("\n")[0]
                if not _may_pass(error):
                    raise StorageError(f"{self.name} failed: {reason}") from error
                deadline = deadline or time.monotonic() + self._patience
                if time.monotonic() >= deadline or type(error).__name__.startswith("Pool"):
                    raise UnavailableError(f"{self.name} cannot be reached: {reason}") from error
            time.sleep(delay)
            delay = min(delay * 2, 0.2)

    @contextmanager
    def _transaction(self, atomic: bool) -> Iterator[Sql]:
        import psycopg

        connection, finish = self._connections.get(), self._connections.finish

        def sql(statement: str, values: Mapping[str, object] = {}, /) -> list[Any]:
            query, binary = _translate(statement), bool(values)
            finish(cursor.execute(query, values or None, prepare=False, binary=binary))
            return finish(cursor.fetchall()) if cursor.rownumber is not None else []

        try:
            cursor = connection.cursor(row_factory=psycopg.rows.tuple_row)
            if atomic:
                sql(f"BEGIN; {_START_WRITE}" if connection.autocommit else _START_WRITE)
            yield sql
            finish(connection.commit())
        except BaseException:
            with suppress(psycopg.Error):
                finish(connection.rollback())
            raise
        finally:
            self._connections.put(connection)

    def scrub(self) -> None:
        """The server's own vacuum does this."""

    def close(self) -> None:
        self._connections.close()


def _may_pass(error: Any) -> bool:
    """A lost connection, a server that is restarting, or a deadlock."""
    from psycopg import OperationalError

    if error.sqlstate is None:
        return isinstance(error, OperationalError)
    return bool(error.sqlstate.startswith(("08", "25P03", "40", "57P")))


@cache
def _translate(statement: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", statement.format_map(_WORDS))
