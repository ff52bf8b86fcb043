"""Text as a reader takes it in.

The measures share no code with the digest, so that a fault there cannot hide itself.
"""

import re

from loom.message import Message
from loom.message.clip import full_text

# A result that quotes JSON inside a string has several backslashes to an escape.
_ESCAPE = re.compile(r"""\\(?<!\\\\)\\*(u[0-9a-fA-F]{4}|[nrt"'/])""")
_BLANKS = {"n": "\n", "r": "\r", "t": "\t"}
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])")
_WORD = re.compile(r"\w+")


def unescaped(text: str) -> str:
    """`text` with its JSON escapes decoded."""

    def decode(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _BLANKS.get(code, code)

    return _ESCAPE.sub(decode, text)


def readable(message: Message) -> str:
    """All that `message` says, its calls included, with JSON escapes decoded."""
    return unescaped(full_text(message))


def sentences(text: str) -> list[str]:
    """The sentences of `text`. The end of a line ends one too."""
    return _SENTENCE_END.split(text)


def words(text: str) -> list[str]:
    """The words and numbers of `text`, in lower case."""
    return _WORD.findall(text.casefold())
