"""One run per thread: a queue within an event loop, and a lease in the database between loops.

A thread's row names the lease that has it (`holder`, until `held_until`), and the lease that is
next in line (`waiter`, until `waits_until`). The database's clock times both.
"""

import random
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from threading import Event, Thread
from weakref import WeakValueDictionary

import anyio
from anyio.lowlevel import EventLoopToken, current_token
from attrs import define, field

from loom.codec import dumps
from loom.graph import ThreadBusyError
from loom.storage._driver import Sql, T
from loom.storage._errors import StorageError
from loom.storage._workers import Workers

LEASE_SECONDS = 6.0
"""How long a thread stays held after its holder was last heard from."""

# A waiter from another process goes first, so that a busy process cannot starve it.
IS_FREE = """(t.holder IS NULL OR t.held_until < {NOW})
    AND (t.waiter IS NULL OR t.waiter = :me OR t.waits_until < {NOW})"""
_TAKE = f"""
    INSERT INTO loom_threads AS t (name, updated, holder, held_until)
    VALUES (:name, {{NOW}}, :me, {{NOW}} + :seconds)
    ON CONFLICT (name) DO UPDATE
    SET holder = :me, held_until = excluded.held_until, waiter = NULLIF(t.waiter, :me)
    WHERE t.holder = :me OR {IS_FREE}
    RETURNING id"""
_WAIT = """
    UPDATE loom_threads SET waiter = :me, waits_until = {NOW} + 1
    WHERE name = :name AND (waiter IS NULL OR waits_until < {NOW}
        OR waiter = :me AND waits_until < {NOW} + 0.5)"""
# One statement for all: beside a busy event loop, each costs a wait for the interpreter's lock.
_RENEW = """
    UPDATE loom_threads SET held_until = {NOW} + :seconds WHERE id IN (
        SELECT id FROM loom_threads
        WHERE name IN ({ITEMS_OF}(CAST(:names AS {JSON})))
            AND CAST(holder AS TEXT) IN ({ITEMS_OF}(CAST(:holders AS {JSON})))
        {LOCK_ROWS})"""
_DELETE_IF_EMPTY = "DELETE FROM loom_threads WHERE name = :name AND holder = :me AND number = 0"
_RELEASE = """
    UPDATE loom_threads SET holder = NULLIF(holder, :me), waiter = NULLIF(waiter, :me)
    WHERE name = :name AND (holder = :me OR waiter = :me)"""


class Lease:
    """One run's right to write a thread.

    Attributes:
        values: The parameters that name this lease in a statement.
        taken: Whether the lease has had the thread. One that lost it may not take it again.
        needs_release: Whether the thread's row may name this lease, as holder or as waiter.
    """

    def __init__(self, workers: Workers, thread: str, wait: float) -> None:
        self._workers = workers
        self._wait = wait
        self.thread = thread
        self.id = secrets.randbits(63)
        self.started = time.monotonic()
        self.values = {"name": thread, "me": self.id, "seconds": LEASE_SECONDS}
        self.taken = False
        self.needs_release = False

    async def take(self, work: Callable[[Sql, int], T]) -> T:
        """Wait for the thread. The transaction that takes it calls `work` with its row's id."""

        def attempt(sql: Sql) -> list[T]:
            if rows := sql(_TAKE, self.values):
                return [work(sql, rows[0][0])]
            sql(_WAIT, self.values)
            return []

        self.needs_release = True
        delay = 0.002
        while not (results := await self._workers.transact(self.thread, attempt)):
            if time.monotonic() >= self.started + self._wait:
                raise self.busy_error()
            await anyio.sleep(delay * random.uniform(0.5, 1))
            delay = min(delay * 1.5, 0.1)
        self.taken = True
        return results[0]

    async def release(self) -> None:
        """Let go of the thread. If that fails, the lease runs out by itself."""

        def work(sql: Sql) -> None:
            sql(_DELETE_IF_EMPTY, self.values)
            sql(_RELEASE, self.values)

        if self.needs_release:
            with anyio.move_on_after(1, shield=True), suppress(StorageError):
                await self._workers.transact(self.thread, work)

    def busy_error(self) -> ThreadBusyError:
        return ThreadBusyError(
            f"Another run has held thread {self.thread!r} for over {self._wait:g} seconds. Try "
            "again later, or wait longer: with_checkpointer(..., wait=seconds)."
        )


@define
class _Queue:
    """The runs of one event loop that want one thread. It lasts while any of them refers to it."""

    front: anyio.Semaphore = field(factory=lambda: anyio.Semaphore(1))

    async def reach_front(self, wait: float) -> bool:
        with suppress(anyio.WouldBlock):
            self.front.acquire_nowait()
            return True
        with anyio.move_on_after(wait):
            await self.front.acquire()
            return True
        return False


class Leases:
    """Hands out leases, and renews them from an OS thread, which a blocking node cannot stop."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._queues = WeakValueDictionary[tuple[EventLoopToken, str], _Queue]()
        self._active: set[Lease] = set()
        self._stopping = Event()
        self._renewer: Thread | None = None

    def start(self) -> None:
        self._stopping.clear()
        self._renewer = Thread(target=self._keep_renewing, name="loom-leases", daemon=True)
        self._renewer.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._renewer is not None:
            self._renewer.join()

    @asynccontextmanager
    async def lease(self, thread: str, wait: float) -> AsyncIterator[Lease]:
        """Wait for this event loop's earlier runs, then yield a lease that is not yet taken."""
        self._workers.check_process()
        lease = Lease(self._workers, thread, wait)
        queue = self._queues.setdefault((current_token(), thread), _Queue())
        if not await queue.reach_front(wait):
            raise lease.busy_error()
        self._active.add(lease)
        try:
            yield lease
        finally:
            self._active.remove(lease)
            try:
                await lease.release()
            finally:
                queue.front.release()

    def _keep_renewing(self) -> None:
        while not self._stopping.wait(LEASE_SECONDS / 5):
            # Most runs end within moments, and are not worth a write.
            cutoff = time.monotonic() - LEASE_SECONDS / 10
            if due := [lease for lease in self._active.copy() if lease.started < cutoff]:
                with suppress(StorageError):  # A failure shows in the holder's next write.
                    self._renew(due)

    def _renew(self, leases: list[Lease]) -> None:
        values = {
            "names": dumps([lease.thread for lease in leases]).decode(),
            "holders": dumps([str(lease.id) for lease in leases]).decode(),
            "seconds": LEASE_SECONDS,
        }
        self._workers.driver.renew_leases(lambda sql: sql(_RENEW, values))
