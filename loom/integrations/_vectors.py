"""`loom_vectors`, the embeddings that a host stores: a list of JSON texts that only grows.

A vector is found by the text that it stands for, so unlike a compaction it needs no hash of the
history, and the order of the list does not matter.
"""

import json
import logging
from collections.abc import Iterable, Sequence

from attrs import evolve

from loom import codec
from loom.errors import LoomError
from loom.memory import Conversation, Vector

logger = logging.getLogger("loom.integrations")

VECTORS_KEY = "loom_vectors"


def write_vectors(vectors: Iterable[Vector]) -> list[str]:
    """Each vector as the text to store."""
    return [json.dumps(codec.encode(vector, Vector), separators=(",", ":")) for vector in vectors]


def with_vectors(conversation: Conversation, stored: Sequence[str]) -> Conversation:
    """The conversation with these stored vectors added. Damaged ones are left out."""
    vectors = []
    for text in stored:
        try:
            vectors.append(codec.decode(json.loads(text), Vector))
        except (LoomError, ValueError) as error:
            logger.warning("A stored vector is unusable, so it will be redone: %s", error)
    return evolve(conversation, vectors=conversation.vectors.extended(vectors))
