"""An OpenAI-style loop on plain dicts that adopts Memory. The lines that it gained are marked."""

import json
from typing import Any

import anyio
import company
from models import choose_model

from loom.memory import Conversation, Memory  # new
from loom.message import ToolSpec, from_openai, to_openai  # new

Dict = dict[str, Any]

FUNCTIONS: Dict = {
    "list_teams": (company.list_teams, []),
    "list_members": (company.list_members, ["team"]),
    "get_tenure": (company.get_tenure, ["name"]),
}
TOOLS: list[Dict] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": function.__doc__,
            "parameters": {"type": "object", "properties": {p: {"type": "string"} for p in params}},
        },
    }
    for name, (function, params) in FUNCTIONS.items()
]
MODEL = choose_model(company.analyst)


async def chat_completion(messages: list[Dict], tools: list[Dict]) -> Dict:
    """Stands for your own client: dicts in, a dict out."""
    specs = [ToolSpec(**tool["function"]) for tool in tools]
    return to_openai([await MODEL.invoke(from_openai(messages), tools=specs)])[0]


async def main() -> None:
    messages: list[Dict] = [{"role": "user", "content": company.QUESTION}]
    memory, conversation = Memory(budget=3500), Conversation()  # new
    for _ in range(100):
        unseen = from_openai(messages[len(conversation.messages) :])  # new
        conversation = await memory.fit(conversation.append(*unseen), tools=TOOLS)  # new
        reply = await chat_completion(to_openai(conversation.window), TOOLS)  # was: messages
        messages.append(reply)
        if not reply.get("tool_calls"):
            break
        for call in reply["tool_calls"]:
            function, _ = FUNCTIONS[call["function"]["name"]]
            result = json.dumps(function(**json.loads(call["function"]["arguments"])))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    print(f"{len(messages)} messages, of which the last request held {len(conversation.window)}.")
    print(messages[-1]["content"])


if __name__ == "__main__":
    anyio.run(main)
