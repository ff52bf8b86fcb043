"""Rewriting a tool's JSON schema into the part of the standard that every provider accepts.

One schema that a provider rejects fails every request, whichever tool the model wants. The
rewritten schema may allow more than the original, so arguments are checked against the original.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

from loom.codec import JsonObject
from loom.message.clip import compact_json

_Schema: TypeAlias = dict[str, Any]

_BRANCHES = ("allOf", "anyOf", "oneOf")
_NOT_AT_THE_ROOT = (*_BRANCHES, "not", "enum", "const", "$ref")
_HOLD_SCHEMAS = (*_BRANCHES, "items", "prefixItems", "additionalProperties", "not")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LONGEST_RULE = 1000  # characters


def portable_schema(schema: JsonObject) -> JsonObject:
    """`schema` with a plain object at its root, and with `items` for every array."""
    merged = _flattened(dict(schema), schema, set())
    root = {key: value for key, value in merged.items() if key not in _NOT_AT_THE_ROOT}
    if rules := {key: schema[key] for key in ("anyOf", "oneOf", "not") if key in schema}:
        rule = compact_json(rules)
        if len(rule) <= _LONGEST_RULE:
            note = f"The arguments must also match {rule}"
            root["description"] = f"{root.get('description', '')} {note}".lstrip()
    portable: JsonObject = _with_items({"properties": {}, **root, "type": "object"})
    return portable


def _flattened(schema: _Schema, root: JsonObject, followed: set[str]) -> _Schema:
    """`schema`, with the properties of its branches and of its reference as its own."""
    parts = [(key, branch) for key in _BRANCHES for branch in _as_list(schema.get(key))]
    if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
        followed.add(reference)
        parts.append(("allOf", _target(reference, root)))
    branches = [(key, _flattened(b, root, followed)) for key, b in parts if isinstance(b, dict)]
    if not branches:
        return schema

    choices: dict[str, list[Any]] = {}
    for part in (*(branch for _, branch in branches), schema):
        for name, described in part.get("properties", {}).items():
            known = [] if part is schema else choices.get(name, [])
            choices[name] = known if described in known else [*known, described]
    required = _as_list(schema.get("required"))
    for kind in _BRANCHES:
        lists = [_as_list(branch.get("required")) for key, branch in branches if key == kind]
        holds = any if kind == "allOf" else all
        required += [n for names in lists for n in names if holds(n in each for each in lists)]
    properties = {name: c[0] if len(c) == 1 else {"anyOf": c} for name, c in choices.items()}
    return {**schema, "properties": properties, "required": list(dict.fromkeys(required))}


def _target(reference: str, root: JsonObject) -> object:
    """What a reference such as "#/$defs/Order" points to, or None if it is not in `root`."""
    start, *path = reference.split("/")
    found: object = root if start == "#" else None
    for key in path:
        found = found.get(key) if isinstance(found, Mapping) else None
    return found


def _with_items(schema: Any) -> Any:
    """A copy of a schema, or of a list of them, in which each array has one schema as `items`."""
    if isinstance(schema, list):
        return [_with_items(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key in copy.keys() & _HOLD_SCHEMAS:
        copy[key] = _with_items(copy[key])
    for key in copy.keys() & _HOLD_NAMED_SCHEMAS:
        if isinstance(copy[key], dict):
            copy[key] = {name: _with_items(each) for name, each in copy[key].items()}
    if isinstance(copy.get("items"), list):  # A tuple, as drafts before 2020 wrote it.
        copy["prefixItems"] = copy.pop("items")
    if "array" in _as_list(copy.get("type")) and not isinstance(copy.get("items"), dict):
        kinds = list({compact_json(each): each for each in copy.get("prefixItems", ())}.values())
        copy["items"] = {"anyOf": kinds} if len(kinds) > 1 else next(iter(kinds), {})
    return copy


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] if isinstance(value, str) else []
