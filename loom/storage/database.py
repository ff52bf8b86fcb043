"""What SQLite and Postgres share: opening, closing, the checkpointer and the store."""

from functools import partial
from typing import Self

import anyio

from loom.storage.checkpointer import SqlCheckpointer
from loom.storage.driver import Driver
from loom.storage.errors import StorageError
from loom.storage.leases import Leases
from loom.storage.schema import set_up
from loom.storage.store import Store
from loom.storage.workers import Workers


class Database:
    """Open it with `async with`. Graphs may be built on `checkpointer` before that."""

    def __init__(self, driver: Driver, create: bool) -> None:
        self._driver, self._create = driver, create
        self._workers = Workers(driver)
        self._leases = Leases(self._workers)
        self.checkpointer = SqlCheckpointer(self._workers, self._leases)
        self.store = Store(self._workers)

    async def __aenter__(self) -> Self:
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
        self._workers.stop()
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self._close)

    def _close(self) -> None:
        self._workers.join()
        self._leases.stop()
        self._driver.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._driver.name}>"
