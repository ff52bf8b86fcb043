"""What Loom needs of a model."""

from collections.abc import Sequence
from typing import Protocol

from loom.message import Assistant, Message, ToolSpec


class Model(Protocol):
    async def invoke(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = ()
    ) -> Assistant: ...
