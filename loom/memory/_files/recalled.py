"""The files that a `recall` tool returns, in groups that a window can hold."""

from collections.abc import Sequence

from attrs import frozen

from loom.memory._files.withholding import file_label, reason_to_withhold
from loom.memory._layout import Layout
from loom.message import Audio, Document, Image, Message, TokenCounter, User, file_facts


@frozen
class RecalledFiles:
    """A message's files, one group for each page, and a remark for each that cannot be shown."""

    groups: Sequence[Sequence[Image | Audio | Document]]
    remarks: Sequence[str]


def recalled_files(
    layout: Layout, position: int, message: Message, counter: TokenCounter, room: int
) -> RecalledFiles:
    """Group the files of the message at `position`, at most `room` tokens of them together."""
    groups: list[list[Image | Audio | Document]] = []
    remarks, free = [], 0
    suspected = {entry.file for entry in layout.withheld if entry.reason == "suspect"}
    for file in message.content:
        if not isinstance(file, Image | Audio | Document):
            continue
        if isinstance(file, Document) and file.plain_text is not None:
            continue  # The pages hold its text.
        reason, tokens = reason_to_withhold(layout, position, message, file), counter(User([file]))
        if reason == "refused":
            remarks.append(f"[The {file_label(file)} cannot be shown: the provider refused it.]")
            if file_facts(file).fingerprint in suspected:
                groups.append([])  # It had a page of its own, and later pages keep their numbers.
                free = 0
        elif tokens > room:
            remarks.append(f"[The {file_label(file)} cannot be shown: it is too large.]")
        elif reason == "suspect":
            # Alone, a good file is accepted and a bad one is found out.
            groups.append([file])
            free = 0
        elif tokens > free:
            groups.append([file])
            free = room - tokens
        else:
            groups[-1].append(file)
            free -= tokens
    return RecalledFiles(groups, remarks)
