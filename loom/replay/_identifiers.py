"""Whether a window gives a model the identifiers that its next call uses."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from attrs import frozen

from loom.codec import Json
from loom.message import Assistant, Message, ToolResult, User
from loom.replay._text import readable, sentences, unescaped, words

_CANDIDATE = re.compile(r"\w[\w./@-]{2,198}\w")
_MARK_OF_AN_IDENTIFIER = re.compile(r"[\d_/@]")
_FOUR_LETTERS = re.compile(r"[^\W\d_]{4}")
_NEARBY = 150  # characters on each side of an identifier
_SMALLEST_INDEX = 5  # entries; a smaller object of identifiers is taken for a record


def identifiers(text: str) -> set[str]:
    """Words of four or more characters that hold a digit, an underscore, a slash or an @."""
    return set(filter(_MARK_OF_AN_IDENTIFIER.search, set(_CANDIDATE.findall(text))))


def used_by(reply: Assistant) -> set[str]:
    """The identifiers in the arguments of the reply's calls."""
    values = (value for call in reply.tool_calls for value in _values(call.args))
    return identifiers(unescaped("\n".join(values)))


@frozen
class Unusable:
    """An identifier that a call used and an earlier message held, but the window did not explain.

    The window either lacked it, or never showed it within 150 characters of half of the words that
    described it in some earlier message: its record's other values, or its sentence. An identifier
    that holds a word of four letters, as a path does, describes itself.

    Attributes:
        source: The index of the newest result or user message that held it. If only the model's
            own replies did, the newest of those.
        shown: Whether the window showed it, though bare.
    """

    identifier: str
    source: int
    shown: bool


class Sources:
    """The messages so far, by the identifiers that they hold."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._holders: defaultdict[str, list[int]] = defaultdict(list)
        self.given: dict[str, int] = {}
        """For each identifier, the newest result or user message that held it."""

    def add(self, message: Message) -> None:
        index = len(self._messages)
        self._messages.append(message)
        for identifier in identifiers(readable(message)):
            self._holders[identifier].append(index)
            if isinstance(message, User | ToolResult):
                self.given[identifier] = index

    def unusable(self, used: set[str], window: Sequence[str]) -> Iterator[Unusable]:
        """Those of `used` that a model could not use from a window with these texts."""
        for identifier in sorted(used & self._holders.keys()):
            showings = (
                nearby for text in reversed(window) for nearby in _surroundings(identifier, text)
            )
            source = self.given.get(identifier, self._holders[identifier][-1])
            newest = next(showings, None)
            if newest is None:
                yield Unusable(identifier, source, shown=False)
            elif not _FOUR_LETTERS.search(identifier):
                # The newest showing nearly always settles it, and spares a search of the window.
                if self._is_described(identifier, [newest]):
                    continue
                if not self._is_described(identifier, list(showings)):
                    yield Unusable(identifier, source, shown=True)

    def _is_described(self, identifier: str, showings: Sequence[set[str]]) -> bool:
        """Whether a showing has half of some description, or nothing ever described it."""
        never_described = True
        for index in reversed(self._holders[identifier]):
            for description in filter(None, _descriptions(identifier, self._messages[index])):
                never_described = False
                if any(2 * len(description & nearby) >= len(description) for nearby in showings):
                    return True
        return never_described


def _surroundings(identifier: str, text: str) -> Iterator[set[str]]:
    """The words near each place where `text` shows `identifier`, other than inside a longer one."""
    start = text.find(identifier)
    while start >= 0:
        end = start + len(identifier)
        if not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()):
            yield set(words(text[max(start - _NEARBY, 0) : end + _NEARBY]))
        start = text.find(identifier, end)


def _descriptions(identifier: str, message: Message) -> Iterator[set[str]]:
    """The words of each record or sentence of `message` that holds `identifier`.

    Only the words that stood near it count. Otherwise a long record would fail even when whole.
    """
    surroundings = list(_surroundings(identifier, readable(message)))
    parts = [_parsed(message.text)]
    if isinstance(message, Assistant):
        parts += [call.args for call in message.tool_calls]
    for part in parts:
        for unit in _units(identifier, part):
            described = set(words(unit)) - set(words(identifier))
            yield max((described & nearby for nearby in surroundings), key=len, default=set())


def _units(identifier: str, value: Json, label: str = "") -> Iterator[str]:
    """What describes `identifier` at each of its places in `value`, whose key is `label`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            if key == identifier:
                yield " ".join(_values(item))
            if not _is_exactly(identifier, item):
                yield from _units(identifier, item, key)
            elif _is_index(value):
                yield key
            else:
                yield " ".join(_values(value))
    elif _is_exactly(identifier, value):
        yield label
    elif isinstance(value, str):
        text = unescaped(value)
        if identifier in text:
            yield from (s for s in sentences(text) if identifier in identifiers(s))
    elif isinstance(value, Sequence):
        for item in value:
            yield from _units(identifier, item, label)


def _is_exactly(identifier: str, value: Json) -> bool:
    """Whether `value` is the identifier, give or take a sign such as the # of "#W123"."""
    return isinstance(value, str | int | float) and _CANDIDATE.findall(str(value)) == [identifier]


def _is_index(entries: Mapping[str, Json]) -> bool:
    """Whether an object maps names to identifiers. Its other values then describe nothing."""
    return len(entries) >= _SMALLEST_INDEX and all(
        isinstance(value, str | int) and identifiers(str(value)) == {str(value)}
        for value in entries.values()
    )


def _parsed(text: str) -> Json:
    """The JSON that `text` holds, or else `text`."""
    try:
        value: Json = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return value


def _values(value: Json) -> Iterator[str]:
    """The strings and numbers in `value`, at any depth."""
    if isinstance(value, str | int | float):
        yield str(value)
    elif value is not None:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _values(item)
