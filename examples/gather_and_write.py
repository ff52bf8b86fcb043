"""A ledgered node gathers the figures. A scoped node writes from its answer alone."""

from collections.abc import Sequence

import anyio
import company
from models import choose_model

from loom.agent import AgentState, agent_node, ask
from loom.graph import END, START, Builder
from loom.memory import Memory
from loom.message import Assistant, Message
from loom.tool import tool


def analyst_or_writer(window: Sequence[Message]) -> Assistant:
    if window[0].text.startswith("Find"):
        return company.analyst(window)
    finding = window[-1].text.splitlines()[-1]
    return Assistant(f"Staff news: {finding} (Written from {len(window)} messages.)")


async def main() -> None:
    model, memory = choose_model(analyst_or_writer), Memory(budget=4000)
    functions = (company.list_teams, company.list_members, company.get_tenure)
    gather = agent_node(
        model,
        tools=[tool(function, cache=True) for function in functions],
        instructions="Find the answer with the tools.",
        memory=memory,
        context_scope="ledger",
    )
    write = agent_node(
        model,
        instructions="Write the finding up as one line of staff news.",
        memory=memory,
        context_scope="scoped",
        inherit_context_from="gather",
    )
    graph = (
        Builder(AgentState)
        .add_node("gather", gather)
        .add_node("write", write)
        .add_sequence(START, "gather", "write", END)
        .build()
    )
    state = (await graph.execute(ask(company.QUESTION))).state
    print(f"The log holds {len(state.conversation.messages)} messages.")
    for node, output in state.outputs.items():
        print(f"{node}: {output}")


if __name__ == "__main__":
    anyio.run(main)
