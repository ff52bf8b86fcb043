"""Runs blocking transactions off the event loop. Jobs that queue up share one commit."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from time import monotonic
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import EventLoopToken, current_token

from loom.storage.driver import Driver, Sql
from loom.storage.errors import StorageError, UnavailableError

T = TypeVar("T")

MAX_BATCH = 256
MAX_BATCH_SECONDS = 0.25


class _Job:
    """A `single` job is one statement, which needs no transaction around it."""

    __slots__ = ("done", "error", "key", "result", "single", "token", "work", "write")

    def __init__(self, key: str, work: Callable[[Sql], object], write: bool, single: bool) -> None:
        self.key, self.work, self.write, self.single = key, work, write, single
        self.done, self.token = anyio.Event(), current_token()
        self.result: Any = None
        self.error: BaseException | None = None


class Workers:
    """Jobs with one key run in order, even if their callers were cancelled."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._queues: list[SimpleQueue[_Job | None]] = []
        self._threads: list[Thread] = []

    @property
    def running(self) -> bool:
        return bool(self._queues)

    def start(self) -> None:
        self._queues = [SimpleQueue() for _ in range(self.driver.lanes)]
        self._threads = [
            Thread(target=self._serve, args=(queue,), name="loom-storage", daemon=True)
            for queue in self._queues
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Refuse new jobs. `join` then waits for those already queued."""
        queues, self._queues = self._queues, []
        for queue in queues:
            queue.put(None)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    async def run(self, key: str, work: Callable[[Sql], T], *, write: bool = True) -> T:
        result: T = await self._submit(_Job(key, work, write, not write))
        return result

    async def query(
        self, key: str, statement: str, values: Mapping[str, object], *, write: bool = False
    ) -> list[Any]:
        rows: list[Any] = await self._submit(
            _Job(key, lambda sql: sql(statement, values), write, True)
        )
        return rows

    async def _submit(self, job: _Job) -> Any:
        if not self._queues:
            raise StorageError(f"{self.driver.name} is not open. Use it inside `async with`.")
        self._queues[hash(job.key) % len(self._queues)].put(job)
        await job.done.wait()
        if job.error is not None:
            raise job.error
        return job.result

    async def scrub(self) -> None:
        await anyio.to_thread.run_sync(self.driver.scrub)

    def _serve(self, queue: "SimpleQueue[_Job | None]") -> None:
        while self._serve_queued(queue):
            pass

    def _serve_queued(self, queue: "SimpleQueue[_Job | None]") -> bool:
        taken = [queue.get()]
        while len(taken) < MAX_BATCH and not queue.empty():
            taken.append(queue.get())
        # Every process locks rows in the order of their keys, so none deadlocks another.
        jobs = sorted([job for job in taken if job is not None], key=lambda job: job.key)
        while jobs:
            count = self._transact(jobs)
            loops: dict[EventLoopToken, list[_Job]] = {}
            for job in jobs[:count]:
                loops.setdefault(job.token, []).append(job)
            for token, theirs in loops.items():
                with suppress(RuntimeError):  # Their event loop has ended.
                    _call_soon(token)(_wake, theirs)
            del jobs[:count]
        return taken[-1] is not None

    def _transact(self, jobs: list[_Job]) -> int:
        """Settle as many of the jobs as one short transaction has time for, and count them."""

        def work(sql: Sql) -> int:
            deadline = monotonic() + MAX_BATCH_SECONDS
            for count, job in enumerate(jobs, 1):
                job.result = job.work(sql)
                if monotonic() > deadline:
                    return count
            return len(jobs)

        atomic = any(job.write for job in jobs) if len(jobs) > 1 else not jobs[0].single
        try:
            return self.driver.transact(work, atomic)
        except UnavailableError as error:
            for job in jobs:
                job.error = UnavailableError(*error.args)
                job.error.__cause__ = error.__cause__
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].error = error
            else:
                for job in jobs:
                    self._transact([job])
        return len(jobs)


def _call_soon(token: EventLoopToken) -> Callable[..., object]:
    """anyio's own way waits for the call to end, which costs each job two more thread switches."""
    loop: Any = token.native_token
    return getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon  # type: ignore[no-any-return]


def _wake(jobs: list[_Job]) -> None:
    for job in jobs:
        job.done.set()
