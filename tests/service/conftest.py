"""Starts the example under uvicorn, and talks to it over HTTP on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from attrs import evolve, frozen
from httpx_sse import connect_sse

from benchmarks.databases import POSTGRES, empty_database
from tests.support import ROOT, require

PATIENCE = 120


def until(condition):
    """Wait for `condition` to return something true, and return that."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.02)
    return value


@contextmanager
def uvicorn(factory, folder, **variables):
    """Run two workers, and give their URL."""
    inherited = {name: value for name, value in os.environ.items() if name != "LOOM_MODEL"}
    environment = {
        **inherited,
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(Path(__file__).parent)]),
        "SUPPORT_KEYS": json.dumps({"acme-key": "acme", "globex-key": "globex"}),
        **variables,
    }
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "log").open("w") as log:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        options = f"--factory {factory} --workers 2 --fd {descriptor} --timeout-keep-alive 600"
        # Long enough for a busy machine, but uvicorn may take this long to replace a dead worker.
        options += " --timeout-worker-healthcheck 15"
        process = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "--app-dir", ROOT / "examples", *options.split()],
            cwd=folder,
            env=environment,
            pass_fds=[descriptor],
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def both_started():
        written = (folder / "log").read_text()
        assert "ERROR" not in written and "Traceback" not in written, written
        return written.count("Application startup complete") == 2

    try:
        until(both_started)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        try:
            process.wait(PATIENCE)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def connect(url):
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False)


@frozen
class Case:
    """One case of one customer, as a tenant reaches it through one connection."""

    client: httpx.Client
    customer: str
    tenant: str = "acme"
    name: str = "1"

    def but(self, **changes):
        return evolve(self, **changes)

    @property
    def headers(self):
        return {"authorization": f"Bearer {self.tenant}-key"}

    @property
    def path(self):
        return f"/customers/{self.customer}/cases/{self.name}"

    @contextmanager
    def open(self, action, **body):
        """Give a request's events as they come. Leaving the block early drops the connection."""
        url = f"{self.path}/{action}"
        with connect_sse(self.client, "POST", url, json=body, headers=self.headers) as source:
            source.response.raise_for_status()
            yield ((event.event, event.json()) for event in source.iter_sse())

    def say(self, text):
        with self.open("messages", text=text) as events:
            return list(events)

    def review(self, pause, approved=True, **edits):
        with self.open("review", pause=pause, approved=approved, **edits) as events:
            return list(events)

    def show(self):
        return self.client.get(self.path, headers=self.headers)

    def erase(self):
        return self.client.delete(f"/customers/{self.customer}", headers=self.headers)


@frozen
class Service:
    url: str
    folder: Path
    address: str

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    @contextmanager
    def holding(self, name):
        """Hold up the payment or reply `name`. Gives a function that waits for it to get there."""
        (self.folder / f"{name}.held").touch()
        try:
            yield lambda: int(until(lambda: self.lines(f"{name}.reached"))[0])
        finally:
            (self.folder / f"{name}.held").unlink()


@pytest.fixture(scope="module", params=["SQLite", "PostgreSQL"])
def service(request, tmp_path_factory):
    require(request.param == "SQLite" or POSTGRES, "LOOM_TEST_POSTGRES names no server")
    folder = tmp_path_factory.mktemp("service")
    with (
        empty_database(request.param) as address,
        uvicorn("staged:staged_app", folder, STAGE=str(folder), SUPPORT_DATABASE=address) as url,
    ):
        yield Service(url, folder, address)


@pytest.fixture
def cases(service):
    """A new customer's case, twice: each through a connection to a different worker."""
    customer, clients = uuid.uuid4().hex, {}
    with ExitStack() as stack:

        def reached_both():
            client = connect(service.url)
            if clients.setdefault(client.get("/worker").json(), client) is client:
                stack.callback(client.close)
            else:
                client.close()
            return len(clients) == 2

        until(reached_both)
        yield [Case(client, customer) for client in clients.values()]
