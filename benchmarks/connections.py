"""Model calls over TLS on loopback, beside OpenAI's SDK. Both sides have their default settings.

The server is another process, and answers at once. Loopback has no latency, so a real network
adds two round trips to each new connection.
"""

import asyncio
import json
import multiprocessing
import os
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from unittest.mock import patch

import httpx
import trustme
from openai import AsyncOpenAI

from benchmarks.harness import Row
from loom.llm import OpenAIChat
from loom.llm._connections import _trust_store
from loom.message import User

Call = Callable[[], Awaitable[str | None]]
REPLY = json.dumps({"choices": [{"message": {"role": "assistant", "content": "Done."}}]}).encode()
RESPONSE = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (
    len(REPLY),
    REPLY,
)
ROUNDS = 7


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(asyncio.IncompleteReadError, OSError):
        while head := (await reader.readuntil(b"\r\n\r\n")).lower():
            await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            writer.write(RESPONSE)
    writer.close()


def serve(listener: socket.socket, key_and_certificate: str) -> None:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(key_and_certificate)

    async def main() -> None:
        server = await asyncio.start_server(answer, sock=listener, ssl=context, backlog=500)
        await server.serve_forever()

    asyncio.run(main())


async def seconds_per_call(call: Call, *, users: int, calls: int) -> float:
    async def user() -> None:
        for _ in range(calls):
            assert await call() == "Done."

    start = time.perf_counter()
    await asyncio.gather(*(user() for _ in range(users)))
    return (time.perf_counter() - start) / (users * calls)


async def compare(url: str, work: str, *, users: int, calls: int) -> Row:
    model, trust = OpenAIChat("m", base_url=url, api_key="none"), ssl.create_default_context()

    async def with_loom() -> str:
        return (await model.invoke([User("Hi")])).text

    async def with_sdk() -> str | None:
        messages = [{"role": "user", "content": "Hi"}]
        completion = await sdk.chat.completions.create(model="m", messages=messages)
        return completion.choices[0].message.content

    async def with_new_connection() -> str:
        async with httpx.AsyncClient(verify=trust) as client:
            alone = OpenAIChat("m", base_url=url, api_key="none", client=client)
            return (await alone.invoke([User("Hi")])).text

    sides = {"Loom": with_loom, "OpenAI SDK": with_sdk, "no reuse": with_new_connection}
    times: dict[str, list[float]] = {name: [] for name in sides}
    async with AsyncOpenAI(base_url=url, api_key="none") as sdk:
        for _ in range(ROUNDS):
            for name, call in sides.items():
                times[name].append(await seconds_per_call(call, users=users, calls=calls))
    best = {name: min(taken) for name, taken in times.items()}
    return Row(work, best.pop("Loom"), peers=best)


def rows() -> Iterator[Row]:
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        authority.cert_pem.tempfile() as trusted,
        issued.tempfile() as key_and_certificate,
        patch.dict(os.environ, SSL_CERT_FILE=trusted, no_proxy="127.0.0.1"),
    ):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = multiprocessing.Process(target=serve, args=(listener, key_and_certificate))
        server.start()
        _trust_store.cache_clear()  # An earlier benchmark may have loaded the usual certificates.
        try:
            url = f"https://127.0.0.1:{listener.getsockname()[1]}/v1"
            yield asyncio.run(compare(url, "A call, one after another", users=1, calls=50))
            yield asyncio.run(compare(url, "A call, with 100 at once", users=100, calls=2))
        finally:
            server.terminate()
            server.join()
            _trust_store.cache_clear()
