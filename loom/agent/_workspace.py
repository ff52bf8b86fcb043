"""An agent's work on the conversation, and the saving of it to the graph's state."""

from collections.abc import Callable
from typing import Protocol

from attrs import evolve

from loom.agent._calls import inserted
from loom.agent._outputs import request_number
from loom.agent._scopes import Scope
from loom.agent._state import INNER_NODE, AgentState, Progress
from loom.agent._usage import Meter, total
from loom.codec import JsonObject, Log
from loom.graph import Update
from loom.memory import Conversation
from loom.message import Assistant, Message, ToolCall, ToolResult
from loom.message.history import exchange_start
from loom.message.thinking import after_changed_prefix

DEFAULT_NAME = "agent"


class Host(Protocol):
    """Where a workspace is saved: the graph's `Runtime`, or an `InnerHost`."""

    node: str
    parallel: bool

    @property
    def state(self) -> AgentState: ...

    async def save(self, update: Update[AgentState]) -> AgentState: ...


class Workspace:
    """The conversations that one run of an agent adds to, and its progress.

    Args:
        state: The state that the node was called with.
        inherited: Another node's answer, for a "scoped" model to see.

    Attributes:
        scope: Decides what the model sees.
        meter: Counts the usage that each save adds to the state.
        state: The host's state as this workspace last saved it.
        shared: The thread's conversation, with this node's messages added.
        seen: The conversation that the model sees. It is `shared` unless the scope is private.
        progress: What the next `save` stores of this node.
        resumed: Whether an earlier run of the node had saved progress on the current request.
        late: How many messages were added after the waiting calls. Results go in before those.
    """

    def __init__(
        self,
        host: Host,
        state: AgentState,
        scope: Scope,
        meter: Meter,
        inherited: str | None = None,
    ) -> None:
        self.host, self.state, self.scope, self.meter = host, state, scope, meter
        self.shared = state.conversation
        # The latest compaction that left all of a parallel branch's own messages alone.
        self._before_branch = state.conversation

        progress = state.progress.get(host.node)
        if progress and progress.apart is not None:
            # Sibling branches may have added to the log since this one stopped.
            progress = evolve(progress, start=len(self.shared.messages))
            self.shared = self.shared.append(*progress.apart or ())
        elif progress and (asked := progress.requests_in(self.shared.messages)):
            # Otherwise the user has asked for something else in place of this work.
            goes_on = asked <= progress.late_requests or progress.innermost.approved is not None
            progress = evolve(progress, late_requests=asked) if goes_on else None
        self.resumed = progress is not None
        apart: Log[Message] | None = Log() if host.parallel else None
        self.progress = progress or Progress(len(self.shared.messages), apart=apart)
        self.seen = scope.open(self.shared, self.progress.start, inherited)
        self.late = self.progress.late_in(self.shared.messages)

    @property
    def graph_state(self) -> AgentState:
        """The state of the graph, which tools and instructions get even in a sub-agent."""
        return self.host.outer.graph_state if isinstance(self.host, InnerHost) else self.state

    def keep_fitted(self, fitted: Conversation) -> None:
        """Go on from `fitted`, which is `seen` after it was fitted to the budget."""
        self.seen = fitted
        if self.scope.is_private:
            self.shared = self.shared.withholding_as(fitted)
        else:
            self.shared = fitted
        if self.progress.apart is None:
            return
        if not self.scope.is_private and _changes_only_before(fitted, self.progress.start):
            self._before_branch = fitted
        else:
            self._before_branch = self._before_branch.withholding_as(fitted)

    def append(self, *messages: Message) -> None:
        """Add a reply, results or a note, both for the model and for the thread."""
        scope, apart = self.scope, self.progress.apart
        if not all(isinstance(message, ToolResult) for message in messages):
            self.late = 0
        if scope.name == "ledger":
            # Claude's thinking is tied to the window before it, and a ledger changes on every call.
            messages = tuple(map(after_changed_prefix, messages))
        self.seen = inserted(self.seen, messages, self.late)
        if scope.is_private or apart is not None:
            # In the thread's log, these will follow other messages than the model saw before them.
            trust = scope.name == "full"
            messages = tuple(after_changed_prefix(m, trust_fingerprints=trust) for m in messages)
        if apart is not None:
            self.progress = evolve(self.progress, apart=apart.extended(messages))
        self.shared = inserted(self.shared, messages, self.late) if scope.is_private else self.seen

    def rewrite(self, change: Callable[[Conversation], Conversation]) -> None:
        """Change messages that are in the log already, both for the model and for the thread."""
        self.seen = change(self.seen)
        self.shared = change(self.shared) if self.scope.is_private else self.seen
        if self.progress.apart:
            apart = change(Conversation(self.progress.apart)).messages
            self.progress = evolve(self.progress, apart=apart)

    def take_saves_of_tools(self) -> None:
        """Go on from what a tool has changed in the conversation, such as a fact to remember."""
        saved = self.host.state.conversation
        if saved is not self.state.conversation and self.progress.apart is None:
            self.shared = saved
            self.seen = self.seen.remember(**saved.facts) if self.scope.is_private else saved

    async def save(self) -> None:
        """Store the messages, the usage and the progress so far, for a later run to resume from."""
        path, progress, shared = self.host.node, self.progress, self.shared
        before_branch, usage = self._before_branch, self.meter.take_unsaved()

        def apply(state: AgentState) -> AgentState:
            in_branch = progress.apart is not None
            return evolve(
                state,
                conversation=state.conversation.compacted_as(before_branch)
                if in_branch
                else shared,
                progress={**state.progress, path: progress},
                usage=total(state.usage, usage),
            )

        self.state = await self.host.save(Update(apply))

    def finish(self, answer: str) -> Update[AgentState]:
        """The node's last update: it stores the messages and `answer`, and drops the progress."""
        path, apart = self.host.node, self.progress.apart
        shared, before_branch, usage = self.shared, self._before_branch, self.meter.take_unsaved()
        answers = dict.fromkeys(_output_names(path, parallel=self.host.parallel), answer)
        requests = dict.fromkeys(answers, request_number(shared))

        def apply(state: AgentState) -> AgentState:
            conversation = shared
            if apart is not None:
                conversation = state.conversation.compacted_as(before_branch).append(*apart)
            return evolve(
                state,
                conversation=conversation,
                outputs={**state.outputs, **answers},
                output_requests={**state.output_requests, **requests},
                progress={node: at for node, at in state.progress.items() if node != path},
                usage=total(state.usage, usage),
            )

        return Update(apply)


class InnerHost:
    """Keeps a `CompositeTool`'s state inside the progress of the workspace that called it."""

    node = INNER_NODE
    parallel = False

    def __init__(self, outer: Workspace, opening: Conversation) -> None:
        self.outer = outer
        self.state = outer.progress.inner or AgentState(opening)

    async def save(self, update: Update[AgentState]) -> AgentState:
        self.state = update.apply(self.state)
        self.outer.take_saves_of_tools()
        self.outer.progress = evolve(self.outer.progress, inner=self.state)
        await self.outer.save()
        return self.state


def with_edited_call(conversation: Conversation, args: JsonObject, late: int) -> Conversation:
    """`conversation`, with `args` as the arguments of its first waiting call."""
    log = conversation.messages
    end = len(log) - late
    at = exchange_start(log, end - 1)
    reply = log[at]
    assert isinstance(reply, Assistant)
    content = list(reply.content)
    calls = [(index, block) for index, block in enumerate(content) if isinstance(block, ToolCall)]
    index, call = calls[end - at - 1]
    content[index] = evolve(call, args=args)
    edited = [*log[:at], evolve(reply, content=content), *log[at + 1 :]]
    return evolve(conversation, messages=edited)


def _changes_only_before(fitted: Conversation, position: int) -> bool:
    """Whether the window shows every message from `position` on as it is."""
    layout = fitted.view.layout
    ends = [layout.cut, layout.summarized, *(clipped + 1 for clipped, _ in layout.clipped)]
    return max(ends) <= position


def _output_names(path: str, *, parallel: bool) -> list[str]:
    """The keys in `outputs` for the answer of the node at `path`."""
    *outer, name = path.split("/")
    if name != DEFAULT_NAME or not outer:
        return [name]
    # Agents that were given no name are told apart by the names that they have as subgraphs.
    return ["/".join(outer)] if parallel else [name, "/".join(outer)]
