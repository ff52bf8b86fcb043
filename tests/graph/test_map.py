import anyio
import pytest
from attrs import evolve, frozen

from loom.errors import ConfigError
from loom.graph import (
    END,
    START,
    Builder,
    CheckpointError,
    Custom,
    Interrupt,
    NodeError,
    Update,
    UpdateConflictError,
    emit,
    retry,
    runtime,
)
from tests.graph.parts import add, fan, logs_itself, put


@frozen
class Crawl:
    urls: tuple[str, ...] = ()
    log: tuple[str, ...] = ()
    answer: str | None = None


def mapping(read, db=None, over=lambda s: s.urls, **options):
    builder = Builder(Crawl).with_checkpointer(db and db.checkpointer)
    return (
        builder.add_map("read", read, over=over, **options).add_sequence(START, "read", END).build()
    )


async def logs_item(state, url):
    return add(url)


async def test_items_overlap_up_to_the_limit_and_merge_in_their_order():
    running = []
    peak = 0

    async def read(state, url):
        nonlocal peak
        running.append(url)
        peak = max(peak, len(running))
        await anyio.sleep(0.001 * (int(url) % 3))
        running.remove(url)
        assert state.log == ()
        return add(url)

    urls = tuple(map(str, range(30)))
    done = await mapping(read, max_concurrency=4).execute(Crawl(urls))
    assert (done.state.log, done.step, peak) == (urls, 1, 4)


@pytest.mark.parametrize("urls", [(), ("a",), ("a", "a")])
async def test_a_short_list_or_a_repeated_item_is_no_special_case(db, urls):
    assert (await mapping(logs_item, db).execute(Crawl(urls))).state.log == urls


async def test_finished_items_never_run_again_after_failures_and_restarts(db):
    calls, failing = [], {"b", "e"}

    async def read(state, url):
        if url in failing:
            failing.remove(url)
            await anyio.sleep(0.01)
            raise OSError
        calls.append(url)
        return add(url)

    graph = mapping(read, db, max_concurrency=2)
    with pytest.raises(NodeError, match="read/1"):
        await graph.execute(Crawl(tuple("abcdefgh")), thread="t")
    failing.clear()
    db.checkpointer.cache.discard("t")
    assert (await graph.load("t")).next == ("read",)
    assert (await graph.resume("t")).state.log == tuple("abcdefgh")
    assert sorted(calls) == list("abcdefgh")


async def test_no_item_starts_after_one_has_failed(db):
    calls = []

    async def read(state, url):
        calls.append(url)
        raise OSError

    with pytest.raises(NodeError):
        await mapping(read, db, max_concurrency=2).execute(Crawl(tuple("abcdef")))
    assert sorted(calls) == ["a", "b"]


async def test_an_item_can_save_and_pause_while_the_others_finish(db):
    async def read(state, url):
        if url == "b" and state.answer is None:
            await runtime().save(add("b asked"))
            return Interrupt(url)
        assert state.log == (("b asked",) if url == "b" else ())
        return add(url)

    graph = mapping(read, db)
    paused = await graph.execute(Crawl(tuple("abc")), thread="t")
    assert [(pause.node, pause.value) for pause in paused.interrupts] == [("read/1", "b")]
    await db.checkpointer.prune_checkpoints("t")
    db.checkpointer.cache.discard("t")
    assert await graph.load("t") == paused
    assert (await graph.resume("t", put(answer="yes"))).state.log == ("a", "b asked", "b", "c")


async def test_items_may_take_themselves_off_the_list(db):
    async def read(state, url):
        if url == "b" and state.answer is None:
            return Interrupt()
        return Update(
            lambda s: evolve(s, urls=tuple(u for u in s.urls if u != url), log=(*s.log, url))
        )

    graph = mapping(read, db)
    await graph.execute(Crawl(tuple("abc")), thread="t")
    db.checkpointer.cache.discard("t")
    done = await graph.resume("t", put(answer="yes"))
    assert (done.state.urls, done.state.log) == ((), tuple("abc"))


async def test_correcting_the_list_keeps_finished_items_finished(db):
    async def read(state, url):
        if url == "bad":
            await anyio.sleep(0.01)
            raise OSError
        return add(url)

    graph = mapping(read, db)
    with pytest.raises(NodeError):
        await graph.execute(Crawl(("bad", "a", "b")), thread="t")
    await graph.update("t", put(urls=("a", "b", "c", "d")))
    db.checkpointer.cache.discard("t")
    assert (await graph.resume("t")).state.log == tuple("abcd")


async def test_a_list_that_does_not_come_from_the_state_is_refused_on_resume(db):
    async def read(state, url):
        return Interrupt()

    await mapping(read, db).execute(Crawl(("a", "b")), thread="t")
    with pytest.raises(CheckpointError, match="began with 2 items"):
        await mapping(read, db, over=lambda s: ["a"]).resume("t")


async def test_items_that_overwrite_each_other_conflict():
    async def read(state, url):
        return put(answer=url)

    with pytest.raises(UpdateConflictError) as caught:
        await mapping(read).execute(Crawl(("a", "b")))
    assert (caught.value.field, caught.value.nodes) == ("answer", ("read/0", "read/1"))


async def test_middleware_wraps_each_item_and_events_name_it():
    failed = set()

    async def read(state, url):
        if url not in failed:
            failed.add(url)
            raise OSError
        await emit(Custom(url))

    graph = mapping(read, middleware=[retry(2, delay=0)])
    async with graph.stream(Crawl(("a", "b"))) as events:
        seen = {event.name: event.node async for event in events if isinstance(event, Custom)}
    assert seen == {"a": "read/0", "b": "read/1"}


async def test_a_map_beside_another_branch_keeps_node_order_over_a_pause(db):
    async def read(state, url):
        return Interrupt() if url == "a" and state.answer is None else add(url)

    graph = fan(db, state=Crawl, inner=mapping(read), last=logs_itself)
    await graph.execute(Crawl(("a", "b")), thread="t")
    db.checkpointer.cache.discard("t")
    assert (await graph.resume("t", put(answer="yes"))).state.log == ("a", "b", "last")


async def test_a_checkpoint_does_not_grow_with_the_list(db):
    async def read(state, url):
        return Interrupt() if url == "0" else add(url)

    await mapping(read, db).execute(Crawl(tuple(map(str, range(500)))), thread="t")
    assert max(len(c.data) for c in (await db.checkpointer.read("t"))[1:]) < 600


async def test_items_that_all_pause_are_saved_together(db):
    async def read(state, url):
        return add(url) if state.answer else Interrupt(url)

    graph, urls = mapping(read, db), tuple(map(str, range(300)))
    paused = await graph.execute(Crawl(urls), thread="t")
    db.checkpointer.cache.discard("t")
    assert await graph.load("t") == paused
    assert tuple(pause.value for pause in paused.interrupts) == urls
    assert (await graph.resume("t", put(answer="yes"))).state.log == urls
    assert sum(len(c.data) for c in await db.checkpointer.read("t")) < 150 * len(urls)


async def test_bad_lists_and_options_are_explained():
    with pytest.raises(NodeError, match=r"'read'.*not a set"):
        await mapping(logs_item, over=lambda s: set(s.urls)).execute(Crawl(("a",)))
    with pytest.raises(ConfigError, match="max_concurrency"):
        mapping(logs_item, max_concurrency=0)
    with pytest.raises(ConfigError, match="over is a function"):
        mapping(logs_item, over=["a"])
