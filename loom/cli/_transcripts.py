"""The conversations in a file, however it lays them out."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from attrs import define, frozen

from loom.cli._errors import CommandError
from loom.cli._files import TopLevelValue, display_name, read_values
from loom.cli._formats import Format, detect, is_message, parts_of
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
# A log or a batch file holds each request body under one of these.
_WRAPPER_KEYS = ("request", "body")
_SCHEMA_KEYS = ("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema")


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
        declared: list[Any] = []
        for entry in parts_of(self.body, "tools"):
            group = parts_of(entry, "functionDeclarations") + parts_of(
                entry, "function_declarations"
            )
            declared += group or [entry.get("function", entry)]
        return [
            ToolSpec(
                str(tool["name"]),
                str(tool.get("description") or ""),
                next((tool[key] for key in _SCHEMA_KEYS if isinstance(tool.get(key), dict)), {}),
            )
            for tool in declared
            if isinstance(tool, dict) and "name" in tool
        ]


@frozen
class TranscriptFile:
    """A file's JSON values, and the conversations in them."""

    values: Sequence[TopLevelValue]
    transcripts: Sequence[Transcript]

    def to_text(self) -> str:
        """The file as it stands now, in the layout that it came in."""
        first = self.values[0]
        loose = _is_loose_message(first.data)
        values = self.transcripts[0].items if loose else [value.data for value in self.values]
        indent = 2 if first.indented else None
        return "".join(json.dumps(v, ensure_ascii=False, indent=indent) + "\n" for v in values)


def read_transcripts(path: str, format: Format | None = None) -> TranscriptFile:
    """Read a file. If it is damaged or ambiguous, `CommandError` gives the place and the cause."""
    name, values = display_name(path), read_values(path)
    if not values:
        raise CommandError(f"{name} is empty.")
    found = list(_split(name, values))
    known = [_detect(transcript, format) for transcript in found]
    others = {each for each in known if each}
    usual = others.pop() if len(others) == 1 else None
    for transcript, own in zip(found, known, strict=True):
        transcript.format = own or usual or Format.OPENAI
        transcript.format_is_assumed = not (own or usual)
    return TranscriptFile(values, found)


def _detect(transcript: Transcript, given: Format | None) -> Format | None:
    try:
        return detect(transcript.items, transcript.body, given)
    except CommandError as error:
        raise CommandError(f"{transcript.label}: {error}") from None


def _split(name: str, values: Sequence[TopLevelValue]) -> Iterator[Transcript]:
    if _is_loose_message(values[0].data):
        for value in values:
            if not _is_loose_message(value.data):
                raise CommandError(
                    f"{name}, line {value.line}: expected a message, as on line {values[0].line}, "
                    f"but found {_describe(value.data)}."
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
        raise CommandError(
            f"{place}: expected a conversation, which is a list of messages or an object with "
            f"`messages`, `input` or `contents`, but found {_describe(data)}."
        )
    for index, item in enumerate(transcript.items):
        if not is_message(item):
            raise CommandError(
                f"{transcript.label}: message {index} should be an object with a `role`, "
                f"but is {_describe(item)}."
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
    return is_message(data) and not _body(data)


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
    raise CommandError(f"{place}: `{key}` should be a list, but is {_describe(body[key])}.")


def _describe(data: object) -> str:
    if isinstance(data, dict) and data:
        return f"an object with the keys {', '.join(repr(key[:30]) for key in list(data)[:6])}"
    return "a list" if isinstance(data, list) else json.dumps(data, ensure_ascii=False)[:60]
