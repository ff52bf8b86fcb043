"""One program in Monty's sandbox, advanced from each wait for tools to the next.

Monty runs the program in a child process. Its blocking API is called from worker threads, which
suits both asyncio and trio. No thread is held while the tools run.
"""

import os
import re
import signal
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from threading import Lock
from typing import Self

import anyio
import pydantic_core
import pydantic_monty as monty
from attrs import frozen

from loom.codec import Json, JsonObject

_CALL = "_call_tool"
_PROGRAM = "<python-input-1>"  # Monty's name for the second piece of code that a session runs.
_DIAGNOSTIC = re.compile(r"main\.py:(\d+):\d+: \S+ (.*)")
# Monty has these built-ins, but its type checker does not know them.
_UNDECLARED = ("ImportError", "filter", "format", "getattr", "hasattr", "issubclass", "map")
_MOST_DIAGNOSTICS = 10
_LARGEST_VALUE = 10_000_000  # About the characters of its JSON.


@frozen
class Request:
    """A call that the program has made and now waits for."""

    function: str
    args: Sequence[Json]
    kwargs: JsonObject


@frozen
class Answer:
    """What a call returns in the program. If it `failed`, the text of the error that it raises."""

    value: Json
    failed: bool = False


@frozen
class Finished:
    """The program's last expression, as text."""

    text: str


class ProgramError(Exception):
    """The program was refused or has failed. The message is for the model."""


class Sandbox:
    """Runs one program. Given the same settings and answers, it makes the same requests.

    Args:
        code: The program.
        stubs: Declarations for the type checker.
        functions: The names that the program can call and await.
        records: The names of the TypedDicts in `stubs`.
        seconds: How long the program may compute. Waiting for an answer does not count.
        memory: The bytes that it may hold.
        calls: The most calls that its owner will answer.
        output: How many of the characters that it prints are kept.
        started: What its clock shows, in seconds since the epoch.
        seed: Seeds its `random` module.
    """

    def __init__(
        self,
        code: str,
        *,
        stubs: str,
        functions: Collection[str],
        records: Iterable[str],
        seconds: float,
        memory: int,
        calls: int,
        output: int,
        started: float,
        seed: str,
    ) -> None:
        unknown = [f"{name}: Any" for name in _UNDECLARED if name not in functions]
        self._code, self._stubs = code, "\n".join(["from typing import Any", *unknown, stubs])
        self._seconds, self._calls, self._output = seconds, calls, output
        self._prelude = _prelude(functions, records)
        self._limits: monty.ResourceLimits = {
            "max_feed_duration_secs": seconds,
            "max_memory": memory,
            # A call stops the program once, and waiting for it once more.
            "max_suspensions": 2 * calls + 1000,
        }
        self._policy: monty.OSPolicy = {
            "datetime": datetime.fromtimestamp(started, UTC),
            "random_start": {"seed": seed},
            "sleep": "zero",
        }
        self._printed = ""
        self._resources = ExitStack()
        self._busy = Lock()
        self._closing = False
        self._process: int | None = None
        self._waiting: monty.FutureSnapshot | None = None
        self._awaited_at: monty.SourceRange | None = None
        self._unanswered: list[int] = []
        self._arguments_left = memory

    @property
    def printed(self) -> str:
        """What the program has printed, up to one character more than `output`."""
        return self._printed

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing = True
        if self._busy.locked() and self._process is not None:
            # Cancelled while it computes. Monty cannot be interrupted, but its process can.
            with suppress(ProcessLookupError):
                os.kill(self._process, signal.SIGTERM)
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self._close, limiter=anyio.CapacityLimiter(1))

    async def start(self) -> Sequence[Request] | Finished:
        """Check the program and run it until it waits or ends. Raises `ProgramError`."""
        return await self._step(self._start)

    async def resume(self, answers: Sequence[Answer]) -> Sequence[Request] | Finished:
        """Answer each of the last requests, and run on. Raises `ProgramError`."""
        waiting = self._waiting
        assert waiting is not None
        results: dict[int, monty.ExternalSettledResult] = {}
        for call_id, answer in zip(self._unanswered, answers, strict=True):
            if answer.failed:
                results[call_id] = {"exception": RuntimeError(answer.value)}
            else:
                results[call_id] = {"return_value": answer.value}
        return await self._step(lambda: waiting.resume(results))

    async def _step(
        self, advance: Callable[[], monty.SyncSnapshot]
    ) -> Sequence[Request] | Finished:
        def work() -> Sequence[Request] | Finished:
            with self._busy:
                try:
                    self._check_open()
                    return self._run_until_it_waits(advance())
                except monty.MontyError as error:
                    raise ProgramError(self._explain(error)) from None

        # With a limiter of its own, a busy program never holds up a compaction.
        limiter = anyio.CapacityLimiter(1)
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=limiter)

    def _check_open(self) -> None:
        if self._closing:
            raise ProgramError("it was cancelled.")

    def _close(self) -> None:
        with self._busy:
            self._resources.close()

    def _start(self) -> monty.SyncSnapshot:
        # The timeout also bounds the type checker, which the program's own limit leaves out.
        pool = monty.Monty(min_processes=0, max_processes=1, request_timeout=self._seconds + 30)
        session = self._resources.enter_context(
            self._resources.enter_context(pool).checkout(
                limits=self._limits,
                os_policy=self._policy,
                type_check=True,
                type_check_stubs=self._stubs,
                type_check_format="concise",
            )
        )
        session.feed_run(self._prelude, skip_type_check=True)
        self._process = session.worker_pid
        self._check_open()
        return session.feed_start(self._code, print_callback=self._print)

    def _run_until_it_waits(self, snapshot: monty.SyncSnapshot) -> Sequence[Request] | Finished:
        requests: dict[int, Request] = {}
        while not isinstance(snapshot, monty.MontyComplete):
            if isinstance(snapshot, monty.FutureSnapshot):
                self._waiting, self._unanswered = snapshot, list(requests)
                self._awaited_at = snapshot.position
                return list(requests.values())
            if isinstance(snapshot, monty.FunctionSnapshot) and snapshot.function_name == _CALL:
                try:
                    request = self._request(snapshot.args)
                except (TypeError, ValueError) as error:
                    snapshot = snapshot.resume({"exception": TypeError(f"Not JSON data: {error}")})
                else:
                    requests[snapshot.call_id] = request
                    snapshot = snapshot.resume({"future": ...})
            else:
                # Monty was given no files and no other names, so this raises in the program.
                snapshot = snapshot.resume_auto()
        value = snapshot.output
        try:
            return Finished(value if isinstance(value, str) else _as_json(value))
        except ValueError as error:
            raise ProgramError(f"it ran to its end, but its result is not JSON: {error}") from None

    def _request(self, call: object) -> Request:
        text = _as_json(call)
        # Arguments are kept outside the sandbox, where its memory limit does not reach.
        self._arguments_left -= len(text)
        if self._arguments_left < 0:
            raise ProgramError("MemoryError: the arguments of its calls are over its memory limit.")
        return Request(*pydantic_core.from_json(text, allow_inf_nan=False))

    def _print(self, stream: str, text: str) -> None:
        self._printed += text[: self._output + 1 - len(self._printed)]

    def _explain(self, error: monty.MontyError) -> str:
        code = self._code
        if isinstance(error, monty.MontyTypingError):
            found = error.display().splitlines()[:_MOST_DIAGNOSTICS]
            problems = [_diagnostic(line, code) for line in found]
            return "\n".join(["it did not pass the type check.", *problems])
        if not isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError):
            return f"the sandbox stopped: {error}"
        reason = error.display("type-msg")
        if reason.startswith("TimeoutError: feed time limit"):
            return (
                f"TimeoutError: it computed for over its time limit of {self._seconds:g} seconds."
            )
        if reason.startswith("RuntimeError: suspension limit"):
            return f"it asked for more than its limit of {self._calls} calls."
        lines = [frame.line for frame in error.traceback() if frame.filename == _PROGRAM]
        if not lines and self._awaited_at and self._awaited_at.filename == _PROGRAM:
            # A call that fails inside `gather` has no frame in the program.
            lines = [code.encode()[: self._awaited_at.start].count(b"\n") + 1]
        return _at_line(lines[-1], reason, code) if lines else reason


def _prelude(functions: Iterable[str], records: Iterable[str]) -> str:
    """Code that defines the tools, so that a call which is never awaited is never made."""
    lines = [f"{record} = dict" for record in records]
    for name in functions:
        lines.append(f"async def {name}(*args, **kwargs):")
        lines.append(f"    return await {_CALL}({name!r}, args, kwargs)")
    return "\n".join(lines)


def _diagnostic(line: str, code: str) -> str:
    found = _DIAGNOSTIC.match(line)
    return _at_line(int(found[1]), found[2], code) if found else line


def _at_line(number: int, reason: str, code: str) -> str:
    source = "".join(code.split("\n")[number - 1 : number]).strip()
    return f"line {number}: {reason}\n    {source[:200]}"


def _as_json(value: object) -> str:
    """Raises `ValueError` if the value is too large, or has no JSON form."""
    # A small list that holds another many times over can be vast once it is written out.
    size, unseen = 0, [value]
    while unseen:
        part = unseen.pop()
        size += 10 + (len(part) if isinstance(part, str | bytes) else 0)
        if size + len(unseen) > _LARGEST_VALUE:
            raise ValueError(f"it is over {_LARGEST_VALUE:,} characters long")
        if isinstance(part, monty.MontyClassProxy):
            unseen.append(part.attributes)
        elif isinstance(part, Mapping):
            unseen += [*part, *part.values()]
        elif isinstance(part, list | tuple | set | frozenset):
            unseen += part
    return pydantic_core.to_json(value, fallback=_plain).decode()


def _plain(value: object) -> object:
    return value.attributes if isinstance(value, monty.MontyClassProxy) else str(value)
