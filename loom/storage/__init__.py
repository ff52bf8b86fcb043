"""Checkpoints and a store, on SQLite or PostgreSQL."""

from loom.storage._address import open_database
from loom.storage._checkpointer import Pruned, SqlCheckpointer, ThreadInfo
from loom.storage._database import Database
from loom.storage._errors import FormatError, StorageError, UnavailableError
from loom.storage._postgres import Postgres
from loom.storage._sqlite import SQLite
from loom.storage._store import Item, Store

__all__ = [
    "Database",
    "FormatError",
    "Item",
    "Postgres",
    "Pruned",
    "SQLite",
    "SqlCheckpointer",
    "StorageError",
    "Store",
    "ThreadInfo",
    "UnavailableError",
    "open_database",
]
