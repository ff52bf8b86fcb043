"""MCP servers, and their tools as Loom's tools."""

import os
import re
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import urlsplit

from attrs import evolve, field, frozen

from loom.codec import JsonObject
from loom.errors import ConfigError, MissingExtraError
from loom.tool._tool import Tool


@frozen
class StdioServer:
    """An MCP server that Loom starts as a program, and talks to over standard input and output.

    `args` and `env` can hold keys, so the repr leaves them out.

    Attributes:
        command: The program.
        args: Its arguments.
        env: Its environment variables. It also inherits a few, such as PATH and HOME.
        cwd: The folder to start it in.
        prefix: Goes before the name of each of its tools.
    """

    command: str | os.PathLike[str]
    args: Sequence[str | os.PathLike[str]] = field(default=(), repr=False, hash=False)
    env: Mapping[str, str] = field(factory=dict, kw_only=True, repr=False, hash=False)
    cwd: str | os.PathLike[str] | None = field(default=None, kw_only=True)
    prefix: str = field(default="", kw_only=True)

    def __attrs_post_init__(self) -> None:
        if isinstance(self.args, str):
            raise ConfigError('args must be a list, as in StdioServer("python", ["server.py"]).')


@frozen(repr=False)
class HttpServer:
    """An MCP server at a Streamable HTTP endpoint.

    The URL and the headers can hold keys, so the repr shows only the host.

    Attributes:
        url: The endpoint.
        headers: Sent with each request, such as `Authorization`.
        prefix: Goes before the name of each of its tools.
    """

    url: str
    headers: Mapping[str, str] = field(factory=dict, kw_only=True, hash=False)
    prefix: str = field(default="", kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not re.match(r"https?://[^/\s]", self.url, re.IGNORECASE):
            raise ConfigError("An MCP server's url must start with http:// or https:// and a host.")
        for name, value in self.headers.items():
            # The HTTP library's own complaint would quote the value.
            if not (value.isascii() and value.isprintable() and value == value.strip()):
                raise ConfigError(
                    f"The header {name} must be printable ASCII with no space or newline around it."
                )

    def __repr__(self) -> str:
        parts = urlsplit(self.url)
        return f"HttpServer('{parts.scheme}://{parts.netloc.rpartition('@')[2]}')"


@frozen(kw_only=True)
class McpTool(Tool):
    """A tool of an MCP server.

    A result's `metadata` has the server's structured result under "structured_content", and any
    content that is meant only for the user under "for_user".

    Attributes:
        output_schema: The JSON schema of its structured results, if the server gives one.
        vouched_for: You, and not only its server, say that it changes nothing.
    """

    output_schema: JsonObject | None = field(default=None, repr=False, hash=False)
    vouched_for: bool = False

    @property
    def repeatable(self) -> bool:
        """Whether a call may be made again after a crash. A server's hint is not enough."""
        return self.vouched_for and not self.changes_things


@asynccontextmanager
async def mcp_tools(
    *servers: StdioServer | HttpServer,
    read_only: Collection[str] = (),
    cache: Collection[str] = (),
    approval: Collection[str] = (),
    timeout: float | None = 120,
    connect_timeout: float = 60,
) -> AsyncIterator[list[Tool]]:
    """Connect to the servers and yield their tools. Leaving the block shuts them down.

    Args:
        read_only: Names of the tools that change nothing, so that calls may overlap or repeat.
        cache: Names of the tools whose repeats may be served from the ledger.
        approval: Names of the tools that pause for approval.
        timeout: Seconds that one call may take.
        connect_timeout: Seconds that a server may take to answer at first, and to list its tools.

    Raises:
        McpError: A server could not be started or reached.
        ConfigError: Two tools share a name, or an option names no tool.
    """
    try:
        from loom.tool._mcp_client import connect
    except ImportError as error:
        raise MissingExtraError("mcp_tools", "mcp") from error
    if not servers or not all(isinstance(server, StdioServer | HttpServer) for server in servers):
        raise ConfigError("mcp_tools takes one or more StdioServer or HttpServer arguments.")
    if not connect_timeout > 0:
        raise ConfigError(f"connect_timeout must be more than 0 seconds, not {connect_timeout}.")

    failure = None
    async with AsyncExitStack() as stack:
        try:
            tools: list[McpTool] = []
            for server in servers:
                tools += await stack.enter_async_context(connect(server, connect_timeout))
            _check_names(tools, read_only=read_only, cache=cache, approval=approval)
            vouched_for = {*read_only, *cache}
            yield [
                evolve(
                    tool,
                    cache=tool.name in cache,
                    read_only=tool.read_only or tool.name in vouched_for,
                    vouched_for=tool.name in vouched_for,
                    approval=tool.name in approval,
                    timeout=timeout,
                )
                for tool in tools
            ]
        except Exception as error:
            # Raised through the SDK's task groups, it would reach the caller in an ExceptionGroup.
            failure = error
    if failure is not None:
        raise failure


def _check_names(tools: Sequence[Tool], **options: Collection[str]) -> None:
    known: set[str] = set()
    for tool in tools:
        if tool.name in known:
            raise ConfigError(
                f"Two MCP tools are named {tool.name}. Give one of their servers a prefix=."
            )
        known.add(tool.name)
    for option, names in options.items():
        if isinstance(names, str):
            raise ConfigError(f"{option} takes a set of names: {option}={{{names!r}}}.")
        if unknown := sorted(set(names) - known):
            raise ConfigError(
                f"{option} names {', '.join(unknown)}, which no server offers. "
                f"The tools are: {', '.join(sorted(known))}."
            )
