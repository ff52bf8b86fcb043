"""Embedders behind the providers' HTTP APIs, and `connect_embedder`."""

import re
from abc import ABC, abstractmethod
from array import array
from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, TypedDict, Unpack
from urllib.parse import quote

from loom.errors import ConfigError
from loom.llm._client import Client, without_empty
from loom.llm._errors import BrokenReplyError, ContextOverflowError, ModelError, RateLimitError
from loom.llm._gemini import Gemini
from loom.llm._local_embedder import LocalEmbedder
from loom.llm._ollama import Ollama
from loom.llm._openai_chat import OpenAIChat
from loom.vectors import Embedder, checked_texts
from loom.wire import Wire

if TYPE_CHECKING:
    import httpx

# OpenAI takes 8,192 tokens in a text and 300,000 in a request. No token is shorter than a byte.
_TEXT_BYTES = 8_000
_REQUEST_BYTES = 280_000
_SHORTEST_CUT = 100  # characters. If a server refuses this much, length is not the cause.
_EMPTY = "(empty)"  # Sent for a blank text, which providers refuse.
_TOO_LONG = re.compile(r"too (large|long)|exceeds the context|maximum input length", re.IGNORECASE)


class EmbedderOptions(TypedDict, total=False):
    """The keywords of `connect_embedder`. All but `dimensions` are those of `connect`.

    Attributes:
        dimensions: Asks for vectors of this length, from a model that can shorten them.
    """

    api_key: str | None
    base_url: str | None
    client: "httpx.AsyncClient | None"
    dimensions: int | None
    headers: Mapping[str, str] | None
    timeout: float | None
    max_retries: int


class _HttpEmbedder(ABC):
    """Splits texts into requests that a provider takes. The chat client finds the key and sends."""

    _provider: ClassVar[str]
    _client_class: ClassVar[type[Client]]

    def __init__(self, model: str, **options: Unpack[EmbedderOptions]) -> None:
        if unknown := sorted(options.keys() - EmbedderOptions.__optional_keys__):
            raise ConfigError(f"An embedder has no option {unknown[0]!r}.")
        given: Wire = dict(options)
        self._dimensions = dimensions = given.pop("dimensions", None)
        if dimensions is not None and (type(dimensions) is not int or dimensions < 1):
            raise ConfigError(f"dimensions is a positive whole number, not {dimensions!r}.")
        self.name = f"{self._provider}:{model}" + (f"@{dimensions}" if dimensions else "")
        self._model = model
        self._client = self._client_class(model, **given)

    def __repr__(self) -> str:
        return f"<Embedder {self.name!r}>"

    async def embed(self, texts: Sequence[str], *, query: bool = False) -> list[Sequence[float]]:
        """Return a vector for each text. Only the first 8,000 bytes of a text are read.

        Raises:
            ModelError: if a request fails, after any retries.
        """
        vectors: list[Sequence[float]] = []
        for batch in _batches(checked_texts(texts), self._batch_size()):
            vectors += await self._embed_batch(batch, query)
        return vectors

    async def _embed_batch(self, texts: list[str], query: bool) -> list[Sequence[float]]:
        try:
            reply = await self._client._send(*self._request(texts, query))
        except ModelError as error:
            if not _is_too_long(error) or sum(map(len, texts)) <= _SHORTEST_CUT:
                raise
            # Small models have limits that their servers do not publish. Find the text, and cut it.
            if len(texts) == 1:
                return await self._embed_batch([texts[0][: len(texts[0]) // 2]], query)
            first = await self._embed_batch(texts[: len(texts) // 2], query)
            return first + await self._embed_batch(texts[len(texts) // 2 :], query)
        with self._client._reading():
            vectors = self._vectors(reply)
            if len(vectors) != len(texts) or not all(map(len, vectors)):
                raise BrokenReplyError(f"{self.name} did not send a vector for each text.")
        return vectors

    @abstractmethod
    def _batch_size(self) -> int:
        """Give the most texts in one request."""

    @abstractmethod
    def _request(self, texts: list[str], query: bool) -> tuple[str, Wire]:
        """Give the path and the body of a request."""

    @abstractmethod
    def _vectors(self, reply: Wire) -> list[Sequence[float]]:
        """Read the vectors of a reply, in the order of the texts."""


class _OpenAIEmbedder(_HttpEmbedder):
    _provider = "openai"
    _client_class = OpenAIChat

    def _batch_size(self) -> int:
        # OpenAI takes 2,048, but reading so large a reply would hold up the event loop.
        return 256 if self._client._is_official else 32

    def _request(self, texts: list[str], query: bool) -> tuple[str, Wire]:
        return "/embeddings", without_empty(
            model=self._model,
            input=texts,
            dimensions=self._dimensions,
            # This is a quarter of the size, but not every compatible server has it.
            encoding_format="base64" if self._client._is_official else "float",
        )

    def _vectors(self, reply: Wire) -> list[Sequence[float]]:
        items = sorted(reply["data"], key=lambda item: item.get("index") or 0)
        vectors = [item["embedding"] for item in items]
        return [array("f", b64decode(v)).tolist() if isinstance(v, str) else v for v in vectors]


class _GeminiEmbedder(_HttpEmbedder):
    _provider = "gemini"
    _client_class = Gemini

    def _batch_size(self) -> int:
        return 100

    def _request(self, texts: list[str], query: bool) -> tuple[str, Wire]:
        model = self._model if "/" in self._model else f"models/{self._model}"
        settings = without_empty(
            model=model,
            taskType="RETRIEVAL_QUERY" if query else "RETRIEVAL_DOCUMENT",
            outputDimensionality=self._dimensions,
        )
        requests = [{**settings, "content": {"parts": [{"text": text}]}} for text in texts]
        return f"/{quote(model)}:batchEmbedContents", {"requests": requests}

    def _vectors(self, reply: Wire) -> list[Sequence[float]]:
        return [item["values"] for item in reply["embeddings"]]


class _OllamaEmbedder(_HttpEmbedder):
    _provider = "ollama"
    _client_class = Ollama

    def _batch_size(self) -> int:
        return 64

    def _request(self, texts: list[str], query: bool) -> tuple[str, Wire]:
        body = without_empty(model=self._model, input=texts, dimensions=self._dimensions)
        return "/api/embed", body

    def _vectors(self, reply: Wire) -> list[Sequence[float]]:
        return list(reply["embeddings"])


def _batches(texts: Sequence[str], most: int) -> Iterator[list[str]]:
    """Group the texts into requests, each text cut to size and none blank."""
    batch: list[str] = []
    size = 0
    for text in texts:
        data = text[:_TEXT_BYTES].encode(errors="replace")[:_TEXT_BYTES]
        data = data if data.decode(errors="ignore").strip() else _EMPTY.encode()
        if len(batch) == most or size + len(data) > _REQUEST_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(data.decode(errors="ignore"))
        size += len(data)
    if batch:
        yield batch


def _is_too_long(error: ModelError) -> bool:
    if isinstance(error, RateLimitError):  # OpenAI's can say "Request too large" too.
        return False
    said_so = isinstance(error, ContextOverflowError) or _TOO_LONG.search(str(error))
    return bool(said_so) or error.status == 413


_PROVIDERS: dict[str, type[_HttpEmbedder]] = {
    "gemini": _GeminiEmbedder,
    "ollama": _OllamaEmbedder,
    "openai": _OpenAIEmbedder,
}


def connect_embedder(name: str, **options: Unpack[EmbedderOptions]) -> Embedder:
    """Make the embedder for "provider:model", such as "openai:text-embedding-3-small".

    The providers are gemini, ollama and openai, which with `base_url` is any compatible server.
    "local:NAME" runs an ONNX model from the Hugging Face hub or a folder, and takes no options.
    This call downloads and loads that model, so make it once, at the start of the program.

    Raises:
        ConfigError: if the provider is unknown, an option is wrong, or a local model cannot be had.
        MissingKeyError: if the provider needs a key and none is found.
        MissingExtraError: for a local model, if the `local` extra is not installed.
    """
    provider, _, model = name.strip().partition(":")
    if provider not in (*_PROVIDERS, "local") or not model:
        raise ConfigError(
            f'{name!r} is not "provider:model". '
            f"The providers of embedders are {', '.join(_PROVIDERS)} and local."
        )
    if provider != "local":
        return _PROVIDERS[provider](model, **options)
    if options:
        raise ConfigError(f"A local embedder has no option {min(options)!r}.")
    return LocalEmbedder(model)
