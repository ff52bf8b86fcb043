"""The tables, their version, and the way from each version to the next."""

from collections.abc import Callable

from loom.storage._driver import Driver, Sql
from loom.storage._errors import FormatError

_TABLES = {"loom_format", "loom_threads", "loom_checkpoints", "loom_store"}

_VERSION_1 = (
    "CREATE TABLE loom_format (version INTEGER NOT NULL)",
    "INSERT INTO loom_format VALUES (0)",
    # `number` and `stamp` are those of the newest checkpoint. Times are seconds since 1970.
    """CREATE TABLE loom_threads (
        id {SERIAL} PRIMARY KEY,
        name {TEXT} NOT NULL UNIQUE,
        number BIGINT NOT NULL DEFAULT 0,
        stamp BIGINT NOT NULL DEFAULT 0,
        step BIGINT NOT NULL DEFAULT 0,
        done BOOLEAN NOT NULL DEFAULT TRUE,
        updated DOUBLE PRECISION NOT NULL,
        holder BIGINT,
        held_until DOUBLE PRECISION,
        waiter BIGINT,
        waits_until DOUBLE PRECISION)""",
    """CREATE TABLE loom_checkpoints (
        thread BIGINT NOT NULL,
        number BIGINT NOT NULL,
        stamp BIGINT NOT NULL,
        crc BIGINT NOT NULL,
        data {BYTES} NOT NULL,
        PRIMARY KEY (thread, number))""",
    """CREATE TABLE loom_store (
        namespace {BYTES} NOT NULL,
        key {BYTES} NOT NULL,
        value {BYTES} NOT NULL,
        expires DOUBLE PRECISION,
        PRIMARY KEY (namespace, key))""",
    "CREATE INDEX loom_store_expiry ON loom_store (expires) WHERE expires IS NOT NULL",
)


def _create(sql: Sql) -> None:
    for statement in _VERSION_1:
        sql(statement)


MIGRATIONS: list[Callable[[Sql], None]] = [_create]
"""Item n takes a database from version n to n + 1. Add to the end, and never edit."""


def set_up(driver: Driver, create: bool) -> None:
    """Check the database, and bring it to this version in one transaction."""

    def migrate(sql: Sql) -> None:
        sql("{LOCK_SCHEMA}")
        for migration in MIGRATIONS[_version(sql, driver) :]:
            migration(sql)
        sql("UPDATE loom_format SET version = :version", {"version": len(MIGRATIONS)})

    version = driver.transact(lambda sql: _version(sql, driver), atomic=False)
    if version == 0 and not create:
        raise FormatError(
            f"{driver.name} is not a Loom database: it has none of Loom's tables. "
            "Check its address."
        )
    if version < len(MIGRATIONS):
        driver.transact(migrate, atomic=True)


def _version(sql: Sql, driver: Driver) -> int:
    tables = {name for (name,) in sql("{LIST_TABLES}")}
    if not tables & _TABLES:
        if tables and driver.owns_database:
            raise FormatError(
                f"{driver.name} is not a Loom database: it holds another program's tables, such "
                f"as {min(tables)!r}. Give Loom a file of its own."
            )
        return 0
    match sql("SELECT * FROM loom_format") if "loom_format" in tables else None:
        case [(int(version),)] if version > len(MIGRATIONS):
            raise FormatError(
                f"{driver.name} has format version {version}, which is newer than this Loom's "
                f"{len(MIGRATIONS)}. Upgrade Loom to open it."
            )
        case [(int(version),)] if version > 0 and tables >= _TABLES:
            return int(version)
    raise FormatError(
        f"{driver.name} is damaged, or not Loom's: a table or its version is missing. "
        "Check its address, or restore it from a backup."
    )
