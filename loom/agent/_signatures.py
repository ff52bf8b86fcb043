"""Tools as the typed Python functions that a program sees, written from their JSON schemas."""

import builtins
import json
import keyword
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from attrs import frozen

from loom.codec import Json, JsonObject
from loom.message import ToolResult
from loom.message.clip import full_text
from loom.tool import FunctionTool, McpTool, Tool, result_schema

IMPORTS = "from typing import Any, Literal, NotRequired, TypedDict\n"

IS_TEXT = "loom_text"
"""Marks, in its metadata, a result that is a string and not the JSON of some other value."""

_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
# The declarations use these names, so no tool or record may take one.
_RESERVED = {"Any", "Literal", "NotRequired", "TypedDict", "list", "dict", *_SCALARS.values()}
_DEEPEST = 20  # levels of a schema; what lies deeper is typed as Any


@frozen
class Function:
    """One tool as a program sees it.

    Attributes:
        parameters: The tool's name for each Python parameter, in the signature's order.
        returns: The type of its result, as Python.
        is_wrapped: An MCP server sends the value under "result", as it must send an object.
    """

    tool: Tool
    parameters: Mapping[str, str]
    returns: str
    is_wrapped: bool

    def arguments(self, args: Sequence[Json], kwargs: JsonObject) -> JsonObject:
        """The tool's arguments for a call in Python. Raises `TypeError` if it cannot bind them."""
        named = dict(zip(self.parameters, args, strict=False))
        if len(named) < len(args) or named.keys() & kwargs.keys():
            raise TypeError(f"{self.tool.name} got too many arguments, or one of them twice.")
        return {self.parameters.get(name, name): v for name, v in {**named, **kwargs}.items()}

    def value(self, result: ToolResult) -> Json:
        """What the call returns in the program."""
        metadata, text = result.metadata or {}, full_text(result)
        if "structured_content" in metadata:
            value = metadata["structured_content"]
        elif metadata.get(IS_TEXT):
            return text
        elif not isinstance(self.tool, FunctionTool) and not text.lstrip().startswith(("{", "[")):
            return text  # Nothing says that a text such as "12345" is meant as a number.
        else:
            try:
                value = json.loads(text)
            except (ValueError, RecursionError):
                return text
        if self.is_wrapped and isinstance(value, Mapping) and list(value) == ["result"]:
            return value["result"]
        return value


class Signatures:
    """Declares `tools` in Python.

    Attributes:
        functions: Each tool, by the name that programs call it by.
        records: The declaration of each TypedDict, by its name.
        text: All the declarations, for the model and, after `IMPORTS`, for the type checker.
    """

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.functions: dict[str, Function] = {}
        self.records: dict[str, str] = {}
        self._taken = set(_RESERVED)
        self._record_names: dict[str, str] = {}
        names = _identifiers([tool.name for tool in tools], self._taken)
        self._taken.update(names, dir(builtins))  # A record must not hide `Exception`.
        functions = [self._declare(name, tool) for name, tool in zip(names, tools, strict=True)]
        text = "\n".join([*self.records.values(), *functions])
        self.text = text.encode(errors="replace").decode()  # Monty refuses a lone surrogate.

    def _declare(self, name: str, tool: Tool) -> str:
        schema: Mapping[str, Any] = tool.parameters
        properties, required = _properties(schema), _required(schema)
        keys = sorted(properties, key=lambda key: key not in required)
        parameters = dict(zip(_identifiers(keys), keys, strict=True))
        written, notes = [], [tool.description.strip()]
        for parameter, key in parameters.items():
            hint = self._type(properties[key], schema, f"{name}_{key}")
            default = "" if key in required else f" = {_default(properties[key])}"
            written.append(f"{parameter}: {hint}{default}")
            if note := _note(properties[key]):
                notes.append(f"{parameter}: {note}")
        if schema.get("additionalProperties"):
            written.append(f"**{_identifiers(['others'], parameters)[0]}: Any")
        if tool.changes_things:
            notes.append("It may change things.")

        output: Any = result_schema(tool)
        is_wrapped = isinstance(tool, McpTool) and list(_properties(output)) == ["result"]
        value = _properties(output)["result"] if is_wrapped else output
        returns = self._type(value, output, f"{name}_result")
        self.functions[name] = Function(tool, parameters, returns, is_wrapped)
        docstring = _docstring("\n".join(filter(None, notes)))
        return f"async def {name}({', '.join(written)}) -> {returns}:\n    {docstring}"

    def _type(self, schema: Any, root: Any, name: str, depth: int = 0) -> str:
        """The Python type for `schema`, a part of `root`. A record is named after `name`."""
        if not isinstance(schema, Mapping) or depth > _DEEPEST:
            return "Any"
        if isinstance(reference := schema.get("$ref"), str):
            target = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, Mapping) else None
                name = key
            # Only a record has a name by which it can refer to itself.
            deeper = depth + 1 if _properties(target) else depth + _DEEPEST // 2
            return self._type(target if reference.startswith("#") else None, root, name, deeper)
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if choices and all(isinstance(choice, str | int | None) for choice in choices):
            return f"Literal[{', '.join(map(repr, choices))}]"
        kind = schema.get("type")
        branches = schema.get("anyOf") or schema.get("oneOf")
        if isinstance(kind, list):
            branches = [{**schema, "type": each} for each in kind]
        elif _properties(schema):
            return self._record(schema, root, name, depth)
        elif len(schema.get("allOf", ())) == 1:
            branches = schema["allOf"]
        if branches:
            hints = dict.fromkeys(self._type(each, root, name, depth + 1) for each in branches)
            return "Any" if "Any" in hints else " | ".join(hints)
        if kind == "array":
            # Each place in a tuple has a type of its own, which a list cannot say.
            items = None if "prefixItems" in schema else schema.get("items")
            return f"list[{self._type(items, root, name, depth + 1)}]"
        if kind == "object":
            values = self._type(schema.get("additionalProperties"), root, name, depth + 1)
            return f"dict[str, {values}]"
        return _SCALARS.get(str(kind), "Any")

    def _record(self, schema: Mapping[str, Any], root: Any, name: str, depth: int) -> str:
        """Declare a TypedDict for an object's schema, once, and return its name."""
        properties, required = _properties(schema), _required(schema)
        # In two tools, the same reference may lead to different things.
        identity = repr((properties, required))
        if "'$ref'" in identity:
            identity += repr(root.get("$defs") or root.get("definitions") or root)
        if identity in self._record_names:
            return self._record_names[identity]
        words = re.findall(r"[A-Za-z0-9]+", str(schema.get("title") or name))
        [name] = _identifiers(["".join(word[0].upper() + word[1:] for word in words)], self._taken)
        self._taken.add(name)
        self._record_names[identity] = name
        hints = {}
        for key, described in properties.items():
            hint = self._type(described, root, f"{name}_{key}", depth + 1)
            hints[key] = hint if key in required else f"NotRequired[{hint}]"
        if list(hints) == _identifiers(list(hints), _RESERVED):
            lines = [f"class {name}(TypedDict):"]
            for key, hint in hints.items():
                note = _note(properties[key])
                lines.append(f"    {key}: {hint}  # {note}" if note else f"    {key}: {hint}")
            self.records[name] = "\n".join(lines)
        else:
            self.records[name] = f"{name} = TypedDict({name!r}, {hints!r})"
        return name


def _identifiers(names: Sequence[str], taken: Collection[str] = ()) -> list[str]:
    """A distinct Python name for each of `names`. One that is usable as it is stays as it is."""
    usable = {name for name in names if _spelled(name) == name and name not in taken}
    chosen: list[str] = []
    used = {*taken, *usable}
    for name in names:
        new = _spelled(name)
        while name not in usable and new in used:
            new += "_"
        used.add(new)
        chosen.append(new)
    return chosen


def _spelled(name: str) -> str:
    # The type checker does not see a declaration whose name starts with an underscore.
    plain = re.sub(r"^(?=\d|$)", "x", re.sub(r"\W", "_", name, flags=re.ASCII).lstrip("_"))
    return f"{plain}_" if keyword.iskeyword(plain) else plain


def _properties(schema: Any) -> Mapping[str, Any]:
    found = schema.get("properties") if isinstance(schema, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def _required(schema: Mapping[str, Any]) -> Sequence[str]:
    found = schema.get("required")
    return found if isinstance(found, list | tuple) else ()


def _default(schema: Any) -> str:
    default = schema.get("default", ...) if isinstance(schema, Mapping) else ...
    return repr(default) if isinstance(default, str | int | float | None) else "..."


def _note(schema: Any) -> str:
    """On one line, what a schema says that its Python type does not."""
    if not isinstance(schema, Mapping):
        return ""
    rules = ("format", "pattern", "minimum", "maximum")
    said = [schema.get("description", ""), *(f"({r} {schema[r]})" for r in rules if r in schema)]
    return " ".join(" ".join(map(str, said)).split())


def _docstring(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"""', r"\"\"\"")
    lines = "\n    ".join(escaped.splitlines())
    return f'"""{lines}{" " * lines.endswith(chr(34))}"""' if lines else "..."
