"""A tool, the running of one call, and its result as a message."""

import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic

import anyio
from attrs import evolve, field, fields, frozen, has
from typing_extensions import TypeVar

from loom.errors import ConfigError
from loom.message import Audio, Document, Image, Message, Text, ToolCall, ToolResult, ToolSpec
from loom.message.clip import brief
from loom.tool._errors import ToolError

logger = logging.getLogger("loom.tool")

MAX_NAME_LENGTH = 64
_Content = Text | Image | Audio | Document

T = TypeVar("T")
State_co = TypeVar("State_co", covariant=True, default=Any)


@frozen
class ToolContext(Generic[State_co]):
    """What a tool may know of its run. A parameter of this type is hidden from the model.

    Write `ToolContext[MyState]` to have `state` type-checked. A test can make a context itself,
    as in `ToolContext("c1", deps=Services(...))`.

    Attributes:
        call_id: The id of the call that is being answered.
        thread: The name of the stored thread, or None without a checkpointer.
        messages: The full log, including what has left the model's window.
        state: The graph's state.
        room: For a briefing, the tokens that the instructions, tools and request leave free.
    """

    call_id: str
    thread: str | None = None
    messages: Sequence[Message] = field(default=(), repr=False)
    state: State_co = field(default=None, repr=False)
    room: int = field(default=0, kw_only=True, repr=False)
    _deps: object = field(default=None, kw_only=True, repr=False)

    def deps(self, cls: type[T]) -> T:
        """Return the `deps` that the run was given, as an instance of `cls`.

        Raises:
            ConfigError: The run has no deps, or deps of another class.
        """
        if isinstance(self._deps, cls):
            return self._deps
        found = "none" if self._deps is None else f"a {type(self._deps).__name__}"
        raise _MissingDepsError(
            f"A tool needs deps of type {cls.__name__}, and the run has {found}. "
            "Pass deps= to execute, resume or stream: they are never stored."
        )


class _MissingDepsError(ConfigError):
    """The application's mistake, which the model could do nothing about."""


@frozen
class Briefing:
    """What a tool has the model told at the start of a run, without being called.

    Attributes:
        instructions: Follows the agent's instructions in every window, and never joins the log.
            The prompt cache misses whenever this text changes.
        note: Joins the log after the request, so the prompt cache still hits.
        withdrawn: What these match is redacted from the conversation before the note is added.
    """

    instructions: str = ""
    note: str = ""
    withdrawn: tuple[re.Pattern[str], ...] = ()


@frozen(kw_only=True)
class Tool(ToolSpec):
    """A `ToolSpec` that can run. `tool` and `mcp_tools` make these; `list[Tool]` holds any mix.

    Attributes:
        handler: Does the work of one call. What it returns becomes the result.
        approval: Whether an agent pauses for approval before each call.
        timeout: The seconds that a call may take, or None for no limit.
        validate: Raises `ToolError` if a call's arguments are invalid. An agent uses it before it
            asks for approval.
        briefing: An agent calls it with the window as it stands, before the first model call of a
            run and after each reply that calls this tool.

    Raises:
        ConfigError: Providers would reject the name, or the timeout is not positive.
    """

    handler: Callable[[ToolCall, ToolContext], Awaitable[object]] = field(repr=False)
    approval: bool = False
    timeout: float | None = None
    validate: Callable[[ToolCall], object] | None = field(default=None, repr=False)
    briefing: Callable[[ToolContext, Sequence[Message]], Awaitable[Briefing]] | None = field(
        default=None, repr=False
    )

    def __attrs_post_init__(self) -> None:
        if not re.fullmatch(rf"[A-Za-z0-9_-]{{1,{MAX_NAME_LENGTH}}}", self.name):
            raise ConfigError(
                f"Providers reject the tool name {self.name!r}. "
                f"Give a name= of 1 to {MAX_NAME_LENGTH} ASCII letters, digits, _ and -."
            )
        if self.timeout is not None and not self.timeout > 0:
            raise ConfigError(f"timeout must be more than 0 seconds, not {self.timeout}.")

    @property
    def repeatable(self) -> bool:
        """Whether a call may be made again when its outcome is unknown."""
        return not self.changes_things

    async def run(self, call: ToolCall, context: ToolContext) -> ToolResult:
        """Run one call. The tool's failure is returned as an error result.

        Raises:
            ConfigError: The tool asked for deps that the run was not given.
        """
        try:
            self._refuse_malformed(call)
            if self.timeout is None:  # A cancel scope is not free, so open none without need.
                return _to_result(await self.handler(call, context), call.id)
            with anyio.move_on_after(self.timeout):
                return _to_result(await self.handler(call, context), call.id)
            reason = self._explain_interruption(f"timed out after {self.timeout:g} seconds")
        except ToolError as error:
            reason = str(error) or f"{self.name} failed."
        except _MissingDepsError:
            raise
        except Exception as error:
            logger.info("The tool %s raised an exception.", self.name, exc_info=True)
            reason = self._explain(error)
        return _to_result(reason, call.id, is_error=True)

    def check(self, call: ToolCall) -> ToolResult | None:
        """Return the error result for a call whose arguments are invalid, or else None."""
        try:
            self._refuse_malformed(call)
            if self.validate:
                self.validate(call)
        except Exception as error:
            reason = str(error) if isinstance(error, ToolError) else self._explain(error)
            return _to_result(reason, call.id, is_error=True)
        return None

    def _refuse_malformed(self, call: ToolCall) -> None:
        if call.malformed_args is not None:
            raise ToolError(
                f"{self.name} did not run: its arguments must be one JSON object, "
                f"not {brief(call.malformed_args, 200)}. Call it again with valid JSON."
            )

    def _explain(self, error: Exception) -> str:
        cause = root_cause(error)
        failure = f"failed with {type(cause).__name__}: {cause}".removesuffix(": ")
        if isinstance(cause, TimeoutError | ConnectionError):
            return self._explain_interruption(failure.rstrip("."))
        return f"{self.name} {failure}"

    def _explain_interruption(self, how: str) -> str:
        """Say that a call did not finish, and whether the model may safely make it again."""
        if self.repeatable:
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


def _to_result(value: object, call_id: str, *, is_error: bool = False) -> ToolResult:
    """Text and blocks stay as they are. Anything else is written as JSON."""
    if isinstance(value, ToolResult):
        return evolve(value, call_id=call_id)
    parts = value if isinstance(value, list | tuple) else (value,)
    if isinstance(value, str) or not any(isinstance(part, _Content) for part in parts):
        return ToolResult(_as_text(value), call_id, is_error=is_error)
    blocks = [part if isinstance(part, _Content) else Text(_as_text(part)) for part in parts]
    return ToolResult(blocks, call_id, is_error=is_error)


def _as_text(value: object) -> str:
    if isinstance(value, str):
        # File names can hold lone surrogates, which no request or database accepts.
        return value.encode(errors="backslashreplace").decode()
    import pydantic_core  # Slow to load, and many tools return only text.

    try:
        return pydantic_core.to_json(value, fallback=_as_json_data).decode()
    except ValueError:
        # The tool has run. An error here would invite the model to run it again.
        return _as_text(repr(value))


def _as_json_data(value: object) -> object:
    """What to write for a value that pydantic has no JSON form of."""
    if has(kind := type(value)):
        return {each.name: getattr(value, each.name) for each in fields(kind)}
    return str(value)
