"""One deep tool loop under a tight budget: with trimming, the ledger, Memory and a program."""

import json
from collections.abc import Sequence
from contextlib import suppress

import anyio
import company
from models import Simulated, choose_model

from loom.agent import ContextScope, MaxIterationsError, ask, build_agent, code_action
from loom.errors import MissingExtraError
from loom.llm import Model
from loom.memory import InnerCall, Memory
from loom.message import (
    ApproximateCounter,
    Assistant,
    Message,
    System,
    ToolSpec,
    count_tokens,
    trim_messages,
)
from loom.replay import Prices, shared_prefix
from loom.tool import Tool, tool

BUDGET = 3500
MOST_CALLS = 200
COUNTER = ApproximateCounter()
TOOLS: list[Tool] = [
    tool(f, cache=True) for f in (company.list_teams, company.list_members, company.get_tenure)
]


class Metered:
    """Measures what a model is sent and what it asks for. With `trim`, it trims each request."""

    def __init__(self, model: Model, *, trim: bool) -> None:
        self.model, self.trim = model, trim
        self.requests, self.sent, self.billed = 0, 0, 0.0
        self.calls: list[tuple[str, str]] = []
        self.previous: Sequence[Message] = ()

    async def invoke(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = ()
    ) -> Assistant:
        window = trim_messages(messages, BUDGET) if self.trim else messages
        schemas = json.dumps([[spec.name, spec.description, spec.parameters] for spec in tools])
        request = [System(schemas), *window]
        tokens = count_tokens(request, COUNTER)
        cached = count_tokens(shared_prefix(self.previous, request), COUNTER)
        self.requests += 1
        self.sent += tokens
        self.billed += Prices().bill(tokens, cached)
        self.previous = request
        reply = await self.model.invoke(window, tools=tools)
        self.calls += [(call.name, call.args_json) for call in reply.tool_calls]
        return reply


async def attempt(label: str, model: Model, scope: ContextScope, tools: list[Tool]) -> None:
    trim = scope == "full"
    metered = Metered(model, trim=trim)
    agent = build_agent(
        metered,
        tools=tools,
        instructions="Answer from the tools. Open your answer with the team's name.",
        memory=Memory(budget=10**6 if trim else BUDGET),
        context_scope=scope,
        max_iterations=MOST_CALLS,
    )
    verdict = f"none in {MOST_CALLS} calls"
    with suppress(MaxIterationsError):
        state = (await agent.execute(ask(company.QUESTION))).state
        answer = state.outputs["agent"]
        verdict = "right" if company.ANSWER in answer.lower()[:40] else "wrong"
        for message in state.conversation.messages:
            metered.calls += [(c.name, c.call.args_json) for c in InnerCall.all_in(message)]
    calls, repeats = len(metered.calls), len(metered.calls) - len(set(metered.calls))
    print(
        f"{label:10}{metered.requests:>12}{metered.sent:>13,}{metered.billed:>15,.0f}"
        f"{calls:>12}{repeats:>9}  {verdict}"
    )


async def main() -> None:
    print(f"{company.QUESTION} Budget: {BUDGET:,} tokens.")
    model = choose_model(company.analyst)
    print(
        f"\n{'':10}{'model calls':>12}{'tokens sent':>13}{'tokens billed':>15}"
        f"{'tool calls':>12}{'repeats':>9}  answer"
    )
    await attempt("trimming", model, "full", TOOLS)
    await attempt("ledger", model, "ledger", TOOLS)
    await attempt("Memory", model, "compact", TOOLS)
    try:
        run_code = code_action(TOOLS)
    except MissingExtraError as error:
        print(f"{'code':10}{error}")
    else:
        programmer = Simulated(company.programmer) if isinstance(model, Simulated) else model
        await attempt("code", programmer, "compact", [run_code])
    print(
        "\nTokens are estimated, and include the tools' descriptions."
        "\nBilled prices a cached prefix at 0.1 and the rest at 1.25."
    )


if __name__ == "__main__":
    anyio.run(main)
