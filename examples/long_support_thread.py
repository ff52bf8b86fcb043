"""A 1,900-message support thread in a 3,500-token window, which keeps a fact from its first day."""

import random
import re
from collections.abc import Iterator, Sequence

import anyio
from models import choose_model

from loom.memory import Conversation, Memory
from loom.message import Assistant, Message, System, ToolCall, ToolResult, User

QUESTION = "Which router did I say I have?"


def earlier_days() -> Iterator[tuple[Message, ...]]:
    """A generated past: 474 complaints, each with a line test."""
    generator = random.Random(3)
    yield User("Hello, my connection keeps dropping."), Assistant("Which router do you have?")
    yield User("It is the dual-band RX-5400."), Assistant("Thank you. I will watch the line.")
    for number in range(474):
        speed, hour = generator.randint(5, 300), generator.randint(1, 12)
        yield (
            User(f"It dropped again at {hour} o'clock, for {generator.randint(2, 50)} minutes."),
            Assistant([ToolCall("c1", "test_line", {"ticket": f"T-{7000 + number}"})]),
            ToolResult(f'{{"speed_mbps": {speed}, "errors": {hour * 3}}}', call_id="c1"),
            Assistant(f"The line now runs at {speed} Mbit/s. I have logged the fault."),
        )


def support_agent(window: Sequence[Message]) -> Assistant:
    router = re.search(r"RX-\d+", " ".join(message.text for message in window))
    return Assistant(f"You have the {router[0]}." if router else "I no longer know.")


async def main() -> None:
    model, memory = choose_model(support_agent), Memory(budget=3400)
    conversation = Conversation([System("You support the customers of an internet provider.")])
    largest = 0
    for turn, messages in enumerate(earlier_days()):
        conversation = conversation.append(*messages)
        if turn == 1:
            conversation = conversation.remember(router="dual-band RX-5400")
        conversation = await memory.fit(conversation)
        largest = max(largest, memory.measure(conversation))

    conversation = await memory.fit(conversation.append(User(QUESTION)))
    reply = await model.invoke(conversation.window)
    print(f"{len(conversation.messages):,} messages. Largest prompt: {largest:,} tokens.")
    print(f"{QUESTION} {reply.text}")
    print(f"Recalled for T-7003: {conversation.recall('T-7003')[0]}")


if __name__ == "__main__":
    anyio.run(main)
