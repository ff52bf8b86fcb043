"""A tool, and the running of one call."""

import logging
import re
from collections.abc import Awaitable, Callable, Sequence

import anyio
from attrs import field, frozen

from loom.errors import ConfigError
from loom.message import Message, ToolCall, ToolResult, ToolSpec
from loom.message.clip import brief
from loom.tool.errors import ToolError
from loom.tool.results import to_result

logger = logging.getLogger("loom.tool")

MAX_NAME_LENGTH = 64


@frozen
class ToolContext:
    """What a tool may know of its run. A parameter of this type is hidden from the model."""

    call_id: str
    thread: str | None = None
    messages: Sequence[Message] = field(default=(), repr=False)
    state: object = field(default=None, repr=False)


@frozen(kw_only=True)
class Tool(ToolSpec):
    """A `ToolSpec` that can run. `list[Tool]` holds tools of any signature."""

    handler: Callable[[ToolCall, ToolContext], Awaitable[object]] = field(repr=False)
    approval: bool = False
    timeout: float | None = None

    def __attrs_post_init__(self) -> None:
        if not re.fullmatch(rf"[A-Za-z0-9_-]{{1,{MAX_NAME_LENGTH}}}", self.name):
            raise ConfigError(
                f"Providers reject the tool name {self.name!r}. "
                f"Give a name= of 1 to {MAX_NAME_LENGTH} ASCII letters, digits, _ and -."
            )
        if self.timeout is not None and not self.timeout > 0:
            raise ConfigError(f"timeout must be more than 0 seconds, not {self.timeout}.")

    async def run(self, call: ToolCall, context: ToolContext) -> ToolResult:
        """The call's result. Every failure is an error result; only cancellation propagates."""
        try:
            if call.malformed_args is not None:
                raise ToolError(
                    f"{self.name} did not run: its arguments must be one JSON object, "
                    f"not {brief(call.malformed_args, 200)}. Call it again with valid JSON."
                )
            if self.timeout is None:
                return to_result(await self.handler(call, context), call.id)
            with anyio.move_on_after(self.timeout):
                return to_result(await self.handler(call, context), call.id)
            reason = self._cut_off(f"timed out after {self.timeout:g} seconds")
        except ToolError as error:
            reason = str(error) or f"{self.name} failed."
        except Exception as error:
            logger.info("The tool %s raised an exception.", self.name, exc_info=True)
            reason = self._explain(error)
        return to_result(reason, call.id, is_error=True)

    def _explain(self, error: Exception) -> str:
        cause = root_cause(error)
        failure = f"failed with {type(cause).__name__}: {cause}".removesuffix(": ")
        if isinstance(cause, TimeoutError | ConnectionError):
            return self._cut_off(failure.rstrip("."))
        return f"{self.name} {failure}"

    def _cut_off(self, how: str) -> str:
        if not self.changes_things:
            return f"{self.name} {how}. It changes nothing, so it is safe to call again."
        return (
            f"{self.name} {how}: outcome unknown. "
            "It may have taken effect, so check before you call it again."
        )


def root_cause(error: BaseException) -> BaseException:
    """The first error inside the groups that task groups wrap around it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
