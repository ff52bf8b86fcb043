"""The calls that a tool made to other tools, which its result keeps outside the window."""

from collections.abc import Iterable, Mapping

from attrs import frozen

from loom.codec import JsonObject
from loom.memory._ledger import call_text
from loom.message import Message, ToolCall, ToolResult
from loom.message.clip import full_text

_KEY = "inner_calls"


@frozen
class InnerCall:
    """A call that a tool such as `run_code` made, kept in the metadata of that tool's result.

    No window shows it. `recall` finds it, and the digest lists it if it `changes_things`.

    Attributes:
        result: The text of its result.
    """

    name: str
    args: JsonObject
    result: str
    is_error: bool = False
    changes_things: bool = True

    @staticmethod
    def as_metadata(calls: Iterable["InnerCall"]) -> JsonObject:
        """Return the metadata with which a `ToolResult` keeps `calls`."""
        return {_KEY: [[c.name, c.args, c.result, c.is_error, c.changes_things] for c in calls]}

    @classmethod
    def all_in(cls, message: Message) -> list["InnerCall"]:
        """Return the calls that `message` keeps, in the order in which they were made."""
        stored = isinstance(message, ToolResult) and (message.metadata or {}).get(_KEY)
        calls = []
        for entry in stored if isinstance(stored, list | tuple) else ():
            match entry:
                case [str(name), Mapping() as args, str(result), bool(failed), bool(changes)]:
                    calls.append(cls(name, args, result, failed, changes))
        return calls

    @property
    def call(self) -> ToolCall:
        """The call itself, with no id."""
        return ToolCall("", self.name, self.args)

    @property
    def text(self) -> str:
        """`tool(name=value) = result`."""
        return f"{call_text(self.call)} = {'ERROR ' * self.is_error}{self.result}"


def searched_text(message: Message) -> str:
    """All that a search may match: the message's text, and that of the calls that it keeps."""
    if not message.metadata:
        return full_text(message)
    return "\n".join([full_text(message), *(call.text for call in InnerCall.all_in(message))])
