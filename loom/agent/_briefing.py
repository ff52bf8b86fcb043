"""What an agent's model is told before it replies: the instructions, and its tools' briefings."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TypeAlias

from anyio import to_thread
from attrs import evolve

from loom.agent._runner import CallRunner
from loom.agent._state import StateT
from loom.errors import ConfigError
from loom.memory import Conversation
from loom.message import User
from loom.tool import Tool

Instructions: TypeAlias = str | Callable[[StateT], str | Awaitable[str]] | None
"""A text, or a plain or async function that gives one for the graph's state."""


async def written_out(instructions: Instructions[StateT], state: StateT) -> str | None:
    """The text of the instructions for one run."""
    if not callable(instructions):
        return instructions
    given = instructions(state)
    text = await given if inspect.isawaitable(given) else given
    if not isinstance(text, str):
        raise ConfigError(f"The instructions function gave a {type(text).__name__}, not a string.")
    return text


class Briefer:
    """Asks tools for their briefings, and puts those in the workspace of `runner`."""

    def __init__(self, runner: CallRunner) -> None:
        self._runner = runner
        self._plain_scope = runner.work.scope
        self._instructions: dict[object, str] = {}

    async def brief(self, tools: Iterable[Tool]) -> None:
        """Bring the briefings of these tools up to date. Tools may share one."""
        work, plain = self._runner.work, self._plain_scope
        for write in dict.fromkeys(tool.briefing for tool in tools if tool.briefing):
            room = plain.memory.budget - plain.least(work.seen)
            briefing = await write(evolve(self._runner.context(""), room=room), work.seen.window)
            for pattern in briefing.withdrawn:
                await to_thread.run_sync(work.rewrite, partial(Conversation.redact, secret=pattern))
            if briefing.note:
                self._runner.append(User(briefing.note, note="context"))
            self._instructions[write] = briefing.instructions
            parts = filter(None, [plain.instructions, *self._instructions.values()])
            work.scope = evolve(plain, instructions="\n\n".join(parts) or None)
