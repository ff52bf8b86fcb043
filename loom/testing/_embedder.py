"""A stand-in embedder for tests."""

from collections.abc import Iterable, Sequence
from hashlib import shake_128

from anyio.lowlevel import checkpoint

from loom.text import terms


class SimulatedEmbedder:
    """A simulated embedder, for which texts are alike as far as they share words or synonyms.

    It gives the same vectors in every process, and records what it was sent.

    Args:
        synonyms: Groups of words that mean the same, such as `[["wifi", "router"]]`.
        name: The embedder's name. Each name has vectors of its own.
        dimensions: The length of a vector.

    Attributes:
        texts: Every text that it has embedded so far, other than the queries.
        queries: Every query that it has embedded so far.
    """

    def __init__(
        self,
        synonyms: Iterable[Sequence[str]] = (),
        *,
        name: str = "simulated",
        dimensions: int = 256,
    ) -> None:
        self.name = name
        self.texts: list[str] = []
        self.queries: list[str] = []
        self._dimensions = dimensions
        self._meanings = {
            term: group[0] for group in synonyms for word in group for term in terms(word)
        }

    async def embed(self, texts: Sequence[str], *, query: bool = False) -> list[list[float]]:
        """Return, for each text, the sum of a fixed random vector for each of its meanings."""
        await checkpoint()
        (self.queries if query else self.texts).extend(texts)
        return [self._vector(text) for text in texts]

    def _vector(self, text: str) -> list[float]:
        meanings = {self._meanings.get(term, term) for term in terms(text)} or {""}
        rows = [shake_128(f"{self.name}:{m}".encode()).digest(self._dimensions) for m in meanings]
        return [sum(column) / 127.5 - len(rows) for column in zip(*rows, strict=True)]
