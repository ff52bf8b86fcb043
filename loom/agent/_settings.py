"""The options of an agent, checked."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, get_args

from attrs import frozen

from loom.agent._answer import FINAL_ANSWER, arguments_for, final_answer_tool
from loom.agent._briefing import Instructions
from loom.agent._recall import RECALL
from loom.agent._scopes import ContextScope, Scope
from loom.agent._usage import Limits, require_price
from loom.errors import ConfigError
from loom.llm import Model
from loom.memory import Memory
from loom.tool import Tool

DEFAULT_MEMORY = Memory(budget=32_000)
DEFAULT_GRACE = 10.0


def offered_tools(tools: Iterable[Tool], output_type: object) -> tuple[Tool, ...]:
    """The user's tools, followed by the agent's own."""
    own = [] if output_type is None else [final_answer_tool(arguments_for(output_type))]
    offered = (*tools, RECALL, *own)
    for tool in offered:
        if not isinstance(tool, Tool):
            raise ConfigError(f"{tool!r} is not a tool. Decorate the function with @tool.")
    for name, uses in Counter(tool.name for tool in offered).items():
        if uses > 1:
            is_own = name == RECALL.name or (own and name == FINAL_ANSWER)
            remark = f" The agent has a {name} tool of its own." if is_own else ""
            raise ConfigError(f"Two tools are named {name!r}; rename one.{remark}")
    return offered


@frozen(kw_only=True)
class Settings:
    """The arguments of `agent_node`, which describes them. `tools` includes the agent's own."""

    model: Model
    tools: tuple[Tool, ...]
    instructions: Instructions[Any]
    memory: Memory
    context_scope: ContextScope
    output_type: object
    limits: Limits
    max_iterations: int
    inherit_context_from: str | None = None
    max_concurrency: int = 8
    grace: float = DEFAULT_GRACE

    def __attrs_post_init__(self) -> None:
        if self.context_scope not in get_args(ContextScope):
            raise ConfigError(
                f"context_scope is one of {get_args(ContextScope)}, not {self.context_scope!r}."
            )
        if self.inherit_context_from is not None and self.context_scope != "scoped":
            raise ConfigError('inherit_context_from needs context_scope="scoped".')
        if min(self.max_iterations, self.max_concurrency) < 1:
            raise ConfigError("max_iterations and max_concurrency must be at least 1.")
        if not self.grace >= 0:
            raise ConfigError(f"grace is a number of seconds, not {self.grace!r}.")
        if not (isinstance(self.instructions, str | None) or callable(self.instructions)):
            raise ConfigError("instructions is a string, or a function of the state.")
        if not isinstance(self.limits, Limits):
            raise ConfigError("limits takes a Limits, such as Limits(tokens=200_000).")
        if self.limits.cost is not None:
            require_price(self.model)
            if self.memory.summarizer:
                require_price(self.memory.summarizer.model)

    def scope(self, instructions: str | None) -> Scope:
        """What the model sees in a run with these instructions."""
        return Scope(self.context_scope, self.memory, self.tools, instructions)
