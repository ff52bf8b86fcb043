"""What a model is told about a tool."""

from attrs import field, frozen

from loom.codec import JsonObject


@frozen
class ToolSpec:
    """A tool's name, purpose and JSON schema, and what the ledger may assume about it.

    `read_only` tools change nothing. `cache` tools change nothing, and a repeat may be served
    from the ledger.
    """

    name: str
    description: str = ""
    parameters: JsonObject = field(
        factory=lambda: {"type": "object", "properties": {}}, hash=False, repr=False
    )
    read_only: bool = field(default=False, kw_only=True)
    cache: bool = field(default=False, kw_only=True)

    @property
    def changes_things(self) -> bool:
        return not (self.read_only or self.cache)
