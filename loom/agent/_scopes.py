"""What a node's model sees of the conversation."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from attrs import evolve, frozen

from loom.llm import ContextOverflowError, ModelError
from loom.memory import Conversation, Memory, ledger_last, reference
from loom.message import BudgetError, Message, User
from loom.message.clip import clip
from loom.message.history import find_request, instructions_end
from loom.message.thinking import after_changed_prefix
from loom.tool import Tool

ContextScope: TypeAlias = Literal["compact", "ledger", "scoped", "full"]
"""What an agent node's model sees of the conversation."""


@frozen
class Scope:
    """Makes the windows of one run."""

    name: ContextScope
    memory: Memory
    tools: tuple[Tool, ...]
    instructions: str | None

    @property
    def is_private(self) -> bool:
        """Whether the model sees a conversation of the node's own rather than the thread's."""
        return self.name in ("scoped", "full")

    def open(self, shared: Conversation, start: int, inherited: str | None) -> Conversation:
        """The conversation that the model sees, for a node whose messages begin at `start`."""
        if not self.is_private:
            return shared
        log = shared.messages
        if self.name == "full":
            # Other nodes or instructions may have come before the earlier replies.
            replies = (after_changed_prefix(m, trust_fingerprints=True) for m in log)
            whole = Conversation(replies, vectors=shared.vectors)
            return whole.remember(**shared.facts).withholding_as(shared)
        own = Conversation(_fixed_part(shared, start)).remember(**shared.facts)
        if inherited is not None:
            # It is the node's task, so it is pinned. If it must be clipped, the whole of it goes
            # first, unpinned, to leave the window and stay within reach of recall.
            note, memory = User(inherited, note="context", pinned=True), self.memory
            room = (memory.budget - self.least(own)) * 2 // 3
            shown = clip(note, room, memory.token_counter, reference=reference(len(own.messages)))
            whole_note = () if shown is note else (evolve(note, pinned=False),)
            own = own.append(*whole_note, *filter(None, [shown]))
        return own.append(*log[start:]).withholding_as(shared)

    async def window(self, seen: Conversation) -> tuple[Conversation, Sequence[Message]]:
        """The conversation to go on with, and the messages to send."""
        memory, tools, instructions = self.memory, self.tools, self.instructions
        if self.name == "ledger":
            # A ledger fills whatever room it has, so after an overflow its budget must shrink.
            if ceiling := seen.view.layout.ceiling_at(seen.messages):
                least = self.least(seen)
                budget = max(ceiling, least + least // 4)
                memory = evolve(memory, budget=min(budget, memory.budget))
            return await ledger_last(memory, seen, tools=tools, instructions=instructions)
        if self.name == "full":
            self.least(seen)
            memory = evolve(memory, summarizer=None)
        seen = await memory.fit(seen, tools=tools, instructions=instructions)
        return seen, seen.window

    def least(self, seen: Conversation) -> int:
        """The tokens that every window holds. Raises BudgetError if they do not fit."""
        memory, tools, instructions = self.memory, self.tools, self.instructions
        if self.name != "full":
            return memory.least(seen, tools=tools, instructions=instructions)
        tokens = memory.measure(seen, tools=tools, instructions=instructions)
        if tokens > memory.budget:
            advice = 'Raise the budget, or use context_scope="compact".'
            raise BudgetError(memory.budget, {"the whole log": tokens}, advice)
        return tokens

    async def recover(
        self, fitted: Conversation, error: ModelError
    ) -> tuple[Conversation, Sequence[Message]]:
        """As `window`, for use after the provider has refused one. Raises `error` if none helps."""
        memory, tools, instructions = self.memory, self.tools, self.instructions
        if self.name == "full" and isinstance(error, ContextOverflowError):
            raise error
        fitted = await memory.recover(fitted, error, tools=tools, instructions=instructions)
        # Even in the ledger scope, send the window whose size the recovery has just chosen.
        return fitted, fitted.window


def _fixed_part(shared: Conversation, start: int) -> list[Message]:
    """The stored instructions, the pins, and the request that the node began with at `start`."""
    log, pins = shared.messages, shared.pins
    at = find_request(log[:start])
    request = [] if at is None or any(pin is log[at] for pin in pins) else [log[at]]
    return [*log[: instructions_end(log)], *map(after_changed_prefix, pins), *request]
