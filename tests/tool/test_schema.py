import pytest
from jsonschema import Draft202012Validator

from loom.tool import tool
from loom.tool._schema import portable_schema

TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def case(kind, **properties):
    properties = {"kind": {"const": kind}, **properties}
    return {"type": "object", "properties": properties, "required": list(properties)}


def test_a_tuple_parameter_has_the_items_that_openai_demands():
    @tool
    def place(at: tuple[float, float], marks: list[tuple[str, float]] | None = None) -> None: ...

    at, marks = place.parameters["properties"].values()
    assert at["items"] == NUMBER and at["maxItems"] == 2
    assert marks["anyOf"][0]["items"]["items"] == {"anyOf": [TEXT, NUMBER]}


@pytest.mark.parametrize(
    ("schema", "required", "valid"),
    [
        (
            {"oneOf": [case("a", id=TEXT), case("b", size=NUMBER)]},
            ["kind"],
            [{"kind": "a", "id": "7"}, {"kind": "b", "size": 1}],
        ),
        ({"allOf": [case("a"), {"required": ["id"]}]}, ["kind", "id"], [{"kind": "a", "id": 1}]),
        ({"$ref": "#/$defs/A", "$defs": {"A": case("a")}}, ["kind"], [{"kind": "a"}]),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}], "not": {"required": ["x"]}}, [], [{}]),
        ({"properties": {"p": {"type": "array", "items": [TEXT, NUMBER]}}}, [], [{"p": ["a", 1]}]),
        ({"properties": {"items": {"type": ["array", "null"]}}}, [], [{"items": [1]}]),
    ],
)
def test_the_root_becomes_a_plain_object_that_allows_what_the_original_did(schema, required, valid):
    portable = portable_schema(schema)
    Draft202012Validator.check_schema(portable)
    assert portable["type"] == "object" and portable.get("required", []) == required
    assert not portable.keys() & {"oneOf", "anyOf", "allOf", "not", "$ref"}
    for arguments in valid:
        Draft202012Validator(portable).validate(arguments)
    for described in portable["properties"].values():
        assert "array" not in described.get("type", "") or isinstance(described["items"], dict)


def test_a_rule_that_leaves_the_root_is_told_in_words():
    portable = portable_schema({"oneOf": [{"required": ["id"]}, {"required": ["slug"]}]})
    assert '{"required":["slug"]}' in portable["description"]


def test_an_ordinary_schema_is_unchanged():
    schema = case("a", tags={"type": "array", "items": TEXT, "default": [{"type": "array"}]})
    assert portable_schema(schema) == schema
