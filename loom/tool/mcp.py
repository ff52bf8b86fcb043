"""The tools of MCP servers, as Loom's tools."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from attrs import evolve

from loom.errors import ConfigError, MissingExtraError
from loom.tool.base import Tool
from loom.tool.servers import HttpServer, StdioServer


@asynccontextmanager
async def mcp_tools(
    *servers: StdioServer | HttpServer,
    cache: Collection[str] = (),
    approval: Collection[str] = (),
    timeout: float | None = 120,
    connect_timeout: float = 60,
) -> AsyncIterator[list[Tool]]:
    """Connect to the servers and yield their tools. Leaving the block shuts them down.

    Args:
        cache: Names of the tools whose repeats may be served from the ledger.
        approval: Names of the tools that pause for approval.
        timeout: Seconds that one call may take.
        connect_timeout: Seconds that a server may take to answer at first, and to list its tools.

    Raises:
        McpError: A server could not be started or reached.
        ConfigError: Two tools share a name, or `cache` or `approval` names no tool.
    """
    try:
        from loom.tool.mcp_client import connect
    except ImportError as error:
        raise MissingExtraError("mcp_tools", "mcp") from error
    if not servers or not all(isinstance(server, StdioServer | HttpServer) for server in servers):
        raise ConfigError("mcp_tools takes one or more StdioServer or HttpServer arguments.")
    if not connect_timeout > 0:
        raise ConfigError(f"connect_timeout must be more than 0 seconds, not {connect_timeout}.")

    failure = None
    async with AsyncExitStack() as stack:
        try:
            tools: list[Tool] = []
            for server in servers:
                tools += await stack.enter_async_context(connect(server, connect_timeout))
            _check_names(tools, cache=cache, approval=approval)
            yield [
                evolve(
                    tool,
                    cache=tool.name in cache,
                    read_only=tool.read_only or tool.name in cache,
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
