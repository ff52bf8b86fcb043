"""One deep tool loop under a tight budget: with trimming, with the ledger, and with Memory."""

from collections.abc import Sequence
from contextlib import suppress

import anyio
import company
from models import choose_model

from loom.agent import ContextScope, MaxIterationsError, ask, build_agent
from loom.llm import Model
from loom.memory import Memory
from loom.message import (
    ApproximateCounter,
    Assistant,
    Message,
    ToolSpec,
    count_tokens,
    trim_messages,
)
from loom.replay import Prices, shared_prefix
from loom.tool import tool

BUDGET = 3500
MOST_CALLS = 200
COUNTER = ApproximateCounter()
TOOLS = [
    tool(f, cache=True) for f in (company.list_teams, company.list_members, company.get_tenure)
]


class Metered:
    """Measures what a model is sent and what it asks for. With `trim`, it trims each request."""

    def __init__(self, model: Model, *, trim: bool) -> None:
        self.model, self.trim = model, trim
        self.sent, self.billed = 0, 0.0
        self.calls: list[tuple[str, str]] = []
        self.previous: Sequence[Message] = ()

    async def invoke(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = ()
    ) -> Assistant:
        window = trim_messages(messages, BUDGET) if self.trim else messages
        tokens = count_tokens(window, COUNTER)
        cached = count_tokens(shared_prefix(self.previous, window), COUNTER)
        self.sent += tokens
        self.billed += Prices().bill(tokens, cached)
        self.previous = window
        reply = await self.model.invoke(window, tools=tools)
        self.calls += [(call.name, call.args_json) for call in reply.tool_calls]
        return reply


async def attempt(label: str, model: Model, scope: ContextScope) -> None:
    trim = scope == "full"
    metered = Metered(model, trim=trim)
    agent = build_agent(
        metered,
        tools=TOOLS,
        instructions="Answer from the tools. Open your answer with the team's name.",
        memory=Memory(budget=10**6 if trim else BUDGET),
        context_scope=scope,
        max_iterations=MOST_CALLS,
    )
    verdict = f"none in {MOST_CALLS} calls"
    with suppress(MaxIterationsError):
        answer = (await agent.execute(ask(company.QUESTION))).state.outputs["agent"]
        verdict = "right" if company.ANSWER in answer.lower()[:40] else "wrong"
    calls, repeats = len(metered.calls), len(metered.calls) - len(set(metered.calls))
    print(
        f"{label:10}{metered.sent:>13,}{metered.billed:>15,.0f}{calls:>12}{repeats:>9}  {verdict}"
    )


async def main() -> None:
    print(f"{company.QUESTION} Budget: {BUDGET:,} tokens.")
    model = choose_model(company.analyst)
    print(
        f"\n{'':10}{'tokens sent':>13}{'tokens billed':>15}{'tool calls':>12}{'repeats':>9}  answer"
    )
    await attempt("trimming", model, "full")
    await attempt("ledger", model, "ledger")
    await attempt("Memory", model, "compact")
    print("\nTokens are estimated. Billed prices a cached prefix at 0.1 and the rest at 1.25.")


if __name__ == "__main__":
    anyio.run(main)
