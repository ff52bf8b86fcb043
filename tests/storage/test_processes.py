"""One database object, used from several OS threads or from a forked process."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio

from loom.storage import open_database
from tests.graph.parts import add, chain, returns

FORKS = """
import os, sys
import anyio
from loom.storage import StorageError, open_database

address = sys.argv[1]
db = open_database(address)
anyio.run(db.__aenter__)
anyio.run(db.store.put, ("a",), "before", 1)
(child_opened, tell_parent), (parent_closed, tell_child) = os.pipe(), os.pipe()

async def child():
    for use in (db.__aenter__(), db.store.search(), db.checkpointer.delete_thread("t")):
        try:
            await use
        except StorageError as error:
            print("refused" if "forked" in str(error) else error)
    await db.__aexit__()
    async with open_database(address) as own:
        await own.store.put(("a",), "child", 1)
        os.write(tell_parent, b"1")
        os.read(parent_closed, 1)
        await own.store.put(("a",), "later", 1)
        sys.stdout.flush()
        os._exit(0)

async def keys():
    async with db:
        print(*[item.key for item in await db.store.search()])

if os.fork() == 0:
    anyio.run(child)
os.close(tell_parent)
os.read(child_opened, 1)
anyio.run(db.store.put, ("a",), "parent", 1)
anyio.run(db.__aexit__)
os.write(tell_child, b"1")
os.wait()
anyio.run(keys)
"""


def test_a_forked_child_is_refused_at_once_and_can_open_its_own(address):
    command = [sys.executable, "-c", FORKS, address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == [*["refused"] * 3, "before", "child", "later", "parent"], done


def test_event_loops_in_several_os_threads_take_turns(address):
    db = open_database(address)

    async def talk(name):
        graph = chain(db, a=returns(add(name), 0.005))
        for _ in range(4):
            with anyio.fail_after(20):
                await graph.execute(add(name), thread="same")

    anyio.run(db.__aenter__)
    try:
        with ThreadPoolExecutor(3) as pool:
            backends = {"x": "asyncio", "y": "asyncio", "z": "trio"}
            for run in [pool.submit(anyio.run, talk, n, backend=b) for n, b in backends.items()]:
                run.result()
        log = anyio.run(db.checkpointer.read_state, "same")["log"]
    finally:
        anyio.run(db.__aexit__)
    assert log[::2] == log[1::2]
    assert sorted(log[::2]) == [*"xxxxyyyyzzzz"]
