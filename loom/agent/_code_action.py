"""A tool with which the model runs one sandboxed program, in place of many rounds of calls."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from attrs import evolve, frozen

from loom.agent._calls import next_batch
from loom.agent._inner import InnerCalls
from loom.agent._runner import EDITED, CallRunner, CompositeTool
from loom.agent._signatures import IMPORTS, IS_TEXT, Signatures
from loom.agent._updates import change_lines, inner_calls_of
from loom.codec import JsonObject
from loom.errors import ConfigError, MissingExtraError
from loom.memory import InnerCall
from loom.message import ToolCall, ToolResult
from loom.tool import FunctionTool, Tool, ToolContext, ToolError

if TYPE_CHECKING:
    from loom.agent._sandbox import Answer, Request

_PARAMETERS: JsonObject = {
    "type": "object",
    "properties": {"code": {"type": "string"}},
    "required": ["code"],
}
_DESCRIPTION = """\
Run a Python program that calls the functions below. Do the whole task in one program if you can. \
You get back only what it prints and the value of its last expression. Await each call, at the top \
level if you like; asyncio.gather runs reads together. Records are plain dicts. A failed call \
raises RuntimeError. The program is type-checked first, may make {max_calls} calls, and keeps no \
variables for the next one.
{missing}

{signatures}"""
_MISSING_PYTHON = """\
Modules: asyncio (only gather, without keywords), base64, bisect, collections, copy, csv, \
dataclasses, datetime, decimal, functools, hashlib, itertools, json, math, random, re, statistics, \
time, typing. Missing: files, network, environment, yield, del, async for, async with, super, \
callable, vars, method decorators, exception subclasses, and methods as values (write \
key=lambda k: d[k], not key=d.get). The clock stands still, and sleep does not wait."""


def code_action(
    tools: Iterable[Tool],
    *,
    name: str = "run_code",
    max_seconds: float = 5.0,
    max_memory: int = 128_000_000,
    max_output: int = 10_000,
    max_calls: int = 1000,
) -> Tool:
    """Make a tool that runs a model's Python program, in which `tools` are async functions.

    Only what the program prints, and its last expression, enter the window. Its calls go through
    the agent, so it can pause for an approval and go on in another process. It needs the `code`
    extra.

    Args:
        tools: Function tools, MCP tools and sub-agents.
        name: The tool's name. Its one parameter is `code`.
        max_seconds: How long a program may compute. The time that tools take does not count.
        max_memory: The bytes that a program may hold.
        max_output: The characters that are kept of its printing, and of its result.
        max_calls: How many calls a program may make.

    Raises:
        ConfigError: Something in `tools` is no tool, two share a name, or a limit is not positive.
        MissingExtraError: The `code` extra is not installed.
    """
    if find_spec("pydantic_monty") is None:
        raise MissingExtraError("code_action", "code")
    tools = list(tools)
    for tool in tools:
        if not isinstance(tool, Tool):
            raise ConfigError(f"{tool!r} is not a tool. Decorate the function with @tool.")
    for shared, uses in Counter(tool.name for tool in tools).items():
        if uses > 1:
            raise ConfigError(f"Two tools are named {shared!r}; rename one.")
    if not (isinstance(max_seconds, int | float) and 0 < max_seconds < math.inf):
        raise ConfigError(f"max_seconds is a number above 0, not {max_seconds!r}.")
    if not all(isinstance(n, int) and n > 0 for n in (max_memory, max_output, max_calls)):
        raise ConfigError("max_memory, max_output and max_calls are whole numbers above 0.")

    signatures = Signatures([_marking_text(tool) for tool in tools])
    settings = _Settings(signatures, max_seconds, max_memory, max_output, max_calls)

    async def work(call: ToolCall, caller: CallRunner) -> ToolResult:
        return await _Program(settings, call, caller).run()

    return CompositeTool(
        name,
        _DESCRIPTION.format(
            max_calls=max_calls, missing=_MISSING_PYTHON, signatures=signatures.text
        ),
        _PARAMETERS,
        read_only=not any(tool.changes_things for tool in tools),
        validate=_code_of,
        work=work,
    )


@frozen
class _Settings:
    signatures: Signatures
    max_seconds: float
    max_memory: int
    max_output: int
    max_calls: int


class _Program:
    """One call of the tool. After a pause or a crash it runs again, on the saved results."""

    def __init__(self, settings: _Settings, call: ToolCall, caller: CallRunner) -> None:
        self._settings, self._call, self._caller = settings, call, caller
        self._tools = {f.tool.name: f.tool for f in settings.signatures.functions.values()}
        self._inner = InnerCalls(caller, self._tools.values())
        self._results: list[ToolResult] = []

    async def run(self) -> ToolResult:
        """Return what the model is told. Raises `CallPaused` if a call needs approval."""
        from loom.agent._sandbox import Finished, ProgramError, Sandbox

        settings, signatures = self._settings, self._settings.signatures
        started = self._inner.seed.get("time")
        assert isinstance(started, float)
        sandbox = Sandbox(
            _code_of(self._call),
            stubs=IMPORTS + signatures.text,
            functions=signatures.functions,
            records=signatures.records,
            seconds=settings.max_seconds,
            memory=settings.max_memory,
            calls=settings.max_calls,
            output=settings.max_output,
            started=started,
            seed=str(self._inner.seed.get("random")),
        )
        async with sandbox:
            try:
                step = await sandbox.start()
                while not isinstance(step, Finished):
                    step = await sandbox.resume(await self._answers(step))
                self._inner.finish()
            except (ProgramError, ToolError) as error:
                failure = f"{self._call.name} did not finish: {error}"
                return self._report(sandbox.printed, failure, failed=True)
        has_value = step.text != "null" or not sandbox.printed
        return self._report(sandbox.printed, step.text if has_value else "", failed=False)

    async def _answers(self, requests: Sequence["Request"]) -> list["Answer"]:
        """Make the calls that the program waits for. Raises `ToolError` if it must stop."""
        from loom.agent._sandbox import Answer

        made, most = len(self._results), self._settings.max_calls
        if made + len(requests) > most:
            raise ToolError(f"it asked for more than its limit of {most} calls.")
        calls = [self._call_for(request, n) for n, request in enumerate(requests, made + 1)]
        while calls:
            batch = next_batch(calls, self._tools)
            self._results += await self._inner.run(*batch)
            # The program must not see this error, or a loop that retries would repeat the change.
            if self._tools[batch[-1].name].changes_things and _is_unknown(self._results[-1]):
                raise ToolError(f"it was stopped, as the outcome of {batch[-1].name} is unknown.")
            calls = calls[len(batch) :]
        functions = self._settings.signatures.functions
        return [
            Answer(result.text, failed=True)
            if result.is_error
            else Answer(functions[request.function].value(_without_remark(result)))
            for request, result in zip(requests, self._results[made:], strict=True)
        ]

    def _call_for(self, request: "Request", number: int) -> ToolCall:
        try:
            function = self._settings.signatures.functions[request.function]
            args = function.arguments(request.args, request.kwargs)
        except (KeyError, TypeError) as error:
            raise ToolError(f"it made a call that matches no signature: {error}") from None
        return ToolCall(f"{self._call.id}_{number}", function.tool.name, args)

    def _report(self, printed: str, ending: str, *, failed: bool) -> ToolResult:
        """The result. It lists the changes unless all went as the program asked."""
        calls = inner_calls_of(self._caller.work.progress.inner)
        metadata = dict(InnerCall.as_metadata(calls)) if calls else {}
        parts = [self._clipped(printed).rstrip("\n"), self._clipped(ending)]
        edits = [
            f"A reviewer changed the arguments of a call to {call.name} to {call.call.args_json}."
            for call, result in zip(calls, self._results, strict=False)
            if _is_edited(result)
        ]
        if failed or edits or any(call.changes_things and call.is_error for call in calls):
            parts += [*edits, *change_lines(calls)]
            # A final answer that the model wrote beside this call must not stand.
            metadata[EDITED] = "inside"
        text = "\n".join(filter(None, parts))
        return ToolResult(text, self._call.id, is_error=failed, metadata=metadata or None)

    def _clipped(self, text: str) -> str:
        most = self._settings.max_output
        if len(text) <= most:
            return text
        return f"{text[:most]}\n[Cut off at the output limit of {most:,} characters.]"


def _code_of(call: ToolCall) -> str:
    code = call.args.get("code")
    if not isinstance(code, str) or not code.strip():
        raise ToolError(f"{call.name} did not run: it takes one argument, code, which is a text.")
    return code


def _marking_text(tool: Tool) -> Tool:
    """`tool`, with a mark on each result that is a string, so that "12" is not read as 12."""
    if not isinstance(tool, FunctionTool):
        return tool

    async def handle(call: ToolCall, context: ToolContext) -> object:
        value = await tool.handler(call, context)
        if not isinstance(value, str):
            return value
        text = value.encode(errors="backslashreplace").decode()  # No database takes a surrogate.
        return ToolResult(text, call.id, metadata={IS_TEXT: True})

    return evolve(tool, handler=handle)


def _is_unknown(result: ToolResult) -> bool:
    """Whether a crash, a timeout or a lost connection kept a call from finishing."""
    return result.is_error and "outcome unknown" in result.text.lower()


def _without_remark(result: ToolResult) -> ToolResult:
    """The tool's own result, without the remark that a reviewer has edited the call."""
    return evolve(result, content=result.content[:-1]) if _is_edited(result) else result


def _is_edited(result: ToolResult) -> bool:
    return (result.metadata or {}).get(EDITED) is True
