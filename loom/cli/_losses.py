"""What a repair left out of a conversation.

This compares the file's own objects before and after, so it finds a loss whatever its cause.
"""

from collections import Counter
from collections.abc import Container, Iterator, Sequence

from loom.message.clip import brief, compact_json
from loom.wire import Wire

_IDS_OF_RESULTS = ("tool_call_id", "tool_use_id")
# Keys whose values arrange a conversation, and say nothing in it.
_LAYOUT = {"role", "type", "id", "call_id", "status", "cache_control", *_IDS_OF_RESULTS}
_EMPTY_RESULT = "\0an empty result"
_EMPTY_MESSAGE = "\0an empty message"


def contents(items: Sequence[Wire]) -> list[list[str]]:
    """The texts of each message, to compare with those after a repair."""
    return [list(_texts(item)) or [_EMPTY_MESSAGE] for item in items]


def losses(
    before: Sequence[Sequence[str]], after: Sequence[Sequence[str]], faulty: Container[int]
) -> dict[int, str]:
    """For each message that lost something, by its index before the repair, what that was."""
    spare = Counter(text for texts in after for text in texts)
    unmatched: dict[int, list[str]] = {}
    # Of two messages with the same text, the faulty one is the one that went.
    for index in sorted(range(len(before)), key=lambda index: index in faulty):
        for text in before[index]:
            if spare[text] > 0:
                spare[text] -= 1
            else:
                unmatched.setdefault(index, []).append(text)
    # A repair may join texts, or quote them as JSON.
    rewritten = "\n".join(text for text in spare.elements() if text[0] != "\0")
    lost = {}
    for index, texts in sorted(unmatched.items()):
        gone = [t for t in texts if t not in rewritten and compact_json(t)[1:-1] not in rewritten]
        if gone:
            lost[index] = gone[0][1:] if gone[0][0] == "\0" else brief(gone[0])
    return lost


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        if value.strip():
            yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        is_result = value.keys() & {*_IDS_OF_RESULTS, "output", "response"}
        said = [v for k, v in value.items() if k not in _LAYOUT and not (is_result and k == "name")]
        yield from list(_texts(said)) or ([_EMPTY_RESULT] if is_result else [])
