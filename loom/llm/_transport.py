"""HTTP for every provider: one request, its retries, and a reply that may be a stream."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext, suppress
from functools import cache
from ssl import SSLContext
from typing import TypeAlias

import anyio
import httpx
from attrs import field, frozen
from httpx_sse import EventSource
from pydantic_core import PydanticSerializationError, to_json

from loom.errors import ConfigError
from loom.llm._errors import BrokenReplyError, ModelError, TransportError
from loom.llm._failures import error_from, wait_before_retry
from loom.message.clip import compact_json
from loom.wire import Wire

Listener: TypeAlias = Callable[[Wire], Awaitable[None]]

END_OF_STREAM: Wire = {}
"""The event that stands for OpenAI's `[DONE]`."""

_HTTPX_DEFAULT = httpx.Timeout(5.0)
_TAIL_BYTES = 16_384


def encoded(body: Wire) -> bytes:
    try:
        return to_json(body, inf_nan_mode="null")
    except PydanticSerializationError:  # A lone surrogate, which no provider accepts.
        return compact_json(body).encode(errors="replace")


def check_client(client: object) -> None:
    if not isinstance(client, httpx.AsyncClient):
        kind = f"{type(client).__module__}.{type(client).__name__}"
        raise ConfigError(f"client must be an httpx.AsyncClient, not a {kind}.")


@cache
def _trust_store() -> SSLContext:
    return httpx.create_ssl_context()


@frozen
class Transport:
    source: str
    base_url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    client: httpx.AsyncClient | None
    timeout: float | None
    max_retries: int

    async def send(self, path: str, body: Wire | None, listener: Listener) -> Wire | None:
        """POST `body`, or GET. Returns a JSON reply, or None after a stream went to `listener`."""
        content = None if body is None else encoded(body)
        async with self._client() as client:
            attempt = 0
            while True:
                outcome = await self._attempt(client, path, content, listener)
                if not isinstance(outcome, tuple):
                    return outcome
                failure, advice = outcome
                wait = wait_before_retry(failure, attempt, advice)
                if wait is None or attempt >= self.max_retries:
                    raise failure
                await anyio.sleep(wait)
                attempt += 1

    def _client(self) -> AbstractAsyncContextManager[httpx.AsyncClient]:
        # A pool that outlived the call would need closing, and would be tied to one event loop.
        if self.client is None:
            return httpx.AsyncClient(verify=_trust_store())
        return nullcontext(self.client)

    async def _attempt(
        self, client: httpx.AsyncClient, path: str, content: bytes | None, listener: Listener
    ) -> Wire | tuple[ModelError, str | None] | None:
        """Failures that might be retried are returned. Those inside a stream are raised."""
        timeout = client.timeout
        if self.timeout is not None or timeout == _HTTPX_DEFAULT:
            timeout = httpx.Timeout(self.timeout or 600.0, connect=min(self.timeout or 5.0, 5.0))
        base, mark, query = self.base_url.partition("?")
        url = base.rstrip("/") + path + (f"{'&' if '?' in path else mark}{query}" if query else "")
        try:
            async with client.stream(
                "GET" if content is None else "POST",
                url,
                content=content,
                headers=self.headers,
                timeout=timeout,
                follow_redirects=False,  # The key would go along.
            ) as response:
                if response.is_success:
                    return await self._read(response, listener)
                await response.aread()
        except httpx.RequestError as error:
            host = httpx.URL(url).netloc.decode()
            return TransportError(f"{self.source}: no answer from {host}: {_why(error)}"), None
        body: object = response.text[:2000] or response.reason_phrase
        with suppress(ValueError, RecursionError):
            body = response.json()
        failure = error_from(self.source, body, response.status_code, response.headers)
        return failure, response.headers.get("x-should-retry")

    async def _read(self, response: httpx.Response, listener: Listener) -> Wire | None:
        """Servers do not always answer in the form asked for, so the first byte decides."""
        chunks = response.aiter_bytes()
        head = b""
        while not head and (chunk := await anext(chunks, None)) is not None:
            head = chunk.lstrip(b"\xef\xbb\xbf \t\r\n")
        if head[:1] not in (b"{", b"["):
            await self._read_stream(head, chunks, listener)
            return None
        body = self._parse(b"".join([head, *[chunk async for chunk in chunks]]))
        if not isinstance(body, list):
            return self._checked(body)
        for event in body:  # Gemini's other way to stream.
            await listener(self._checked(event))
        return None

    async def _read_stream(
        self, head: bytes, chunks: AsyncIterator[bytes], listener: Listener
    ) -> None:
        tail = bytearray(head[-_TAIL_BYTES:])

        async def body() -> AsyncIterator[bytes]:
            yield head
            async for chunk in chunks:
                tail.extend(chunk)
                del tail[:-_TAIL_BYTES]
                yield chunk
            yield b"\n\n"

        labelled = httpx.Response(
            200, headers={"content-type": "text/event-stream"}, content=body()
        )
        async with aclosing(EventSource(labelled).aiter_sse()) as events:
            try:
                async for event in events:
                    if event.data == "[DONE]":
                        await listener(END_OF_STREAM)
                    elif event.event == "error":
                        raise error_from(self.source, self._parse(event.data))
                    elif event.data:
                        await listener(self._checked(self._parse(event.data)))
            except httpx.RequestError as error:
                raise BrokenReplyError(f"{self.source} broke off: {_why(error)}") from None
            finally:
                # httpx does not close its inner generators. A cancelled read unwinds them all.
                with anyio.CancelScope() as scope, suppress(httpx.RequestError):
                    scope.cancel()
                    async for _ in events:
                        pass
        # Gemini ends a failed stream with bare JSON, which is no event.
        if (start := tail.rfind(b"\n{")) >= 0:
            self._checked(self._parse(bytes(tail[start:])))

    def _parse(self, text: str | bytes) -> object:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise BrokenReplyError(f"{self.source} broke off, or sent invalid JSON.") from None

    def _checked(self, data: object) -> Wire:
        if not isinstance(data, dict):
            raise BrokenReplyError(f"{self.source} sent JSON that is not an object.")
        if data.get("error") or data.get("type") == "error":
            raise error_from(self.source, data)
        return data


def _why(error: Exception) -> str:
    return f"{type(error).__name__} {error}".strip() + "."
