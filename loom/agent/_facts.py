"""The tools with which a model keeps facts from one thread to the next."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from loom.tool import Tool, ToolContext, ToolError, tool

if TYPE_CHECKING:
    from loom.storage import Store

_MAX_FACTS_SHOWN = 50
_MAX_FACT_LENGTH = 2000


def fact_tools(
    store: "Store",
    namespace: Sequence[str] | Callable[[ToolContext], Sequence[str]],
    *,
    ttl: timedelta | None = None,
) -> list[Tool]:
    """Make the tools `save_fact` and `find_facts`, for facts that outlast the model's thread.

    Args:
        store: Where the facts are kept, such as `db.store`.
        namespace: Whose facts they are, or a function that says so for each call. The model can
            neither see nor change it.
        ttl: How long a fact is kept. The default is for ever.
    """

    def namespace_of(context: ToolContext) -> Sequence[str]:
        return namespace(context) if callable(namespace) else namespace

    @tool
    async def save_fact(name: str, value: str, context: ToolContext) -> str:
        """Keep a fact for later conversations. It replaces any fact of the same name."""
        if len(value) > _MAX_FACT_LENGTH:
            raise ToolError(f"A fact has at most {_MAX_FACT_LENGTH} characters. Shorten it.")
        await store.put(namespace_of(context), name, value, ttl=ttl)
        return "Saved."

    @tool(read_only=True)
    async def find_facts(context: ToolContext, query: str = "") -> str:
        """Look up saved facts that hold any word of the query, or all of them if it is empty."""
        found = await _matching_facts(store, tuple(namespace_of(context)), query)
        more = ["There are more. Narrow the query."] if len(found) > _MAX_FACTS_SHOWN else []
        return "\n".join([*found[:_MAX_FACTS_SHOWN], *more]) or "No saved fact matches."

    return [save_fact, find_facts]


async def _matching_facts(store: "Store", namespace: tuple[str, ...], query: str) -> list[str]:
    """A line for each fact that holds a word of `query`. It stops once there are too many."""
    words = query.casefold().split()
    found: list[str] = []
    last = None
    while len(found) <= _MAX_FACTS_SHOWN:
        # A search also gives the items of nested namespaces, but after the namespace's own.
        page = await store.search(namespace, after=last)
        items = [item for item in page if item.namespace == namespace]
        if not items:
            break
        for item in items:
            line = f"{item.key}: {item.value}"
            if not words or any(word in line.casefold() for word in words):
                found.append(line)
        last = items[-1]
    return found
