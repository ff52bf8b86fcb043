"""The `tool` decorator."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Generic, ParamSpec, Protocol, TypeVar, cast, overload

import anyio
import anyio.lowlevel
from attrs import field, frozen

from loom.errors import ConfigError
from loom.message import ToolCall, ToolResult
from loom.tool._tool import Tool, ToolContext

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")

# Plain functions have threads of their own, so that slow ones never hold up a compaction.
_MAX_THREADS = 64
_free_threads = anyio.lowlevel.RunVar[anyio.Semaphore]("loom_tool_threads")


@frozen(kw_only=True, slots=False)
class FunctionTool(Tool, Generic[P, R_co]):
    """A tool made from a function. Calling it calls the function, with the function's types."""

    function: Callable[P, R_co] = field(repr=False)
    in_thread: bool = field(default=False, repr=False)

    async def run(self, call: ToolCall, context: ToolContext) -> ToolResult:
        """Run one call as `Tool.run` does. Waiting for a thread does not use up the timeout."""
        if not self.in_thread:
            return await super().run(call, context)
        if (free_threads := _free_threads.get(None)) is None:
            free_threads = anyio.Semaphore(_MAX_THREADS)
            _free_threads.set(free_threads)
        async with free_threads:
            return await super().run(call, context)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Call the function itself, with no validation, timeout or approval."""
        return self.function(*args, **kwargs)


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> FunctionTool[P, R]: ...


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    cache: bool = False,
    read_only: bool = False,
    approval: bool = False,
    timeout: float | None = None,
    name: str | None = None,
    description: str | None = None,
) -> FunctionTool[P, R]: ...


@overload
def tool(
    *,
    cache: bool = False,
    read_only: bool = False,
    approval: bool = False,
    timeout: float | None = None,
    name: str | None = None,
    description: str | None = None,
) -> _Decorator: ...


def tool(
    function: Callable[P, R] | None = None,
    /,
    *,
    cache: bool = False,
    read_only: bool = False,
    approval: bool = False,
    timeout: float | None = None,
    name: str | None = None,
    description: str | None = None,
) -> FunctionTool[P, R] | _Decorator:
    """Make a tool of an async function, or of a plain one, which then runs in a thread.

    The schema comes from the type hints, and the descriptions from the docstring. Use it as
    `@tool` or as `@tool(...)`. With no options, the tool is taken to change things.

    Args:
        function: A function, a bound method or a `functools.partial`.
        cache: The tool changes nothing, and a repeat may get the earlier result.
        read_only: The tool changes nothing, and runs every time.
        approval: An agent pauses for approval before each call.
        timeout: The seconds after which a call gets an error result.
        name: Replaces the function's name.
        description: Replaces the docstring's description.

    Raises:
        ConfigError: A parameter has no JSON schema, or the name or the timeout is not allowed.
    """

    def decorate(function: Callable[P, R], /) -> FunctionTool[P, R]:
        from loom.tool._arguments import Arguments

        source = _source(function)
        tool_name = getattr(source, "__name__", type(source).__name__) if name is None else name
        summary, descriptions = _read_docstring(source)
        arguments = Arguments(function, tool_name, descriptions)
        target: Callable[..., object] = function
        is_async = any(map(inspect.iscoroutinefunction, (source, type(source).__call__)))

        async def handle(call: ToolCall, context: ToolContext) -> object:
            args, kwargs = arguments.bind(call, context)
            if is_async:
                value = target(*args, **kwargs)
            else:
                # In a list, as trio refuses the coroutine that a decorated async function returns.
                [value] = await anyio.to_thread.run_sync(
                    lambda: [target(*args, **kwargs)],
                    abandon_on_cancel=True,
                    limiter=anyio.CapacityLimiter(1),  # `FunctionTool.run` has done the waiting.
                )
            return await value if inspect.isawaitable(value) else value

        made = FunctionTool(
            tool_name,
            summary if description is None else description,
            arguments.schema,
            read_only=read_only or cache,
            cache=cache,
            approval=approval,
            timeout=timeout,
            handler=handle,
            validate=lambda call: arguments.bind(call, ToolContext(call.id)),
            function=function,
            in_thread=not is_async,
        )
        # As `functools.wraps` would, so that `help` and `inspect` describe the function.
        vars(made).update(__name__=tool_name, __doc__=source.__doc__, __wrapped__=function)
        return made

    return cast(_Decorator, decorate) if function is None else decorate(function)


def _source(function: Callable[..., object]) -> Callable[..., object]:
    """The function that holds the name and the docstring."""
    if not callable(function):
        raise ConfigError(f"@tool takes a function, and options by keyword, not {function!r}.")
    source = function.func if isinstance(function, partial) else function
    if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
        raise ConfigError(f"The tool {source.__name__} yields. A tool must return its result.")
    return source


def _read_docstring(function: Callable[..., object]) -> tuple[str, dict[str, str]]:
    """The description of the function, and of each parameter."""
    import docstring_parser

    parsed = docstring_parser.parse(inspect.getdoc(function) or "")
    description = (parsed.description or "").strip()
    if parsed.returns and parsed.returns.description:
        description = f"{description}\n\nReturns: {parsed.returns.description}".lstrip()
    return description, {p.arg_name: p.description for p in parsed.params if p.description}
