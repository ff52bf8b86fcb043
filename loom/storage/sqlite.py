"""The embedded backend."""

import os
import sqlite3
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock, Timer
from typing import Any, ClassVar

from loom.errors import ConfigError
from loom.storage.database import Database
from loom.storage.driver import Sql, T
from loom.storage.errors import FormatError, StorageError, UnavailableError

LOCK_WAIT = 30.0
SMALL_FILE = 128_000_000
"""The most bytes that are checked on opening and rewritten on deleting. More takes seconds."""

_WORDS = {
    "NOW": "((julianday('now') - 2440587.5) * 86400.0)",
    "SERIAL": "INTEGER",
    "TEXT": "TEXT",
    "BYTES": "BLOB",
    "ITEMS_OF": "SELECT value FROM json_each",
    "JSON": "TEXT",
    "LOCK_ROWS": "",
    "LOCK_SCHEMA": "SELECT 1",
    "LIST_TABLES": "SELECT name FROM sqlite_master WHERE type = 'table'",
}
_SETTINGS = (
    "synchronous = FULL",
    "secure_delete = ON",
    "temp_store = MEMORY",
    # A short log is soon overwritten in place, which syncs faster than one that grows.
    "wal_autocheckpoint = 200",
    "journal_size_limit = 4000000",
)


class SQLite(Database):
    """A database in one file, which the processes of one machine may share, or ":memory:"."""

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True) -> None:
        if not os.fspath(path) or "://" in os.fspath(path):
            raise ConfigError("SQLite takes a file's path or ':memory:'. For a URL, use Postgres.")
        super().__init__(_Driver(os.fspath(path)), create)


class _Driver:
    lanes = 1
    owns_database: ClassVar[bool] = True

    def __init__(self, path: str) -> None:
        self.name = f"The database {path!r}"
        self._file = None if path == ":memory:" else Path(path).expanduser().absolute()
        self._lock, self._scrubbing = Lock(), Lock()
        self._rewrite_at = float("-inf")
        self._put_off: Timer | None = None
        self._connection: sqlite3.Connection | None = None

    def open(self, set_up: Callable[[], None], create: bool) -> None:
        file = self._file
        if file and not (file.parent if create else file).exists():
            missing = f"there is no folder {str(file.parent)!r}" if create else "no such file"
            raise StorageError(f"{self.name} does not exist: {missing}.")
        uri = f"{file.as_uri()}?mode={'rwc' if create else 'rw'}" if file else ":memory:"
        try:
            self._connection = sqlite3.connect(
                uri, timeout=LOCK_WAIT, isolation_level=None, check_same_thread=False, uri=True
            )
        except sqlite3.Error as error:
            raise self._explained(error) from error
        if self._is_small():
            ((verdict,),) = self._pragma("quick_check(1)")
            if verdict != "ok":
                raise FormatError(f"{self.name} is damaged: {verdict.splitlines()[-1]}.")
        self._pragma(*_SETTINGS)
        set_up()
        deadline = time.monotonic() + LOCK_WAIT
        while True:
            try:
                self._pragma("journal_mode = WAL")  # This one does not wait for a lock by itself.
                return
            except UnavailableError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def transact(self, work: Callable[[Sql], T], atomic: bool) -> T:
        try:
            with self._lock, self._opened():
                if atomic:
                    self._sql("BEGIN IMMEDIATE")
                return work(self._sql)
        except sqlite3.Error as error:
            raise self._explained(error) from error

    def scrub(self) -> None:
        """`secure_delete` misses the odd copy that a row left when it moved. A rewrite gets those.

        After a short burst, rewrites are put off so as to take a twentieth of the time at most.
        """
        with self._scrubbing:
            wait = self._rewrite_at - time.monotonic()
            if wait <= 0:
                self._rewrite()
            elif self._put_off is None:
                self._put_off = Timer(wait, self._catch_up)
                self._put_off.daemon = True
                self._put_off.start()
            self._empty_log()

    def close(self) -> None:
        self._catch_up()
        with self._lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()

    def _catch_up(self) -> None:
        with self._scrubbing, suppress(StorageError):
            if self._put_off is not None:
                self._put_off.cancel()
                self._put_off = None
                self._rewrite()
                self._empty_log()

    def _rewrite(self) -> None:
        start = time.monotonic()
        # On a full disk this fails, and deleting must still work.
        with suppress(StorageError):
            if self._is_small():
                self.transact(lambda sql: sql("VACUUM"), False)
        self._rewrite_at = max(self._rewrite_at, start - 5) + 20 * (time.monotonic() - start)

    def _empty_log(self) -> None:
        # If another program is reading, the log is emptied by a later delete or on closing.
        restore = f"busy_timeout = {LOCK_WAIT * 1000:.0f}"
        try:
            self._pragma("busy_timeout = 1000", "wal_checkpoint(TRUNCATE)", restore)
        except StorageError:
            self._pragma(restore)
            raise

    def _is_small(self) -> bool:
        ((pages,),), ((size,),) = self._pragma("page_count"), self._pragma("page_size")
        return self._file is not None and pages * size <= SMALL_FILE

    def _pragma(self, *pragmas: str) -> list[Any]:
        return self.transact(lambda sql: [sql(f"PRAGMA {each}") for each in pragmas][-1], False)

    def _sql(self, statement: str, values: Mapping[str, object] = {}, /) -> list[Any]:
        return self._opened().execute(_translate(statement), values).fetchall()

    def _opened(self) -> sqlite3.Connection:
        if self._connection is None:
            raise StorageError(f"{self.name} is closed.")
        return self._connection

    def _explained(self, error: sqlite3.Error) -> StorageError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return FormatError(f"{self.name} is damaged, or not Loom's: {error}.")
        if code == sqlite3.SQLITE_BUSY:
            return UnavailableError(
                f"{self.name} is locked by another program. Close that, or try again."
            )
        hint = " Is the disk full?" if code == sqlite3.SQLITE_IOERR else ""
        return StorageError(f"{self.name} failed: {error}.{hint}")


@cache
def _translate(statement: str) -> str:
    return statement.format_map(_WORDS)
