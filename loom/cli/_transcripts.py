"""The conversations in a file, however it lays them out."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from attrs import define, frozen

from loom.cli._errors import CommandError
from loom.cli._files import CutShortError, TopLevelValue, display_name, read_values
from loom.cli._formats import Format, describe, detect, is_message, parts_of, tool_specs
from loom.cli._logs import claude_code, codex, langchain, otel, pydantic_ai
from loom.cli._logs.log import Log, LogFormat, Reading
from loom.cli._strangers import why_foreign
from loom.message import (
    Message,
    ToolSpec,
    WireFormatError,
    from_anthropic,
    from_gemini,
    from_openai,
    from_openai_responses,
)
from loom.wire import Wire

_HISTORY_KEYS = ("messages", "input", "contents")
# A log, a batch file or a LangGraph state holds each body under one of these.
_WRAPPER_KEYS = ("request", "body", "values")
_FORMATS_READ = (
    "Loom reads these formats: OpenAI Chat Completions and Responses, Anthropic Messages, Gemini, "
    "Claude Code sessions, Codex rollouts, LangChain messages, Pydantic AI messages and "
    "OpenTelemetry GenAI spans."
)


@define
class Transcript:
    """One conversation. `items` and `body` are the file's own objects, so a repair edits the file.

    Attributes:
        place: Where it stands in the file, for messages to the user.
        items: Its messages.
        body: The request around them, or an empty dict for a bare list.
        format: The format that the messages are read in.
        format_is_assumed: Nothing in the file showed the format, so it is the default.
        name: The id that the file gives the conversation.
    """

    place: str
    items: list[Wire]
    body: Wire
    format: Format = Format.OPENAI
    format_is_assumed: bool = False
    name: str | None = None

    @property
    def label(self) -> str:
        """The place, with the name if there is one."""
        return f"{self.place} ({self.name})" if self.name else self.place

    def messages(self, *, instructions: bool = True) -> tuple[Message, ...]:
        """The conversation, with or without the instructions that stand beside it in the body."""
        body = self.body if instructions else {}
        try:
            match self.format:
                case Format.OPENAI:
                    return from_openai(self.items)
                case Format.ANTHROPIC:
                    return from_anthropic(self.items, system=body.get("system"))
                case Format.GEMINI:
                    system = body.get("systemInstruction") or body.get("system_instruction")
                    return from_gemini(self.items, system=system)
                case Format.RESPONSES:
                    text = body.get("instructions")
                    first = from_openai_responses(
                        [{"role": "system", "content": text}] if text else []
                    )
                    return (*first, *from_openai_responses(self.items))
        except WireFormatError as error:
            raise CommandError(f"{self.label}: {error}") from None

    def tools(self) -> list[ToolSpec]:
        """The schemas that were sent with each request. Hosted tools have none."""
        return tool_specs(parts_of(self.body, "tools"))


@frozen
class TranscriptFile:
    """A file's JSON values, the conversations in them, and notes on what was left out."""

    values: Sequence[TopLevelValue]
    transcripts: Sequence[Transcript | Log]
    notes: Sequence[str] = ()

    def to_text(self) -> str:
        """The file as it stands now, in the layout that it came in."""
        first = self.values[0]
        values = [value.data for value in self.values]
        if _is_loose_message(first.data) and isinstance(self.transcripts[0], Transcript):
            values = self.transcripts[0].items
        indent = 2 if first.indented else None
        return "".join(json.dumps(v, ensure_ascii=False, indent=indent) + "\n" for v in values)


def read_transcripts(path: str, format: Format | None = None) -> TranscriptFile:
    """Read a file. If it is damaged or ambiguous, `CommandError` gives the place and the cause."""
    name = display_name(path)
    try:
        values, cut = read_values(path), None
    except CutShortError as error:
        values, cut = error.values, error
    if reading := _read_running_log(name, values):
        if cut:
            reading.notes.append(f"Left out line {cut.line}, which is not whole.")
        source = TranscriptFile(values, reading.logs, reading.notes)
    elif cut:
        raise cut
    elif not values:
        raise CommandError(f"{name} is empty.")
    else:
        found = [_as_framework_log(t) or t for t in _split(name, values)]
        _set_formats([t for t in found if isinstance(t, Transcript)], format)
        source = TranscriptFile(values, found)
    if not source.transcripts:
        raise CommandError(f"{name} holds no messages.")
    if format and (logs := [t for t in source.transcripts if isinstance(t, Log)]):
        raise CommandError(f"{name} holds {logs[0].format}, not {format}. Leave out --format.")
    return source


def _read_running_log(name: str, values: Sequence[TopLevelValue]) -> Reading | None:
    """Read the formats to which a running program appends. None if the file is not one of them."""
    if len(values) == 1 and isinstance(values[0].data, list):  # The lines, gathered in one list.
        records = [TopLevelValue(data, n, False) for n, data in enumerate(values[0].data, 1)]
    else:
        records = list(values)
    for reader in (claude_code, codex, otel):
        if any(reader.is_record(record.data) for record in records):
            reading: Reading = reader.read(name, records)
            return reading
    return None


def _as_framework_log(found: Transcript) -> Log | None:
    """Read a list of LangChain's or Pydantic AI's messages. None if it is neither."""
    if any(map(langchain.is_message, found.items)):
        format, entries = LogFormat.LANGCHAIN, list(langchain.read(found.label, found.items))
    elif any(map(pydantic_ai.is_message, found.items)):
        format, entries = LogFormat.PYDANTIC_AI, pydantic_ai.read(found.label, found.items)
    else:
        return None
    return Log(found.place, format, entries, found.name, found.tools())


def _set_formats(transcripts: Sequence[Transcript], given: Format | None) -> None:
    """Find each transcript's format, and refuse one whose messages are not in it."""
    for transcript in transcripts:
        for index, item in enumerate(transcript.items):
            if not is_message(item):
                raise _unknown(
                    f"{transcript.label}: message {index} should be an object with a `role`, "
                    f"but is {describe(item)}."
                )
    known = [_detect(transcript, given) for transcript in transcripts]
    others = {each for each in known if each}
    usual = others.pop() if len(others) == 1 else None
    for transcript, own in zip(transcripts, known, strict=True):
        transcript.format = own or usual or Format.OPENAI
        transcript.format_is_assumed = not (own or usual)
        for index, item in enumerate(transcript.items):
            if reason := why_foreign(item, transcript.format):
                raise _unknown(f"{transcript.label}: message {index}: {reason}.")


def _unknown(cause: str) -> CommandError:
    return CommandError(f"{cause}\n{_FORMATS_READ}")


def _detect(transcript: Transcript, given: Format | None) -> Format | None:
    try:
        return detect(transcript.items, transcript.body, given)
    except CommandError as error:
        raise CommandError(f"{transcript.label}: {error}") from None


def _split(name: str, values: Sequence[TopLevelValue]) -> Iterator[Transcript]:
    if _is_loose_message(values[0].data):
        for value in values:
            if not _is_loose_message(value.data):
                raise _unknown(
                    f"{name}, line {value.line}: expected a message, as on line {values[0].line}, "
                    f"but found {describe(value.data)}."
                )
        yield Transcript(name, [value.data for value in values], {})
        return
    for value in values:
        place = f"{name}, line {value.line}" if len(values) > 1 else name
        data = value.data
        if isinstance(data, list) and data and (isinstance(data[0], list) or _body(data[0])):
            for index, entry in enumerate(data):
                yield _conversation(f"{place}, conversation {index}", entry)
        else:
            yield _conversation(place, data)


def _conversation(place: str, data: Any) -> Transcript:
    if isinstance(data, list):
        transcript = Transcript(place, data, {})
    elif body := _body(data):
        name = data.get("id", data.get("custom_id"))
        transcript = Transcript(place, _history(place, body), body)
        transcript.name = str(name)[:80] if isinstance(name, str | int) else None
    else:
        raise _unknown(
            f"{place}: expected a conversation, which is a list of messages or an object with "
            f"`messages`, `input` or `contents`, but found {describe(data)}."
        )
    return transcript


def _body(data: object) -> Wire | None:
    """The request body that `data` is or wraps, if any."""
    if not isinstance(data, dict):
        return None
    if is_message(data) and not isinstance(data.get("messages"), list):
        return None
    for body in (data, *map(data.get, _WRAPPER_KEYS)):
        if isinstance(body, dict) and any(key in body for key in _HISTORY_KEYS):
            return body
    return None


def _is_loose_message(data: object) -> bool:
    """Whether `data` is one message by itself, as in a file with one message on each line."""
    return (is_message(data) or langchain.is_message(data)) and not _body(data)


def _history(place: str, body: Wire) -> list[Wire]:
    keys = [key for key in _HISTORY_KEYS if isinstance(body.get(key), list)]
    if len(keys) > 1:
        raise CommandError(f"{place} has both `{keys[0]}` and `{keys[1]}`. Remove one of them.")
    if keys:
        items: list[Wire] = body[keys[0]]
        return items
    key = next(key for key in _HISTORY_KEYS if key in body)
    if key == "input" and isinstance(body[key], str):
        return [{"role": "user", "content": body[key]}]
    raise _unknown(f"{place}: `{key}` should be a list, but is {describe(body[key])}.")
