"""Moving recalled files out of tool results, where Chat Completions servers take only text."""

from collections.abc import Iterable, Iterator

from attrs import evolve

from loom.integrations._mirror import Shown
from loom.message import Assistant, Block, Media, Text, ToolResult, User

_HEADING = Text("[The files that recall found.]")


def with_files_after_results(window: Iterable[Shown]) -> Iterator[Shown]:
    """The window, with the files of `recall`'s results in a note that follows their exchange."""
    recalls: set[str] = set()
    files: list[Block] = []
    for shown in window:
        message = shown.message
        if files and not isinstance(message, ToolResult):
            yield _note(files)
            files = []
        if isinstance(message, Assistant):
            recalls = {call.id for call in message.tool_calls if call.name == "recall"}
        elif isinstance(message, ToolResult) and message.call_id in recalls:
            rest = [block for block in message.content if not isinstance(block, Media)]
            if len(rest) < len(message.content):
                files += (block for block in message.content if isinstance(block, Media))
                shown = Shown(evolve(message, content=rest), shown.position, intact=False)
        yield shown
    if files:
        yield _note(files)


def _note(files: list[Block]) -> Shown:
    return Shown(User([_HEADING, *files], note="context"), position=None, intact=False)
