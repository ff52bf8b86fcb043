"""One connection to an MCP server, on the official SDK."""

import math
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import anyio
import httpx2
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from loom.message import Audio, Block, Document, Image, Text, ToolCall, ToolResult
from loom.message.clip import compact_json
from loom.tool._errors import McpError
from loom.tool._mcp import HttpServer, StdioServer
from loom.tool._tool import MAX_NAME_LENGTH, Tool, ToolContext, root_cause

MAX_EVENT_BYTES = 100_000_000
_MEDIA: dict[str, type[Image | Audio | Document]] = {"image": Image, "audio": Audio}


@asynccontextmanager
async def connect(server: StdioServer | HttpServer, timeout: float) -> AsyncIterator[list[Tool]]:
    """Yield the server's tools, which work until the block ends. Raises `McpError`."""
    statuses: list[int] = []  # The SDK's errors leave out the HTTP status.
    try:
        # The SDK's task groups outlive the start, so the scope that times it must enclose them.
        with anyio.fail_after(timeout) as start:
            async with AsyncExitStack() as stack:
                client = await _open(server, stack, timeout, statuses)
                listed = await _list_tools(client)
                start.deadline = math.inf
                yield _as_tools(server, client, listed)
    except Exception as error:
        cause = root_cause(error)
        reason = str(cause) or type(cause).__name__
        if isinstance(cause, TimeoutError):
            reason = f"it timed out after {timeout:g} seconds"
        elif statuses and statuses[-1] >= 300:
            reason += f" (HTTP {statuses[-1]})."
            if statuses[-1] < 500:
                reason += " Check its url, and the key in its headers."
        raise McpError(f"Could not use {server!r}: {reason}") from cause


def _as_tools(
    server: StdioServer | HttpServer, client: Client, listed: Sequence[types.Tool]
) -> list[Tool]:
    names = _provider_names([server.prefix + tool.name for tool in listed])
    return [
        Tool(
            name,
            tool.description or "",
            {"properties": {}, **tool.input_schema},
            read_only=bool(tool.annotations and tool.annotations.read_only_hint),
            handler=partial(_call, client, tool.name),
        )
        for name, tool in zip(names, listed, strict=True)
    ]


async def _open(
    server: StdioServer | HttpServer, stack: AsyncExitStack, timeout: float, statuses: list[int]
) -> Client:
    if isinstance(server, StdioServer):
        parameters = StdioServerParameters(
            command=os.fspath(server.command),
            args=[os.fspath(arg) for arg in server.args],
            env=dict(server.env or {}),
            cwd=None if server.cwd is None else os.fspath(server.cwd),
        )
        # Notebooks replace sys.stderr with an object that a child process cannot inherit.
        transport = stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr)
    else:

        async def record_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                statuses.append(response.status_code)

        http = httpx2.AsyncClient(
            event_hooks={"response": [record_status]},
            headers=dict(server.headers),
            timeout=httpx2.Timeout(timeout, read=None),
        )
        transport = streamable_http_client(
            server.url,
            http_client=await stack.enter_async_context(http),
            max_sse_event_size=MAX_EVENT_BYTES,
            keep_open_on_network_error=True,
        )
    # A result that misses its output schema is still the result of a call that has run.
    client = Client(transport, validate_tool_results=False)
    return await stack.enter_async_context(client)


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: dict[str, types.Tool] = {}
    seen: set[str | None] = set()
    cursor = None
    while cursor not in seen:
        seen.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools.update((tool.name, tool) for tool in page.tools)
        if not (cursor := page.next_cursor):
            return list(tools.values())
    raise McpError("its list of tools repeats a page and never ends")


def _provider_names(names: Sequence[str]) -> list[str]:
    """Distinct names that providers accept. MCP allows others too, such as `files.read`."""
    plain = [re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in names]
    uses = Counter(plain)
    return [
        new
        if 0 < len(new) <= MAX_NAME_LENGTH and (new == old or uses[new] == 1)
        else f"{new[: MAX_NAME_LENGTH - 9]}_{zlib.crc32(old.encode()):08x}"
        for old, new in zip(names, plain, strict=True)
    ]


async def _call(client: Client, name: str, call: ToolCall, context: ToolContext) -> ToolResult:
    try:
        result = await client.call_tool(name, dict(call.args))
    except ConnectionClosedError as error:
        raise ConnectionError("the connection to its server was lost") from error
    blocks: list[Block] = []
    for block in map(_block, result.content):
        if blocks and isinstance(blocks[-1], Text) and isinstance(block, Text):
            # Servers send a list as one block an item, and `1`, `2` must not read as `12`.
            block = Text(f"\n{block.text}")
        blocks.append(block)
    if result.structured_content is not None and not any(isinstance(b, Text) for b in blocks):
        blocks.insert(0, Text(compact_json(result.structured_content)))
    return ToolResult(blocks or "", call.id, is_error=result.is_error)


def _block(content: types.ContentBlock) -> Block:
    match content:
        case types.TextContent():
            return Text(content.text)
        case types.ImageContent():
            return Image(data=content.data, media_type=content.mime_type)
        case types.AudioContent():
            return Audio(data=content.data, media_type=content.mime_type)
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return Text(resource.text)
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            media_type = blob.mime_type or "application/octet-stream"
            kind = _MEDIA.get(media_type.partition("/")[0], Document)
            return kind(data=blob.blob, media_type=media_type, name=str(blob.uri))
    return Text(content.model_dump_json(by_alias=True, exclude_none=True))
