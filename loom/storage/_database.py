"""What SQLite and Postgres share: opening, closing, the checkpointer and the store."""

from functools import partial
from typing import Self

import anyio

from loom.storage._checkpointer import SqlCheckpointer
from loom.storage._driver import Driver
from loom.storage._errors import StorageError
from loom.storage._leases import Leases
from loom.storage._schema import set_up
from loom.storage._store import Store
from loom.storage._workers import Workers


class Database:
    """The base of `SQLite` and `Postgres`. Open it with `async with`.

    Graphs may be built on `checkpointer` before it is open. Once open, it serves any number of
    tasks, event loops and OS threads, but not a process that was forked after it was opened.

    Attributes:
        checkpointer: Stores a graph's threads. Pass it to `Builder.with_checkpointer`.
        store: Stores values that outlast threads.
    """

    def __init__(self, driver: Driver, create: bool) -> None:
        self._driver = driver
        self._create = create
        self._workers = Workers(driver)
        self._leases = Leases(self._workers)
        self.checkpointer = SqlCheckpointer(self._workers, self._leases)
        self.store = Store(self._workers)

    async def __aenter__(self) -> Self:
        """Connect, and create or upgrade the tables.

        Raises:
            FormatError: The database is newer than this Loom, damaged, or another program's.
            UnavailableError: The database cannot be reached.
            StorageError: It is open already, or does not exist and may not be created.
        """
        self._workers.check_process()
        if self._workers.running:
            raise StorageError(f"{self._driver.name} is already open.")
        prepare = partial(set_up, self._driver, self._create)
        try:
            await anyio.to_thread.run_sync(self._driver.open, prepare, self._create)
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

    def _close(self) -> None:
        self._workers.join()
        self._leases.stop()
        self._driver.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._driver.name}>"
