"""Chooses the examples' model: the one that LOOM_MODEL names, or else a simulated one."""

import os
from collections.abc import Callable, Sequence

from loom.llm import Model, connect
from loom.message import Assistant, Message, ToolSpec


class Simulated:
    """A few rules in place of a model. Like a model, they know only what the window shows."""

    def __init__(self, rules: Callable[[Sequence[Message]], Assistant]) -> None:
        self.rules = rules

    async def invoke(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = ()
    ) -> Assistant:
        return self.rules(messages)


def choose_model(rules: Callable[[Sequence[Message]], Assistant]) -> Model:
    if name := os.environ.get("LOOM_MODEL"):
        print(f"Model: {name}")
        return connect(name)
    print("Model: simulated. Set LOOM_MODEL=provider:model for a real one.")
    return Simulated(rules)
