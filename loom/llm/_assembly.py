"""Putting a streamed reply together."""

from abc import ABC, abstractmethod

from loom.stream import TextDelta, ThinkingDelta
from loom.wire import Wire


class Assembly(ABC):
    """Turns one provider's events into the body that it would have sent unstreamed."""

    def __init__(self) -> None:
        self.deltas: list[TextDelta | ThinkingDelta] = []
        self._pieces: dict[tuple[int, str], tuple[Wire, list[str]]] = {}

    @abstractmethod
    def add(self, event: Wire) -> None:
        """Take an event, and append to `deltas` what a listener should see of it."""

    @abstractmethod
    def body(self) -> Wire | None:
        """The whole reply, or None if the stream ended before it did."""

    def extend(self, target: Wire, key: str, piece: str) -> None:
        """`target[key] += piece`, put off until `join` so that the time stays linear."""
        slot = (id(target), key)
        if slot not in self._pieces:
            self._pieces[slot] = (target, [target.get(key) or ""])
        self._pieces[slot][1].append(piece)

    def join(self) -> None:
        for (_, key), (target, pieces) in self._pieces.items():
            target[key] = "".join(pieces)
