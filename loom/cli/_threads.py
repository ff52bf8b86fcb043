"""`loom threads`: stored threads, without the application's code."""

import re
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import anyio

from loom.cli._errors import CommandError
from loom.cli._terminal import confirm, counted, print_json, print_table, printable
from loom.codec import JsonObject
from loom.storage import SqlCheckpointer, ThreadInfo, open_database

T = TypeVar("T")

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def list_threads(address: str, *, as_json: bool) -> None:
    """Print every thread of the database at `address`."""
    threads = _with_checkpointer(address, lambda checkpointer: checkpointer.list_threads())
    if as_json:
        print_json([_fields(thread) for thread in threads])
        return
    if threads:
        rows = [[str(value) for value in _fields(thread).values()] for thread in threads]
        print_table(("Thread", "Status", "Steps", "Last saved"), rows)
    print(f"{counted(len(threads), 'thread')}.")


def show(address: str, thread: str) -> None:
    """Print a thread's status and latest state, as JSON."""

    async def read(checkpointer: SqlCheckpointer) -> JsonObject:
        return {
            **_fields(await _find(checkpointer, thread)),
            "state": await checkpointer.read_state(thread),
        }

    print_json(_with_checkpointer(address, read))


def delete(address: str, thread: str, *, yes: bool) -> None:
    """Delete a thread, after asking unless `yes` is set."""
    found = _with_checkpointer(address, lambda checkpointer: _find(checkpointer, thread))
    _confirm(f"Delete the {_fields(found)['status']} thread {thread!r} for good?", yes)
    _with_checkpointer(address, lambda checkpointer: checkpointer.delete_thread(thread))
    print(printable(f"Deleted {thread!r}."))


def prune(address: str, older_than: str, *, include_unfinished: bool, yes: bool) -> None:
    """Delete the threads older than an age such as "90d", after asking unless `yes` is set."""
    if not (given := re.fullmatch(r"([0-9]{1,5})([smhdw])", older_than)):
        raise CommandError(
            f"--older-than takes a number and a unit (s, m, h, d, w), like 90d, not {older_than!r}."
        )
    age = timedelta(**{_UNITS[given[2]]: int(given[1])})
    asked = datetime.now(UTC)
    threads = _with_checkpointer(address, lambda checkpointer: checkpointer.list_threads())
    old = [thread for thread in threads if asked - thread.updated >= age]
    due = [thread for thread in old if thread.done or include_unfinished]
    if due:
        _confirm(f"Delete {len(due):,} of {counted(len(threads), 'thread')} for good?", yes)
    # Spare the threads that passed the age limit while the user was answering.
    age += datetime.now(UTC) - asked
    if not due:
        # Pruning now could delete a thread that has just finished, without having asked.
        deleted, spared = 0, len(old)
    else:
        pruned = _with_checkpointer(
            address,
            lambda checkpointer: checkpointer.prune(
                older_than=age, include_unfinished=include_unfinished
            ),
        )
        deleted, spared = int(pruned), pruned.spared
    print(f"Deleted {counted(deleted, 'thread')}.")
    if spared and include_unfinished:
        print(f"Spared {counted(spared, 'running thread')}.")
    elif spared:
        print(
            f"Spared {counted(spared, 'unfinished thread')}. "
            "--include-unfinished also deletes those that are not running."
        )


def _with_checkpointer(address: str, work: Callable[[SqlCheckpointer], Awaitable[T]]) -> T:
    """Open the database, do `work`, and close it, so that it is not open during a question."""

    async def run() -> T:
        async with open_database(address, create=False) as database:
            return await work(database.checkpointer)

    return anyio.run(run)


async def _find(checkpointer: SqlCheckpointer, thread: str) -> ThreadInfo:
    # Threads are listed in order of id, and an id sorts after its own prefix, so start there.
    page = await checkpointer.list_threads(after=thread[:-1], limit=1000)
    while page and page[-1].id < thread:
        page = await checkpointer.list_threads(after=page[-1].id, limit=1000)
    for found in page:
        if found.id == thread:
            return found
    raise CommandError(f"There is no thread {thread!r}. `loom threads list` shows them all.")


def _fields(thread: ThreadInfo) -> JsonObject:
    return {
        "thread": thread.id,
        "status": "finished" if thread.done else "unfinished",
        "steps": thread.steps,
        "updated": thread.updated.isoformat(timespec="seconds"),
    }


def _confirm(question: str, yes: bool) -> None:
    if not (yes or confirm(question)):
        raise CommandError("Nothing was deleted. To delete without a question, pass --yes.")
