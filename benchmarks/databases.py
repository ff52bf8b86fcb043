"""Empty databases, and a server to crash, for benchmarks and tests."""

import os
import socket
import subprocess
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

POSTGRES = os.environ.get("LOOM_TEST_POSTGRES", "")


def backends() -> list[str]:
    if not POSTGRES:
        print("PostgreSQL is left out: export LOOM_TEST_POSTGRES=$(.ci/postgres start)")
    return ["SQLite", "PostgreSQL"] if POSTGRES else ["SQLite"]


@contextmanager
def empty_database(backend: str) -> Iterator[str]:
    """The address of a new SQLite file, or of a new schema on the test server."""
    if backend == "SQLite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/loom.db"
        return
    import psycopg

    schema = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(POSTGRES, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        try:
            yield f"{POSTGRES}{'&' if '?' in POSTGRES else '?'}options=-csearch_path%3D{schema}"
        finally:
            connection.execute(f"DROP SCHEMA {schema} CASCADE")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def own_server() -> Iterator[Callable[[str], str]]:
    """Runs `.ci/postgres` commands on a server that nothing else uses."""
    script = Path(__file__).parent.parent / ".ci" / "postgres"
    environment = {**os.environ, "LOOM_POSTGRES_PORT": str(free_port())}

    def command(name: str) -> str:
        done = subprocess.run([script, name], env=environment, capture_output=True, check=True)
        return done.stdout.decode().strip()

    try:
        yield command
    finally:
        command("stop")
