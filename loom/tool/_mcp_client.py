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
from itertools import islice

import anyio
import httpx2
from jsonschema.validators import validator_for
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError
from referencing import Registry

from loom.codec import JsonObject
from loom.message import ToolCall, ToolResult
from loom.tool._errors import McpError, ToolError
from loom.tool._mcp import HttpServer, McpTool, StdioServer
from loom.tool._mcp_results import read_result
from loom.tool._schema import portable_schema
from loom.tool._tool import MAX_NAME_LENGTH, ToolContext, root_cause

MAX_EVENT_BYTES = 100_000_000
_MAX_PROBLEMS = 10


@asynccontextmanager
async def connect(server: StdioServer | HttpServer, timeout: float) -> AsyncIterator[list[McpTool]]:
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
) -> list[McpTool]:
    listed = [tool for tool in listed if _is_for_model(tool)]
    names = _provider_names([server.prefix + tool.name for tool in listed])
    return [
        McpTool(
            name,
            tool.description or "",
            portable_schema(tool.input_schema),
            read_only=_claims_to_only_read(tool.annotations),
            handler=partial(_call, client, tool.name),
            validate=partial(_validate, tool.input_schema),
            output_schema=tool.output_schema,
        )
        for name, tool in zip(names, listed, strict=True)
    ]


def _is_for_model(tool: types.Tool) -> bool:
    """False for a tool that only an MCP app's own user interface may call."""
    interface = (tool.meta or {}).get("ui")
    visibility = interface.get("visibility") if isinstance(interface, dict) else None
    return not isinstance(visibility, list) or "model" in visibility


def _claims_to_only_read(hints: types.ToolAnnotations | None) -> bool:
    return bool(hints and hints.read_only_hint and not hints.destructive_hint)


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
    plain = [re.sub(r"^(?=[0-9-])", "_", name) for name in plain]  # Gemini refuses such a start.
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
    return read_result(result, call.id)


def _validate(schema: JsonObject, call: ToolCall) -> None:
    """Raise `ToolError` if the call's arguments do not match the server's own schema."""
    try:
        # An empty registry, so that a reference to a URL is never fetched.
        validator = validator_for(schema)(schema, registry=Registry())
        problems = list(islice(validator.iter_errors(call.args), _MAX_PROBLEMS))
    except Exception:  # The schema is faulty, so only the server can judge.
        return
    if problems:
        lines = [f"- {problem.json_path}: {problem.message[:300]}" for problem in problems]
        heading = f"{call.name} did not run, because its arguments are invalid:"
        raise ToolError("\n".join([heading, *lines, "Correct them and call it again."]))
