"""Checkpoints and a store, on SQLite or PostgreSQL."""

from loom.storage.address import open_database
from loom.storage.checkpointer import SqlCheckpointer, ThreadInfo
from loom.storage.database import Database
from loom.storage.errors import FormatError, StorageError, UnavailableError
from loom.storage.postgres import Postgres
from loom.storage.sqlite import SQLite
from loom.storage.store import Item, Store

__all__ = [
    "Database",
    "FormatError",
    "Item",
    "Postgres",
    "SQLite",
    "SqlCheckpointer",
    "StorageError",
    "Store",
    "ThreadInfo",
    "UnavailableError",
    "open_database",
]
