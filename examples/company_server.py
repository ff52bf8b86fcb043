"""The company's tools as an MCP server on standard input and output. Needs the `mcp` extra."""

import company
from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("company", log_level="WARNING")
for function in (company.list_teams, company.list_members, company.get_tenure):
    server.add_tool(function, annotations=ToolAnnotations(read_only_hint=True))

if __name__ == "__main__":
    server.run()
