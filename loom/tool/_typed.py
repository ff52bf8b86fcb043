"""One value of a given type, written by a model as the arguments of a call."""

from typing import Any, Generic, TypeVar

from loom.codec import JsonObject
from loom.errors import ConfigError
from loom.message import ToolCall
from loom.message.clip import compact_json
from loom.tool._errors import ToolError
from loom.tool._schema import portable_schema

T = TypeVar("T")


class TypedArguments(Generic[T]):
    """Describes and reads arguments that together are one value, of any type that a tool takes.

    The fields of a class are the arguments. A value of another type is the one argument `value`.

    Attributes:
        schema: The JSON schema of the arguments.

    Raises:
        ConfigError: The type has no JSON schema.
    """

    schema: JsonObject

    def __init__(self, hint: type[T]) -> None:
        from pydantic import PydanticUserError, TypeAdapter

        from loom.tool._arguments import _for_pydantic, _WithoutTitles

        try:
            self._adapter: TypeAdapter[T] = TypeAdapter(_for_pydantic(hint, {}))
            schema = self._adapter.json_schema(schema_generator=_WithoutTitles)
        except (PydanticUserError, NameError) as error:
            raise ConfigError(
                f"{hint!r} has no JSON schema. Use plain types, attrs classes, dataclasses, "
                "TypedDicts or pydantic models, defined at the top level of a module."
            ) from error
        definitions: dict[str, Any] = schema.pop("$defs", {})
        if "$ref" in schema:  # A class that holds itself. Providers want an object at the root.
            schema = definitions[schema["$ref"].rpartition("/")[2]]
        self._is_wrapped = "properties" not in schema
        if self._is_wrapped:
            schema = {"type": "object", "properties": {"value": schema}, "required": ["value"]}
        self._names = list(schema["properties"])
        self.schema = portable_schema({**schema, "$defs": definitions} if definitions else schema)

    def json_of(self, call: ToolCall) -> str:
        """Return the JSON text of the value in `call`. Raises `ToolError` if it is invalid."""
        from pydantic import ValidationError

        from loom.tool._arguments import explain

        if self._is_wrapped and "value" not in call.args:
            raise ToolError(f"{call.name} takes one argument, value. Call it again with that.")
        text = compact_json(call.args["value"]) if self._is_wrapped else call.args_json
        try:
            self.parse(text)
        except ValidationError as error:
            raise ToolError(explain(error, call.name, self._names)) from None
        return text

    def parse(self, text: str) -> T:
        """Return the value that JSON text holds. Raises `ValueError` if it is invalid."""
        return self._adapter.validate_json(text)
