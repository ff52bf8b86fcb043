"""examples/support_service.py under 200 streaming users, beside the same service on LangGraph.

Each service is one uvicorn worker on loopback, with a simulated model. A bare FastAPI service,
which streams the same words and stores nothing, is the floor: overhead is what lies above it.
"""

import asyncio
import json
import os
import random
import re
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import quantiles
from typing import Annotated

import fastapi
import httpx
import uvicorn
from fastapi import Body, Depends, FastAPI
from fastapi.security import HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent
from httpx_sse import connect_sse

from benchmarks.databases import backends, empty_database
from benchmarks.harness import Row

ROOT = Path(__file__).parent.parent
USERS = 200
FIRST_WORD, NEXT_WORD = 0.5, 0.05
ROUNDS = 2
ARRIVALS = {"all at once": 0.0, "spread over 4 s": 4.0}
"""The seconds over which the users send. The first saturates a worker, and the second does not."""

# "sync" saves each step before the next, as Loom does. "exit" saves nothing until the run ends.
PEERS = {"LangGraph sync": "sync", "LangGraph exit": "exit"}

Name = Annotated[str, fastapi.Path(pattern=r"^[\w-]{1,64}$")]


def bare_app() -> FastAPI:
    from simulated_support import GREETING

    async def identify(customer: Name, key: Annotated[object, Depends(HTTPBearer())]) -> str:
        return customer

    app = FastAPI()

    @app.post("/customers/{customer}/cases/{case}/messages", response_class=EventSourceResponse)
    async def say(
        who: Annotated[str, Depends(identify)], case: Name, text: Annotated[str, Body(embed=True)]
    ):
        await asyncio.sleep(FIRST_WORD)
        for word in re.findall(r"\S+\s*", GREETING):
            yield ServerSentEvent(event="text", data=word)
            await asyncio.sleep(NEXT_WORD)
        yield ServerSentEvent(event="done", data="")

    return app


def serve(name: str, descriptor: int) -> None:
    """Run a service in this process, which imports only what that service needs."""
    sys.path.insert(0, str(ROOT / "examples"))
    if name == "Loom":
        from simulated_support import SimulatedSupport
        from support_service import create_app

        app = create_app(SimulatedSupport(FIRST_WORD, NEXT_WORD))
    elif name in PEERS:
        from benchmarks import service_langgraph

        app = service_langgraph.create_app(FIRST_WORD, NEXT_WORD, PEERS[name])
    else:
        app = bare_app()
    app.get("/cpu")(lambda: time.process_time())
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=600)
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


@contextmanager
def started(name: str, address: str) -> Iterator[httpx.Client]:
    environment = {**os.environ, "SUPPORT_DATABASE": address, "SUPPORT_KEYS": '{"key": "acme"}'}
    with socket.create_server(("127.0.0.1", 0), backlog=2 * USERS) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, "-m", "benchmarks.service", name, str(descriptor)]
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, pass_fds=[descriptor], stdout=subprocess.DEVNULL
        )
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"authorization": "Bearer key"},
            timeout=120,
            trust_env=False,
        ) as client:
            yield client
    finally:
        process.terminate()
        process.wait()


def check_refund(client: httpx.Client) -> None:
    """Check that a service does the whole job, and not only the part that is timed."""

    def post(action: str, **body) -> list:
        with connect_sse(client, "POST", f"/customers/c/cases/1/{action}", json=body) as source:
            return [event.json() for event in source.iter_sse()]

    pause, _ = post("messages", text="Refund order 4471.")
    args = {"order": "4471", "cents": 2000}
    reply = "".join(post("review", pause=pause, approved=True, args=args))
    assert reply.startswith("Refunded 2000 cents of order 4471."), reply


async def wave(port: int, spread: float, text: str = "Hello, I have a question.") -> list[float]:
    """Have each user send a message and read the reply. Return the seconds to each first token.

    This writes HTTP by hand, because httpx would take more of the machine than the services do.
    """
    body, draw = json.dumps({"text": text}), random.Random(0)

    async def user(number: int, delay: float, reader, writer) -> float:
        await asyncio.sleep(delay)
        start = time.perf_counter()
        writer.write(
            f"POST /customers/c{number}/cases/1/messages HTTP/1.1\r\nhost: localhost\r\n"
            "authorization: Bearer key\r\ncontent-type: application/json\r\nconnection: close\r\n"
            f"content-length: {len(body)}\r\n\r\n{body}".encode()
        )
        await reader.readuntil(b"event: text")
        seconds = time.perf_counter() - start
        assert b"event: done" in await reader.read()
        writer.close()
        return seconds

    connections = [await asyncio.open_connection("127.0.0.1", port) for _ in range(USERS)]
    users = [user(n, draw.random() * spread, *pair) for n, pair in enumerate(connections)]
    return await asyncio.gather(*users)


def sample(clients: dict[str, httpx.Client]) -> dict[str, dict[str, float]]:
    """Each figure for each service, as the best of the rounds. The services take turns."""
    figures = defaultdict(lambda: defaultdict(list))
    for _ in range(ROUNDS):
        for arrival, spread in ARRIVALS.items():
            for name, client in clients.items():
                before = client.get("/cpu").json()
                cuts = quantiles(asyncio.run(wave(client.base_url.port, spread)), n=100)
                figures[f"{arrival}, p50"][name].append(cuts[49])
                figures[f"{arrival}, p99"][name].append(cuts[98])
                figures["CPU"][name].append((client.get("/cpu").json() - before) / USERS)
    return {
        figure: {name: min(values) for name, values in services.items()}
        for figure, services in figures.items()
    }


def measure(backend: str) -> Iterator[Row]:
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(started(name, stack.enter_context(empty_database(backend))))
            for name in ("bare", "Loom", *PEERS)
        }
        for name, client in clients.items():
            if name != "bare":
                check_refund(client)
            # This warms the service up, and gives each user a thread and a fact.
            asyncio.run(wave(client.base_url.port, 0, "My router is the RX-5400."))
        figures = sample(clients)
    for figure, values in figures.items():
        floor = values.pop("bare")
        above = {name: value - floor for name, value in values.items()}
        what, target = (
            ("CPU for a turn", None) if figure == "CPU" else (f"first token, {figure}", 5)
        )
        work = f"{backend}: {what}, above bare FastAPI's {floor * 1000:.1f} ms"
        yield Row(work, above.pop("Loom"), peers=above, at_least=target)


def rows() -> Iterable[Row]:
    return [row for backend in backends() for row in measure(backend)]


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
