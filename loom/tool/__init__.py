"""Tools that a model can call: typed functions, and the tools of MCP servers."""

from loom.tool._errors import McpError, ToolError
from loom.tool._function import FunctionTool, tool
from loom.tool._mcp import HttpServer, McpTool, StdioServer, mcp_tools
from loom.tool._results import result_schema
from loom.tool._tool import Briefing, Tool, ToolContext
from loom.tool._typed import TypedArguments

__all__ = [
    "Briefing",
    "FunctionTool",
    "HttpServer",
    "McpError",
    "McpTool",
    "StdioServer",
    "Tool",
    "ToolContext",
    "ToolError",
    "TypedArguments",
    "mcp_tools",
    "result_schema",
    "tool",
]
