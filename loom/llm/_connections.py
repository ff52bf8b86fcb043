"""Connections that stay open between calls, and close when their event loop ends."""

import os
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from ssl import SSLContext
from typing import NamedTuple

import anyio
import httpx
from anyio.lowlevel import current_token

_IDLE_SECONDS = 60.0  # Long enough for a tool call, and less than routers allow an idle connection.
_MOST_IDLE = 100


class _Idle(NamedTuple):
    server: str
    client: httpx.AsyncClient
    since: float


class _Pool:
    """One event loop's idle connections, oldest first.

    Each has an httpx client of its own. httpx's pool scans all of its connections for each
    request, which stalls the loop when hundreds of calls run at once.
    """

    def __init__(self, key: tuple[int, object]) -> None:
        self.key = key
        self.idle: list[_Idle] = []
        self.lifetime = self._live_until_the_loop_ends()

    async def _live_until_the_loop_ends(self) -> AsyncGenerator[None, None]:
        # asyncio and trio close suspended generators as they shut down, and offer no other hook.
        try:
            yield
        finally:
            _pools.pop(self.key, None)
            while self.idle:
                await _close(self.idle.pop().client)

    def take(self, server: str) -> httpx.AsyncClient:
        for index in reversed(range(len(self.idle))):
            if self.idle[index].server == server:
                return self.idle.pop(index).client
        return new_client()

    async def give_back(self, server: str, client: httpx.AsyncClient) -> None:
        now = anyio.current_time()
        self.idle.append(_Idle(server, client, now))
        most = _MOST_IDLE if _pools.get(self.key) is self else 0
        while self.idle and (len(self.idle) > most or now - self.idle[0].since > _IDLE_SECONDS):
            await _close(self.idle.pop(0).client)


# By process and event loop. A forked child must neither use nor close its parent's connections.
_pools: dict[tuple[int, object], _Pool] = {}


@asynccontextmanager
async def connection_to(server: str) -> AsyncIterator[httpx.AsyncClient]:
    """Lend a client for one request. It is already connected if `server` was called recently."""
    pool = await _current_pool()
    client = pool.take(server)
    try:
        yield client
    except BaseException:
        await _close(client)
        raise
    await pool.give_back(server, client)


def new_client() -> httpx.AsyncClient:
    """Make a client, which opens no connection yet. The first one loads the certificates."""
    return httpx.AsyncClient(
        verify=_trust_store(),
        limits=httpx.Limits(keepalive_expiry=_IDLE_SECONDS),
        # Callers with different keys share connections, so no cookie may pass between them.
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=())),
    )


@cache
def _trust_store() -> SSLContext:
    return httpx.create_ssl_context()


async def _current_pool() -> _Pool:
    key = (os.getpid(), current_token().native_token)
    if key not in _pools:
        _forget_abandoned_pools()
        _pools[key] = _Pool(key)
        await anext(_pools[key].lifetime)
    return _pools[key]


def _forget_abandoned_pools() -> None:
    """Leave to the garbage collector the sockets of asyncio loops that closed with no shutdown."""
    for process, loop in list(_pools):
        is_closed = getattr(loop, "is_closed", None)
        if process == os.getpid() and is_closed and is_closed():
            _pools.pop((process, loop), None)


async def _close(client: httpx.AsyncClient) -> None:
    with anyio.CancelScope(shield=True):
        await client.aclose()
