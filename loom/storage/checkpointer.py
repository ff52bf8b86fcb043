"""The graph's checkpointer on SQL, and the care of stored threads."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime, timedelta
from zlib import crc32

import anyio
from attrs import frozen

from loom.codec import Json
from loom.errors import ConfigError
from loom.graph import Checkpoint, Hold, Location, ThreadCache, fold_checkpoints, replay_state
from loom.graph.errors import check_positive
from loom.storage.driver import Sql
from loom.storage.leases import Leases
from loom.storage.rows import check_name, delete_threads, read_checkpoints
from loom.storage.workers import Workers

_LIST = """
    SELECT name, updated, done, step FROM loom_threads
    WHERE number > 0 AND name > :after ORDER BY name LIMIT :limit"""
_EXPIRED = """
    SELECT id, name, number FROM loom_threads
    WHERE id > :after AND updated <= :cutoff AND (done OR :unfinished)
        AND (holder IS NULL OR held_until < {NOW})
    ORDER BY id LIMIT 200 {LOCK_ROWS}"""
_REPLACE = """
    UPDATE loom_checkpoints SET data = :data, crc = :crc
    WHERE thread = (SELECT id FROM loom_threads WHERE name = :name)
        AND number = :number AND stamp = :stamp
    RETURNING thread"""


@frozen
class ThreadInfo:
    id: str
    updated: datetime
    done: bool
    steps: int


class SqlCheckpointer:
    """Nothing here needs the application's types."""

    def __init__(self, workers: Workers, leases: Leases) -> None:
        self._workers, self._leases = workers, leases
        self.cache = ThreadCache.of(self)

    def hold(self, thread: str, wait: float) -> AbstractAsyncContextManager[Hold]:
        return self._leases.hold(thread, wait)

    async def read(self, thread: str, known: Location | None = None) -> Sequence[Checkpoint]:
        check_name(thread)
        return await self._workers.run(
            thread, lambda sql: read_checkpoints(sql, thread, known), write=False
        )

    async def read_state(self, thread: str) -> Json:
        """The thread's latest state as JSON data, or None if there is no such thread."""
        checkpoints = await self.read(thread)
        return await anyio.to_thread.run_sync(replay_state, thread, checkpoints)

    async def list_threads(self, *, limit: int | None = None, after: str = "") -> list[ThreadInfo]:
        """Threads in the order of their ids. For the next page, pass the last id as `after`."""
        check_positive("limit", limit)
        values = {"after": after, "limit": limit or 2**62}
        rows = await self._workers.query("", _LIST, values)
        return [
            ThreadInfo(name, datetime.fromtimestamp(updated, UTC), bool(done), steps)
            for name, updated, done, steps in rows
        ]

    async def delete_thread(self, thread: str, *, wait: float = 60.0) -> bool:
        """Whether there was such a thread. If a run holds it, this waits its turn."""

        def delete(sql: Sql, row: int) -> bool:
            ((number,),) = sql("SELECT number FROM loom_threads WHERE id = :id", {"id": row})
            delete_threads(sql, [row])
            return bool(number)

        async with self._leases.hold(thread, wait) as lease:
            existed = await lease.claim_for(delete)
            self.cache.discard(thread)
        await self._workers.scrub()
        return existed

    async def prune(self, *, older_than: timedelta, include_unfinished: bool = False) -> int:
        """Delete the threads last saved that long ago, and count them. Running ones stay."""
        if not isinstance(older_than, timedelta) or older_than < timedelta(0):
            raise ConfigError(f"older_than is a timedelta of zero or more, not {older_than!r}.")
        ((now,),) = await self._workers.query("", "SELECT {NOW}", {})
        cutoff = now - older_than.total_seconds()
        values = {"after": 0, "cutoff": cutoff, "unfinished": bool(include_unfinished)}

        def delete_some(sql: Sql) -> list[tuple[int, str, int]]:
            rows = sql(_EXPIRED, values)
            delete_threads(sql, [row[0] for row in rows])
            return rows

        count = 0
        while rows := await self._workers.run("", delete_some):
            values["after"] = rows[-1][0]
            for _, thread, checkpoints in rows:
                self.cache.discard(thread)
                count += checkpoints > 0
        await self._workers.scrub()
        return count

    async def prune_checkpoints(self, thread: str, *, keep: int = 1) -> int:
        """Delete all but a thread's newest checkpoints, and count them. It may be running."""
        check_positive("keep", keep)
        checkpoints = await self.read(thread)
        count = len(checkpoints) - keep
        if count < 1:
            return 0
        oldest = await anyio.to_thread.run_sync(fold_checkpoints, thread, checkpoints[: count + 1])
        values = {**oldest._asdict(), "name": thread, "crc": crc32(oldest.data)}

        def replace(sql: Sql) -> int:
            for (row,) in sql(_REPLACE, values):
                sql(
                    "DELETE FROM loom_checkpoints WHERE thread = :id AND number < :number",
                    {"id": row, "number": oldest.number},
                )
                return count
            return 0

        deleted = await self._workers.run(thread, replace)
        await self._workers.scrub()
        return deleted
