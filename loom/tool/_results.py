"""The JSON schema of what a tool returns."""

import inspect
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args, get_type_hints

from loom.codec import JsonObject
from loom.message import Audio, Document, Image, Text, ToolResult
from loom.tool._function import FunctionTool
from loom.tool._mcp import McpTool
from loom.tool._tool import Tool


def result_schema(tool: Tool) -> JsonObject | None:
    """Return the schema of a function's return type, or the one that an MCP server gives.

    It is None if there is none, or if the function returns content blocks or a type that JSON
    cannot describe.
    """
    if isinstance(tool, McpTool):
        return tool.output_schema
    if not isinstance(tool, FunctionTool):
        return None
    from pydantic import PydanticUserError, TypeAdapter

    from loom.tool._arguments import _for_pydantic, _WithoutTitles

    function: Any = tool.function.func if isinstance(tool.function, partial) else tool.function
    source = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    written = inspect.signature(function).return_annotation
    if written is inspect.Signature.empty:
        return None
    try:
        only_return = SimpleNamespace(__annotations__={"return": written})
        hint = get_type_hints(only_return, getattr(source, "__globals__", {}))["return"]
        if _holds_content(hint):
            return None
        adapter = TypeAdapter(_for_pydantic(hint, {}))
        return adapter.json_schema(mode="serialization", schema_generator=_WithoutTitles)
    except (PydanticUserError, NameError):
        return None


def _holds_content(hint: object) -> bool:
    return hint in (Text, Image, Audio, Document, ToolResult) or any(
        map(_holds_content, get_args(hint))
    )
