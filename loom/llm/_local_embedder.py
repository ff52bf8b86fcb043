"""An embedder that runs an ONNX model in this process, through fastembed."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from anyio import to_thread

from loom.errors import ConfigError, MissingExtraError
from loom.vectors import checked_texts
from loom.wire import Wire

if TYPE_CHECKING:
    from fastembed import TextEmbedding

_MODEL_FILES = ("onnx/model.onnx", "model.onnx")
_BATCH_SIZE = 32
_LONGEST_TEXT = 8_000  # characters. The tokenizer reads all of a text before it cuts it.


class LocalEmbedder:
    """Runs the model that `source` names: a folder, or else a repository on Hugging Face."""

    def __init__(self, source: str) -> None:
        try:
            import fastembed  # noqa: F401
        except ImportError as error:
            raise MissingExtraError("A local embedder", "local") from error
        folder = Path(source).expanduser()
        is_folder = folder.is_dir()
        self.name = f"local:{folder.resolve() if is_folder else source}"
        try:
            folder = folder if is_folder else _download(source)
            self._model = _load(folder)
            self._prompts = _config(folder / "config_sentence_transformers.json").get("prompts")
        except Exception as error:  # The hub, the tokenizer and ONNX share no class of errors.
            raise ConfigError(f"The model {source!r} cannot be loaded: {error}") from error

    def __repr__(self) -> str:
        return f"<Embedder {self.name!r}>"

    async def embed(self, texts: Sequence[str], *, query: bool = False) -> list[Sequence[float]]:
        """Return a vector for each text, worked out in a worker thread."""
        texts = checked_texts(texts)
        # A batch is padded to its longest text, so texts of like length go together.
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        vectors: dict[int, Sequence[float]] = {}
        for start in range(0, len(order), _BATCH_SIZE):
            indexes = order[start : start + _BATCH_SIZE]
            batch = [texts[index] for index in indexes]
            found = await to_thread.run_sync(self._run, batch, query, abandon_on_cancel=True)
            vectors.update(zip(indexes, found, strict=True))
        return [vectors[index] for index in range(len(texts))]

    def _run(self, texts: list[str], query: bool) -> list[Sequence[float]]:
        prompt = (self._prompts or {}).get("query" if query else "document") or ""
        # The tokenizer refuses half of a surrogate pair.
        texts = [prompt + text[:_LONGEST_TEXT].encode(errors="replace").decode() for text in texts]
        return [vector.tolist() for vector in self._model.embed(texts)]


def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    wanted = ["*.json", *(f"{name}*" for name in _MODEL_FILES)]  # Weights may lie beside a model.
    return Path(snapshot_download(repository, allow_patterns=wanted))


def _load(folder: Path) -> "TextEmbedding":
    from fastembed import TextEmbedding

    file = next((name for name in _MODEL_FILES if (folder / name).is_file()), None)
    if file is None:
        raise FileNotFoundError(f"it has no {' or '.join(_MODEL_FILES)}.")
    config = _config(folder / "1_Pooling" / "config.json")
    pooling = "MEAN"
    if config.get("pooling_mode_cls_token") or config.get("pooling_mode") == "cls":
        pooling = "CLS"
    elif config.get("pooling_mode_lasttoken") or config.get("pooling_mode") == "lasttoken":
        pooling = "LAST_TOKEN"
    return TextEmbedding(_registered(file, pooling), specific_model_path=str(folder))


@cache
def _registered(file: str, pooling: str) -> str:
    """Describe a kind of model to fastembed, which loads only those that it has a name for."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = f"loom/{pooling}/{file}"
    TextEmbedding.add_custom_model(
        name, PoolingType[pooling], True, ModelSource(hf=name), dim=0, model_file=file
    )
    return name


def _config(path: Path) -> Wire:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}
