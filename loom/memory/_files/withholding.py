"""Showing a note in place of a file that the layout withholds."""

from collections.abc import Iterable

from attrs import evolve

from loom.memory._layout import Layout, Reason
from loom.memory._ledger import reference
from loom.message import Block, Media, Message, Text, ToolResult, file_facts
from loom.message.clip import compact_json

_EXPLANATIONS: dict[Reason, str] = {
    "room": "the request was too large with it. Recall {} to see it.",
    "suspect": "the provider refused one of several files. Recall {} to try this one alone.",
    "refused": "the provider refused it. You cannot see it, so say so if it matters.",
}


def reason_to_withhold(
    layout: Layout, position: int, message: Message, file: Media
) -> Reason | None:
    """Why the window leaves out this file of the message at `position`, if it does."""
    if not layout.withheld:
        return None
    fingerprint, number = file_facts(file).fingerprint, layout.number(position)
    for entry in reversed(layout.withheld):
        # A tool would bring a refused file back for ever. A user who sends it again gets a retry.
        comes_back = entry.reason == "refused" and isinstance(message, ToolResult)
        if entry.file == fingerprint and (number <= entry.through or comes_back):
            return entry.reason
    return None


def without_withheld(layout: Layout, position: int, message: Message) -> Message:
    """The message at `position`, with a note in place of each file that is withheld."""
    if not layout.withheld:
        return message
    notes: dict[int, Block] = {}
    for index, block in enumerate(message.content):
        if isinstance(block, Media) and (
            reason := reason_to_withhold(layout, position, message, block)
        ):
            why = _EXPLANATIONS[reason].format(reference(layout.number(position)))
            notes[index] = Text(f"\n[The {file_label(block)} is left out: {why}]\n")
    if not notes:
        return message
    return evolve(message, content=[notes.get(i, block) for i, block in enumerate(message.content)])


def following_files(layout: Layout, edits: Iterable[tuple[Message, Message]]) -> Layout:
    """`layout`, still withholding the same files after each first message became the second."""
    if not layout.withheld:
        return layout
    renamed = {
        file_facts(old).fingerprint: file_facts(new).fingerprint
        for before, after in edits
        for old, new in zip(before.content, after.content, strict=True)
        if isinstance(old, Media) and isinstance(new, Media)
    }
    entries = (evolve(entry, file=renamed.get(entry.file, entry.file)) for entry in layout.withheld)
    return evolve(layout, withheld=tuple(entries), trial=None if renamed else layout.trial)


def file_label(file: Media) -> str:
    """Such as `image "cat.png"`. The name is quoted, since anyone may have chosen it."""
    name = file.name or ("" if (file.url or "").startswith("data:") else file.url)
    return type(file).__name__.lower() + (f" {compact_json(name[:100])}" if name else "")
