"""Quoted strings inside a result. A repr, or JSON within JSON, hides its text behind escapes."""

import json
import re

# A string may be cut off, and may go on after a backslash at the end of a line.
_DOUBLE_QUOTED = r'"(?:[^"\\\n]++|\\[\s\S])*+"?'
_STRING = re.compile(rf"""{_DOUBLE_QUOTED}|'(?:[^'\\\n]++|\\.)*+'?""")
_STRING_OR_CONSTANT = re.compile(rf"{_STRING.pattern}|\b(?:True|False|None)\b")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CONTINUATION = re.compile(r"(\\\\)|\\\n *")
# Half of a surrogate pair cannot be sent, and a new backslash could start escapes without end.
_ESCAPE = re.compile(r"""\\(?:[nt\\'" ]|u(?![dD][89a-fA-F]|005[cC])[0-9a-fA-F]{4})""")
_WINDOWS_PATH = re.compile(r"(?<![\w\\])[A-Za-z]:\\(?!\\)|(?<!\S)\.{1,2}\\\w")
_MOST_OF_A_TEXT = 0.7


def has_escapes(line: str) -> bool:
    """Whether the backslashes of `line` are escapes in a string, rather than parts of paths."""
    start = line.partition("\\")[0]
    is_in_string = start != line and ('"' in start or "'" in start)
    return is_in_string and not _WINDOWS_PATH.search(line)


def unescaped(text: str) -> str:
    """`text` with one layer of escapes undone."""

    def character(escape: re.Match[str]) -> str:
        if escape[0][1] == "u":
            return chr(int(escape[0][2:], 16))
        return {"n": "\n", "t": "\t"}.get(escape[0][1], escape[0][1])

    return _ESCAPE.sub(character, text)


def with_strings_joined(text: str) -> str:
    """`text` with each string on one line, where YAML or C has spread it over several."""
    if "\\\n" not in text:
        return text
    return re.sub(_DOUBLE_QUOTED, lambda string: _CONTINUATION.sub(r"\1", string[0]), text)


def unwrapped(line: str) -> tuple[str, str] | None:
    """For a line that is mostly one escaped string: the line without it, and the string's text."""
    if "\n" in line or not (has_escapes(line) and ("\\n" in line or '\\"' in line)):
        return None
    for string in _STRING.finditer(line):
        # An apostrophe in prose follows no such mark.
        is_value = line[max(string.start() - 2, 0) : string.start()].rstrip()[-1:] in "=([{:,"
        if is_value and len(string[0]) >= _MOST_OF_A_TEXT * len(line):
            quote = string[0][0]
            wrapper = f"{line[: string.start()]}{quote}…{quote}{line[string.end() :]}"
            return wrapper, unescaped(string[0][1:].removesuffix(quote))
    return None


def python_as_json(text: str) -> str:
    """The repr of a dict or a list, spelled as JSON. Numbers keep their spelling."""

    def respelled(token: re.Match[str]) -> str:
        return _CONSTANTS.get(token[0]) or json.dumps(unescaped(token[0][1:-1]))

    return _STRING_OR_CONSTANT.sub(respelled, text)
