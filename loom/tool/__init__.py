"""Tools that a model can call: typed functions, and the tools of MCP servers."""

from loom.tool.base import Tool, ToolContext
from loom.tool.errors import McpError, ToolError
from loom.tool.function import FunctionTool, tool
from loom.tool.mcp import mcp_tools
from loom.tool.servers import HttpServer, StdioServer

__all__ = [
    "FunctionTool",
    "HttpServer",
    "McpError",
    "StdioServer",
    "Tool",
    "ToolContext",
    "ToolError",
    "mcp_tools",
    "tool",
]
