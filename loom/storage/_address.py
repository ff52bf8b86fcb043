"""Chooses the backend for an address that comes from configuration."""

from loom.storage._database import Database
from loom.storage._postgres import Postgres, is_postgres_address
from loom.storage._sqlite import SQLite
from loom.vectors import Embedder


def open_database(
    address: str, *, create: bool = True, embedder: Embedder | None = None
) -> Database:
    """Return the database at an address, to be opened with `async with`.

    Args:
        address: A `postgresql://` URL or a string like `host=db dbname=app` gives `Postgres`.
            Anything else is the path of a `SQLite` file.
        create: Whether to create the database's tables, and its file, if they do not exist.
        embedder: Makes `store.search(query=...)` rank by meaning as well as by words.
    """
    backend = Postgres if is_postgres_address(address) else SQLite
    return backend(address, create=create, embedder=embedder)
