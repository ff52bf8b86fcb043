"""The contract that a `Checkpointer` must keep, as checks that need no test framework."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import anyio
from attrs import evolve, frozen

from loom.errors import LoomError
from loom.graph import (
    END,
    START,
    Builder,
    Checkpoint,
    Checkpointer,
    Command,
    Graph,
    Hold,
    Interrupt,
    Location,
    ThreadBusyError,
    Update,
)

_WAIT = 3.0
"""Seconds to wait for a thread that should be free, or about to be."""


class ContractError(LoomError, AssertionError):
    """A checkpointer broke the contract. The message lists each rule that it broke."""


async def check_checkpointer(
    checkpointer: Checkpointer, other: Checkpointer | None = None, *, timeout: float = 30.0
) -> None:
    """Check that a checkpointer does what graphs rely on. Await it from any async test.

    It leaves threads named `loom-contract-...` behind, so give it a test database. It cannot
    check that saves survive a crash, or that the threads of a dead process are released.

    Args:
        checkpointer: The implementation to check, ready for use.
        other: A second one on the same storage, as another process would have. Pass it if
            processes will share the storage, to check that they see and exclude each other.
        timeout: The seconds after which a check counts as stuck.

    Raises:
        ContractError: A rule was broken. Its cause holds the traceback of each failure.
    """
    failures: dict[str, Exception] = {}
    for check in _CHECKS:
        name = f"loom-contract-{secrets.token_hex(8)}"
        try:
            with anyio.move_on_after(timeout) as scope:
                await check(_Thread(name, checkpointer, checkpointer if other is None else other))
            _expect(not scope.cancelled_caught, f"It was stuck for {timeout:g} seconds.")
        except Exception as error:
            failures[check.__name__.strip("_").replace("_", " ")] = error
    if failures:
        lines = "".join(f"\n- {rule}: {_describe(error)}" for rule, error in failures.items())
        raise ContractError(
            f"{type(checkpointer).__name__} broke {len(failures)} of {len(_CHECKS)} rules:{lines}"
        ) from ExceptionGroup("The failures", list(failures.values()))


@frozen
class _Thread:
    """The thread that one check works on, and two ways to reach it."""

    name: str
    checkpointer: Checkpointer
    other: Checkpointer

    @asynccontextmanager
    async def claimed(self, through: Checkpointer, wait: float = _WAIT) -> AsyncIterator[Hold]:
        async with through.hold(self.name, wait) as hold:
            await hold.claim(None)
            yield hold

    async def append(
        self, hold: Hold, checkpoint: Checkpoint, after: Checkpoint | None, *, last: bool = False
    ) -> bool:
        location = self.location(after) if after else None
        return await hold.append(checkpoint, location, step=checkpoint.number, done=last, last=last)

    async def write(self, *data: bytes) -> list[Checkpoint]:
        """Start the thread with one checkpoint for each piece of data."""
        written: list[Checkpoint] = []
        async with self.claimed(self.checkpointer) as hold:
            for number, piece in enumerate(data, 1):
                new, after = _checkpoint(number, piece), written[-1] if written else None
                stored = await self.append(hold, new, after, last=number == len(data))
                _expect(stored, f"append did not return True for checkpoint {number}.")
                written.append(new)
        return written

    async def expect(self, checkpoints: Sequence[Checkpoint]) -> None:
        for reader in (self.checkpointer, self.other):
            found = list(await reader.read(self.name))
            _expect(
                found == list(checkpoints),
                f"read returned {found!r:.200}, in place of {checkpoints!r:.200}.",
            )

    def location(self, checkpoint: Checkpoint) -> Location:
        return Location(self.name, checkpoint.number, checkpoint.stamp)


def _checkpoint(number: int, data: bytes = b"{}") -> Checkpoint:
    # A large odd stamp does not survive being stored as a float.
    return Checkpoint(number, secrets.randbits(62) | 2**62 | 1, data)


def _expect(condition: bool, problem: str) -> None:
    if not condition:
        raise ContractError(problem)


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) if isinstance(error, ContractError) else f"It raised {error!r}."


async def _a_thread_that_was_never_saved_is_empty(thread: _Thread) -> None:
    await thread.expect([])
    async with thread.checkpointer.hold(thread.name, _WAIT) as hold:
        _expect(not await hold.claim(None), "claim returned checkpoints.")
    await thread.expect([])


async def _checkpoints_come_back_unchanged_and_in_order(thread: _Thread) -> None:
    written = await thread.write(bytes(range(256)), b"x" * 300_000, *[b"{}"] * 120)
    await thread.expect(written)
    async with thread.other.hold(thread.name, _WAIT) as hold:
        _expect(list(await hold.claim(None)) == written, "claim and read disagree.")


async def _each_name_is_a_thread_of_its_own(thread: _Thread) -> None:
    endings = ("", "a", "A", "a ", "%", "/../a", "'\";", "é", "e", "線")
    threads = [evolve(thread, name=thread.name + ending) for ending in endings]
    written = [await each.write(each.name.encode()) for each in threads]
    for each, checkpoints in zip(threads, written, strict=True):
        await each.expect(checkpoints)


async def _only_a_known_checkpoint_shortens_a_read(thread: _Thread) -> None:
    written = await thread.write(b"1", b"2", b"3")
    cases = [(_checkpoint(2), [written]), (_checkpoint(9), [written])]
    for index, known in enumerate(written):
        rest = written[index + 1 :]
        cases.append((known, [written, [known, *rest], [known._replace(data=b""), *rest]]))
    for known, allowed in cases:
        async with thread.other.hold(thread.name, _WAIT) as hold:
            claimed = await hold.claim(thread.location(known))
        for found in (claimed, await thread.other.read(thread.name, thread.location(known))):
            _expect(list(found) in allowed, f"With {known!r} known, it returned {found!r}.")


async def _an_append_is_refused_unless_it_follows_the_newest(thread: _Thread) -> None:
    first, second = await thread.write(b"1", b"2")
    async with thread.claimed(thread.other) as hold:
        for after in (None, first, _checkpoint(2)):
            new = _checkpoint(after.number + 1 if after else 1)
            _expect(not await thread.append(hold, new, after), f"It appended after {after!r}.")
    await thread.expect([first, second])
    deleted = evolve(thread, name=f"{thread.name}-deleted")
    async with deleted.claimed(thread.other) as hold:
        stored = await deleted.append(hold, _checkpoint(3), second)
        _expect(not stored, "It appended to a thread that does not exist.")
    await deleted.expect([])


async def _a_repeated_append_succeeds_and_is_stored_once(thread: _Thread) -> None:
    new = _checkpoint(1)
    async with thread.claimed(thread.checkpointer) as hold:
        for attempt in ("first", "second"):
            _expect(await thread.append(hold, new, None), f"The {attempt} append was refused.")
    await thread.expect([new])


async def _an_append_needs_no_claim_or_works_after_one(thread: _Thread) -> None:
    (first,) = await thread.write(b"1")
    new = _checkpoint(2)
    async with thread.other.hold(thread.name, _WAIT) as hold:
        if not await thread.append(hold, new, first):
            await hold.claim(None)
            _expect(await thread.append(hold, new, first), "It was refused after a claim too.")
        await _expect_busy(thread, thread.checkpointer, new)
    await thread.expect([first, new])


async def _a_held_thread_shuts_out_other_runs(thread: _Thread) -> None:
    (first,) = await thread.write(b"1")
    async with thread.claimed(thread.checkpointer):
        for rival in (thread.checkpointer, thread.other):
            await _expect_busy(thread, rival, first)
    await thread.expect([first])


async def _expect_busy(thread: _Thread, rival: Checkpointer, newest: Checkpoint) -> None:
    with suppress(ThreadBusyError):
        async with rival.hold(thread.name, 0.05) as hold:
            stored = await thread.append(hold, _checkpoint(newest.number + 1), newest)
            _expect(not stored, "A second run appended to a held thread.")
            await hold.claim(None)
            raise ContractError("A second run claimed a held thread.")


async def _a_hold_delays_neither_reads_nor_other_threads(thread: _Thread) -> None:
    new = _checkpoint(1)
    async with thread.claimed(thread.checkpointer) as hold:
        await thread.append(hold, new, None)
        await thread.expect([new])
        await evolve(thread, name=f"{thread.name}-neighbour").write(b"1")


async def _an_error_or_a_cancellation_releases_the_thread(thread: _Thread) -> None:
    class NodeFailure(Exception):
        pass

    with suppress(NodeFailure):
        async with thread.claimed(thread.checkpointer):
            raise NodeFailure
        raise ContractError("hold swallowed an error.")
    with anyio.CancelScope() as scope:
        async with thread.claimed(thread.other):
            scope.cancel()
            await anyio.sleep_forever()
    await thread.write(b"1")


async def _waiting_runs_go_one_after_another(thread: _Thread) -> None:
    written: list[Checkpoint] = []

    async def run(through: Checkpointer) -> None:
        async with through.hold(thread.name, 5 * _WAIT) as hold:
            found = await hold.claim(None)
            await anyio.sleep(0.005)
            new = _checkpoint(len(found) + 1)
            stored = await thread.append(hold, new, found[-1] if found else None, last=True)
            _expect(stored, "A run's append was refused, although it had claimed the thread.")
            written.append(new)

    async with anyio.create_task_group() as group:
        for through in (thread.checkpointer, thread.other) * 3:
            group.start_soon(run, through)
    await thread.expect(sorted(written))


@frozen
class _Order:
    notes: tuple[str, ...] = ()


def _note(text: str) -> Update[_Order]:
    return Update(lambda order: _Order((*order.notes, text)))


def _approval_graph(checkpointer: Checkpointer) -> Graph[_Order]:
    async def ship(order: _Order) -> Command[_Order]:
        return _note("shipped") if "approved" in order.notes else Interrupt("Ship it?")

    builder = Builder(_Order).add_node("ship", ship).add_sequence(START, "ship", END)
    return builder.with_checkpointer(checkpointer, wait=_WAIT).build()


async def _a_graph_pauses_and_resumes(thread: _Thread) -> None:
    graph, other = _approval_graph(thread.checkpointer), _approval_graph(thread.other)
    paused = await graph.execute(_note("ordered"), thread=thread.name)
    await other.resume(thread.name, _note("approved"), at=paused.location)
    notes = (await graph.execute(_note("again"), thread=thread.name)).state.notes
    expected = ("ordered", "approved", "shipped", "again", "shipped")
    _expect(notes == expected, f"The state was {notes}, in place of {expected}.")


_CHECKS: tuple[Callable[[_Thread], Awaitable[None]], ...] = (
    _a_thread_that_was_never_saved_is_empty,
    _checkpoints_come_back_unchanged_and_in_order,
    _each_name_is_a_thread_of_its_own,
    _only_a_known_checkpoint_shortens_a_read,
    _an_append_is_refused_unless_it_follows_the_newest,
    _a_repeated_append_succeeds_and_is_stored_once,
    _an_append_needs_no_claim_or_works_after_one,
    _a_held_thread_shuts_out_other_runs,
    _a_hold_delays_neither_reads_nor_other_threads,
    _an_error_or_a_cancellation_releases_the_thread,
    _waiting_runs_go_one_after_another,
    _a_graph_pauses_and_resumes,
)
