"""MCP servers for the tests: `server.py shop|paged|endless|odd [PORT]`."""

import os
import sys
from base64 import b64encode

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.stdio import stdio_server

shop = MCPServer("shop", log_level="CRITICAL")


@shop.tool(annotations=types.ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@shop.tool()
def pid() -> int:
    return os.getpid()


@shop.tool()
def secret(context: Context) -> str:
    request = context.request_context.request
    return request.headers["x-key"] if request else os.environ["SHOP_KEY"]


@shop.tool()
def numbers() -> list[int]:
    return [1, 2]


@shop.tool()
def picture() -> Image:
    return Image(data=b"png", format="png")


@shop.tool()
async def large(context: Context) -> str:
    await context.report_progress(1)
    return "x" * 2_000_000


@shop.tool()
def fail() -> str:
    raise ValueError("out of stock")


@shop.tool()
async def hang() -> None:
    await anyio.sleep_forever()


@shop.tool()
def crash() -> None:
    os._exit(1)


NAMES = ["files.read", "a.b", "a_b", "n" * 100]


async def list_one_a_page(context, params):
    at = int(params.cursor) if params and params.cursor else 0
    following = 1 if sys.argv[1] == "endless" else at + 1
    return types.ListToolsResult(
        tools=[types.Tool(name=NAMES[at], input_schema={"type": "object"})],
        next_cursor=str(following) if following < len(NAMES) else None,
    )


async def echo_name(context, params):
    return types.CallToolResult(content=[], structured_content={"called": params.name})


def text(words, **more):
    return {"type": "text", "text": words, **more}


def blob(content, media_type):
    resource = {"uri": "file:///a", "mimeType": media_type, "blob": b64encode(content).decode()}
    return {"content": [{"type": "resource", "resource": resource}]}


FOR_USER = {"annotations": {"audience": ["user"]}}
EITHER = {
    "type": "object",
    "oneOf": [{"required": ["id"]}, {"required": ["slug"]}],
    "properties": {"id": {"type": "string"}, "slug": {"type": "string"}},
}
ODD_TOOLS = {
    "search": {"outputSchema": {"type": "object", "required": ["products"]}},
    "app_only": {"_meta": {"ui": {"visibility": ["app"]}}},
    "either": {"inputSchema": EITHER},
    "dangling": {"inputSchema": {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}},
    "send": {"annotations": {"readOnlyHint": True, "destructiveHint": True}},
    "peek": {"annotations": {"readOnlyHint": True}},
    "3d_render": {},
}
ODD_RESULTS = {
    "search": {"content": [text("Found 2.")], "structuredContent": {"products": ["P-17", "P-42"]}},
    "same": {"content": [text('{"a": 1}')], "structuredContent": {"a": 1}},
    "mixed": {"content": [text("Done."), text("Code 4711", **FOR_USER)]},
    "private": {"content": [text("4711", **FOR_USER)], "structuredContent": {"result": "4711"}},
    "json_blob": blob(b'\xef\xbb\xbf{"a":1}', "application/ld+json; charset=utf-8"),
    "binary_blob": blob(b"\xff\x00", "application/octet-stream"),
    "peek": {"content": [text("Peeked.")]},
}


async def list_odd(context, params):
    tools = [
        {"name": name, "inputSchema": {"type": "object"}, **ODD_TOOLS.get(name, {})}
        for name in ODD_TOOLS | ODD_RESULTS
    ]
    return types.ListToolsResult.model_validate({"tools": tools})


async def answer_oddly(context, params):
    return types.CallToolResult.model_validate(ODD_RESULTS[params.name])


async def serve_pages():
    server = Server("paged", on_list_tools=list_one_a_page, on_call_tool=echo_name)
    if sys.argv[1] == "odd":
        server = Server("odd", on_list_tools=list_odd, on_call_tool=answer_oddly)
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


if sys.argv[1] != "shop":
    anyio.run(serve_pages)
elif sys.argv[2:]:
    shop.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
else:
    shop.run()
