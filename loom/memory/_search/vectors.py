"""The vectors that a conversation stores, and the passages that they stand for."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b

from attrs import field, frozen

from loom.codec import Log
from loom.memory._digest.pieces import sentences
from loom.message import Message, System
from loom.message.clip import full_text

# One vector blurs a long text, and small models read only a few hundred tokens.
_PASSAGE_CHARACTERS = 700
_MOST_PASSAGES = 12


@frozen
class Vector:
    """What an embedder made of one passage of a message. The field names are a stored format.

    It is found by the passage's text, so it holds wherever that text stands in the log.

    Attributes:
        embedder: The embedder's name.
        passage: A hash of the passage.
        values: One signed byte for each dimension.
    """

    embedder: str
    passage: bytes
    values: bytes = field(repr=False)


NO_VECTORS: Log[Vector] = Log()
"""The one empty log, which is left out of a stored conversation. Use `extended` to add to it."""


def extended(vectors: Log[Vector], added: Sequence[Vector]) -> Log[Vector]:
    """`vectors` and then `added`. NO_VECTORS must never share a list with a longer log."""
    if not added:
        return vectors
    return vectors.extended(added) if vectors else Log(added)


def passages(message: Message) -> list[str]:
    """The texts that are embedded for a message. The rest of a very long one is left to words."""
    if isinstance(message, System):
        return []
    size = _PASSAGE_CHARACTERS
    text = full_text(message)[: size * _MOST_PASSAGES].strip()
    if len(text) <= size:
        return [text] if text else []
    found = [""]
    for sentence in sentences(text):
        for start in range(0, len(sentence), size):
            if len(found[-1]) + len(piece := sentence[start : start + size]) > size:
                found.append("")
            found[-1] += piece
    return [passage.strip() for passage in found if passage.strip()]


def passage_hash(passage: str) -> bytes:
    return blake2b(passage.encode(errors="surrogatepass"), digest_size=12).digest()


def vectors_of(messages: Iterable[Message], vectors: Log[Vector]) -> Log[Vector]:
    """Those of `vectors` that stand for a passage of `messages`."""
    if not vectors:
        return vectors
    held = {passage_hash(passage) for message in messages for passage in passages(message)}
    return Log(vector for vector in vectors if vector.passage in held)


def joined(ours: Log[Vector], theirs: Log[Vector]) -> Log[Vector]:
    """`ours`, followed by those of `theirs` that it lacks."""
    if not theirs or ours.grew_from(theirs):
        return ours
    if theirs.grew_from(ours):
        return theirs
    held = {(vector.embedder, vector.passage) for vector in ours}
    added = [vector for vector in theirs if (vector.embedder, vector.passage) not in held]
    return extended(ours, added)
