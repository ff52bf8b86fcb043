"""JSON values from a file or standard input, and files written safely."""

import codecs
import json
import os
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from attrs import frozen

from loom.cli._errors import CommandError

MAX_BYTES = 256_000_000
MAX_DEPTH = 100
STANDARD_STREAM = "-"

# Files joined with `cat` have a byte-order mark at each joint.
_GAP = re.compile(r"[\s\ufeff]*")


@frozen
class TopLevelValue:
    """One top-level JSON value, the line that it starts on, and whether it spans several."""

    data: Any
    line: int
    indented: bool


class CutShortError(CommandError):
    """The last line of a file is not whole. `values` are those before it, and `line` its number."""

    def __init__(self, message: str, values: list[TopLevelValue], line: int) -> None:
        super().__init__(message)
        self.values = values
        self.line = line


def display_name(path: str) -> str:
    """How messages name the file at `path`."""
    return "standard input" if path == STANDARD_STREAM else path


def read_values(path: str) -> list[TopLevelValue]:
    """Every JSON value in the file: one for a document, many for JSON Lines."""
    name, text = display_name(path), _read_text(path)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    values: list[TopLevelValue] = []
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            data, end = decoder.raw_decode(text, start)
            _check_depth(data)
        except json.JSONDecodeError as error:
            message = f"{name}, {_explain(error, line)}"
            if text[start] == "{" and "\n" not in text[start:].rstrip():
                raise CutShortError(message, values, line) from None
            raise CommandError(message) from None
        except RecursionError:
            raise CommandError(
                f"{name}, line {line}: JSON is nested deeper than the limit of {MAX_DEPTH} levels."
            ) from None
        except ValueError as error:
            raise CommandError(f"{name}, in the value from line {line}: {error}.") from None
        values.append(TopLevelValue(data, line, text.find("\n", start, end) >= 0))
    return values


def _read_text(path: str) -> str:
    name = display_name(path)
    try:
        if path == STANDARD_STREAM:
            raw = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with open(path, "rb") as file:
                raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CommandError(f"Cannot read {name}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise CommandError(f"{name} is larger than the limit of {MAX_BYTES // 10**6} MB. Split it.")
    try:
        # Unlike `bytes.decode`, this allows a file that was cut in the middle of a character.
        return codecs.getincrementaldecoder(json.detect_encoding(raw))().decode(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise CommandError(
            f"{name}, line {line}: this is not {error.encoding.upper()} text "
            f"({error.reason}). Save the file as UTF-8."
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data = dict(pairs)
    if len(data) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key[:60]!r} twice, so its meaning is ambiguous")
    return data


def _check_depth(data: Any) -> None:
    """Raise `RecursionError`, as the JSON parser would, if `data` is nested too deeply."""
    level: list[Any] = [[data]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise RecursionError


def _explain(error: json.JSONDecodeError, first_line: int) -> str:
    place = f"line {error.lineno}, column {error.colno}"
    if error.lineno != first_line:
        place += f" (in the value from line {first_line})"
    rest = error.doc[error.pos : error.pos + 30].strip()
    if not rest or error.msg.startswith("Unterminated"):
        return f"{place}: the JSON stops in the middle of a value. Was the file cut short?"
    cause = error.msg.removesuffix(" at")
    return f"{place}: this is not valid JSON. {cause} at {rest.splitlines()[0]!r}."


def check_output(out: str, source: str) -> None:
    """Refuse, before any work is done, a path that cannot or must not be written."""
    if out == STANDARD_STREAM:
        return
    if Path(out).is_dir() or not Path(out).parent.is_dir():
        raise CommandError(f"Cannot write {out}: give a file name in a folder that exists.")
    if os.path.exists(out) and os.path.exists(source) and os.path.samefile(out, source):
        raise CommandError(f"{out} is the transcript itself. Give another name for the output.")


def write_text(out: str, text: str) -> None:
    """Write UTF-8 to the file `out`, or to standard output for `-`."""
    # A lone surrogate is written as the escape that it was read from.
    raw = text.encode(errors="backslashreplace")
    if out == STANDARD_STREAM:
        sys.stdout.buffer.write(raw)
    else:
        Path(out).write_bytes(raw)
