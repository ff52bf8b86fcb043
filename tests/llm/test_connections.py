"""With no `client=`, connections to a real server on loopback are reused, and none is left open."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import SHUT_RDWR

import anyio
import pytest

from loom.llm import OpenAIChat
from loom.message import User
from tests.llm.mocks import HELLO, sse

ASK = [User("Hi")]
STREAM = sse({"choices": [{"delta": {"content": "Hello"}, "finish_reason": "stop"}]}, "[DONE]")
each_loop = pytest.mark.parametrize("backend", ["asyncio", "trio"])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def handle(self):
        self.server.connections.append(self.connection)
        try:
            super().handle()
        finally:
            self.server.closed.release()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.cookies.append(self.headers["cookie"])
        self.server.before_answer()
        body = (STREAM if request["stream"] else json.dumps(HELLO["openai_chat"])).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.send_header("set-cookie", "tenant=1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Loopback(ThreadingHTTPServer):
    request_queue_size = 200

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.connections, self.cookies, self.closed = [], [], threading.Semaphore(0)
        self.before_answer = lambda: None
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, request, address):
        """A cancelled call hangs up before its answer."""

    def model(self, **options):
        return OpenAIChat("m", base_url=self.url, max_retries=0, **options)

    def all_closed(self):
        return all(self.closed.acquire(timeout=10) for _ in self.connections)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Loopback() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@each_loop
def test_clients_share_one_connection_which_closes_with_the_loop(server, backend):
    async def main():
        for stream in (False, True, False, True):
            assert (await server.model(stream=stream).invoke(ASK)).text == "Hello"

    anyio.run(main, backend=backend)
    assert len(server.connections) == 1 and server.all_closed()
    assert server.cookies == [None] * 4


def test_one_client_serves_many_loops_and_threads(server):
    model = server.model()

    async def main():
        return [(await model.invoke(ASK)).text for _ in range(3)]

    with ThreadPoolExecutor(3) as threads:
        texts = list(
            threads.map(lambda name: anyio.run(main, backend=name), ["asyncio", "trio"] * 3)
        )
    assert texts == [["Hello"] * 3] * 6
    assert len(server.connections) == 6 and server.all_closed()


@each_loop
def test_no_call_waits_for_a_free_connection(server, backend):
    server.before_answer = threading.Barrier(120, timeout=60).wait
    model = server.model()

    async def main():
        for _ in range(2):
            async with anyio.create_task_group() as group:
                for _ in range(120):
                    group.start_soon(model.invoke, ASK)

    anyio.run(main, backend=backend)
    assert len(server.connections) == 140 and server.all_closed()


@each_loop
def test_a_connection_that_the_server_closed_is_replaced(server, backend):
    async def main():
        await server.model().invoke(ASK)
        server.connections[0].shutdown(SHUT_RDWR)
        return await server.model().invoke(ASK)

    assert anyio.run(main, backend=backend).text == "Hello"
    assert len(server.connections) == 2 and server.all_closed()


@each_loop
def test_a_cancelled_call_closes_its_connection(server, backend):
    arrived, cancelled = threading.Event(), threading.Event()
    server.before_answer = lambda: arrived.set() or cancelled.wait(10)

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(server.model().invoke, ASK)
            await anyio.to_thread.run_sync(arrived.wait)
            group.cancel_scope.cancel()
        cancelled.set()
        assert server.all_closed()

    anyio.run(main, backend=backend)


FORKS = """
import asyncio, os, sys
from loom.llm import OpenAIChat
from loom.message import User

model = OpenAIChat("m", base_url=sys.argv[1], max_retries=0, timeout=10)
with asyncio.Runner() as runner:
    runner.run(model.invoke([User("Hi")]))
    if (child := os.fork()) == 0:
        asyncio.run(model.invoke([User("Hi")]))
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    runner.run(model.invoke([User("Hi")]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_leaves_its_parents_connection_alone(server):
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", FORKS, server.url]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert (len(server.cookies), len(server.connections)) == (3, 2)
