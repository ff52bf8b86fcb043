"""What Loom needs of an embedder, and the form in which it compares vectors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

from loom.errors import ConfigError, LoomError

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

__all__ = [
    "Embedder",
    "EmbeddingError",
    "Matrix",
    "check_embedder",
    "checked_texts",
    "unit_vectors",
]

Matrix: TypeAlias = "NDArray[numpy.float32]"
"""One vector in each row. For unit vectors, `matrix @ query` gives the cosine similarities."""


class Embedder(Protocol):
    """Anything that turns texts into vectors: one from `connect_embedder`, or a class of your own.

    Attributes:
        name: Names the model. Vectors of different names are never compared, so it must change
            whenever the vectors would.
    """

    name: str

    async def embed(
        self, texts: Sequence[str], *, query: bool = False
    ) -> Sequence[Sequence[float]]:
        """Return one vector for each text, in order. `query` marks texts that are searched for."""


class EmbeddingError(LoomError):
    """An embedder did not return one vector of finite numbers for each text, all of one length."""


def check_embedder(embedder: Embedder) -> None:
    """Raise ConfigError unless `embedder` has a name and an `embed` method."""
    name = getattr(embedder, "name", None)
    if not (isinstance(name, str) and name and callable(getattr(embedder, "embed", None))):
        raise ConfigError(
            f"An embedder needs a `name` and an `embed` method, which this "
            f'{type(embedder).__name__} lacks. Make one with connect_embedder("provider:model").'
        )
    import numpy  # noqa: F401  It is slow to import: better now than in the middle of a turn.


def checked_texts(texts: Sequence[str]) -> list[str]:
    """Return `texts` as a list. Raise ConfigError for a bare string, or an item that is not one."""
    items = list(texts)
    if isinstance(texts, str) or not all(isinstance(text, str) for text in items):
        raise ConfigError('embed takes a list of strings, such as ["one text"].')
    return items


async def unit_vectors(embedder: Embedder, texts: Sequence[str], *, query: bool = False) -> Matrix:
    """Embed one text or more, and scale each vector to a length of 1. A zero vector stays zero.

    Raises:
        EmbeddingError: if the answer has the wrong form. The embedder's own errors pass through.
    """
    import numpy

    answer = await embedder.embed(texts, query=query)
    try:
        vectors = numpy.array(answer, dtype=numpy.float32)
    except (TypeError, ValueError):
        vectors = numpy.empty(0, dtype=numpy.float32)
    is_whole = vectors.ndim == 2 and len(vectors) == len(texts) and vectors.size
    if not (is_whole and numpy.isfinite(vectors).all()):
        raise EmbeddingError(
            f"The embedder {embedder.name!r} was given {len(texts)} texts, and did not return "
            "as many vectors of finite numbers, all of one length."
        )
    lengths = numpy.linalg.norm(vectors, axis=1, keepdims=True)
    vectors /= numpy.where(lengths > 0, lengths, 1)
    return vectors
