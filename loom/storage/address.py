"""Chooses the backend for an address that comes from configuration."""

from loom.storage.database import Database
from loom.storage.postgres import Postgres
from loom.storage.sqlite import SQLite


def open_database(address: str, *, create: bool = True) -> Database:
    """`Postgres` for a PostgreSQL URL, otherwise `SQLite`. Use it with `async with`."""
    backend = Postgres if address.startswith(("postgres://", "postgresql://")) else SQLite
    return backend(address, create=create)
