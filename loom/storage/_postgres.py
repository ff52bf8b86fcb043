"""The backend for many workers. It keeps no state in a connection, so it suits any pooler."""

import inspect
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from anyio import from_thread
from anyio.lowlevel import EventLoopToken, current_token

from loom.errors import ConfigError, MissingExtraError
from loom.storage._database import Database
from loom.storage._driver import Sql, T
from loom.storage._errors import StorageError, UnavailableError
from loom.storage._schema import POSTGRES_SEARCH
from loom.storage._vectors import PgVectors
from loom.vectors import Embedder

if TYPE_CHECKING:
    import psycopg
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
    # Without the limit the planner expects 100 rows, and may scan a whole table to match one.
    "INTEGER_ROWS": """
        SELECT CAST(value -> 0 AS BIGINT) AS a, CAST(value -> 1 AS BIGINT) AS b,
            CAST(value -> 2 AS BIGINT) AS c FROM jsonb_array_elements(CAST(:rows AS JSONB))
        LIMIT :row_count""",
    # Until the transaction ends, new tables go beside the ones that Loom already has.
    "USE_SCHEMA_OF_STORE": """
        SELECT set_config('search_path', CAST(CAST(relnamespace AS regnamespace) AS TEXT), true)
        FROM pg_class WHERE oid = to_regclass('loom_store')""",
    "LOCK_ROWS": "FOR UPDATE SKIP LOCKED",
    "LOCK_SCHEMA": "SELECT pg_advisory_xact_lock(1819242349)",
    # A "$user" schema becomes the current one as soon as someone creates it. The tables that the
    # user had until then are further along the search path, and new ones would hide them.
    "LIST_TABLES": """
        SELECT relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        WHERE relkind IN ('r', 'p') AND (nspname = current_schema() OR (
            current_schema() = current_user AND strpos(current_setting('search_path'), '$user') > 0
            AND pg_table_is_visible(c.oid) AND has_table_privilege(c.oid, 'SELECT')))""",
}
# A process that freezes inside a transaction must lose its row locks before its leases run out.
_START_WRITE = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; "
    "SET LOCAL idle_in_transaction_session_timeout = 3000"
)
_READ_SESSION = "SELECT current_setting('search_path'), current_setting('role')"
_ADOPT_SESSION = "SELECT set_config('search_path', :path, true), set_config('role', :role, true)"
# Without these, a server that vanishes is noticed only after many minutes.
_TIMEOUTS = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "tcp_user_timeout": 20_000,
}
_READ_ONLY = "25006"
# The SQLSTATEs of a lost connection, a timed-out transaction, a deadlock, a restart and a failover.
_TRANSIENT = ("08", "25P03", "40", "57P", _READ_ONLY)
_SETTING = re.compile(
    r"(^|[\s;])(host|hostaddr|port|dbname|user|password|passfile|service|sslmode)\s*=", re.I
)


class Postgres(Database):
    """A PostgreSQL database, which any number of machines may share. Needs the `postgres` extra.

    Args:
        source: A `postgresql://` URL or a string like `host=db dbname=app`, for which Loom opens
            up to five connections. Or an open psycopg pool, sync or async, which Loom borrows
            from and leaves open. Beside a pool, it opens one connection to renew leases.
        create: Whether to create Loom's tables if they do not exist.
        embedder: Makes `store.search(query=...)` rank by meaning as well as by words. It needs
            the extension pgvector, and opening raises `StorageError` if that cannot be had.

    Raises:
        ConfigError: `source` is malformed. No error or repr shows its password.
        MissingExtraError: psycopg is not installed.
    """

    def __init__(
        self, source: Source, *, create: bool = True, embedder: Embedder | None = None
    ) -> None:
        try:
            import psycopg_pool  # noqa: F401
        except ImportError as error:
            raise MissingExtraError("Postgres", "postgres") from error
        self._postgres = _OwnPool(source) if isinstance(source, str) else _BorrowedPool(source)
        super().__init__(self._postgres, create, PgVectors(), embedder)

    async def __aenter__(self) -> Self:
        """Connect, as `Database` describes. An async pool must belong to this event loop."""
        if not self._workers.running:
            self._postgres.loop = current_token()
        return await super().__aenter__()


def is_postgres_address(address: str) -> bool:
    """Whether the text is meant as a PostgreSQL URL or connection string, well formed or not."""
    if re.fullmatch(r"[^\s;]*\.(db|sqlite3?)", address) and ":" not in address:
        return False  # A path like `user=7/app.db`.
    is_url = re.match(r"\s*postgres(ql)?:", address, re.I)
    return bool(is_url or (re.match(r"\s*\w+\s*=", address) and _SETTING.search(address)))


class _PostgresDriver:
    """Runs transactions on the connections of a psycopg pool. Subclasses provide the pool."""

    concurrency: ClassVar[int] = 4
    owns_database: ClassVar[bool] = False
    chains_writes: ClassVar[bool] = False  # An application's pool may not commit by itself.
    search_schema: ClassVar[Sequence[str]] = POSTGRES_SEARCH
    name: str
    loop: EventLoopToken
    _pool: Any

    def transact(self, work: Callable[[Sql], T], *, atomic: bool) -> T:
        import psycopg
        from psycopg_pool import PoolClosed, PoolTimeout

        deadline = None
        delay = 0.005
        while True:
            try:
                with self._borrow() as connection:
                    return self._run(connection, work, atomic=atomic)
            except psycopg.Error as error:
                deadline = deadline or time.monotonic() + RECONNECT_FOR
                hopeless = isinstance(error, PoolClosed | PoolTimeout) or not _is_transient(error)
                if hopeless or time.monotonic() >= deadline:
                    raise self._explain(error) from error
            time.sleep(delay)
            delay = min(delay * 2, 0.2)

    def require_rewrite(self) -> None:
        """The server's own vacuum removes deleted rows."""

    def scrub(self) -> None:
        """The server's own vacuum removes deleted rows."""

    @contextmanager
    def _borrow(self) -> Iterator[Any]:
        connection = self._finish(self._pool.getconn())
        try:
            yield connection
        finally:
            self._finish(self._pool.putconn(connection))

    def _run(self, connection: Any, work: Callable[[Sql], T], *, atomic: bool) -> T:
        import psycopg

        def sql(statement: str, values: Mapping[str, object] = {}, /) -> list[Any]:
            query = _translate(statement)
            self._finish(cursor.execute(query, values or None, prepare=False, binary=bool(values)))
            return self._finish(cursor.fetchall()) if cursor.rownumber is not None else []

        # Not `connection.cursor()`, which gives whatever kind of cursor the application chose.
        is_async = isinstance(connection, psycopg.AsyncConnection)
        kind: Any = psycopg.AsyncCursor if is_async else psycopg.Cursor
        cursor = kind(connection, row_factory=psycopg.rows.tuple_row)
        try:
            if atomic:
                sql(f"BEGIN; {_START_WRITE}" if connection.autocommit else _START_WRITE)
            result = work(sql)
            self._finish(connection.commit())
            return result
        except BaseException as error:
            with suppress(psycopg.Error):
                self._finish(connection.rollback())
            if isinstance(error, psycopg.Error) and error.sqlstate == _READ_ONLY:
                # After a failover, only a new connection can find the node that takes writes.
                self._finish(connection.close())
            raise

    def _finish(self, result: Any) -> Any:
        """Return a call's result. The calls of an async pool are awaited on its event loop."""
        if inspect.iscoroutine(result):
            return from_thread.run(lambda: result, token=self.loop)
        return result

    def _explain(self, error: "psycopg.Error") -> StorageError:
        reason = str(error).partition("\n")[0]
        if error.sqlstate == _READ_ONLY:
            return UnavailableError(f"{self.name} is read-only: {reason}")
        if _is_transient(error):
            return UnavailableError(f"{self.name} cannot be reached: {reason}")
        return StorageError(f"{self.name} failed: {reason}")


class _OwnPool(_PostgresDriver):
    """Makes its pool from an address, with a connection for each worker and one for leases."""

    chains_writes: ClassVar[bool] = True

    def __init__(self, address: str) -> None:
        given = _parse(address)
        hosts = str(given.get("host", "its default host"))
        self.name = f"PostgreSQL at {hosts}"
        self._options = {**_TIMEOUTS, **given, "client_encoding": "UTF8", "autocommit": True}
        if "," in hosts:  # Otherwise a demoted first host would be chosen for ever.
            self._options.setdefault("target_session_attrs", "read-write")
        self._pool = None

    def open(self, set_up: Callable[[], None], create: bool) -> None:
        import psycopg
        from psycopg_pool import ConnectionPool

        try:  # A pool would retry a wrong address or password, and then not say what was wrong.
            psycopg.connect(**self._options).close()
        except psycopg.Error as error:
            raise self._explain(error) from error
        self._pool = ConnectionPool(
            kwargs=self._options,
            min_size=1,
            max_size=self.concurrency + 1,
            timeout=RECONNECT_FOR,
            # The pool's pauses between attempts double, which would prolong a long outage.
            reconnect_timeout=RECONNECT_FOR,
            name="loom",
            open=True,
        )
        set_up()

    def renew_leases(self, work: Callable[[Sql], object]) -> None:
        self.transact(work, atomic=False)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()


class _BorrowedPool(_PostgresDriver):
    """Uses the application's pool, and renews leases on a copy of one of its connections."""

    name = "PostgreSQL"

    def __init__(self, pool: object) -> None:
        if not hasattr(pool, "getconn"):
            raise ConfigError(f"Postgres takes a URL or a psycopg pool, not {type(pool).__name__}.")
        self._pool = pool
        self._lease_options: dict[str, Any] = {}
        self._lease_session: dict[str, object] = {}
        self._lease_connection: psycopg.Connection[Any] | None = None

    def open(self, set_up: Callable[[], None], create: bool) -> None:
        set_up()
        self._copy_connection()

    def renew_leases(self, work: Callable[[Sql], object]) -> None:
        import psycopg

        def as_the_application(sql: Sql) -> None:
            sql(_ADOPT_SESSION, self._lease_session)
            work(sql)

        for _ in range(2):  # The server may have dropped the connection while it was idle.
            try:
                if self._lease_connection is None or self._lease_connection.closed:
                    self._lease_connection = psycopg.connect(**self._lease_options)
                return self._run(self._lease_connection, as_the_application, atomic=True)
            except psycopg.Error:
                self.close()
        # The host or the password has changed, and only the pool knows the new one.
        self.transact(work, atomic=False)
        return self._copy_connection()

    def close(self) -> None:
        if self._lease_connection is not None:
            self._lease_connection.close()

    def _copy_connection(self) -> None:
        """Note how the pool connects, and the schema and role that it then sets."""
        import psycopg

        try:
            with self._borrow() as connection:
                ((path, role),) = self._run(
                    connection, lambda sql: sql(_READ_SESSION), atomic=False
                )
                given = {**connection.info.get_parameters(), "password": connection.info.password}
        except psycopg.Error as error:
            raise self._explain(error) from error
        self._lease_options = {**_TIMEOUTS, **given, "client_encoding": "UTF8", "autocommit": True}
        self._lease_session = {"path": path, "role": role}


def _parse(address: str) -> dict[str, Any]:
    """Read a URL or connection string, and refuse one whose password could show in a message."""
    from psycopg import Error, conninfo

    given = None
    with suppress(Error, UnicodeError):  # The parser's message quotes the text.
        given = conninfo.conninfo_to_dict(address.strip())
    if given is None:
        raise ConfigError(
            "That is not a PostgreSQL address. Write postgresql://user@host/db, or "
            "host=... dbname=... user=..., with quotes around a value that has spaces."
        )
    shown = " ".join(str(value) for key, value in given.items() if "password" not in key)
    if (
        "@" in str(given.get("host"))
        or not re.fullmatch(r"[\d,]*", str(given.get("port", "")))
        or re.search(r"password\s*=", shown, re.I)
    ):
        raise ConfigError(
            "The PostgreSQL address is malformed. Percent-encode the password in a URL, and put "
            "spaces between the settings of a connection string."
        )
    return given


def _is_transient(error: "psycopg.Error") -> bool:
    from psycopg import OperationalError

    if error.sqlstate is None:
        return isinstance(error, OperationalError)
    return error.sqlstate.startswith(_TRANSIENT)


@cache
def _translate(statement: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", statement.format_map(_WORDS))
