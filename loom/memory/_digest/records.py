"""Results that hold data: showing them without spaces, and splitting them into records."""

import json
import re
from collections.abc import Iterator
from typing import TypeAlias

from attrs import evolve

from loom.memory._digest.literals import python_as_json, unwrapped
from loom.memory._digest.pieces import SHORT, Piece, split_text
from loom.message import ToolCall

_Value: TypeAlias = "str | bool | list[_Value] | dict[str, _Value] | None"
"""Parsed JSON. Numbers stay text, so that they keep their spelling."""

_Record: TypeAlias = dict[str, _Value]

_STRING_OR_SPACES = re.compile(r'("(?:[^"\\]++|\\.)*+")|[ \t]++')
_FILE_ARGUMENT = re.compile(r"path|file(?<!profile)", re.IGNORECASE)
_FILE_NAME = re.compile(
    r"(?<!\S)(?:[.~]*/\w|(?:[\w~.:-]++[/\\])*+[\w-]*+(?:\.[A-Za-z]\w*+)++(?![@\w]))"
)
_PYTHON_DATA = re.compile(r"[\s\[{]++'")
_NEEDS_QUOTES = re.compile(r'[|"\x00-\x1f\x85\u2028\u2029\ud800-\udfff]|, \w+: |^$')
_SHORT_NESTED = 120  # characters; a nested list or object up to this size is a field like any other
_SHORT_RECORD = 450  # characters; the lists of records in a longer object are tables under it
_SHORT_TABLE = 300  # characters in its rows
_WIDEST_RECORD = 24  # fields; an object with more, all holding digits, is a lookup table
_MOST_SPREAD = 8  # fields of a nested object that become columns
_DEEPEST = 24


def without_spaces(text: str) -> str:
    """One-line JSON without the spaces between its tokens. Any other text is returned as it is."""
    if (", " not in text and ": " not in text) or "\n" in text.strip() or _parse(text) is None:
        return text
    return "".join(filter(None, _STRING_OR_SPACES.split(text)))


def names_a_file(call: ToolCall) -> bool:
    """Whether the call may have read a file, whose text a later edit would have to match."""
    waiting: list[object] = [call.args]
    while waiting:
        match waiting.pop():
            case str(text) if _FILE_NAME.search(text):
                return True
            case dict(fields):
                if any(map(_FILE_ARGUMENT.search, fields)):
                    return True
                waiting += fields.values()
            case list(items) | tuple(items):
                waiting += items
    return False


def split_result(text: str) -> list[Piece]:
    """Any result as pieces: records and tables where it holds data, and otherwise its lines.

    A record keeps all of its short fields. Its long ones follow it, with it as their parent.
    """
    pieces: list[Piece] = []
    try:
        _add_text(pieces, text, None)
    except RecursionError:  # JSON within JSON, hundreds of times over
        return split_text(text)
    return pieces


def is_data(text: str) -> bool:
    """Whether `text` is a JSON object or array, or a repr, rather than lines to be read."""
    return _parse_data(text) is not None or unwrapped(text) is not None


def _parse_data(text: str) -> _Value:
    is_repr = _PYTHON_DATA.match(text)
    return _parse(python_as_json(text) if is_repr else text)


def _parse(text: str) -> _Value:
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        value: _Value = json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    except (ValueError, RecursionError):
        return None
    level = [value]
    for _ in range(_DEEPEST):
        level = [child for parent in level for child in _children(parent)]
    return None if level else value


def _children(value: _Value) -> list[_Value]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _add(pieces: list[Piece], text: str, parent: int | None, *, is_row: bool = False) -> int:
    pieces.append(Piece(text, parent, is_row=is_row))
    return len(pieces) - 1


def _add_text(pieces: list[Piece], text: str, parent: int | None) -> None:
    if (value := _parse_data(text)) is not None:
        _add_value(pieces, "", value, parent)
    elif len(text) > SHORT and (parts := unwrapped(text)):
        wrapper, inner = parts
        _add_text(pieces, inner, _add(pieces, wrapper, parent))
    else:
        first = len(pieces)
        for piece in split_text(text):
            above = parent if piece.parent is None else first + piece.parent
            pieces.append(Piece(piece.text, above, piece.separator))


def _add_value(pieces: list[Piece], name: str, value: _Value, parent: int | None) -> None:
    label = f"{name}: " if name else ""
    if isinstance(value, str):
        _add_text(pieces, value, _add(pieces, label.strip(), parent) if name else parent)
    elif groups := _rows(value):
        _add_table(pieces, name, groups, parent)
    elif isinstance(value, dict) and value and not _is_lookup_table(value):
        short, long = _split_fields(value, tables_apart=len(_inline(value)) > _SHORT_RECORD)
        if short:
            parent = _add(pieces, label + _fields(short), parent)
        for key, field in long.items():
            _add_value(pieces, f"{name}.{key}" if name else key, field, parent)
    elif len(whole := _inline(value)) <= SHORT:
        _add(pieces, label + whole, parent)
    else:
        parent = _add(pieces, label.strip(), parent, is_row=True) if name else parent
        items = [{k: v} for k, v in value.items()] if isinstance(value, dict) else _children(value)
        for item in items:
            first = len(pieces)
            _add_value(pieces, "", item, parent)
            pieces[first:] = [evolve(piece, is_row=True) for piece in pieces[first:]]


def _add_table(
    pieces: list[Piece], name: str, groups: list[list[_Record]], parent: int | None
) -> None:
    """Add a heading that names the columns, then one piece for each group of rows."""
    spread = _uniform_objects([row for group in groups for row in group])
    split = [[_split_fields(dict(_flattened(row, spread))) for row in group] for group in groups]
    rows = [short for group in split for short, _ in group]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    uniform = len(rows) > 1 and 0 < len(columns) * len(rows) <= 2 * sum(map(len, rows))
    heading = [f"{name} ({'|'.join(columns)}):".lstrip()] if uniform else []

    def cells(row: _Record) -> str:
        if not uniform:
            return f"{name}: {{{_fields(row)}}}" if name else _fields(row)
        return "|".join(_inline(row[key]) if key in row else "" for key in columns)

    lines = [" + ".join(cells(short) for short, _ in group) for group in split]
    # A reader takes a short list to be complete, and acts on all of it, so it is one piece.
    if sum(map(len, lines)) <= _SHORT_TABLE and not any(long for g in split for _, long in g):
        # One record, or a list without figures, may be the errors that say how the call went.
        is_row = len(lines) > 1 and any(map(str.isdigit, "".join(lines)))
        _add(pieces, "\n".join([*heading, *lines]), parent, is_row=is_row)
        return
    if heading:
        parent = _add(pieces, heading[0], parent, is_row=True)
    for line, group in zip(lines, split, strict=True):
        index = _add(pieces, line, parent)
        for _, long in group:
            for key, field in long.items():
                _add_value(pieces, key, field, index)
        if len(lines) > 1:
            pieces[index:] = [evolve(piece, is_row=True) for piece in pieces[index:]]


def _rows(value: _Value) -> list[list[_Record]] | None:
    """The rows of a table, if `value` is one. Rows that came in a short list stay in one group."""
    items = _children(value)
    if isinstance(value, dict):
        records = [item for item in items if isinstance(item, dict)]
        # Objects under different names are a table only if they are things of one kind.
        if len(items) < 2 or len(records) < len(items) or not set(records[0]) & set(records[1]):
            return None
        return [
            [row if key in row.values() else {"(key)": key, **row}]
            for key, row in zip(value, records, strict=True)
        ]
    groups = [item if isinstance(item, list) and 0 < len(item) <= 4 else [item] for item in items]
    rows = [[row for row in group if isinstance(row, dict)] for group in groups]
    return rows if rows == groups and rows else None


def _is_lookup_table(record: _Record) -> bool:
    return len(record) > _WIDEST_RECORD and all(
        isinstance(value, str) and any(map(str.isdigit, value)) for value in record.values()
    )


def _uniform_objects(rows: list[_Record]) -> set[str]:
    """The fields that hold, in every row, a small object with the same keys."""

    def keys(value: _Value) -> list[str]:
        return sorted(value) if isinstance(value, dict) and len(value) <= _MOST_SPREAD else []

    first = {name: keys(value) for name, value in rows[0].items() if keys(value)}
    return {name for name in first if all(keys(row.get(name)) == first[name] for row in rows)}


def _flattened(record: _Record, spread: set[str]) -> Iterator[tuple[str, _Value]]:
    """The fields of a row. Each object that `spread` names gets a column for each of its own."""
    for key, value in record.items():
        if key in spread and isinstance(value, dict):
            yield from ((f"{key}.{inner}", field) for inner, field in value.items())
        else:
            yield key, value


def _split_fields(record: _Record, *, tables_apart: bool = False) -> tuple[_Record, _Record]:
    """The short fields, with plain values ahead of nested ones, and the long fields."""
    short: _Record = {}
    long: _Record = {}
    for key, value in sorted(record.items(), key=lambda field: bool(_children(field[1]))):
        limit = _SHORT_NESTED if _children(value) else SHORT
        is_table = tables_apart and _rows(value)
        (short if len(_inline(value)) <= limit and not is_table else long)[key] = value
    return short, long


def _fields(record: _Record) -> str:
    return ", ".join(f"{key}: {_inline(value)}" for key, value in record.items())


def _inline(value: _Value) -> str:
    if isinstance(value, dict):
        return f"{{{_fields(value)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, str) and not _NEEDS_QUOTES.search(value):
        return value
    # Half of a surrogate pair cannot be sent, so it stays an escape.
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "backslashreplace").decode()
