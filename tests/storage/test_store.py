from datetime import date, timedelta

import pytest
from attrs import frozen

from loom.codec import CodecError
from loom.errors import ConfigError


@frozen
class Router:
    band: str
    bought: date | None = None


async def test_values_are_put_replaced_and_deleted(db, other):
    place = ("customers", "c7"), "router"
    for value in ({"band": "dual"}, "a\0\ud800", [1.0, (True,)], {"$tuple": []}, 0):
        await db.store.put(*place, value)
        assert repr(await other.store.get(*place)) == repr(value)
    assert [await db.store.delete(*place), await db.store.delete(*place)] == [True, False]
    assert await db.store.get(*place) is None


async def test_reads_can_be_typed(db):
    await db.store.put(("a",), "1", Router("dual", date(2024, 1, 2)))
    await db.store.put(("a",), "2", {"band": "tri"})
    await db.store.put(("b",), "3", {date.min}, type=set[date])
    assert await db.store.get(("a",), "1") == {"band": "dual", "bought": "2024-01-02"}
    found = await db.store.search(("a",), type=Router)
    assert [item.value for item in found] == [Router("dual", date(2024, 1, 2)), Router("tri")]
    assert await db.store.get(("b",), "3", set[date]) == {date.min}
    with pytest.raises(CodecError):
        await db.store.get(("b",), "3", Router)


async def test_namespaces_match_by_whole_segments(db):
    segments = ["a_b", "a-b", "a%", "a", "A", "1", "12", "a.b", 'a","b', "", "\0", "\\", "é\udc00"]
    for segment in segments:
        await db.store.put((segment,), "k", segment)
        await db.store.put((segment, "b"), "k\0", segment)
    for segment in segments:
        found = [(i.namespace, i.key, i.value) for i in await db.store.search((segment,))]
        assert found == [((segment,), "k", segment), ((segment, "b"), "k\0", segment)]


async def test_pages_hold_each_item_once_while_items_are_deleted(db):
    for index in range(25):
        await db.store.put(("a", str(index % 3)), str(index), index)
    await db.store.put(("b",), "0", -1)
    seen, last = [], None
    while page := await db.store.search(("a",), limit=4, after=last):
        seen += [item.value for item in page]
        last = page[-1]
        await db.store.delete(page[0].namespace, page[0].key)
    assert sorted(seen) == list(range(25))


async def test_expired_values_are_not_read_and_are_purged(db, raw):
    for key, days in (("short", 1), ("long", 3), ("renewed", 1)):
        await db.store.put(("a",), key, 1, ttl=timedelta(days=days))
    await db.store.put(("a",), "renewed", 1)
    raw("UPDATE loom_store SET expires = expires - 2 * 86400")
    assert await db.store.get(("a",), "short") is None
    found = [(item.key, item.expires is None) for item in await db.store.search()]
    assert found == [("long", False), ("renewed", True)]
    assert await db.store.purge_expired() == 1


async def test_delete_all_erases_a_namespace_and_what_is_under_it(db, other, raw):
    kept = [("customers",), ("customers", "c70"), ("customers", "c8"), ("other", "c7")]
    for namespace in [*kept, ("customers", "c7"), ("customers", "c7", "é")]:
        await db.store.put(namespace, "k", 1)
    await db.store.put(("customers", "c7"), "expired", 1, ttl=timedelta(days=1))
    raw("UPDATE loom_store SET expires = 1 WHERE expires > 0")
    assert await other.store.delete_all(("customers", "c7")) == 2
    assert await other.store.delete_all(("customers", "c7")) == 0
    for namespace in ((), "customers"):
        with pytest.raises(ConfigError):
            await db.store.delete_all(namespace)
    assert [item.namespace for item in await db.store.search()] == kept
    assert raw("SELECT count(*) FROM loom_store") == [(4,)]


async def test_a_large_value_comes_back_whole(db):
    value = [f"line {index}" for index in range(20_000)]
    await db.store.put((), "k", value)
    assert await db.store.get((), "k") == (await db.store.search())[0].value == value


async def test_bad_input_is_refused(db):
    for namespace, key in (("users", "k"), (("users", 7), "k"), (("a",), 1), (("a",), "k" * 3000)):
        with pytest.raises(ConfigError):
            await db.store.put(namespace, key, 1)
    with pytest.raises(ConfigError, match="timedelta"):
        await db.store.put(("a",), "k", 1, ttl=60)
    with pytest.raises(CodecError):
        await db.store.put(("a",), "k", {1: object()})
    assert await db.store.search() == []
