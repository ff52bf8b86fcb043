"""The contract suite passes sound checkpointers, and names the rule that a broken one breaks."""

import subprocess
import sys
from collections import defaultdict
from contextlib import asynccontextmanager

import anyio
import pytest

from loom.graph import ThreadBusyError
from loom.testing import ContractError, _checkpointer, check_checkpointer


class InMemory:
    """What the docstring of `Checkpointer` describes: a list and a lock for each thread."""

    def __init__(self):
        self.threads = defaultdict(list)
        self.locks = defaultdict(lambda: anyio.Semaphore(1))

    @asynccontextmanager
    async def hold(self, thread, wait):
        await self.lock(thread, wait)
        try:
            yield InMemoryHold(self, thread)
        finally:
            self.locks[thread].release()

    async def lock(self, thread, wait):
        with anyio.move_on_after(wait):
            return await self.locks[thread].acquire()
        raise ThreadBusyError(thread)

    async def read(self, thread, known=None):
        return list(self.threads[thread])

    def append(self, thread, checkpoint, after):
        saved = self.threads[thread]
        if checkpoint in saved:
            return True
        if (saved[-1][:2] if saved else None) != (after and (after.checkpoint, after.stamp)):
            return False
        saved.append(checkpoint)
        return True


class InMemoryHold:
    def __init__(self, owner, thread):
        self.owner, self.thread = owner, thread

    async def claim(self, known):
        return await self.owner.read(self.thread, known)

    async def append(self, checkpoint, after, *, step, done, last):
        return self.owner.append(self.thread, checkpoint, after)


class NeverLocks(InMemory):
    async def lock(self, thread, wait):
        pass


class WaitsForEver(InMemory):
    async def lock(self, thread, wait):
        await self.locks[thread].acquire()


class HasOneLock(InMemory):
    def __init__(self):
        super().__init__()
        lock = anyio.Semaphore(1)
        self.locks = defaultdict(lambda: lock)


class KeepsTheLockAfterAnError(InMemory):
    @asynccontextmanager
    async def hold(self, thread, wait):
        await self.lock(thread, wait)
        yield InMemoryHold(self, thread)
        self.locks[thread].release()


class IgnoresAfter(InMemory):
    def append(self, thread, checkpoint, after):
        if checkpoint not in self.threads[thread]:
            self.threads[thread].append(checkpoint)
        return True


class RefusesARepeat(InMemory):
    def append(self, thread, checkpoint, after):
        return checkpoint not in self.threads[thread] and super().append(thread, checkpoint, after)


class RoundsStamps(InMemory):
    async def read(self, thread, known=None):
        return [each._replace(stamp=int(float(each.stamp))) for each in self.threads[thread]]


class SortsNumbersAsText(InMemory):
    async def read(self, thread, known=None):
        return sorted(self.threads[thread], key=lambda each: str(each.number))


class TrustsTheKnownNumber(InMemory):
    async def read(self, thread, known=None):
        return self.threads[thread][known.checkpoint - 1 if known else 0 :]


class IgnoresCase(InMemory):
    async def read(self, thread, known=None):
        return await super().read(thread.lower())

    def append(self, thread, checkpoint, after):
        return super().append(thread.lower(), checkpoint, after)


async def test_both_databases_keep_the_contract(db, other):
    await check_checkpointer(db.checkpointer, other.checkpointer)


async def test_a_list_and_a_lock_keep_the_contract():
    await check_checkpointer(InMemory())


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("broken", "rule"),
    [
        (NeverLocks, "shuts out other runs"),
        (WaitsForEver, "shuts out other runs: It was stuck"),
        (HasOneLock, "delays neither reads nor other threads"),
        (KeepsTheLockAfterAnError, "releases the thread"),
        (IgnoresAfter, "unless it follows the newest"),
        (RefusesARepeat, "a repeated append"),
        (RoundsStamps, "unchanged and in order"),
        (SortsNumbersAsText, "unchanged and in order"),
        (TrustsTheKnownNumber, "only a known checkpoint"),
        (IgnoresCase, "each name"),
    ],
)
async def test_a_broken_checkpointer_is_told_the_rule(broken, rule, monkeypatch, anyio_backend):
    monkeypatch.setattr(_checkpointer, "_WAIT", 0.1)
    with pytest.raises(ContractError, match=rule):
        await check_checkpointer(broken(), timeout=0.5)


async def test_a_lock_that_other_processes_cannot_see_is_found():
    first, second = InMemory(), InMemory()
    second.threads = first.threads
    with pytest.raises(ContractError, match="shuts out other runs"):
        await check_checkpointer(first, second)


def test_the_suite_needs_no_test_framework():
    script = "import sys, loom.testing; sys.exit('pytest' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
