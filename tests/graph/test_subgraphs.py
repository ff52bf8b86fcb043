import pytest
from attrs import evolve, frozen

from loom.errors import ConfigError
from loom.graph import END, START, Builder, NodeError, retry, runtime
from tests.graph.parts import State, add, asks, chain, counted, fan, logs_itself, put, raises


@frozen
class Parent:
    notes: tuple[str, ...] = ()
    reply: str | None = None


def around(child, db, **options):
    builder = Builder(Parent).with_checkpointer(db.checkpointer).add_sequence(START, "child", END)
    return builder.add_subgraph(
        "child",
        child,
        enter=lambda parent: State(log=parent.notes, answer=parent.reply),
        leave=lambda parent, state: evolve(parent, notes=(*state.log, str(state.count))),
        **options,
    ).build()


async def works(state):
    await runtime().save(put(count=7))
    return add(runtime().node)


@pytest.mark.parametrize("answer", [put(reply="yes"), put(answer="yes").inside("child")])
@pytest.mark.parametrize("cold", [False, True])
async def test_a_subgraph_resumes_where_it_paused_with_its_own_fields(db, answer, cold):
    work = counted(works)
    graph = around(chain(work=work, ask=asks), db)
    paused = await graph.execute(Parent(("start",)), thread="t")
    assert (paused.next, paused.interrupts[0].node) == (("child",), "child/ask")
    if cold:
        db.checkpointer.cache.discard("t")
    assert (await graph.resume("t")).interrupts == paused.interrupts
    assert (await graph.resume("t", answer)).state.notes == ("start", "child/work", "yes", "7")
    assert work.calls == 1
    assert all(snapshot.state.notes[0] == "start" for snapshot in await graph.history("t"))


async def test_an_answer_that_appends_keeps_what_the_subgraph_appended(db):
    graph = around(chain(work=works, ask=asks), db)
    await graph.execute(Parent(("start",)), thread="t")
    done = await graph.resume("t", put(notes=("start", "more"), reply="yes"))
    assert done.state.notes == ("start", "child/work", "more", "yes", "7")


async def test_an_answer_for_a_subgraph_that_is_not_running_is_refused(db):
    graph = around(chain(ask=asks), db)
    await graph.execute(Parent(), thread="t")
    with pytest.raises(ConfigError, match="'other'"):
        await graph.resume("t", put(answer="yes").inside("other"))


async def test_what_a_subgraph_takes_from_its_parent_is_not_stored_again(db):
    graph = around(chain(work=works), db)
    await graph.execute(Parent(("first",)), thread="t")
    await graph.execute(put(), thread="t")
    assert b"".join(c.data for c in await db.checkpointer.read("t")).count(b"first") == 1


async def test_a_removal_in_a_subgraph_reaches_the_parent():
    async def removes(state):
        return put(log=state.log[1:])

    assert (await chain(child=chain(a=removes)).execute(State(("x", "y")))).state.log == ("y",)


async def test_nested_parallel_subgraphs_pause_and_resume_without_repeats(db):
    graph = fan(db, p=fan(a=logs_itself, b=chain(c=works, ask=asks)), q=chain(d=logs_itself))
    paused = await graph.execute(State(), thread="t")
    assert [pause.node for pause in paused.interrupts] == ["p/b/ask"]
    db.checkpointer.cache.discard("t")
    assert await graph.load("t") == paused
    done = await graph.resume("t", put(answer="yes"))
    assert done.state == State(("p/a", "p/b/c", "yes", "q/d"), 7, "yes")


async def test_retry_around_a_subgraph_goes_on_from_the_failure(db):
    @counted
    async def flaky(state):
        if flaky.calls < 3:
            raise OSError

    graph = around(fan(work=works, flaky=flaky), db, middleware=[retry(delay=0)])
    assert (await graph.execute(Parent())).state.notes == ("child/work", "7")


async def test_a_subgraph_in_a_loop_starts_afresh(db):
    builder = Builder(State).add_node("c", chain(a=logs_itself, b=logs_itself)).add_edge(START, "c")
    builder.add_conditional_edge("c", "c", lambda s: len(s.log) < 4)
    graph = builder.with_checkpointer(db.checkpointer).build()
    assert (await graph.execute(State())).state.log == ("c/a", "c/b") * 2


async def test_an_error_names_the_whole_path():
    with pytest.raises(NodeError, match="'outer/inner'"):
        await chain(outer=chain(inner=raises(OSError()))).execute(State())
