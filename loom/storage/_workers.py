"""Runs blocking transactions off the event loop. Jobs that queue up share one commit."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from queue import SimpleQueue
from threading import Lock, Thread
from time import monotonic
from typing import Any, cast

import anyio
from anyio.lowlevel import EventLoopToken, current_token
from attrs import Factory, define

from loom.storage._driver import Driver, Sql, T
from loom.storage._errors import StorageError, UnavailableError

MAX_BATCH = 256
MAX_BATCH_SECONDS = 0.25
MAX_BYTES_ON_LOOP = 100_000


@define
class _Job:
    key: str
    work: Callable[[Sql], object]
    writes: bool
    one_statement: bool
    loop: EventLoopToken = Factory(current_token)
    done: anyio.Event = Factory(anyio.Event)
    result: object = None
    error: Exception | None = None


class Workers:
    """The OS threads that talk to the database.

    Jobs with the same key run in the order given, even if their callers were cancelled.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._queues: list[SimpleQueue[_Job | None]] = []
        self._threads: list[Thread] = []
        self._process = os.getpid()
        self._submitting = Lock()  # So that no job is queued behind the signal to stop.

    @property
    def running(self) -> bool:
        return bool(self._queues)

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that started them. A fork copies no threads."""
        return self.running and self._process != os.getpid()

    def check_process(self) -> None:
        if self.inherited:
            raise StorageError(
                f"{self.driver.name} was opened before this process was forked. Open it after "
                "the fork, for example when each worker starts, or make a new one here."
            )

    def start(self) -> None:
        self._process = os.getpid()
        self._queues = [SimpleQueue() for _ in range(self.driver.concurrency)]
        self._threads = [
            Thread(target=self._serve, args=(queue,), name="loom-storage", daemon=True)
            for queue in self._queues
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Refuse new jobs. `join` then waits for those already queued."""
        with self._submitting:
            for queue in self._queues:
                queue.put(None)
            self._queues = []

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    async def transact(
        self, key: str, work: Callable[[Sql], T], *, one_statement: bool = False
    ) -> T:
        """Run `work` in a write transaction. It may be run again if that fails.

        If only `one_statement` of it writes, that statement can be its own transaction.
        """
        job = _Job(key, work, writes=True, one_statement=one_statement)
        return cast(T, await self._submit(job))

    async def read(self, key: str, work: Callable[[Sql], T]) -> T:
        """Run `work`, which writes nothing. Its statements may see different moments."""
        return cast(T, await self._submit(_Job(key, work, writes=False, one_statement=True)))

    async def query(
        self, key: str, statement: str, values: Mapping[str, object], *, writes: bool = False
    ) -> list[Any]:
        """Run one statement and return its rows."""
        job = _Job(key, lambda sql: sql(statement, values), writes, one_statement=True)
        return cast(list[Any], await self._submit(job))

    async def scrub(self) -> None:
        await anyio.to_thread.run_sync(self.driver.scrub)

    async def _submit(self, job: _Job) -> object:
        self.check_process()
        with self._submitting:
            if not self._queues:
                raise StorageError(f"{self.driver.name} is not open. Use it inside `async with`.")
            self._queues[hash(job.key) % len(self._queues)].put(job)
        await job.done.wait()
        if job.error is not None:
            raise job.error
        return job.result

    def _serve(self, queue: SimpleQueue[_Job | None]) -> None:
        # A function of its own, so that an idle worker keeps no finished job's data alive.
        while self._serve_batch(queue):
            pass

    def _serve_batch(self, queue: SimpleQueue[_Job | None]) -> bool:
        """Wait for jobs and run them. Return False once the signal to stop has come."""
        taken = [queue.get()]
        while len(taken) < MAX_BATCH and not queue.empty():
            taken.append(queue.get())
        # Every process locks rows in the order of their keys, so none deadlocks another.
        jobs = sorted([job for job in taken if job is not None], key=lambda job: job.key)
        while jobs:
            count = self._run_together(jobs)
            _wake_callers(jobs[:count])
            del jobs[:count]
        return taken[-1] is not None

    def _run_together(self, jobs: list[_Job]) -> int:
        """Run as many of the jobs as one short transaction has time for, and count them."""

        def work(sql: Sql) -> int:
            deadline = monotonic() + MAX_BATCH_SECONDS
            for count, job in enumerate(jobs, 1):
                job.result = job.work(sql)
                if monotonic() > deadline:
                    return count
            return len(jobs)

        alone = len(jobs) == 1
        atomic = any(job.writes for job in jobs) and not (alone and jobs[0].one_statement)
        try:
            return self.driver.transact(work, atomic=atomic)
        except UnavailableError as error:
            for job in jobs:  # Each caller adds its own traceback, so each needs its own error.
                job.error = UnavailableError(*error.args)
                job.error.__cause__ = error.__cause__
        except Exception as error:
            if alone:
                jobs[0].error = error
            else:  # One job's failure must not fail the others.
                for job in jobs:
                    self._run_together([job])
        return len(jobs)


async def off_loop_if_large(work: Callable[[], T], size: int) -> T:
    """Run `work`, in an OS thread if it costs as much as decoding many bytes."""
    return await anyio.to_thread.run_sync(work) if size > MAX_BYTES_ON_LOOP else work()


def _wake_callers(jobs: list[_Job]) -> None:
    events: defaultdict[EventLoopToken, list[anyio.Event]] = defaultdict(list)
    for job in jobs:
        events[job.loop].append(job.done)
    for token, waiting in events.items():
        # anyio's `from_thread` waits for the loop, so one blocked loop would stop this worker.
        loop: Any = token.native_token
        call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon
        with suppress(RuntimeError):  # The loop has ended.
            call_soon(_set_all, waiting)


def _set_all(events: list[anyio.Event]) -> None:
    for event in events:
        event.set()
