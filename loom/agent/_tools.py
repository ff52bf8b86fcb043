"""The tools that come with the agent: recall, and long-term facts."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from attrs import frozen

from loom.agent.scopes import Scope
from loom.memory import RECALL_DESCRIPTION, Conversation, recall_page
from loom.message import ToolCall
from loom.tool import Tool, ToolContext, ToolError, tool

if TYPE_CHECKING:
    from loom.storage import Store

_FACTS_A_PAGE = 50
_LONGEST_FACT = 2000


@frozen
class Sight:
    """What the recall tool may search: the conversation as its node's model sees it."""

    scope: Scope
    conversation: Conversation


async def _recall(call: ToolCall, context: ToolContext) -> str:
    query, page, sight = call.args.get("query"), call.args.get("page") or 1, context.state
    assert isinstance(sight, Sight)
    if not isinstance(query, str) or not str(page).isdecimal():
        raise ToolError("recall takes a query, which is a string, and a page, which is a number.")
    room = sight.scope.memory.budget - sight.scope.least(sight.conversation)
    return recall_page(sight.conversation, query, int(str(page)), tokens=min(room // 4, 4000))


recall = Tool(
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


def fact_tools(
    store: "Store",
    namespace: Sequence[str] | Callable[[ToolContext], Sequence[str]],
    *,
    ttl: timedelta | None = None,
) -> list[Tool]:
    """Tools with which a model saves and looks up facts that outlast its thread.

    The application sets `namespace`, outright or for each call. The model never sees it.
    """

    def where(context: ToolContext) -> Sequence[str]:
        return namespace(context) if callable(namespace) else namespace

    @tool
    async def save_fact(name: str, value: str, context: ToolContext) -> str:
        """Keep a fact for later conversations. It replaces any fact of the same name."""
        if len(value) > _LONGEST_FACT:
            raise ToolError(f"A fact has at most {_LONGEST_FACT} characters. Shorten it.")
        await store.put(where(context), name, value, ttl=ttl)
        return "Saved."

    @tool(read_only=True)
    async def find_facts(context: ToolContext, query: str = "") -> str:
        """Look up saved facts that hold any word of the query, or all of them if it is empty."""
        own, words = tuple(where(context)), query.casefold().split()
        found: list[str] = []
        page = await store.search(own)
        # A namespace's own items come before those of the namespaces under it.
        while len(found) <= _FACTS_A_PAGE and (page := [i for i in page if i.namespace == own]):
            lines = [f"{item.key}: {item.value}" for item in page]
            found += [x for x in lines if not words or any(w in x.casefold() for w in words)]
            page = await store.search(own, after=page[-1])
        more = ["There are more. Narrow the query."] if len(found) > _FACTS_A_PAGE else []
        return "\n".join([*found[:_FACTS_A_PAGE], *more]) or "No saved fact matches."

    return [save_fact, find_facts]
