"""The embedded backend: a file, and SQLite's write-ahead log (WAL) beside it."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any, ClassVar
from weakref import WeakSet

from loom.errors import ConfigError
from loom.storage._database import Database
from loom.storage._driver import Sql, T
from loom.storage._errors import FormatError, StorageError, UnavailableError
from loom.storage._postgres import is_postgres_address
from loom.storage._schema import SQLITE_SEARCH
from loom.storage._vectors import BlobVectors
from loom.vectors import Embedder

logger = logging.getLogger("loom.storage")

LOCK_WAIT = 30.0
READER_WAIT = 2.0
"""How many seconds a deletion waits for other programs to stop reading the WAL."""

SMALL_FILE = 128_000_000
"""The most bytes that are checked on opening, or rewritten in memory."""

MAX_WAL_BYTES = 1_000_000
"""A short WAL is soon overwritten in place, which syncs faster than one that grows."""

_WORDS = {
    "NOW": "((julianday('now') - 2440587.5) * 86400.0)",
    "SERIAL": "INTEGER",
    "TEXT": "TEXT",
    "BYTES": "BLOB",
    "ITEMS_OF": "SELECT value FROM json_each",
    "JSON": "TEXT",
    "INTEGER_ROWS": """
        SELECT json_extract(value, '$[0]') AS a, json_extract(value, '$[1]') AS b,
            json_extract(value, '$[2]') AS c FROM json_each(:rows)""",
    "LOCK_ROWS": "",
    "LOCK_SCHEMA": "SELECT 1",
    "LIST_TABLES": "SELECT name FROM sqlite_master WHERE type = 'table'",
}
_SETTINGS = """
    PRAGMA synchronous = FULL;
    PRAGMA secure_delete = ON;
    PRAGMA temp_store = MEMORY;
    PRAGMA wal_autocheckpoint = 0; -- `_flush_wal` does this job, and says why.
"""
_EXTEND_LEASES = """
    UPDATE loom_threads SET held_until = held_until + :seconds
    WHERE holder IS NOT NULL AND held_until > {NOW} RETURNING id, held_until"""
_SHORTEN_LEASE = """
    UPDATE loom_threads SET held_until = held_until - :seconds
    WHERE id = :id AND held_until = :extended_to"""


class SQLite(Database):
    """A database in one file, which the processes of one machine may share.

    Args:
        path: The file, on a local disk, or ":memory:" for a database that ends on closing.
        create: Whether to create the file and its tables if they do not exist.
        embedder: Makes `store.search(query=...)` rank by meaning as well as by words.

    Raises:
        ConfigError: `path` is empty, or is the address of a server.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, create: bool = True, embedder: Embedder | None = None
    ) -> None:
        path = os.fspath(path)
        if not path or "://" in path or is_postgres_address(path):
            raise ConfigError(
                "SQLite takes a file's path or ':memory:'. For a URL or a connection string, use "
                "Postgres."
            )
        super().__init__(_SqliteDriver(path), create, BlobVectors(), embedder)


class _SqliteDriver:
    concurrency: ClassVar[int] = 1
    owns_database: ClassVar[bool] = True
    chains_writes: ClassVar[bool] = False
    search_schema: ClassVar[Sequence[str]] = SQLITE_SEARCH

    def __init__(self, path: str) -> None:
        self.name = f"The database {path!r}"
        self._file = None if path == ":memory:" else Path(path).expanduser().absolute()
        self._wal: Path | None = None
        self._uri: str | None = None  # None while the database is closed.
        self._connections: dict[str, sqlite3.Connection] = {}
        self._rewrite_due = False
        self._scrub_failed = False
        self.lock = Lock()

    def open(self, set_up: Callable[[], None], create: bool) -> None:
        file = self._file
        if file and not (file.parent if create else file).exists():
            missing = f"there is no folder {str(file.parent)!r}" if create else "no such file"
            raise StorageError(f"{self.name} does not exist: {missing}.")
        self._uri = f"{file.as_uri()}?mode={'rwc' if create else 'rw'}" if file else ":memory:"
        if file:
            _fork_guard.add(self)
        with self._exclusive():
            if self._size() <= SMALL_FILE:
                ((verdict,),) = self._sql("PRAGMA quick_check(1)")
                if verdict != "ok":
                    raise FormatError(f"{self.name} is damaged: {verdict.splitlines()[-1]}.")
        set_up()
        if file:
            self._switch_to_wal()
            self._wal = Path(f"{file.resolve()}-wal")

    def transact(self, work: Callable[[Sql], T], *, atomic: bool) -> T:
        with self._exclusive():
            with self._connection() as connection:
                changes_before = connection.total_changes
                if atomic:
                    connection.execute("BEGIN IMMEDIATE")
                result = work(self._sql)
            if connection.total_changes > changes_before and self._wal_size() > MAX_WAL_BYTES:
                with suppress(sqlite3.Error):  # The commit is safe, and the next one tries again.
                    self._flush_wal()
            return result

    def renew_leases(self, work: Callable[[Sql], object]) -> None:
        self.transact(work, atomic=False)

    def require_rewrite(self) -> None:
        self._rewrite_due = True

    def scrub(self) -> None:
        if self._wal is None:
            return
        try:
            with self._exclusive():
                if self._rewrite_due:
                    self._rewrite()
            self._empty_wal()
            self._scrub_failed = False
        except StorageError as error:
            self._scrub_failed = True
            # Deleting must work on a full disk, and beside a backup that is reading the file.
            logger.warning(
                "Deleted data may stay in the database's files until the next deletion, or until "
                "it is closed. %s",
                error,
            )

    def close(self) -> None:
        if self._rewrite_due or self._scrub_failed:
            self.scrub()
        with self.lock:
            self._uri = self._wal = None
            self.disconnect()

    def disconnect(self) -> None:
        """Close the connections. While the database is open, the next use makes new ones."""
        while self._connections:
            self._connections.popitem()[1].close()

    def _switch_to_wal(self) -> None:
        deadline = time.monotonic() + LOCK_WAIT
        while True:  # Unlike other statements, this one does not wait for a lock.
            try:
                self.transact(lambda sql: sql("PRAGMA journal_mode = WAL"), atomic=False)
                return
            except UnavailableError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _rewrite(self) -> None:
        """Build the file anew. `secure_delete` misses copies that rows left behind on moving."""
        size = self._size()
        self._sql(f"PRAGMA temp_store = {'MEMORY' if size <= SMALL_FILE else 'FILE'}")
        try:
            # That allows for a disk as slow as 10 MB a second.
            with self._leases_paused(at_most=size / 10_000_000):
                self._sql("VACUUM")
        finally:
            self._sql("PRAGMA temp_store = MEMORY")
        self._rewrite_due = False

    @contextmanager
    def _leases_paused(self, at_most: float) -> Iterator[None]:
        """Add the block's seconds to every lease, since nobody can renew one during a rewrite."""
        start = time.monotonic()
        extended = self._sql(_EXTEND_LEASES, {"seconds": at_most})
        yield
        unused = at_most - (time.monotonic() - start)
        with self._connection():
            self._sql("BEGIN IMMEDIATE")
            for row, until in extended:
                self._sql(_SHORTEN_LEASE, {"id": row, "extended_to": until, "seconds": unused})

    def _flush_wal(self) -> None:
        """Copy the WAL into the file, which SQLite calls a checkpoint, while nobody can commit.

        Before 3.51.3, SQLite can lose a commit that restarts the WAL during such a copy (the
        "WAL-reset bug"). Its automatic copies hold no write lock, and its stricter modes go on
        without one if they cannot get it. So a second connection holds the lock here.
        """
        with self._connection("write lock") as blocker:
            blocker.execute("BEGIN IMMEDIATE")
            self._sql("PRAGMA wal_checkpoint(PASSIVE)")

    def _empty_wal(self) -> None:
        """Remove the old versions of pages from the WAL.

        The first commit after a complete flush restarts the WAL, and cuts it to the size limit.
        With a limit of zero, only that commit's page stays, and it holds nobody's data.
        """
        deadline = None
        while True:
            with self._exclusive():
                self._flush_wal()
                self._sql("PRAGMA journal_size_limit = 0")
                try:
                    self._sql("PRAGMA user_version = 0")
                finally:
                    self._sql(f"PRAGMA journal_size_limit = {MAX_WAL_BYTES}")
                ((page_size,),) = self._sql("PRAGMA page_size")
                if self._wal_size() < 2 * page_size:
                    return
            deadline = deadline or time.monotonic() + READER_WAIT
            if time.monotonic() > deadline:
                raise UnavailableError(f"{self.name} is being read by another program.")
            time.sleep(0.01)

    def _size(self) -> int:
        ((pages,),) = self._sql("PRAGMA page_count")
        ((page_size,),) = self._sql("PRAGMA page_size")
        return int(pages * page_size)

    def _wal_size(self) -> int:
        try:
            return self._wal.stat().st_size if self._wal else 0
        except FileNotFoundError:
            return 0

    def _sql(self, statement: str, values: Mapping[str, object] = {}, /) -> list[Any]:
        return self._connection().execute(_translate(statement), values).fetchall()

    def _connection(self, purpose: str = "statements") -> sqlite3.Connection:
        if self._uri is None:
            raise StorageError(f"{self.name} is closed.")
        if purpose not in self._connections:
            connection = self._connections[purpose] = sqlite3.connect(
                self._uri, LOCK_WAIT, isolation_level=None, check_same_thread=False, uri=True
            )
            try:
                connection.executescript(f"{_SETTINGS} PRAGMA journal_size_limit = {MAX_WAL_BYTES}")
            except sqlite3.Error:
                self._connections.pop(purpose).close()
                raise
        return self._connections[purpose]

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Keep other OS threads off the connections, and turn SQLite's errors into Loom's."""
        try:
            with self.lock:
                yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise FormatError(f"{self.name} is damaged, or not Loom's: {error}.") from error
            if code == sqlite3.SQLITE_BUSY:
                raise UnavailableError(
                    f"{self.name} is locked by another program. Close that, or try again."
                ) from error
            hint = " Is the disk full?" if code == sqlite3.SQLITE_IOERR else ""
            raise StorageError(f"{self.name} failed: {error}.{hint}") from error


class _ForkGuard:
    """Disconnects from every file while the process forks.

    A child that inherits a connection believes that it has the parent's file locks, and does not
    take them, not even for a connection of its own. That can corrupt the file.
    """

    def __init__(self) -> None:
        self._drivers = WeakSet[_SqliteDriver]()
        self._paused: list[_SqliteDriver] = []
        self._lock = Lock()

    def add(self, driver: _SqliteDriver) -> None:
        with self._lock:
            self._drivers.add(driver)

    def pause(self) -> None:
        self._lock.acquire()
        for driver in self._drivers:
            driver.lock.acquire()
            self._paused.append(driver)
            driver.disconnect()

    def resume(self) -> None:
        while self._paused:
            self._paused.pop().lock.release()
        self._lock.release()


_fork_guard = _ForkGuard()
if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(
        before=_fork_guard.pause,
        after_in_parent=_fork_guard.resume,
        after_in_child=_fork_guard.resume,
    )


@cache
def _translate(statement: str) -> str:
    return statement.format_map(_WORDS)
