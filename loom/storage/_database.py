"""What SQLite and Postgres share: opening, closing, the checkpointer and the store."""

from typing import Self

import anyio

from loom.storage._checkpointer import SqlCheckpointer
from loom.storage._driver import Driver
from loom.storage._errors import StorageError
from loom.storage._index import Index
from loom.storage._leases import Leases
from loom.storage._schema import set_up
from loom.storage._store import Store
from loom.storage._vectors import Vectors
from loom.storage._workers import Workers
from loom.vectors import Embedder, check_embedder


class Database:
    """The base of `SQLite` and `Postgres`. Open it with `async with`.

    Graphs may be built on `checkpointer` before it is open. Once open, it serves any number of
    tasks, event loops and OS threads, but not a process that was forked after it was opened.

    Attributes:
        checkpointer: Stores a graph's threads. Pass it to `Builder.with_checkpointer`.
        store: Stores values that outlast threads.
    """

    def __init__(
        self, driver: Driver, create: bool, vectors: Vectors, embedder: Embedder | None
    ) -> None:
        if embedder is not None:
            check_embedder(embedder)
        self._vectors = None if embedder is None else vectors
        self._driver = driver
        self._create = create
        self._workers = Workers(driver)
        self._leases = Leases(self._workers)
        self.checkpointer = SqlCheckpointer(self._workers, self._leases)
        self.store = Store(self._workers, Index(self._workers, vectors, embedder))

    async def __aenter__(self) -> Self:
        """Connect, and create or upgrade the tables.

        Raises:
            FormatError: The database is newer than this Loom, damaged, or another program's.
            UnavailableError: The database cannot be reached.
            StorageError: It is open already, or does not exist and may not be created. Or it has
                an embedder, and PostgreSQL lacks pgvector.
        """
        self._workers.check_process()
        if self._workers.running:
            raise StorageError(f"{self._driver.name} is already open.")
        try:
            await anyio.to_thread.run_sync(self._driver.open, self._set_up, self._create)
        except BaseException:
            await self.__aexit__()
            raise
        self._workers.start()
        self._leases.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Finish the writes under way, and disconnect."""
        if self._workers.inherited:
            return  # The connections are the parent process's to close.
        self._workers.stop()
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self._close)

    def _set_up(self) -> None:
        set_up(self._driver, self._create)
        if self._vectors:
            self._vectors.set_up(self._driver)

    def _close(self) -> None:
        self._workers.join()
        self._leases.stop()
        self._driver.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._driver.name}>"
