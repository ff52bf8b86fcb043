"""An agent as a node, and as a whole graph."""

from collections import Counter
from collections.abc import Iterable
from typing import cast, get_args

from loom import tracing
from loom.agent._loop import Loop, Settings
from loom.agent._recall import RECALL
from loom.agent._scopes import ContextScope, Scope
from loom.agent._state import AgentState, StateT
from loom.errors import ConfigError
from loom.graph import END, START, Builder, Checkpointer, Command, Graph
from loom.llm import Model
from loom.memory import Memory
from loom.tool import Tool

_DEFAULT_MEMORY = Memory(budget=32_000)


class AgentNode:
    """The tool loop as a node, which `agent_node` makes. It works on any `AgentState`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def __call__(self, state: StateT) -> Command[StateT]:
        """Run the loop until the model answers or a call needs approval."""
        with tracing.span("invoke_agent", {"gen_ai.operation.name": "invoke_agent"}):
            # The loop changes the state only with `evolve`, which keeps its class.
            return cast(Command[StateT], await Loop(self._settings, state).run())

    def admit(self, state: AgentState) -> None:
        """Raise `BudgetError` if the request can never fit. A graph calls this before saving."""
        scope, conversation = self._settings.scope, state.conversation
        scope.least(scope.open(conversation, len(conversation.messages), None))


def agent_node(
    model: Model,
    *,
    tools: Iterable[Tool] = (),
    instructions: str | None = None,
    memory: Memory = _DEFAULT_MEMORY,
    context_scope: ContextScope = "compact",
    inherit_context_from: str | None = None,
    max_iterations: int = 100,
    max_concurrency: int = 8,
) -> AgentNode:
    """Make a graph node that calls `model`, and the tools that it asks for, until it answers.

    The node adds its messages to the state's `conversation`, and its answer to `outputs`.

    Args:
        model: Any object with `async invoke(messages, *, tools)`.
        tools: What the model may call. It also gets a `recall` tool, for what has left its window.
        instructions: They open every window but are not stored, so old threads follow a change.
        memory: The budget, the token counter and any summarizer.
        context_scope: What the model sees of the conversation.
        inherit_context_from: With the scope "scoped", the node whose answer this one is shown.
        max_iterations: The model calls allowed in one run, which then raises `MaxIterationsError`.
        max_concurrency: How many read-only calls run at a time.

    Raises:
        ConfigError: Two tools share a name, or an option is out of range or contradicts another.
    """
    offered = (*tools, RECALL)
    for tool in offered:
        if not isinstance(tool, Tool):
            raise ConfigError(f"{tool!r} is not a tool. Decorate the function with @tool.")
    if twice := [name for name, uses in Counter(t.name for t in offered).items() if uses > 1]:
        own = " The agent has a recall tool of its own." if RECALL.name in twice else ""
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
    by_name = {tool.name: tool for tool in offered}
    return AgentNode(
        Settings(model, scope, by_name, inherit_context_from, max_iterations, max_concurrency)
    )


def build_agent(
    model: Model,
    *,
    tools: Iterable[Tool] = (),
    instructions: str | None = None,
    memory: Memory = _DEFAULT_MEMORY,
    context_scope: ContextScope = "compact",
    max_iterations: int = 100,
    max_concurrency: int = 8,
    checkpointer: Checkpointer | None = None,
) -> Graph[AgentState]:
    """Make a graph of one `agent_node`, named "agent". Run it with `execute(ask(...))`.

    With a `checkpointer`, each step is saved, and a thread can be continued or resumed later. The
    other arguments, and the errors, are those of `agent_node`.
    """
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
