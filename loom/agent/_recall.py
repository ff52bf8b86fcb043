"""The `recall` tool, which every agent has."""

from attrs import frozen

from loom.agent._scopes import Scope
from loom.memory import RECALL_DESCRIPTION, Conversation, recall_blocks
from loom.message import Block, ToolCall
from loom.tool import Tool, ToolContext, ToolError

_MAX_PAGE_TOKENS = 4000


@frozen
class RecallSource:
    """What `recall` may search. The loop passes it to that tool as `ToolContext.state`."""

    scope: Scope
    conversation: Conversation


async def _recall(call: ToolCall, context: ToolContext) -> tuple[Block, ...]:
    source = context.state
    assert isinstance(source, RecallSource)
    query, page = call.args.get("query"), str(call.args.get("page") or 1)
    if not isinstance(query, str) or not page.isdecimal():
        raise ToolError("recall takes a query, which is a string, and a page, which is a number.")
    memory, conversation = source.scope.memory, source.conversation
    room = memory.budget - source.scope.least(conversation)
    tokens = min(room // 4, _MAX_PAGE_TOKENS)
    return await recall_blocks(memory, conversation, query, int(page), tokens=tokens)


RECALL = Tool(
    "recall",
    RECALL_DESCRIPTION,
    {
        "type": "object",
        "properties": {"query": {"type": "string"}, "page": {"type": "integer"}},
        "required": ["query"],
    },
    read_only=True,
    handler=_recall,
)
