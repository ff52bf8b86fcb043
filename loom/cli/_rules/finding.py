"""What the rules report, and the pairing of calls with results that they share."""

from collections import deque
from collections.abc import Callable, Iterator

from attrs import field, frozen

from loom.message.clip import brief


@frozen
class Finding:
    """A reason for which a provider rejects one message.

    Attributes:
        index: The message's position in the file's list.
        reason: The fault, in words for the user.
        mend: Repairs the message in place, where that is enough. An object that it empties is
            removed afterwards.
        certain: False if only some models reject the message.
    """

    index: int
    reason: str
    mend: Callable[[], object] | None = None
    certain: bool = field(default=True, kw_only=True)


def quoted(value: object) -> str:
    """A value from the file, quoted and cut short for use in a reason."""
    return brief(str(value), 80)


class OpenCalls:
    """The calls that still wait for a result. `where` says where the result must stand."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._waiting: dict[str, deque[tuple[int, object]]] = {}

    def add(self, index: int, id: object, name: object) -> None:
        """Record a call that the message at `index` makes."""
        self._waiting.setdefault(str(id), deque()).append((index, name))

    def answer(self, index: int, id: object) -> Iterator[Finding]:
        """Record a result. Yields a finding if no call is waiting for it."""
        if waiting := self._waiting.get(str(id)):
            waiting.popleft()
        elif waiting is not None:
            yield Finding(index, f"the tool call {quoted(id)} has a result already")
        else:
            reason = f"the tool result {quoted(id)} has no call: a result must stand {self._where}"
            yield Finding(index, reason)

    def close(self) -> Iterator[Finding]:
        """Yield a finding for each call that is still waiting, since its result is now too late."""
        for id, calls in self._waiting.items():
            for index, name in calls:
                yield Finding(
                    index,
                    f"the tool call {quoted(id)} to {quoted(name)} has no result {self._where}",
                )
        self._waiting.clear()
