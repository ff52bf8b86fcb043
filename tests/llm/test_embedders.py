"""Embedders, against fakes that refuse what the providers do, and against a real local model."""

import json
import shutil
import sys
import threading
from array import array
from base64 import b64encode

import httpx
import pytest

from loom.errors import ConfigError, MissingExtraError
from loom.llm import (
    AuthenticationError,
    BrokenReplyError,
    EmbeddingError,
    InvalidRequestError,
    MissingKeyError,
    connect_embedder,
)
from loom.testing import SimulatedEmbedder
from loom.vectors import unit_vectors
from tests.embedders import MINILM, minilm

KEY = "sk-secret-key"


def vector(text):
    return [float(len(text)), float(ord(text[0]))]


def refusal(message, status=400):
    return httpx.Response(status, json={"error": {"message": message}})


def openai(request, body):
    """It counts a token for each byte, which is the most that a text can have."""
    assert request.url.path == "/v1/embeddings"
    assert request.headers["authorization"] == f"Bearer {KEY}"
    assert body.keys() <= {"model", "input", "dimensions", "encoding_format"}
    sizes = [len(text.encode()) for text in body["input"]]
    official = request.url.host == "api.openai.com"
    assert 0 < len(sizes) <= (2048 if official else 32)
    assert 0 < min(sizes) <= max(sizes) <= 8192 and sum(sizes) <= 300_000
    vectors = [vector(text) for text in body["input"]]
    if body["encoding_format"] == "base64":
        assert official
        vectors = [b64encode(array("f", values).tobytes()).decode() for values in vectors]
    data = [{"index": index, "embedding": values} for index, values in enumerate(vectors)]
    return httpx.Response(200, json={"data": data[::-1]})


def gemini(request, body):
    assert request.url.path == "/v1beta/models/m:batchEmbedContents"
    assert request.headers["x-goog-api-key"] == KEY
    assert 0 < len(body["requests"]) <= 100
    assert {item["model"] for item in body["requests"]} == {"models/m"}
    texts = [item["content"]["parts"][0]["text"] for item in body["requests"]]
    assert all(text.strip() for text in texts)
    return httpx.Response(200, json={"embeddings": [{"values": vector(text)} for text in texts]})


def ollama(request, body):
    assert request.url.path == "/api/embed" and body["model"] == "m"
    if max(map(len, body["input"])) > 1000:
        return httpx.Response(400, json={"error": "the input length exceeds the context length"})
    return httpx.Response(200, json={"embeddings": [vector(text) for text in body["input"]]})


def connected(provider, server, **options):
    bodies = []

    def handle(request):
        bodies.append(json.loads(request.content))
        return server(request, bodies[-1])

    client = httpx.AsyncClient(transport=httpx.MockTransport(handle))
    return connect_embedder(f"{provider}:m", client=client, api_key=KEY, **options), bodies


every_provider = pytest.mark.parametrize(
    ("provider", "server", "options"),
    [
        ("openai", openai, {}),
        ("openai", openai, {"base_url": "http://embedder.test"}),
        ("gemini", gemini, {}),
        ("ollama", ollama, {}),
    ],
)


@every_provider
async def test_many_texts_go_in_batches_and_come_back_in_order(provider, server, options):
    embedder, bodies = connected(provider, server, **options)
    texts = [chr(65 + n % 50) * (1 + n % 300) for n in range(2100)]
    assert await embedder.embed(texts) == [vector(text) for text in texts]
    assert len(bodies) <= 66
    assert await embedder.embed([]) == []


@every_provider
async def test_blank_long_and_broken_texts_each_get_a_vector(provider, server, options):
    embedder, _ = connected(provider, server, **options)
    vectors = await embedder.embed(["", " \n", "\ud83d", "short", *["語" * 50_000] * 40])
    assert len(vectors) == 44 and vectors[3] == vector("short")
    assert {values[1] for values in vectors[4:]} == {ord("語")}


async def test_a_text_that_a_small_model_refuses_is_the_only_one_cut():
    embedder, _ = connected("ollama", ollama)
    vectors = await embedder.embed(["a" * 900, "b" * 3000, "c" * 900])
    assert [values[0] for values in vectors] == [900, 750, 900]


async def test_gemini_is_told_which_texts_are_queries_and_how_long_a_vector_is():
    embedder, bodies = connected("gemini", gemini, dimensions=2)
    await embedder.embed(["a"])
    await embedder.embed(["a"], query=True)
    sent = [body["requests"][0] for body in bodies]
    assert [item["taskType"] for item in sent] == ["RETRIEVAL_DOCUMENT", "RETRIEVAL_QUERY"]
    assert sent[0]["outputDimensionality"] == 2 and embedder.name == "gemini:m@2"


async def test_a_passing_failure_is_retried(waits):
    failures = [refusal("Busy.", 503)]
    embedder, _ = connected("openai", lambda *sent: failures.pop() if failures else openai(*sent))
    assert await embedder.embed(["a"]) == [vector("a")] and len(waits) == 1


@pytest.mark.parametrize(
    ("response", "error"),
    [
        (refusal(f"Bad key {KEY}", 401), AuthenticationError),
        (refusal("No such model."), InvalidRequestError),
        (httpx.Response(200, json={"data": [{"embedding": [1.0]}]}), BrokenReplyError),
        (httpx.Response(200, json={"choices": []}), BrokenReplyError),
    ],
)
async def test_a_failure_has_its_class_and_never_shows_the_key(response, error):
    embedder, bodies = connected("openai", lambda *_: response)
    with pytest.raises(error) as caught:
        await embedder.embed(["a" * 500, "b"])
    assert KEY not in f"{caught.value} {embedder!r} {embedder.name}" and len(bodies) == 1


async def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="gemini, ollama, openai and local"):
        connect_embedder("anthropic:claude")
    with pytest.raises(MissingKeyError, match="OPENAI_API_KEY"):
        connect_embedder("openai:m")
    with pytest.raises(ConfigError, match="temperature"):
        connect_embedder("ollama:m", temperature=0)
    with pytest.raises(ConfigError, match="dimensions"):
        connect_embedder("ollama:m", dimensions=0)
    with pytest.raises(ConfigError, match="list of strings"):
        await connected("ollama", ollama)[0].embed("one text")


@pytest.mark.parametrize(
    "answer", [[], [[1.0]], [[1.0], [1.0, 2.0]], [[1.0], [float("nan")]], None]
)
async def test_an_answer_of_the_wrong_form_is_refused(answer):
    class Wrong:
        name = "wrong"

        async def embed(self, texts, *, query=False):
            return answer

    with pytest.raises(EmbeddingError, match="'wrong' was given 2 texts"):
        await unit_vectors(Wrong(), ["a", "b"])


async def test_the_simulated_embedder_knows_its_synonyms():
    embedder = SimulatedEmbedder([["wifi", "router"]])
    wifi, router, cat = await unit_vectors(embedder, ["wifi", "Routers", "cat"])
    assert wifi @ router > 0.99 and abs(wifi @ cat) < 0.3


async def test_the_local_model_finds_a_paraphrase():
    texts = ["The invoice for March is overdue by a week.", "has a dual-band router", "", "\ud83d"]
    vectors = await unit_vectors(minilm(), [*texts, "word " * 200_000])
    (query,) = await unit_vectors(minilm(), ["wifi equipment"], query=True)
    assert vectors.shape == (5, 384) and (vectors @ query).argmax() == 1


async def test_the_local_model_runs_off_the_event_loop(monkeypatch):
    embedder, threads = minilm(), []
    run = embedder._run
    monkeypatch.setattr(
        embedder, "_run", lambda *a: threads.append(threading.get_ident()) or run(*a)
    )
    await embedder.embed(["a text"])
    assert threads and threading.get_ident() not in threads


async def test_a_folder_gives_the_same_vectors_and_its_own_settings_are_followed(tmp_path):
    expected, prompted = await unit_vectors(minilm(), ["a router", "query: a router"])
    from loom.llm._local_embedder import _download

    folder = shutil.copytree(_download(MINILM), tmp_path / "my model")
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"query": "query: "}}')
    embedder = connect_embedder(f"local:{folder}")
    assert (await unit_vectors(embedder, ["a router"]))[0] @ expected > 0.9999
    assert (await unit_vectors(embedder, ["a router"], query=True))[0] @ prompted > 0.9999

    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode_cls_token": true}')
    (first_token,) = await unit_vectors(connect_embedder(f"local:{folder}"), ["a router"])
    assert first_token @ expected < 0.99


def test_a_folder_with_no_model_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    minilm()
    with pytest.raises(ConfigError, match=r"has no onnx/model\.onnx"):
        connect_embedder(f"local:{tmp_path}")
    monkeypatch.setitem(sys.modules, "fastembed", None)
    with pytest.raises(MissingExtraError, match="`local` extra"):
        connect_embedder(f"local:{MINILM}")
