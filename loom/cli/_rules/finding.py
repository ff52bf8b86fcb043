"""What the rules report, and the pairing of calls with results that they share."""

from collections import deque
from collections.abc import Callable, Iterator

from attrs import field, frozen

from loom.message.clip import brief


@frozen
class Finding:
    """A reason to reject one message. One that is not `certain` depends on the model.

    `mend` edits the message where that is enough. An object that it empties is then removed.
    """

    index: int
    reason: str
    mend: Callable[[], object] | None = None
    certain: bool = field(default=True, kw_only=True)


def quoted(value: object) -> str:
    return brief(str(value), 80)


class OpenCalls:
    """The calls that still wait for a result. `where` says where the result must stand."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._waiting: dict[str, deque[tuple[int, object]]] = {}

    def add(self, index: int, id: object, name: object) -> None:
        self._waiting.setdefault(str(id), deque()).append((index, name))

    def answer(self, index: int, id: object) -> Iterator[Finding]:
        if waiting := self._waiting.get(str(id)):
            waiting.popleft()
        elif waiting is not None:
            yield Finding(index, f"the tool call {quoted(id)} has a result already")
        else:
            reason = f"the tool result {quoted(id)} has no call: a result must stand {self._where}"
            yield Finding(index, reason)

    def close(self) -> Iterator[Finding]:
        for id, calls in self._waiting.items():
            for index, name in calls:
                yield Finding(
                    index,
                    f"the tool call {quoted(id)} to {quoted(name)} has no result {self._where}",
                )
        self._waiting.clear()
