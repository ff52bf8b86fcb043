"""An agent as a node, and as a whole graph."""

from collections.abc import Iterable
from typing import cast

from loom.agent._briefing import Instructions, written_out
from loom.agent._loop import Loop
from loom.agent._runner import CallRunner
from loom.agent._scopes import ContextScope
from loom.agent._settings import DEFAULT_GRACE, DEFAULT_MEMORY, Settings, offered_tools
from loom.agent._state import AgentState, StateT
from loom.agent._usage import Limits, Meter
from loom.agent._workspace import DEFAULT_NAME, Workspace
from loom.errors import ConfigError
from loom.graph import END, START, Builder, Checkpointer, Command, Graph, Interrupt, runtime
from loom.llm import Model
from loom.memory import Memory
from loom.tool import Tool


class AgentNode:
    """The tool loop as a node, which `agent_node` makes. It works on any `AgentState`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def __call__(self, state: StateT) -> Command[StateT]:
        """Run the loop until the model answers or a call needs approval."""
        settings, host = self._settings, runtime()
        if host.node in host.state.progress:
            # Middleware that retries may pass the state from before this node's saves.
            state = host.state
        scope = settings.scope(await written_out(settings.instructions, state))
        work = Workspace(host, state, scope, Meter(settings.limits), self._inherited_answer(state))
        calls = CallRunner(work, settings.max_concurrency, settings.grace)
        outcome = await Loop(host.node.rpartition("/")[2], settings, calls).run()
        if not isinstance(outcome, str):
            return Interrupt(outcome)
        # The update changes the state only with `evolve`, which keeps its class.
        return cast(Command[StateT], work.finish(outcome))

    def admit(self, state: AgentState) -> None:
        """Raise `BudgetError` if the request can never fit. A graph calls this before saving."""
        instructions, conversation = self._settings.instructions, state.conversation
        # A function may need the run's deps, so it is not called before the run.
        scope = self._settings.scope(None if callable(instructions) else instructions)
        scope.least(scope.open(conversation, len(conversation.messages), None))

    def _inherited_answer(self, state: AgentState) -> str | None:
        """The answer of the node that `inherit_context_from` names, under a heading."""
        source = self._settings.inherit_context_from
        if source is None:
            return None
        if source not in state.outputs:
            raise ConfigError(
                f"inherit_context_from names {source!r}, but no node of that name has put an "
                f"answer in outputs. Those that have: {', '.join(state.outputs) or 'none'}."
            )
        return f"[Output of the step {source!r}.]\n{state.outputs[source]}"


def agent_node(
    model: Model,
    *,
    tools: Iterable[Tool] = (),
    instructions: Instructions[StateT] = None,
    memory: Memory = DEFAULT_MEMORY,
    context_scope: ContextScope = "compact",
    inherit_context_from: str | None = None,
    output_type: object = None,
    limits: Limits | None = None,
    max_iterations: int = 100,
    max_concurrency: int = 8,
    grace: float = DEFAULT_GRACE,
) -> AgentNode:
    """Make a graph node that calls `model`, and the tools that it asks for, until it answers.

    The node adds its messages to the state's `conversation`, and its answer to `outputs`.

    Args:
        model: Any object with `async invoke(messages, *, tools)`.
        tools: What the model may call. It also gets a `recall` tool, for what has left its window.
        instructions: They open every window but stay out of the log, so old threads follow a
            change. A function gets the state, once in each run, and may use `runtime().deps`.
        memory: The budget, the token counter and any summarizer.
        context_scope: What the model sees of the conversation.
        inherit_context_from: With the scope "scoped", the node whose answer this one is shown.
        output_type: Any type that a tool's parameter can have. The model then ends by calling the
            tool `final_answer`, and `AgentState.output` returns the value.
        limits: The tokens or dollars allowed in one run, which then raises `LimitError`.
        max_iterations: The model calls allowed in one run, which then raises `MaxIterationsError`.
        max_concurrency: How many read-only calls run at a time.
        grace: The seconds that a started call which changes things gets to finish after a cancel.

    Raises:
        ConfigError: Two tools share a name, an option is out of range or contradicts another, or
            there is a limit on cost and the model has no known price.
    """
    settings = Settings(
        model=model,
        tools=offered_tools(tools, output_type),
        instructions=instructions,
        memory=memory,
        context_scope=context_scope,
        inherit_context_from=inherit_context_from,
        output_type=output_type,
        limits=limits or Limits(),
        max_iterations=max_iterations,
        max_concurrency=max_concurrency,
        grace=grace,
    )
    return AgentNode(settings)


def build_agent(
    model: Model,
    *,
    name: str = DEFAULT_NAME,
    tools: Iterable[Tool] = (),
    instructions: Instructions[AgentState] = None,
    memory: Memory = DEFAULT_MEMORY,
    context_scope: ContextScope = "compact",
    output_type: object = None,
    limits: Limits | None = None,
    max_iterations: int = 100,
    max_concurrency: int = 8,
    grace: float = DEFAULT_GRACE,
    checkpointer: Checkpointer | None = None,
) -> Graph[AgentState]:
    """Make a graph of one `agent_node`. Run it with `execute(ask(...))`.

    Args:
        name: Names the graph and its node, so also the answer in `outputs`, events and spans.
        checkpointer: With one, each step is saved, and a thread can be continued or resumed later.
            A thread takes a new message after an error, a cancel or a crash, but not while paused.

    The other arguments, and the errors, are those of `agent_node`.
    """
    node = agent_node(
        model,
        tools=tools,
        instructions=instructions,
        memory=memory,
        context_scope=context_scope,
        output_type=output_type,
        limits=limits,
        max_iterations=max_iterations,
        max_concurrency=max_concurrency,
        grace=grace,
    )
    builder = Builder(AgentState).with_name(name).with_checkpointer(checkpointer)
    builder = builder.with_restart_after_failure().add_node(name, node)
    return builder.add_sequence(START, name, END).build()
