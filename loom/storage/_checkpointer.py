"""The graph's checkpointer on SQL, and the care of stored threads."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from typing import Self
from zlib import crc32

import anyio
from attrs import frozen

from loom.codec import Json
from loom.errors import ConfigError
from loom.graph import Checkpoint, Hold, Location, ThreadCache, fold_checkpoints, replay_state
from loom.storage._driver import Sql
from loom.storage._errors import FormatError, check_positive
from loom.storage._leases import IS_FREE, Lease, Leases
from loom.storage._workers import Workers

MAX_NAME_BYTES = 1000
# The highest character has four bytes, so no name's ending sorts after this.
_HIGHEST_ENDING = "\U0010ffff" * (MAX_NAME_BYTES // 4)

# One statement, so that it sees one moment whatever is being written or pruned.
_READ = """
    SELECT c.number, c.stamp, c.crc,
           CASE WHEN c.number = :number AND c.stamp = :stamp THEN NULL ELSE c.data END, t.stamp
    FROM loom_threads t LEFT JOIN loom_checkpoints c ON c.thread = t.id AND c.number >= COALESCE(
        (SELECT k.number FROM loom_checkpoints k
         WHERE k.thread = t.id AND k.number = :number AND k.stamp = :stamp), 0)
    WHERE t.name = :name AND t.number > 0
    ORDER BY c.number"""
_ADVANCE = f"""
    UPDATE loom_threads AS t
    SET number = :number, stamp = :stamp, step = :step, done = :done, updated = {{NOW}},
        holder = :holder, held_until = {{NOW}} + :seconds
    WHERE name = :name AND stamp = :after AND (holder = :me OR :may_take AND {IS_FREE})
    RETURNING id"""
_INSERT = "INSERT INTO loom_checkpoints VALUES (:id, :number, :stamp, :crc, :data)"
_ADVANCE_AND_INSERT = f"""
    WITH advanced AS ({_ADVANCE})
    INSERT INTO loom_checkpoints SELECT id, :number, :stamp, :crc, :data FROM advanced
    RETURNING thread"""
_IS_STORED = """
    SELECT 1 FROM loom_threads t JOIN loom_checkpoints c ON c.thread = t.id
    WHERE t.name = :name AND c.number = :number AND c.stamp = :stamp"""
_LIST = """
    SELECT name, updated, done, step FROM loom_threads
    WHERE number > 0 AND name > :after AND name BETWEEN :prefix AND :prefix_end
    ORDER BY name LIMIT :limit"""
_EXPIRED = """
    SELECT id, name FROM loom_threads
    WHERE id > :after AND updated <= :cutoff AND (done OR :unfinished)
        AND (holder IS NULL OR held_until < {NOW})
    ORDER BY id LIMIT 200 {LOCK_ROWS}"""
_COUNT_OLD = "SELECT count(*) FROM loom_threads WHERE number > 0 AND updated <= :cutoff"
_REPLACE = """
    UPDATE loom_checkpoints SET data = :data, crc = :crc
    WHERE thread = (SELECT id FROM loom_threads WHERE name = :name)
        AND number = :number AND stamp = :stamp
    RETURNING thread"""
_DELETE_BEFORE = "DELETE FROM loom_checkpoints WHERE thread = :id AND number < :number"


@frozen
class ThreadInfo:
    """A stored thread, as `SqlCheckpointer.list_threads` describes it.

    Attributes:
        id: The thread's name.
        updated: When it was last saved, by the database's clock.
        done: Whether its last run finished. False if it is running, paused or ended in an error.
        steps: How many steps it has taken.
    """

    id: str
    updated: datetime
    done: bool
    steps: int


class Pruned(int):
    """The number of threads that `SqlCheckpointer.prune` deleted.

    Attributes:
        spared: How many threads were old enough, but stayed because they are unfinished
            (paused, or ended in an error) or running.
    """

    spared: int

    def __new__(cls, deleted: int, spared: int = 0) -> Self:
        pruned = super().__new__(cls, deleted)
        pruned.spared = spared
        return pruned


class SqlCheckpointer:
    """A database's `Checkpointer`, which also lists, reads and deletes its threads.

    Nothing here needs the application's types. Every method can raise `StorageError`. On SQLite,
    the methods that delete then rewrite the file, so that no trace of the data stays in it.

    Attributes:
        cache: The threads that graphs keep decoded in this process.
    """

    def __init__(self, workers: Workers, leases: Leases) -> None:
        self._workers = workers
        self._leases = leases
        self.cache = ThreadCache.of(self)

    @asynccontextmanager
    async def hold(self, thread: str, wait: float) -> AsyncIterator[Hold]:
        """Reserve a thread for one run, as `Checkpointer.hold` describes."""
        _check_name(thread)
        async with self._leases.lease(thread, wait) as lease:
            yield _SqlHold(self._workers, lease)

    async def read(self, thread: str, known: Location | None = None) -> Sequence[Checkpoint]:
        """Return a thread's checkpoints, as `Checkpointer.read` describes.

        Raises:
            FormatError: A checkpoint is missing or does not match its checksum.
        """
        _check_name(thread)
        return await self._workers.read(thread, lambda sql: _read(sql, thread, known))

    async def read_state(self, thread: str) -> Json:
        """Return a thread's latest state as JSON data, or None if there is no such thread."""
        return await anyio.to_thread.run_sync(replay_state, thread, await self.read(thread))

    async def list_threads(
        self, *, prefix: str = "", limit: int | None = None, after: str = ""
    ) -> list[ThreadInfo]:
        """List the threads whose ids start with `prefix`, in the order of their ids.

        For the next page, pass the last id as `after`.
        """
        check_positive("limit", limit)
        if prefix != "":
            _check_name(prefix)
        span = {"prefix": prefix, "prefix_end": prefix + _HIGHEST_ENDING, "after": after}

        def read(sql: Sql) -> list[ThreadInfo]:
            rows = sql(_LIST, {**span, "limit": limit or 2**62})
            return [
                ThreadInfo(name, datetime.fromtimestamp(updated, UTC), bool(done), steps)
                for name, updated, done, steps in rows
            ]

        return await self._workers.read("", read)

    async def delete_thread(self, thread: str, *, wait: float = 60.0) -> bool:
        """Erase a thread with all its checkpoints, and return whether it existed.

        Raises:
            ThreadBusyError: A run still held the thread after `wait` seconds.
        """
        _check_name(thread)
        existed = await self._erase_when_free(thread, wait)
        await self._workers.scrub()
        return existed

    async def delete_threads(self, prefix: str, *, wait: float = 60.0) -> int:
        """Erase every thread whose id starts with `prefix`, and return how many there were.

        End the prefix with your separator: "c7" also matches "c70/1", and "c7/" does not.

        Raises:
            ConfigError: `prefix` is empty.
            ThreadBusyError: A run still held one of the threads after `wait` seconds.
        """
        if not prefix:
            raise ConfigError("delete_threads needs a prefix. An empty one matches every thread.")
        threads = await self.list_threads(prefix=prefix)
        try:
            return sum([await self._erase_when_free(thread.id, wait) for thread in threads])
        finally:
            await self._workers.scrub()

    async def prune(self, *, older_than: timedelta, include_unfinished: bool = False) -> Pruned:
        """Erase the threads that were last saved at least `older_than` ago.

        A running thread always stays. One that is paused or ended in an error stays too, unless
        `include_unfinished` is set.

        Returns:
            The number of threads deleted. Its `spared` is the number of old threads that stayed.
        """
        if not isinstance(older_than, timedelta) or older_than < timedelta(0):
            raise ConfigError(f"older_than is a timedelta of zero or more, not {older_than!r}.")
        ((now,),) = await self._workers.query("", "SELECT {NOW}", {})
        cutoff = now - older_than.total_seconds()
        values = {"after": 0, "cutoff": cutoff, "unfinished": bool(include_unfinished)}

        def erase_some(sql: Sql) -> list[tuple[int, str, bool]]:
            return [(row, thread, self._erase(sql, row)) for row, thread in sql(_EXPIRED, values)]

        deleted = 0
        while erased := await self._workers.transact("", erase_some):
            for row, thread, existed in erased:
                values["after"] = row
                self.cache.discard(thread)
                deleted += existed
        await self._workers.scrub()
        ((spared,),) = await self._workers.query("", _COUNT_OLD, values)
        return Pruned(deleted, spared)

    async def prune_checkpoints(self, thread: str, *, keep: int = 1) -> int:
        """Erase all but a thread's `keep` newest checkpoints, and return how many went.

        The thread's state does not change, and it may be running.
        """
        check_positive("keep", keep)
        checkpoints = await self.read(thread)
        count = len(checkpoints) - keep
        if count < 1:
            return 0
        oldest = await anyio.to_thread.run_sync(fold_checkpoints, thread, checkpoints[: count + 1])

        def replace(sql: Sql) -> bool:
            rows = sql(_REPLACE, {**_columns(oldest), "name": thread})
            if rows:  # There are none if the thread was deleted or pruned further meanwhile.
                sql(_DELETE_BEFORE, {"id": rows[0][0], "number": oldest.number})
                self._workers.driver.require_rewrite()
            return bool(rows)

        replaced = await self._workers.transact(thread, replace)
        await self._workers.scrub()
        return count if replaced else 0

    async def _erase_when_free(self, thread: str, wait: float) -> bool:
        async with self._leases.lease(thread, wait) as lease:
            existed = await lease.take(self._erase)
            self.cache.discard(thread)
        return existed

    def _erase(self, sql: Sql, row: int) -> bool:
        """Delete the thread in a row of `loom_threads`. Return whether it had ever been saved."""
        sql("DELETE FROM loom_checkpoints WHERE thread = :id", {"id": row})
        ((number,),) = sql("DELETE FROM loom_threads WHERE id = :id RETURNING number", {"id": row})
        self._workers.driver.require_rewrite()
        return bool(number)


@frozen
class _SqlHold:
    """The graph's `Hold`. Its first `claim` or successful `append` takes the lease."""

    workers: Workers
    lease: Lease

    async def claim(self, known: Location | None) -> Sequence[Checkpoint]:
        return await self.lease.take(lambda sql, _: _read(sql, self.lease.thread, known))

    async def append(
        self, checkpoint: Checkpoint, after: Location | None, *, step: int, done: bool, last: bool
    ) -> bool:
        lease = self.lease
        values = {
            **lease.values,
            **_columns(checkpoint),
            "after": after.stamp if after else 0,
            "step": step,
            "done": done,
            "holder": None if last else lease.id,
            "may_take": not lease.taken,
        }
        chained = self.workers.driver.chains_writes

        def write(sql: Sql) -> bool:
            rows = sql(_ADVANCE_AND_INSERT if chained else _ADVANCE, values)
            if rows and not chained:
                sql(_INSERT, {**values, "id": rows[0][0]})
            # An earlier attempt may have been committed, and its reply lost.
            return bool(rows or sql(_IS_STORED, values))

        lease.needs_release = True
        stored = await self.workers.transact(lease.thread, write, one_statement=chained)
        if stored:
            lease.taken = True
            lease.needs_release = not last
        return stored


def _check_name(thread: str) -> None:
    if not isinstance(thread, str) or not thread:
        raise ConfigError(f"A thread's name is a string that is not empty, unlike {thread!r}.")
    encoded = thread.encode("utf-8", "replace")
    if len(encoded) > MAX_NAME_BYTES or "\0" in thread or encoded.decode() != thread:
        raise ConfigError(
            f"A thread's name has at most {MAX_NAME_BYTES:,} bytes, and no NUL or lone surrogate."
        )


def _columns(checkpoint: Checkpoint) -> dict[str, object]:
    return {**checkpoint._asdict(), "crc": crc32(checkpoint.data)}


def _read(sql: Sql, thread: str, known: Location | None) -> list[Checkpoint]:
    number, stamp = (known.checkpoint, known.stamp) if known else (0, 0)
    checkpoints: list[Checkpoint] = []
    rows = sql(_READ, {"name": thread, "number": number, "stamp": stamp})
    for number, stamp, crc, data, _ in rows:
        intact = data is None or (isinstance(data, bytes) and crc32(data) == crc)
        if not intact or (checkpoints and number != checkpoints[-1].number + 1):
            raise _damaged(thread)
        checkpoints.append(Checkpoint(number, stamp, data or b""))
    if rows and checkpoints[-1].stamp != rows[-1][-1]:  # The thread's row names its newest stamp.
        raise _damaged(thread)
    return checkpoints


def _damaged(thread: str) -> FormatError:
    return FormatError(
        f"Thread {thread!r} is damaged: a checkpoint is missing or altered. Restore the "
        "database from a backup, or delete the thread."
    )
