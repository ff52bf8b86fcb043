"""What a request holds besides its messages: instructions and tool schemas."""

import json
import zlib

from attrs import frozen

from loom.errors import ConfigError
from loom.memory.ledger import Tools
from loom.message import System, ToolSpec


@frozen(eq=False)
class Frame:
    """`schemas` is the tools as a message, so that any counter can price them."""

    instructions: System | None
    tools: Tools
    schemas: tuple[System, ...]
    fingerprint: int

    @classmethod
    def of(cls, instructions: str | None, tools: Tools, known: "Frame | None") -> "Frame":
        """The frame for these. It is `known` itself where nothing has changed."""
        tools, instructions = tuple(tools), instructions or None
        if known and (known.instructions and known.instructions.text) != instructions:
            known = None
        # A dict may have been edited in place, so only specs are compared without being read.
        if known and known.tools == tools and all(isinstance(t, ToolSpec) for t in tools):
            return known
        try:
            text = json.dumps([_schema(tool) for tool in tools], ensure_ascii=False)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"tools are ToolSpecs or OpenAI dicts: {error}") from error
        fingerprint = zlib.crc32(f"{instructions}\0{text}".encode("utf-8", "surrogatepass"))
        if known and known.fingerprint == fingerprint and known.tools == tools:
            return known
        schemas = (System(text),) if tools else ()
        return cls(System(instructions) if instructions else None, tools, schemas, fingerprint)


def _schema(tool: object) -> object:
    if not isinstance(tool, ToolSpec):
        return tool
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}
