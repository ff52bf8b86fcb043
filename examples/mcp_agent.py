"""An agent answers the tenure question with the tools of an MCP server. Needs the `mcp` extra."""

import sys
from pathlib import Path

import anyio
import company
from models import choose_model

from loom.agent import ask, build_agent
from loom.memory import Memory
from loom.tool import StdioServer, mcp_tools

SERVER = StdioServer(sys.executable, [str(Path(__file__).with_name("company_server.py"))])


async def main() -> None:
    async with mcp_tools(SERVER, cache={"list_teams", "list_members", "get_tenure"}) as tools:
        model = choose_model(company.analyst)
        agent = build_agent(model, tools=tools, memory=Memory(budget=8000))
        snapshot = await agent.execute(ask(company.QUESTION))
    print(snapshot.state.conversation.messages[-1].text)


if __name__ == "__main__":
    anyio.run(main)
