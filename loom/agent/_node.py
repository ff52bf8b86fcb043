"""An agent as a node, and as a whole graph."""

from collections import Counter
from collections.abc import Iterable
from typing import cast, get_args

from loom import tracing
from loom.agent.loop import Loop
from loom.agent.scopes import ContextScope, Scope
from loom.agent.state import A, AgentState
from loom.agent.tools import recall
from loom.errors import ConfigError
from loom.graph import END, START, Builder, Checkpointer, Command, Graph
from loom.llm import Model
from loom.memory import Memory
from loom.tool import Tool

DEFAULT_MEMORY = Memory(budget=32_000)


class AgentNode:
    """Made by `agent_node`. It works on `AgentState`, and on any subclass of it."""

    def __init__(
        self,
        model: Model,
        scope: Scope,
        inherit_context_from: str | None,
        max_iterations: int,
        max_concurrency: int,
    ) -> None:
        self.model, self.scope, self.source = model, scope, inherit_context_from
        self.max_iterations, self.max_concurrency = max_iterations, max_concurrency
        self.tools = {tool.name: tool for tool in scope.tools}

    async def __call__(self, state: A) -> Command[A]:
        with tracing.span("invoke_agent", {"gen_ai.operation.name": "invoke_agent"}):
            # The loop changes the state only with `evolve`, which keeps its class.
            return cast(Command[A], await Loop(self, state).run())

    def admit(self, state: AgentState) -> None:
        """Refuse a request that can never fit, before the graph saves it."""
        conversation = state.conversation
        self.scope.least(self.scope.open(conversation, len(conversation.messages), None))

    def inherited(self, state: AgentState) -> str | None:
        if self.source is None:
            return None
        if self.source not in state.outputs:
            raise ConfigError(
                f"inherit_context_from names {self.source!r}, but no node of that name has put an "
                f"answer in outputs. Those that have: {', '.join(state.outputs) or 'none'}."
            )
        return f"[Output of the step {self.source!r}.]\n{state.outputs[self.source]}"


def agent_node(
    model: Model,
    *,
    tools: Iterable[Tool] = (),
    instructions: str | None = None,
    memory: Memory = DEFAULT_MEMORY,
    context_scope: ContextScope = "compact",
    inherit_context_from: str | None = None,
    max_iterations: int = 100,
    max_concurrency: int = 8,
) -> AgentNode:
    """A node that calls `model`, and the tools that it asks for, until it answers.

    Args:
        context_scope: What the model sees of the conversation.
        inherit_context_from: With "scoped", the node whose answer this one is shown.
        max_iterations: Model calls in one run, after which it raises MaxIterationsError.
        max_concurrency: Read-only calls that run at a time.
    """
    offered = (*tools, recall)
    for tool in offered:
        if not isinstance(tool, Tool):
            raise ConfigError(f"{tool!r} is not a tool. Decorate the function with @tool.")
    if twice := [name for name, uses in Counter(t.name for t in offered).items() if uses > 1]:
        own = " The agent has a recall tool of its own." if recall.name in twice else ""
        raise ConfigError(f"Two tools are named {twice[0]!r}; rename one.{own}")
    if context_scope not in get_args(ContextScope):
        raise ConfigError(
            f"context_scope is one of {get_args(ContextScope)}, not {context_scope!r}."
        )
    if inherit_context_from is not None and context_scope != "scoped":
        raise ConfigError('inherit_context_from needs context_scope="scoped".')
    if min(max_iterations, max_concurrency) < 1:
        raise ConfigError("max_iterations and max_concurrency must be at least 1.")
    scope = Scope(context_scope, memory, offered, instructions)
    return AgentNode(model, scope, inherit_context_from, max_iterations, max_concurrency)


def build_agent(
    model: Model,
    *,
    tools: Iterable[Tool] = (),
    instructions: str | None = None,
    memory: Memory = DEFAULT_MEMORY,
    context_scope: ContextScope = "compact",
    max_iterations: int = 100,
    max_concurrency: int = 8,
    checkpointer: Checkpointer | None = None,
) -> Graph[AgentState]:
    """A graph of one `agent_node`, named "agent"."""
    node = agent_node(
        model,
        tools=tools,
        instructions=instructions,
        memory=memory,
        context_scope=context_scope,
        max_iterations=max_iterations,
        max_concurrency=max_concurrency,
    )
    builder = Builder(AgentState).with_name("agent").with_checkpointer(checkpointer)
    return builder.add_node("agent", node).add_sequence(START, "agent", END).build()
