"""One run per thread: a queue inside the process, and a lease in the database between them."""

import os
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from threading import Event, Thread
from zlib import crc32

import anyio

from loom.codec import dumps
from loom.graph import Checkpoint, Location, ThreadBusyError
from loom.storage.driver import Sql, T
from loom.storage.errors import StorageError
from loom.storage.rows import check_name, read_checkpoints
from loom.storage.workers import Workers

LEASE = 6.0
"""Seconds for which a thread stays held after its holder was last heard from."""

# A waiter from another process goes first, so that a busy process cannot starve it.
_FREE = """(t.holder IS NULL OR t.held_until < {NOW})
    AND (t.waiter IS NULL OR t.waiter = :me OR t.waits_until < {NOW})"""
_CLAIM = f"""
    INSERT INTO loom_threads AS t (name, updated, holder, held_until)
    VALUES (:name, {{NOW}}, :me, {{NOW}} + :lease)
    ON CONFLICT (name) DO UPDATE
    SET holder = :me, held_until = excluded.held_until, waiter = NULLIF(t.waiter, :me)
    WHERE t.holder = :me OR {_FREE}
    RETURNING id"""
_WAIT = """
    UPDATE loom_threads SET waiter = :me, waits_until = {NOW} + 1
    WHERE name = :name AND (waiter IS NULL OR waits_until < {NOW}
        OR waiter = :me AND waits_until < {NOW} + 0.5)"""
_ADVANCE = f"""
    UPDATE loom_threads AS t
    SET number = :number, stamp = :stamp, step = :step, done = :done, updated = {{NOW}},
        holder = :holder, held_until = {{NOW}} + :lease
    WHERE name = :name AND stamp = :after AND (holder = :me OR :first AND {_FREE})
    RETURNING id"""
_INSERT = "INSERT INTO loom_checkpoints VALUES (:id, :number, :stamp, :crc, :data)"
_LANDED = """
    SELECT 1 FROM loom_threads t JOIN loom_checkpoints c ON c.thread = t.id
    WHERE t.name = :name AND c.number = :number AND c.stamp = :stamp"""
# One statement for all: beside a busy event loop, each costs a wait for the interpreter's lock.
_RENEW = """
    UPDATE loom_threads SET held_until = {NOW} + :lease WHERE id IN (
        SELECT id FROM loom_threads
        WHERE name IN ({ITEMS_OF}(CAST(:names AS {JSON})))
            AND CAST(holder AS TEXT) IN ({ITEMS_OF}(CAST(:holders AS {JSON})))
        {LOCK_ROWS})"""
_RELEASE = (
    "DELETE FROM loom_threads WHERE name = :name AND holder = :me AND number = 0",
    """UPDATE loom_threads SET holder = NULLIF(holder, :me), waiter = NULLIF(waiter, :me)
    WHERE name = :name AND (holder = :me OR waiter = :me)""",
)


class Lease:
    """The graph's `Hold`. `engaged` is set while the database may name this run."""

    def __init__(self, workers: Workers, thread: str, wait: float) -> None:
        self._workers, self.thread, self._wait = workers, thread, wait
        self.since = time.monotonic()
        self.values = {"name": thread, "me": int.from_bytes(os.urandom(8)) >> 1, "lease": LEASE}
        self.engaged = self._taken = False

    @property
    def patience(self) -> float:
        return self.since + self._wait - time.monotonic()

    def busy(self) -> ThreadBusyError:
        return ThreadBusyError(
            f"Another run has held thread {self.thread!r} for over {self._wait:g} seconds. Try "
            "again later, or wait longer: with_checkpointer(..., wait=seconds)."
        )

    async def claim(self, known: Location | None) -> Sequence[Checkpoint]:
        return await self.claim_for(lambda sql, _: read_checkpoints(sql, self.thread, known))

    async def claim_for(self, work: Callable[[Sql, int], T]) -> T:
        """Wait for the thread, and do `work` on its id in the transaction that takes it."""

        def attempt(sql: Sql) -> list[T]:
            if taken := sql(_CLAIM, self.values):
                return [work(sql, taken[0][0])]
            sql(_WAIT, self.values)
            return []

        self.engaged, delay = True, 0.002
        while not (results := await self._workers.run(self.thread, attempt)):
            if self.patience <= 0:
                raise self.busy()
            await anyio.sleep(delay * random.uniform(0.5, 1))
            delay = min(delay * 1.5, 0.1)
        self._taken = True
        return results[0]

    async def append(
        self, checkpoint: Checkpoint, after: Location | None, *, step: int, done: bool, last: bool
    ) -> bool:
        values = {
            **self.values,
            "number": checkpoint.number,
            "stamp": checkpoint.stamp,
            "data": checkpoint.data,
            "crc": crc32(checkpoint.data),
            "after": after.stamp if after else 0,
            "step": step,
            "done": done,
            "holder": None if last else self.values["me"],
            "first": not self._taken,
        }

        def write(sql: Sql) -> bool:
            if advanced := sql(_ADVANCE, values):
                sql(_INSERT, {**values, "id": advanced[0][0]})
            return bool(advanced or sql(_LANDED, values))

        self.engaged = True
        if stored := await self._workers.run(self.thread, write):
            self._taken, self.engaged = True, not last
        return stored

    async def release(self) -> None:
        # If this fails, the lease runs out by itself.
        with anyio.move_on_after(1, shield=True), suppress(StorageError):
            await self._workers.run(
                self.thread, lambda sql: [sql(s, self.values) for s in _RELEASE]
            )


class Leases:
    """Renews leases from a thread of its own, so a node that blocks the event loop keeps its."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._turns: dict[str, anyio.Semaphore] = {}
        self._held: dict[str, Lease] = {}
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
    async def hold(self, thread: str, wait: float) -> AsyncIterator[Lease]:
        check_name(thread)
        lease = Lease(self._workers, thread, wait)
        if (turn := self._turns.get(thread)) is None:
            turn = self._turns[thread] = anyio.Semaphore(0)
        else:
            await self._queue(lease, turn)
        self._held[thread] = lease
        try:
            yield lease
        finally:
            del self._held[thread]
            try:
                if lease.engaged:
                    await lease.release()
            finally:
                turn.release()
                self._forget_idle(thread, turn)

    async def _queue(self, lease: Lease, turn: anyio.Semaphore) -> None:
        try:
            with anyio.move_on_after(lease.patience):
                return await turn.acquire()
            raise lease.busy()
        except BaseException:
            self._forget_idle(lease.thread, turn)
            raise

    def _forget_idle(self, thread: str, turn: anyio.Semaphore) -> None:
        if turn.value and self._turns.get(thread) is turn:
            del self._turns[thread]

    def _keep_renewing(self) -> None:
        while not self._stopping.wait(LEASE / 5):
            since = time.monotonic() - LEASE / 10
            if due := [held for held in self._held.copy().values() if held.since < since]:
                with suppress(StorageError):  # A failure shows in the holder's next write.
                    self._renew(due)

    def _renew(self, leases: list[Lease]) -> None:
        values = {
            "names": dumps([lease.thread for lease in leases]).decode(),
            "holders": dumps([str(lease.values["me"]) for lease in leases]).decode(),
            "lease": LEASE,
        }
        self._workers.driver.transact(lambda sql: sql(_RENEW, values), False)
