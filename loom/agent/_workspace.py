"""An agent node's work on the conversation, and the saving of it to the graph's state."""

from attrs import evolve

from loom.agent._scopes import Scope
from loom.agent._state import AgentState, Progress
from loom.codec import Log
from loom.graph import Update, runtime
from loom.memory import Conversation
from loom.message import Message
from loom.message.history import find_request
from loom.message.thinking import after_changed_prefix


class Workspace:
    """The conversations that one run of an agent node adds to, and its progress.

    Args:
        state: The state that the node was called with.
        scope: Decides what the model sees.
        inherited: Another node's answer, for a "scoped" model to see.

    Attributes:
        state: The graph's state as this node last saved it.
        shared: The thread's conversation, with this node's messages added.
        seen: The conversation that the model sees. It is `shared` unless the scope is private.
        progress: What the next `save` stores of this node.
        resumed: Whether an earlier run of the node had saved progress on the current request.
    """

    def __init__(self, state: AgentState, scope: Scope, inherited: str | None) -> None:
        self._runtime = runtime()
        self._scope = scope
        self.state = state
        self.shared = state.conversation
        # The conversation before a parallel branch's own messages, with its latest compaction.
        self._before_branch = state.conversation

        progress = state.progress.get(self._runtime.node)
        if progress and progress.apart is not None:
            # Sibling branches may have added to the log since this one stopped.
            progress = evolve(progress, start=len(self.shared.messages))
            self.shared = self.shared.append(*progress.apart or ())
        elif progress and find_request(self.shared.messages, progress.start) is not None:
            progress = None  # The user has asked something else since.
        self.resumed = progress is not None
        apart: Log[Message] | None = Log() if self._runtime.parallel else None
        self.progress = progress or Progress(len(self.shared.messages), apart=apart)
        self.seen = scope.open(self.shared, self.progress.start, inherited)

    def keep_fitted(self, fitted: Conversation) -> None:
        """Go on from `fitted`, which is `seen` after it was fitted to the budget."""
        self.seen = fitted
        if not (self.progress.apart or self._scope.is_private):
            self._before_branch = fitted

    def append(self, *messages: Message) -> None:
        """Add a reply, results or a note, both for the model and for the thread."""
        scope, apart = self._scope, self.progress.apart
        if scope.name == "ledger":
            # Claude's thinking is tied to the window before it, and a ledger changes on every call.
            messages = tuple(map(after_changed_prefix, messages))
        self.seen = self.seen.append(*messages)
        if scope.is_private or apart is not None:
            # In the thread's log, these will follow other messages than the model saw before them.
            trust = scope.name == "full"
            messages = tuple(after_changed_prefix(m, trust_fingerprints=trust) for m in messages)
        if apart is not None:
            self.progress = evolve(self.progress, apart=apart.extended(messages))
        self.shared = self.shared.append(*messages) if scope.is_private else self.seen

    def take_saves_of_tools(self) -> None:
        """Go on from what a tool has changed in the conversation, such as a fact to remember."""
        saved = self._runtime.state.conversation
        if saved is not self.state.conversation and self.progress.apart is None:
            self.shared = saved
            self.seen = self.seen.remember(**saved.facts) if self._scope.is_private else saved

    async def save(self) -> None:
        """Store the messages and the progress so far, for a later run to resume from."""
        path, progress, shared = self._runtime.node, self.progress, self.shared

        def apply(state: AgentState) -> AgentState:
            return evolve(
                state,
                conversation=shared if progress.apart is None else state.conversation,
                progress={**state.progress, path: progress},
            )

        self.state = await self._runtime.save(Update(apply))

    def finish(self, answer: str) -> Update[AgentState]:
        """The node's last update: it stores the messages and `answer`, and drops the progress."""
        path, apart = self._runtime.node, self.progress.apart
        shared, before_branch = self.shared, self._before_branch

        def apply(state: AgentState) -> AgentState:
            conversation = shared
            if apart is not None:
                conversation = state.conversation.compacted_as(before_branch).append(*apart)
            return evolve(
                state,
                conversation=conversation,
                outputs={**state.outputs, path.rpartition("/")[2]: answer},
                progress={node: at for node, at in state.progress.items() if node != path},
            )

        return Update(apply)
