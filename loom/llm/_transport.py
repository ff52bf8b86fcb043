"""HTTP for every provider: one request, its retries, and a reply that may be a stream."""

import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, nullcontext, suppress
from email.utils import mktime_tz, parsedate_tz
from random import uniform
from typing import TypeAlias, TypeVar
from urllib.parse import urlsplit

import anyio
import httpx
from attrs import field, frozen
from httpx_sse import EventSource
from pydantic_core import PydanticSerializationError, to_json

from loom.errors import ConfigError
from loom.llm._connections import connection_to, new_client
from loom.llm._errors import (
    BrokenReplyError,
    ContextOverflowError,
    FailedGenerationError,
    ModelError,
    QuotaError,
    RateLimitError,
    ServerError,
    TransportError,
)
from loom.llm._failures import classify_response
from loom.message.clip import compact_json
from loom.wire import Wire

T = TypeVar("T")
Listener: TypeAlias = Callable[[Wire], Awaitable[None]]

END_OF_STREAM: Wire = {}
"""The event that stands for OpenAI's `[DONE]`."""

_HTTPX_DEFAULT = httpx.Timeout(5.0)
_MAY_PASS = (RateLimitError, ServerError, TransportError, BrokenReplyError, FailedGenerationError)
_ADVICE = {"true": True, "false": False}
_LONGEST_WAIT = 120.0  # If a server asks for more seconds than this, the error is raised at once.
_TAIL_BYTES = 16_384  # How much of a stream's end is kept, to look for a trailing error.


def encoded(body: Wire) -> bytes:
    """Serialize a request's body."""
    try:
        return to_json(body, inf_nan_mode="null")
    except PydanticSerializationError:  # A lone surrogate, which no provider accepts.
        return compact_json(body).encode(errors="replace")


def _wait_after(error: ModelError, attempt: int) -> float | None:
    """Give the seconds to wait before the next attempt, or None if it cannot help."""
    if error.should_retry is False or isinstance(error, QuotaError | ContextOverflowError):
        return None
    if not error.should_retry and not isinstance(error, _MAY_PASS):
        return None
    if error.retry_after is not None:
        return error.retry_after if error.retry_after <= _LONGEST_WAIT else None
    return min(0.5 * 2.0 ** min(attempt, 4), 8.0) * uniform(0.75, 1.0)


@frozen
class Transport:
    """Sends one client's requests. `source` names that client in errors."""

    source: str
    base_url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    client: httpx.AsyncClient | None
    timeout: float | None
    max_retries: int

    def __attrs_post_init__(self) -> None:
        if self.client is None:
            new_client()  # Loads the rest of httpx now, so that a first call does not stall.
        elif not isinstance(self.client, httpx.AsyncClient):
            kind = f"{type(self.client).__module__}.{type(self.client).__name__}"
            raise ConfigError(f"client must be an httpx.AsyncClient, not a {kind}.")

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Make `attempt`, and make it again after a failure that may pass."""
        for failures in range(self.max_retries):
            try:
                return await attempt()
            except ModelError as error:
                wait = _wait_after(error, failures)
                if wait is None:
                    raise
            await anyio.sleep(wait)
        return await attempt()

    async def send(self, path: str, body: Wire | None, listener: Listener) -> Wire | None:
        """POST `body`, or GET, once. Returns JSON, or None after a stream went to `listener`."""
        content = None if body is None else encoded(body)
        server = urlsplit(self.base_url).netloc
        async with nullcontext(self.client) if self.client else connection_to(server) as client:
            outcome = await self._exchange(client, path, content, listener)
        if isinstance(outcome, ModelError):
            raise outcome
        return outcome

    async def _exchange(
        self, client: httpx.AsyncClient, path: str, content: bytes | None, listener: Listener
    ) -> Wire | ModelError | None:
        """Make the request. A refusal is returned, not raised, since its connection is sound."""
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
            raise TransportError(f"{self.source}: no answer from {host}: {_why(error)}") from None
        body = response.text or response.reason_phrase
        failure = classify_response(response.status_code, body, source=self.source)
        if (wait := _retry_after(response.headers)) is not None:
            failure.retry_after = wait
        failure.should_retry = _ADVICE.get(response.headers.get("x-should-retry"))
        return failure

    async def _read(self, response: httpx.Response, listener: Listener) -> Wire | None:
        """Read JSON or a stream. Servers do not always send the one that was asked for."""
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

        # httpx-sse insists on this content type, which not every server sends.
        labelled = httpx.Response(
            200, headers={"content-type": "text/event-stream"}, content=body()
        )
        async with aclosing(EventSource(labelled).aiter_sse()) as events:
            try:
                async for event in events:
                    if event.data == "[DONE]":
                        await listener(END_OF_STREAM)
                    elif event.event == "error":
                        raise classify_response(None, self._parse(event.data), source=self.source)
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
            raise classify_response(None, data, source=self.source)
        return data


def _retry_after(headers: httpx.Headers) -> float | None:
    for name, scale in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        if re.fullmatch(r"\d+(\.\d*)?", value := headers.get(name, "").strip()):
            return float(value) * scale
    date = parsedate_tz(headers.get("retry-after", ""))
    return max(0.0, mktime_tz(date) - time.time()) if date else None


def _why(error: Exception) -> str:
    return f"{type(error).__name__} {error}".strip() + "."
