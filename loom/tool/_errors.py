"""Errors about tools."""

from loom.errors import LoomError


class ToolError(LoomError):
    """Raise this in a tool to give the model an error result with exactly this text."""


class McpError(LoomError):
    """An MCP server could not be started or reached, or did not list its tools."""
