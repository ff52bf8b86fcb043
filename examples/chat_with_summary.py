"""A chat graph whose node summarizes at 4,000 tokens, trims as a safety net, and calls a model."""

import re
from collections.abc import Sequence

import anyio
from attrs import evolve, frozen
from models import choose_model

from loom.graph import END, START, Builder, Command, Update
from loom.memory import (
    Summarizer,
    SummarizerConfig,
    keep_token_count,
    trigger_summary_on_token_count,
)
from loom.message import (
    ApproximateCounter,
    Assistant,
    Message,
    System,
    User,
    count_tokens,
    trim_messages,
)


@frozen
class State:
    messages: tuple[Message, ...] = ()


def travel_agent(window: Sequence[Message]) -> Assistant:
    booking = re.search(r"BK-\d+", " ".join(message.text for message in window))
    if "<transcript>" in window[-1].text:
        return Assistant(
            f"The user is planning a trip day by day. Booking: {booking and booking[0]}."
        )
    if "booking" in window[-1].text and "?" in window[-1].text:
        return Assistant(f"It is {booking[0]}." if booking else "I no longer know.")
    return Assistant("Start at the market, walk along the river, and end at the old harbour. " * 12)


async def main() -> None:
    model = choose_model(travel_agent)
    config = SummarizerConfig(
        triggers=[trigger_summary_on_token_count(4000)], keep=keep_token_count(1000)
    )
    summarizer = Summarizer(model, config)

    async def llm_node(state: State) -> Command[State]:
        history = await summarizer.summarize(state.messages)
        if len(history) < len(state.messages):
            print(f"Summarized: {len(state.messages)} messages became {len(history)}.")
        reply = await model.invoke(trim_messages(history, 6000))
        return Update(lambda s: evolve(s, messages=(*history, reply)))

    graph = (
        Builder(State)
        .with_name("chat")
        .add_node("llm", llm_node)
        .add_edge(START, "llm")
        .add_edge("llm", END)
        .build()
    )
    state = State((System("You are a travel agent."),))
    days = [f"Plan day {day} of my trip in detail." for day in range(1, 41)]
    for text in ["My booking is BK-20417.", *days, "What is my booking number?"]:
        state = (await graph.execute(State((*state.messages, User(text))))).state
    tokens = count_tokens(state.messages, ApproximateCounter())
    print(f"After 42 turns the history holds {tokens:,} tokens.")
    print(f"{state.messages[-2].text} {state.messages[-1].text}")


if __name__ == "__main__":
    anyio.run(main)
