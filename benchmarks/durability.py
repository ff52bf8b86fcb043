"""Kills, contention, a full disk and a lost server. The tests run these at a smaller size."""

import multiprocessing
import random
import resource
import time
from collections.abc import Iterable
from multiprocessing.connection import Connection

import anyio
from attrs import evolve, frozen

from benchmarks.databases import backends, empty_database, own_server
from benchmarks.harness import Row
from loom.graph import END, START, Builder, Checkpointer, Graph, Node, Update, runtime
from loom.storage import StorageError, open_database

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__, "psycopg"])

ROUND = ("open", "left", "right", "close")


@frozen
class Work:
    done: tuple[str, ...] = ()
    rounds: int = 10**9


def note(entry: str) -> Update[Work]:
    return Update(lambda work: evolve(work, done=(*work.done, entry)))


def rounds_graph(checkpointer: Checkpointer, report: Connection | None = None) -> Graph[Work]:
    """A loop with two parallel branches. Each node reports how much it knows to be saved."""

    def node(name: str) -> Node[Work]:
        async def run(work: Work) -> Update[Work]:
            if report:
                report.send(len(work.done))
            return note(name)

        return run

    builder = Builder(Work).with_checkpointer(checkpointer).with_max_steps(10**9)
    for name in ROUND:
        builder.add_node(name, node(name))
    builder.add_sequence(START, "open", "left", "close").add_sequence("open", "right", "close")
    routes = {True: "open", False: END}
    return builder.add_route_edge("close", lambda w: len(w.done) < 4 * w.rounds, routes).build()


def work_until_stopped(address: str, thread: str, report: Connection, room: int = 0) -> None:
    async def main() -> None:
        async with open_database(address) as db:
            if room:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            try:
                await rounds_graph(db.checkpointer, report).execute(Work(), thread=thread)
            except StorageError as error:
                report.send(str(error))

    anyio.run(main)


def start_worker(address: str, thread: str, room: int = 0):
    """The process, once its first node is running, and the pipe that it reports on."""
    receiver, sender = processes.Pipe(duplex=False)
    worker = processes.Process(target=work_until_stopped, args=(address, thread, sender, room))
    worker.start()
    sender.close()
    receiver.recv()
    return worker, receiver


def reports(receiver: Connection) -> list:
    received = [0]
    with receiver:
        try:
            while True:
                received.append(receiver.recv())
        except EOFError:
            return received


async def finish(address: str, saved: dict[str, int]) -> int:
    """Resume each thread, check that every step ran once, and count the steps that were lost."""
    lost = 0
    async with open_database(address) as db:
        graph = rounds_graph(db.checkpointer)
        for thread, count in saved.items():
            lost += max(0, count - len((await graph.load(thread)).state.done))
            stop = Update[Work](lambda work: evolve(work, rounds=len(work.done) // 4 + 2))
            work = (await graph.resume(thread, stop)).state
            found = [sorted(work.done[i : i + 4]) for i in range(0, len(work.done), 4)]
            assert found == [sorted(ROUND)] * work.rounds
    return lost


def kills(address: str, count: int) -> tuple[int, float]:
    """The finished steps lost, and the seconds from the last kill until its thread had resumed."""
    chance, saved = random.Random(1), {}
    for index in range(count):
        worker, receiver = start_worker(address, f"t{index}")
        time.sleep(chance.uniform(0, 0.05))
        worker.kill()
        killed = time.monotonic()
        worker.join()
        saved[f"t{index}"] = max(reports(receiver))
    lost = anyio.run(finish, address, dict([saved.popitem()]))
    waited = time.monotonic() - killed
    return lost + anyio.run(finish, address, saved), waited


def turn_graph(checkpointer: Checkpointer) -> Graph[Work]:
    async def echo(work: Work) -> Update[Work]:
        await anyio.sleep(0.001)
        return note(f"{work.done[-1]} {runtime().node}")

    builder = Builder(Work).add_node("a", echo).add_node("b", echo).with_checkpointer(checkpointer)
    return builder.add_sequence(START, "a", "b", END).build()


def send_turns(address: str, sender: int, turns: int, threads: int) -> None:
    async def main() -> None:
        async with open_database(address) as db, anyio.create_task_group() as group:
            graph, chance = turn_graph(db.checkpointer), random.Random(sender)

            async def send(first: int) -> None:
                for turn in range(first, turns, 5):
                    thread = f"t{chance.randrange(threads)}"
                    await graph.execute(note(f"{sender}.{turn}"), thread=thread)

            for first in range(5):
                group.start_soon(send, first)

    anyio.run(main)


def contention(address: str, turns: int, threads: int) -> int:
    """Four processes send `turns` each. The turns that are missing or not in one piece."""
    workers = [
        processes.Process(target=send_turns, args=(address, sender, turns, threads))
        for sender in range(4)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0

    async def logs() -> list[tuple[str, ...]]:
        async with open_database(address) as db:
            graph, found = turn_graph(db.checkpointer), await db.checkpointer.list_threads()
            return [(await graph.load(thread.id)).state.done for thread in found]

    found = [log[i : i + 3] for log in anyio.run(logs) for i in range(0, len(log), 3)]
    sent = [f"{sender}.{turn}" for sender in range(4) for turn in range(turns)]
    return (
        len(set(found) ^ {(t, f"{t} a", f"{t} a b") for t in sent}) + len(found) - len(set(found))
    )


def _after_failure(address: str, worker, received: list, expected: str) -> int:
    worker.join()
    *counts, message = received
    assert expected in message, message
    return anyio.run(finish, address, {"t": max(counts)})


def full_disk(address: str) -> int:
    """SQLite under a limit on file size. The finished steps lost."""
    worker, receiver = start_worker(address, "t", room=300_000)
    return _after_failure(address, worker, reports(receiver), "disk")


def lost_server() -> int:
    """PostgreSQL stops without warning, and later starts again. The finished steps lost."""
    with own_server() as server:
        address = server("start")
        worker, receiver = start_worker(address, "t")
        time.sleep(0.1)
        server("crash")
        received = reports(receiver)
        server("start")
        return _after_failure(address, worker, received, "cannot be reached")


def rows() -> Iterable[Row]:
    for backend in backends():
        with empty_database(backend) as address:
            lost, waited = kills(address, 100)
        yield Row(f"{backend}: lost to 100 kills", lost, "steps", at_most=0)
        yield Row(f"{backend}: from a kill to the resumed run's end", waited, at_most=10)
        with empty_database(backend) as address:
            broken = contention(address, 250, 20)
        work = f"{backend}: lost or interleaved, of 1,000 from 4 processes to 20 threads"
        yield Row(work, broken, "turns", at_most=0)
        if backend == "SQLite":
            with empty_database(backend) as address:
                yield Row("SQLite: lost to a full disk", full_disk(address), "steps", at_most=0)
        else:
            yield Row("PostgreSQL: lost to a server crash", lost_server(), "steps", at_most=0)
