"""The tables, their version, and the way from each version to the next.

The version goes up only for a change that an older Loom could not work with, since that Loom then
refuses the database. The store's search index is not such a change: it is derived from
`loom_store` by triggers, which run for an older Loom's writes too.
"""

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

_SEARCH_TABLES = {"loom_entries", "loom_terms"}

# `length` counts the entry's terms, and is NULL until they are in `loom_terms`. `text` is what was
# given to search in place of the key and the value.
_ENTRY_COLUMNS = """
    namespace {BYTES} NOT NULL, key {BYTES} NOT NULL, length BIGINT, text {BYTES},
    UNIQUE (namespace, key)"""
# `namespace` and `length` repeat the entry's, so that ranking reads this table alone.
_TERM_COLUMNS = """
    term BIGINT NOT NULL, namespace {BYTES} NOT NULL, entry BIGINT NOT NULL,
    uses BIGINT NOT NULL, length BIGINT NOT NULL"""
_ADD_ENTRY = "INSERT INTO loom_entries (namespace, key) VALUES (NEW.namespace, NEW.key);"
_DROP_ENTRY = "DELETE FROM loom_entries WHERE namespace = OLD.namespace AND key = OLD.key;"
_CHANGED = "(OLD.namespace, OLD.key, OLD.value) <> (NEW.namespace, NEW.key, NEW.value)"
_INDEXES_AND_FIRST_ENTRIES = (
    "CREATE INDEX loom_terms_entry ON loom_terms (entry)",
    "CREATE INDEX loom_entries_length ON loom_entries (namespace, length, id)",
    """INSERT INTO loom_entries (namespace, key)
        SELECT namespace, key FROM loom_store ORDER BY namespace, key""",
)

SQLITE_SEARCH = (
    # No id is used twice, or a vector that comes late could be saved for another value.
    f"CREATE TABLE loom_entries (id INTEGER PRIMARY KEY AUTOINCREMENT, {_ENTRY_COLUMNS})",
    f"""CREATE TABLE loom_terms ({_TERM_COLUMNS},
        PRIMARY KEY (term, namespace, entry)) WITHOUT ROWID""",
    """CREATE TABLE loom_vectors (
        entry BIGINT NOT NULL, model TEXT NOT NULL, namespace BLOB NOT NULL, vector BLOB NOT NULL,
        PRIMARY KEY (entry, model))""",
    "CREATE INDEX loom_vectors_span ON loom_vectors (model, namespace, entry)",
    f"CREATE TRIGGER loom_added AFTER INSERT ON loom_store BEGIN {_ADD_ENTRY} END",
    f"CREATE TRIGGER loom_deleted AFTER DELETE ON loom_store BEGIN {_DROP_ENTRY} END",
    f"""CREATE TRIGGER loom_changed AFTER UPDATE ON loom_store WHEN {_CHANGED}
        BEGIN {_DROP_ENTRY} {_ADD_ENTRY} END""",
    """CREATE TRIGGER loom_entry_deleted AFTER DELETE ON loom_entries BEGIN
        DELETE FROM loom_terms WHERE entry = OLD.id;
        DELETE FROM loom_vectors WHERE entry = OLD.id; END""",
    *_INDEXES_AND_FIRST_ENTRIES,
)

# `loom_vectors` needs pgvector, so it is made when a database first opens with an embedder.
POSTGRES_SEARCH = (
    "{USE_SCHEMA_OF_STORE}",
    f"CREATE TABLE loom_entries (id {{SERIAL}} PRIMARY KEY, {_ENTRY_COLUMNS})",
    f"CREATE TABLE loom_terms ({_TERM_COLUMNS})",
    "CREATE INDEX loom_terms_span ON loom_terms (term, namespace) INCLUDE (entry, uses, length)",
    # The SET clause undoes the function's change of the search path when it returns.
    f"""CREATE OR REPLACE FUNCTION loom_keep_index() RETURNS trigger LANGUAGE plpgsql
        SET search_path = pg_catalog AS $$ BEGIN
        PERFORM set_config('search_path', quote_ident(TG_TABLE_SCHEMA), true);
        IF TG_TABLE_NAME = 'loom_entries' THEN DELETE FROM loom_terms WHERE entry = OLD.id;
        ELSIF TG_OP = 'INSERT' THEN {_ADD_ENTRY}
        ELSIF TG_OP = 'DELETE' THEN {_DROP_ENTRY}
        ELSIF {_CHANGED} THEN {_DROP_ENTRY} {_ADD_ENTRY}
        END IF;
        RETURN NULL; END $$""",
    """CREATE TRIGGER loom_changed AFTER INSERT OR UPDATE OR DELETE ON loom_store
        FOR EACH ROW EXECUTE FUNCTION loom_keep_index()""",
    """CREATE TRIGGER loom_entry_deleted AFTER DELETE ON loom_entries
        FOR EACH ROW EXECUTE FUNCTION loom_keep_index()""",
    *_INDEXES_AND_FIRST_ENTRIES,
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
        if not _has_search(sql):
            for statement in driver.search_schema:
                sql(statement)

    version = driver.transact(lambda sql: _version(sql, driver), atomic=False)
    if version == 0 and not create:
        raise FormatError(
            f"{driver.name} is not a Loom database: it has none of Loom's tables. "
            "Check its address."
        )
    if version < len(MIGRATIONS) or not driver.transact(_has_search, atomic=False):
        driver.transact(migrate, atomic=True)


def _has_search(sql: Sql) -> bool:
    return {name for (name,) in sql("{LIST_TABLES}")} >= _SEARCH_TABLES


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
