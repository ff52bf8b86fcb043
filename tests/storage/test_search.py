import random
from contextlib import AsyncExitStack
from datetime import timedelta
from pathlib import Path

import anyio
import pytest

from benchmarks.databases import POSTGRES
from loom.errors import ConfigError
from loom.storage import SQLite, StorageError, _vectors, open_database
from loom.testing import SimulatedEmbedder
from loom.vectors import unit_vectors
from tests.released.stored import read_bytes
from tests.released.test_threads import copy_to_postgres
from tests.support import require

C7 = ("customers", "c7")
FACTS = {
    "network": "has a dual-band router",
    "pet": {"kind": "cat", "names": ["Mürbe", "小白"]},
    "order": "the order A-1234 came late",
}
# The statements with which a released worker writes, less its placeholders.
OLD_PUT = """INSERT INTO loom_store VALUES ('"a",', '{key}', '"{value}"', NULL)
    ON CONFLICT (namespace, key) DO UPDATE SET value = excluded.value, expires = excluded.expires"""


class Embedder(SimulatedEmbedder):
    """Fails while it is `down`, and always for a text that holds "poison"."""

    down = False

    def __init__(self, **options):
        super().__init__([["wifi", "router"], ["cat", "kitten"]], **options)

    async def embed(self, texts, *, query=False):
        if self.down or any("poison" in text for text in texts):
            raise RuntimeError("sk-secret")
        return await super().embed(texts, query=query)


@pytest.fixture
def embedder():
    return Embedder()


@pytest.fixture
async def meaning(vector_address, embedder, anyio_backend):
    async with open_database(vector_address, embedder=embedder) as opened:
        yield opened.store


@pytest.fixture
def old_put(address, raw):
    def put(key, value):
        statement = OLD_PUT.format(key=key, value=value)
        if "://" not in address:
            for text in ('"a",', key, f'"{value}"'):
                statement = statement.replace(f"'{text}'", f"CAST('{text}' AS BLOB)")
        raw(statement)

    return put


async def fill(store, namespace=C7):
    for key, value in FACTS.items():
        await store.put(namespace, key, value)


async def keys(store, query, prefix=C7, **options):
    return [item.key for item in await store.search(prefix, query=query, **options)]


def sizes(raw):
    tables = ("loom_entries", "loom_terms", "loom_vectors")
    return [raw(f"SELECT count(*) FROM {table}")[0][0] for table in tables]


async def test_words_are_found_in_keys_and_values_in_any_form(db):
    await fill(db.store)
    for query, key in [
        ("ROUTERS?", "network"),
        ("networks", "network"),
        ("murbe", "pet"),
        ("小白在哪", "pet"),
        ("a-1234", "order"),
        ("'; DROP TABLE x; -- %s :rows {NOW} \0\ud800 cat", "pet"),
    ]:
        assert await keys(db.store, query, limit=1) == [key]
    assert await keys(db.store, "wifi") == await keys(db.store, "?!") == []
    assert await keys(db.store, " ") == sorted(FACTS)


async def test_rare_words_and_short_values_rank_first(db):
    values = {"1": "red shoe", "2": "red hat", "3": "red shoe with a long story", "4": "blue sock"}
    for key, value in values.items():
        await db.store.put(C7, key, value)
    found = await db.store.search(C7, query="red shoe", type=str)
    assert [item.key for item in found] == ["1", "3", "2"]
    assert found[0].score > found[1].score > found[2].score > 0


async def test_meaning_finds_a_paraphrase_and_each_value_is_embedded_once(meaning, embedder):
    await fill(meaning)
    await fill(meaning)
    assert await keys(meaning, "the wifi equipment", limit=1) == ["network"]
    assert await keys(meaning, "A-1234", limit=1) == ["order"]
    assert len(embedder.texts) == 3


async def test_text_replaces_what_is_searched(meaning, embedder, vector_address):
    await meaning.put(C7, "reply", "zebra", text="my cat")
    await meaning.put(C7, "hidden", "cat", text="")
    assert await keys(meaning, "kitten") == ["reply"]
    await meaning.put(C7, "reply", "zebra", text="router")
    assert embedder.texts == ["my cat", "router"]
    async with open_database(vector_address, embedder=(second := Embedder(name="2"))) as db:
        assert await keys(db.store, "wifi") == ["reply"]
    assert second.texts == ["router"]


@pytest.mark.parametrize("first", [None, {"name": "other"}, {"dimensions": 8}])
async def test_values_from_before_this_embedder_are_found(vector_address, embedder, first):
    async with open_database(vector_address, embedder=first and Embedder(**first)) as db:
        await fill(db.store)
        await fill(db.store, ("others",))
    for _ in range(2):
        async with open_database(vector_address, embedder=embedder) as db:
            assert await keys(db.store, "wifi", limit=1) == ["network"]
    assert len(embedder.texts) == 3


async def test_a_failing_embedder_loses_nothing_and_words_still_serve(meaning, embedder, caplog):
    embedder.down = True
    await fill(meaning)
    assert await keys(meaning, "router") == ["network"]
    assert "RuntimeError" in caplog.text
    assert "sk-secret" not in caplog.text
    with pytest.raises(RuntimeError):
        await meaning.reindex()
    await meaning.put(C7, "bad", "poison ivy")
    embedder.down = False
    assert await keys(meaning, "wifi", limit=1) == ["network"]
    assert await keys(meaning, "ivy", limit=1) == ["bad"]


@pytest.mark.parametrize("reindex", [False, True])
async def test_values_that_the_embedder_refuses_block_no_other(meaning, embedder, caplog, reindex):
    embedder.down = True
    for n in range(30):
        await meaning.put(C7, f"bad-{n}", "poison ivy")
    await fill(meaning)
    embedder.down = False
    if reindex:
        await meaning.reindex()
    for _ in range(2):
        assert await keys(meaning, "wifi", limit=1) == ["network"]
    caplog.clear()
    assert (await keys(meaning, "ivy", limit=1))[0].startswith("bad-")
    assert not caplog.records  # They are no longer sent.


async def test_reindex_leaves_a_search_nothing_to_embed(meaning, embedder, old_put):
    old_put("k", "router")
    await meaning.reindex()
    assert embedder.texts == ["k: router"]
    assert await keys(meaning, "wifi", ("a",)) == ["k"]
    assert len(embedder.texts) == 1


async def test_a_vector_that_comes_late_is_not_given_to_a_newer_value(meaning, embedder, raw):
    embed = embedder.embed

    async def overtaken(texts, *, query=False):
        embedder.embed = embed
        await meaning.put(C7, "k", "cat")
        return await embed(texts)

    embedder.embed = overtaken
    await meaning.put(C7, "k", "router")
    assert sizes(raw) == [1, 2, 1]
    assert (await meaning.search(C7, query="kitten"))[0].score > 0.5


async def test_every_way_of_removing_a_value_removes_its_terms_and_vector(meaning, raw):
    await meaning.put(C7, "k", "one two three")
    await meaning.put(C7, "k", "router")
    assert sizes(raw) == [1, 2, 1]
    await meaning.delete(C7, "k")
    assert sizes(raw) == [0, 0, 0]
    await fill(meaning)
    await meaning.delete_all(C7)
    assert sizes(raw) == [0, 0, 0]
    await meaning.put(C7, "live", "router and more")
    await meaning.put(C7, "k", "router", ttl=timedelta(days=1))
    raw("UPDATE loom_store SET expires = 1 WHERE expires > 0")
    assert await keys(meaning, "router", limit=1) == ["live"]
    assert sizes(raw) == [1, 4, 1]


async def test_erasure_leaves_no_text_term_or_vector_in_the_files(tmp_path, embedder):
    async with SQLite(tmp_path / "a.db", embedder=embedder) as db:
        await db.store.put(("zanzibar",), "k", "quokka", text="wombat")
        rows = await db._workers.query("", "SELECT term, vector FROM loom_terms, loom_vectors", {})
        ((term, vector),) = rows
        traces = [b"zanzibar", b"quokka", b"wombat", term.to_bytes(8, signed=True), vector[:32]]
        for number in range(50):
            await db.store.put(("kept",), str(number), "filler " * number)

        def found():
            data = b"".join(file.read_bytes() for file in Path(tmp_path).iterdir())
            return [trace for trace in traces if trace in data]

        assert found() == traces
        await db.store.delete_all(("zanzibar",))
        assert found() == []


async def test_an_older_workers_writes_keep_the_index_right(meaning, old_put, raw):
    assert raw("SELECT * FROM loom_format") == [(1,)]  # Or that worker could not start.
    await meaning.put(("a",), "k", "cat")
    old_put("k", "router")
    old_put("n", "bicycle")
    assert sizes(raw) == [2, 0, 0]
    assert await keys(meaning, "wifi", ("a",)) == ["k", "n"]
    raw("DELETE FROM loom_store")
    assert sizes(raw) == [0, 0, 0]


@pytest.mark.parametrize("cache_bytes", [15_000, 1_000_000])
async def test_cached_vectors_follow_another_workers_changes(tmp_path, monkeypatch, cache_bytes):
    monkeypatch.setattr(_vectors, "PAGE_BYTES", 4096)
    monkeypatch.setattr(_vectors, "CACHE_BYTES", cache_bytes)
    chance, embedder, values = random.Random(0), Embedder(), {}
    (query,) = await unit_vectors(embedder, ["wifi"])
    reader, writer = (SQLite(tmp_path / "a.db", embedder=embedder) for _ in range(2))
    async with reader, writer:
        for step in range(80):
            key = str(chance.randrange(25))
            if chance.random() < 0.2:
                values.pop(key, None)
                await writer.store.delete(C7, key)
            else:
                values[key] = f"router w{step}"
                await writer.store.put(C7, key, 0, text=values[key])
            score = {k: (await unit_vectors(embedder, [v]))[0] @ query for k, v in values.items()}
            for _ in range(2):
                best = sorted(score, key=score.get, reverse=True)[:3]
                assert await keys(reader.store, "wifi", limit=3) == best


async def test_bad_arguments_are_refused(db):
    await fill(db.store)
    with pytest.raises(ConfigError, match="query is a string"):
        await db.store.search(C7, query=["a"])
    with pytest.raises(ConfigError, match="no pages"):
        await db.store.search(C7, query="a", after=(await db.store.search())[0])
    with pytest.raises(ConfigError, match="text is a string"):
        await db.store.put(C7, "k", 1, text=False)
    with pytest.raises(ConfigError, match="connect_embedder"):
        SQLite(":memory:", embedder="openai:small")


async def test_without_pgvector_only_an_embedder_is_refused_and_told_what_to_do(embedder):
    require(POSTGRES, "LOOM_TEST_POSTGRES names no server")
    import psycopg

    name = f"plain_{random.getrandbits(60)}"
    with psycopg.connect(POSTGRES, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {name} LOGIN PASSWORD 'x'")  # It may not add the extension.
        admin.execute(f"CREATE DATABASE {name} OWNER {name} TEMPLATE template0")
        try:
            address = psycopg.conninfo.make_conninfo(POSTGRES, user=name, dbname=name, password="x")
            with pytest.raises(StorageError, match=r"pgvector.*CREATE EXTENSION vector"):
                await open_database(address, embedder=embedder).__aenter__()
            async with open_database(address) as db:
                await fill(db.store)
                assert await keys(db.store, "router") == ["network"]
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
            admin.execute(f"DROP ROLE {name}")


async def test_workers_that_start_at_once_add_the_index_to_a_version_1_database(
    vector_address, raw, old_put
):
    from loom.storage._schema import MIGRATIONS

    words = {"SERIAL": "BIGINT", "TEXT": "TEXT", "BYTES": "BYTEA"}
    MIGRATIONS[0](lambda statement: raw(statement.format_map(words)))
    raw("UPDATE loom_format SET version = 1")
    old_put("k", "router")
    old_put("n", "bicycle")

    async def work():
        async with open_database(vector_address, embedder=Embedder()) as db:
            assert await keys(db.store, "wifi", ("a",)) == ["k", "n"]

    async with anyio.create_task_group() as group:
        for _ in range(5):
            group.start_soon(work)
    assert sizes(raw) == [2, 4, 2]


async def test_a_value_that_the_first_release_stored_is_found(vector_address, tmp_path):
    is_postgres = "://" in vector_address
    file = anyio.Path(tmp_path / "threads.db" if is_postgres else vector_address)
    await file.write_bytes(read_bytes("threads.db"))
    if is_postgres:
        copy_to_postgres(file, vector_address)
    embedder = SimulatedEmbedder([["greenhouse", "glasshouse"]])
    async with open_database(vector_address, create=False, embedder=embedder) as db:
        (item,) = await db.store.search(query="glasshouse", limit=1)
    assert (item.namespace, item.value) == (("growers", "g1"), {"wing": "north"})
    assert item.score > 0.4


@pytest.mark.parametrize("by_meaning", [False, True])
@pytest.mark.parametrize("seed", range(2))
async def test_a_search_gives_what_its_namespaces_alone_would(request, address, seed, by_meaning):
    """The reference is SQLite with only those namespaces, so the databases must also agree."""
    if by_meaning:
        request.getfixturevalue("vector_address")
    chance = random.Random(seed)
    words = ["wifi", "router", "cat", "kitten", "late", "order", "red", "小白"]
    segments = ["a", "ab", "A", "a%", 'a","b', "", "\0", "b"]
    namespaces = [(s,) for s in segments] + [("a", s) for s in segments[:4]] + [("a", "b")]

    def phrase():
        return " ".join(chance.choices(words, k=chance.randint(1, 5)))

    steps = [
        (chance.choice(namespaces), f"k{chance.randrange(5)}", chance.random() > 0.1 and phrase())
        for _ in range(90)
    ]
    async with AsyncExitStack() as stack:

        async def store_of(where, wanted):
            db = open_database(where, embedder=Embedder(dimensions=32) if by_meaning else None)
            store = (await stack.enter_async_context(db)).store
            for namespace, key, value in steps:
                if wanted(namespace):
                    await (
                        store.put(namespace, key, value) if value else store.delete(namespace, key)
                    )
            return store

        shared = await store_of(address, lambda namespace: True)
        compared = 0
        for prefix, nested in [(("a",), False), *((n, True) for n in namespaces)]:
            size = len(prefix) if nested else None
            alone = await store_of(":memory:", lambda n, p=prefix, size=size: n[:size] == p)
            for query in (phrase(), phrase()):
                found = await shared.search(prefix, query=query, limit=3, nested=nested)
                expected = await alone.search(query=query, limit=3)
                assert found == expected
                scores = pytest.approx([item.score for item in expected], abs=1e-5)
                assert [item.score for item in found] == scores
                compared += len(found)
        assert compared > 40
