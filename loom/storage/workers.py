"""Runs blocking transactions off the event loop. Jobs that queue up share one commit."""

from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

import anyio
from anyio.from_thread import run_sync
from anyio.lowlevel import EventLoopToken, current_token

from loom.storage.driver import Driver, Sql
from loom.storage.errors import StorageError, UnavailableError

T = TypeVar("T")

MAX_BATCH = 256


class _Job:
    __slots__ = ("done", "error", "key", "result", "token", "work", "write")

    def __init__(self, key: str, work: Callable[[Sql], object], write: bool) -> None:
        self.key, self.work, self.write = key, work, write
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
        if not self._queues:
            raise StorageError(f"{self.driver.name} is not open. Use it inside `async with`.")
        job = _Job(key, work, write)
        self._queues[hash(key) % len(self._queues)].put(job)
        await job.done.wait()
        if job.error is not None:
            raise job.error
        result: T = job.result
        return result

    async def scrub(self) -> None:
        await anyio.to_thread.run_sync(self.driver.scrub)

    def _serve(self, queue: "SimpleQueue[_Job | None]") -> None:
        while self._serve_batch(queue):
            pass

    def _serve_batch(self, queue: "SimpleQueue[_Job | None]") -> bool:
        taken = [queue.get()]
        while len(taken) < MAX_BATCH and not queue.empty():
            taken.append(queue.get())
        jobs = [job for job in taken if job is not None]
        if jobs:
            # Every process locks rows in the order of their keys, so none deadlocks another.
            self._transact(sorted(jobs, key=lambda job: job.key))
        loops: dict[EventLoopToken, list[_Job]] = {}
        for job in jobs:
            loops.setdefault(job.token, []).append(job)
        for token, theirs in loops.items():
            with suppress(RuntimeError):  # Their event loop has ended.
                run_sync(_wake, theirs, token=token)
        return len(jobs) == len(taken)

    def _transact(self, jobs: list[_Job]) -> None:
        def work(sql: Sql) -> None:
            for job in jobs:
                job.result = job.work(sql)

        try:
            self.driver.transact(work, any(job.write for job in jobs))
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


def _wake(jobs: list[_Job]) -> None:
    for job in jobs:
        job.done.set()
