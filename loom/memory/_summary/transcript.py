"""Messages as text for a summarizing model, written so that nothing can pass for another speaker.

Only Loom's labels and tags start a line. Every line that someone else wrote starts with "> ".
"""

import re
from collections.abc import Iterable, Iterator

from attrs import evolve, frozen

from loom.message import Block, Media, Message, Opaque, ToolCall, ToolResult, User
from loom.message.clip import block_text

_USER = "user"
_OPENS_OUR_TAG = re.compile(r"<(?=[\s/]*+(?:transcript|earlier_notes))", re.IGNORECASE)


@frozen
class Passage:
    """A part of one message that has a single author.

    Attributes:
        message: The index of that message among those that are being summarized.
        label: Who wrote the text, or what it is.
        continued: Whether the passage before this one holds the start of the same text.
    """

    message: int
    label: str
    text: str
    continued: bool = False

    @property
    def is_users_own(self) -> bool:
        """Whether the user wrote this, as opposed to attaching it."""
        return self.label == _USER

    def render(self) -> str:
        """The label on a line of its own, and then the quoted text."""
        return f"[{self.label}{', continued' if self.continued else ''}]\n{_quote(self.text)}"

    def halves(self) -> tuple["Passage", "Passage"]:
        """The passage cut near its middle: between lines if possible, or else between words."""
        middle = len(self.text) // 2
        gaps = (self.text.rfind(blank, middle // 2, middle) for blank in "\n ")
        cut = next((gap + 1 for gap in gaps if gap > 0), middle)
        first, second = self.text[:cut], self.text[cut:]
        return evolve(self, text=first), evolve(self, text=second, continued=True)


def passages_of(message: Message, index: int) -> Iterator[Passage]:
    """What a model may read of `message`. Media is only named, and thinking is left out."""
    texts = [(block, text) for block in message.content if (text := block_text(block))]
    for block, text in texts:
        yield Passage(index, _label(message, block), text)
    if not texts and isinstance(message, ToolResult):
        yield Passage(index, _speaker(message), "")


def render_notes(notes: str) -> str:
    """The summary so far, quoted between tags, or nothing if there is none."""
    return f"<earlier_notes>\n{_quote(notes)}</earlier_notes>\n" if notes else ""


def render_transcript(passages: Iterable[Passage]) -> str:
    """The passages, quoted between tags."""
    return "".join(["<transcript>\n", *(passage.render() for passage in passages), "</transcript>"])


def _speaker(message: Message) -> str:
    if isinstance(message, ToolResult):
        return "tool error" if message.is_error else "tool result"
    if isinstance(message, User):
        return "automatic note, not the user's words" if message.note else _USER
    return message.role.value


def _label(message: Message, block: Block) -> str:
    if isinstance(block, ToolCall):
        return "tool call"
    if isinstance(block, Media | Opaque):
        return "attachment, not the user's words"
    return _speaker(message)


def _quote(text: str) -> str:
    # splitlines knows every character that can start a new line, such as \r and U+2028.
    return "".join([f"> {_OPENS_OUR_TAG.sub('&lt;', line)}\n" for line in text.splitlines()])
