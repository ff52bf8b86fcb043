"""Whether a window shows the turns that answer a question."""

from collections.abc import Sequence
from statistics import fmean

from attrs import field, frozen

from loom.errors import ConfigError
from loom.message import Message
from loom.replay._text import readable, sentences, words


@frozen
class Question:
    """A question to put to a finished chat, and the indexes of the messages that answer it."""

    text: str
    evidence: tuple[int, ...] = field(converter=tuple[int, ...])


def check_evidence(question: Question, messages: Sequence[Message]) -> None:
    """Raise ConfigError unless the question names some of `messages`, and nothing else."""
    if not question.evidence or not all(0 <= i < len(messages) for i in question.evidence):
        raise ConfigError(
            f"The evidence for {question.text!r} is one or more indexes below {len(messages)}, "
            f"not {list(question.evidence)}."
        )


def share_shown(turns: Sequence[Message], window: Sequence[Message]) -> float:
    """The share of `turns` of which the window shows every sentence, in place or as a quotation."""
    shown = _wording("\n".join(map(readable, window)))

    def is_shown(turn: Message) -> bool:
        said = filter(words, sentences(readable(turn)))
        return all(_wording(sentence) in shown for sentence in said)

    return fmean(map(is_shown, turns))


def _wording(text: str) -> str:
    """The words alone, with a space on both sides of each, so that only whole words match."""
    return f" {' '.join(words(text))} "
