import anyio
import pytest
from attrs import Factory, evolve, field, frozen

from loom.codec import dumps
from loom.graph import (
    END,
    START,
    Checkpoint,
    Interrupt,
    NodeError,
    Update,
    UpdateConflictError,
    runtime,
)
from tests.graph.parts import (
    State,
    add,
    asks,
    chain,
    counted,
    fan,
    logs_itself,
    put,
    raises,
    returns,
    with_nodes,
)


@frozen
class Ticket:
    owner: str | None = None
    answer: str | None = None
    log: tuple[str, ...] = ()
    tags: frozenset[int] = frozenset()
    best: int = field(default=0, metadata={"loom_conflicts": False})


def plus(amount):
    return Update(lambda s: evolve(s, count=s.count + amount))


def at_least(amount):
    return Update(lambda s: evolve(s, count=max(s.count, amount)))


def unless_set(answer):
    return Update(lambda s: evolve(s, answer=s.answer or answer))


def entry(key, value):
    return Update(lambda s: evolve(s, table={**s.table, key: value}))


def wired(*paths):
    names = dict.fromkeys(name for path in paths for name in path.split() if name not in "<>")
    builder = with_nodes(dict.fromkeys(names, logs_itself))
    for path in paths:
        builder.add_sequence(*({"<": START, ">": END}.get(name, name) for name in path.split()))
    return builder


async def log_of(builder):
    return " ".join((await builder.build().execute(State())).state.log)


async def test_branches_overlap_and_apply_in_the_order_they_were_added():
    second_ran = anyio.Event()

    async def first(state):
        await second_ran.wait()
        return add("first")

    async def second(state):
        second_ran.set()
        return add("second")

    assert (await fan(z=first, a=second).execute(State())).state.log == ("first", "second")


@pytest.mark.parametrize(
    ("updates", "expected"),
    [
        ([plus(1), plus(1), plus(2)], State(count=4)),
        ([put(count=1), put(answer="x")], State(count=1, answer="x")),
        ([put(count=1), put(count=1)], State(count=1)),
        ([put(count=5), plus(1)], State(count=6)),
        ([entry("a", 1), entry("b", 2)], State(table={"a": 1, "b": 2})),
    ],
)
async def test_updates_that_lose_nothing_are_merged(updates, expected):
    graph = fan(**{f"n{i}": returns(update) for i, update in enumerate(updates)})
    assert (await graph.execute(State())).state == expected


@pytest.mark.parametrize(
    ("first", "last", "field"),
    [
        (put(count=1), put(count=2), "count"),
        (plus(1), put(count=0), "count"),
        (add("a"), put(log=("b",)), "log"),
        (entry("k", 1), entry("k", 2), "table.k"),
        (entry("a", 1), put(table={"b": 2}), "table.a"),
        (unless_set("a"), unless_set("b"), "answer"),
        (at_least(1), at_least(2), "count"),
    ],
)
async def test_a_discarded_change_is_a_conflict(first, last, field):
    with pytest.raises(UpdateConflictError) as caught:
        await fan(a=returns(first), idle=returns(None), b=returns(last)).execute(State())
    assert (caught.value.field, caught.value.nodes) == (field, ("a", "b"))


async def test_a_conflict_is_found_inside_a_nested_class():
    @frozen
    class Outer:
        inner: State = Factory(State)

    def inside(update):
        return returns(Update(lambda s: Outer(update.apply(s.inner))))

    graph = fan(state=Outer, a=inside(put(count=1, answer="a")), b=inside(put(count=2)))
    with pytest.raises(UpdateConflictError, match=r"inner\.count"):
        await graph.execute(Outer())


async def test_a_join_waits_for_the_longest_branch_and_runs_once():
    assert await log_of(wired("< a join >", "< b c d join", "< join")) == "a b c d join"


async def test_a_join_does_not_wait_for_a_branch_that_was_not_taken():
    builder = wired("< a join >", "b join").add_conditional_edge(START, "b", lambda s: False)
    assert await log_of(builder) == "a join"


@pytest.mark.parametrize("back", [["fork"], ["a", "b"]])
async def test_a_join_in_a_loop_runs_once_each_round(back):
    builder = wired("< fork a join", "fork b c join")
    for name in back:
        builder.add_conditional_edge("join", name, lambda s: s.log.count("join") < 2)
    assert (await log_of(builder)).replace("fork ", "") == "a b c join a b c join"


async def test_a_join_waits_for_a_branch_with_a_loop_of_its_own():
    builder = wired("< fork a join", "fork llm", "tool llm")
    builder.add_route_edge(
        "llm", lambda s: s.log.count("llm") % 3, {0: "join", 1: "tool", 2: "tool"}
    )
    builder.add_conditional_edge("join", "fork", lambda s: s.log.count("join") < 2)
    assert await log_of(builder) == " ".join(["fork a llm tool llm tool llm join"] * 2)


async def test_a_failure_cancels_siblings_that_do_not_finish(db, monkeypatch):
    monkeypatch.setattr("loom.graph._step.GRACE", 0.01)
    for storage in (None, db):
        with pytest.raises(NodeError, match="'bad'"):
            await fan(storage, slow=returns(None, 1000), bad=raises(OSError())).execute(State())


async def test_a_finished_branch_does_not_run_again_after_its_sibling_fails(db):
    good = counted(returns(add("good"), delay=0.02))
    with pytest.raises(NodeError):
        await fan(db, good=good, bad=raises(OSError())).execute(State(), thread="t")
    mended = fan(db, good=good, bad=logs_itself)
    assert (await mended.load("t")).next == ("bad",)
    assert (await mended.resume("t")).state.log == ("good", "bad")
    assert good.calls == 1


async def test_a_finished_branch_is_saved_while_its_sibling_still_runs(db):
    async def watcher(state):
        while not (await graph.load("t")).state.log:  # noqa: ASYNC110
            await anyio.sleep(0.001)

    graph = fan(db, watcher=watcher, quick=logs_itself)
    assert (await graph.execute(State(), thread="t")).done


async def test_the_join_runs_once_after_a_branch_has_paused(db):
    builder = with_nodes({"a": logs_itself, "ask": asks, "join": logs_itself}, db)
    graph = builder.add_sequence(START, "a", "join", END).add_sequence(START, "ask", "join").build()
    assert (await graph.execute(State(), thread="t")).state.log == ("a",)
    assert (await graph.resume("t", put(answer="yes"))).state.log == ("a", "yes", "join")


@pytest.mark.parametrize(
    ("early", "late", "count"),
    [(put(count=1), put(count=2), None), (plus(1), plus(2), 3), (at_least(1), at_least(2), None)],
)
async def test_a_pause_does_not_hide_two_branches_setting_one_field(db, early, late, count):
    async def later(state):
        return late if state.answer else await asks(state)

    graph = fan(db, a=returns(early), b=later)
    await graph.execute(State(), thread="t")
    if count is None:
        with pytest.raises(UpdateConflictError, match="'a' and 'b'"):
            await graph.resume("t", put(answer="yes"))
    else:
        assert (await graph.resume("t", put(answer="yes"))).state.count == count


async def test_saves_in_branches_stay_private_and_merge_in_order(db):
    async def saver(state):
        name = runtime().node
        for index in (1, 2):
            state = await runtime().save(add(f"{name}{index}"))
            assert f"{name}{index}" in (await graph.load("t")).state.log
        assert state.log == (f"{name}1", f"{name}2")
        return add(name)

    graph = fan(db, a=saver, b=saver)
    await graph.execute(State(), thread="t")
    db.checkpointer.cache.discard("t")
    assert (await graph.load("t")).state.log == ("a1", "a2", "a", "b1", "b2", "b")


async def test_two_branches_may_each_clear_the_field_that_carried_their_answer(db):
    async def waits_for_its_name(state):
        return put(answer=None) if state.answer == runtime().node else Interrupt()

    graph = fan(db, a=waits_for_its_name, b=waits_for_its_name)
    await graph.execute(State(), thread="t")
    await graph.resume("t", put(answer="a"))
    assert (await graph.resume("t", put(answer="b"))).done


async def test_a_node_can_tell_that_it_is_in_a_branch(db):
    async def tells(state):
        return add(str(runtime().parallel)) if state.answer else Interrupt()

    assert (await chain(a=tells).execute(State(answer="x"))).state.log == ("False",)
    graph = fan(db, a=returns(None), b=chain(inner=tells))
    await graph.execute(State(), thread="t")
    assert (await graph.resume("t", put(answer="x"))).state.log == ("True",)


def once_answered(update):
    async def node(state):
        return update if state.answer else Interrupt()

    return node


async def outcome(run):
    try:
        return (await run).state
    except UpdateConflictError as error:
        return error.field, error.nodes


def without(entries):
    return lambda log: tuple(entry for entry in log if entry not in entries)


def if_new(entry):
    return Update(lambda s: s if entry in s.log else evolve(s, log=(*s.log, entry)))


def in_order(entry):
    return Update(lambda s: evolve(s, log=tuple(sorted((*s.log, entry)))))


@pytest.mark.parametrize("paused", ["a", "b"])
@pytest.mark.parametrize(
    ("first", "last"),
    [
        (add("a"), add("b")),
        (put(log=("a",)), put(log=("b",))),
        (if_new("x"), if_new("x")),
        (in_order("z"), in_order("y")),
        (plus(1), plus(2)),
        (at_least(1), at_least(2)),
        (put(count=1), put(count=2)),
        (entry("k", 1), entry("k", 2)),
        (entry("a", 1), entry("b", 2)),
    ],
)
async def test_a_pause_does_not_change_how_a_step_ends(db, paused, first, last):
    updates = {"a": first, "b": last}
    nodes = {name: returns(update) for name, update in updates.items()}
    expected = await outcome(fan(**nodes).execute(State(answer="yes")))
    graph = fan(db, **nodes | {paused: once_answered(updates[paused])})
    await graph.execute(State(), thread="t")
    db.checkpointer.cache.discard("t")
    found = await outcome(graph.resume("t", put(answer="yes")))
    assert found == expected


async def test_appends_keep_node_order_over_saves_failures_and_several_pauses(db):
    async def slow(state):
        name = runtime().node
        if not state.log[1:]:
            await runtime().save(add(f"{name}1"))
            raise OSError
        assert state.log == ("start", f"{name}1")
        return add(f"{name}2") if name in (state.answer or "") else Interrupt()

    graph = fan(db, a=slow, b=logs_itself, c=slow, d=logs_itself)
    with pytest.raises(NodeError):
        await graph.execute(State(("start",)), thread="t")
    paused = await graph.resume("t", put(answer="c"))
    assert paused.state.log == ("start", "a1", "b", "c1", "c2", "d")
    db.checkpointer.cache.discard("t")
    done = await graph.resume("t", put(answer="a"))
    assert done.state.log == ("start", "a1", "a2", "b", "c1", "c2", "d")


async def test_a_branch_follows_an_answer_that_appends(db):
    async def replies(state):
        return add("a") if state.log[-1:] == ("yes",) else Interrupt(update=add("ok?"))

    graph = fan(db, a=replies, b=logs_itself)
    await graph.execute(State(), thread="t")
    assert (await graph.resume("t", add("yes"))).state.log == ("ok?", "b", "yes", "a")


async def test_many_saves_in_branches_are_applied_a_few_times_each(db):
    applications = 0

    def noting(entry):
        def apply(state):
            nonlocal applications
            applications += 1
            return add(entry).apply(state)

        return Update(apply)

    async def saver(state):
        for index in range(1000):
            await runtime().save(noting(repr((runtime().node, index))))
        stored = (await graph.load("t")).state.log
        assert set(runtime().state.log) <= set(stored)

    graph = fan(db, a=saver, b=saver)
    done = await graph.execute(State(), thread="t")
    assert done.state.log == tuple(repr((name, i)) for name in "ab" for i in range(1000))
    assert applications < 10 * 2000


async def test_a_step_cut_short_after_many_saves_loses_and_repeats_none(db):
    async def saver(state):
        name = runtime().node
        for index in range(sum(entry[0] == name for entry in state.log), 100):
            await runtime().save(add(f"{name}{index}"))
            if (name, index) == ("a", 60):
                raise OSError

    graph = fan(db, a=saver, b=saver)
    with pytest.raises(NodeError):
        await graph.execute(State(), thread="t")
    log = (await graph.resume("t")).state.log
    assert list(log) == [f"{n}{i}" for n in "ab" for i in range(100)]


@pytest.mark.parametrize("paused", [None, "a", "b"])
async def test_two_branches_that_each_claim_an_owner_conflict_with_or_without_a_pause(db, paused):
    def claims(name):
        update = Update(lambda s: evolve(s, owner=s.owner or name))
        return once_answered(update) if name == paused else returns(update)

    graph = fan(db, state=Ticket, a=claims("a"), b=claims("b"))
    if paused:
        await graph.execute(Ticket(), thread="t")
        db.checkpointer.cache.discard("t")
    run = graph.resume("t", put(answer="yes")) if paused else graph.execute(Ticket())
    assert await outcome(run) == ("owner", ("a", "b"))


@pytest.mark.parametrize("paused", [None, "a", "b"])
@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ({"best": lambda n: max(n, 2)}, {"best": lambda n: max(n, 1)}, {"best": 2}),
        ({"tags": lambda t: t | {1}}, {"tags": lambda t: t | {1, 2}}, {"tags": frozenset({1, 2})}),
        ({"log": without("x")}, {"log": without("xy")}, {"log": ("z",)}),
    ],
)
async def test_overlapping_changes_that_lose_nothing_merge(db, paused, first, last, expected):
    def node(name, change):
        update = Update(lambda s: evolve(s, **{k: f(getattr(s, k)) for k, f in change.items()}))
        return once_answered(update) if name == paused else returns(update)

    graph = fan(db, state=Ticket, a=node("a", first), b=node("b", last))
    await graph.execute(Ticket(log=("x", "y", "z")), thread="t")
    done = await (graph.resume("t", put(answer="yes")) if paused else graph.load("t"))
    assert done.state == evolve(done.state, **expected)


async def test_updates_see_only_values_that_the_nodes_made(db):
    seen = []

    def watched(name):
        def apply(state):
            seen.append(state)
            return evolve(state, log=(*state.log, name), count=state.count + 1)

        return Update(apply)

    graph = fan(db, a=once_answered(watched("a")), b=returns(watched("b")))
    await graph.execute(State(), thread="t")
    assert (await graph.resume("t", put(answer="yes"))).state == State(("a", "b"), 2, "yes")
    assert {(state.log, state.count) for state in seen} <= {((), 0), (("b",), 1), (("a", "b"), 2)}


@pytest.mark.parametrize("saved", [False, True])
async def test_the_order_of_arrival_does_not_change_the_result(db, saved):
    doubles = Update(lambda s: evolve(s, count=s.count * 2))
    nodes = {"a": returns(put(count=5), 0.02), "b": returns(doubles, 0.01), "c": returns(plus(1))}
    assert (await fan(db if saved else None, **nodes).execute(State(count=1))).state.count == 11


async def test_a_resumed_branch_sees_none_of_its_siblings_changes(db):
    async def looks(state):
        return add(repr((state.count, state.table))) if state.answer else Interrupt()

    graph = fan(db, a=looks, b=returns(put(count=1, table={"k": 1})))
    await graph.execute(State(), thread="t")
    db.checkpointer.cache.discard("t")
    assert (await graph.resume("t", put(answer="yes"))).state.log == ("(0, {})",)


@pytest.mark.parametrize("edit", [lambda last: "done", str.upper])
async def test_a_resumed_branch_replaces_its_own_last_item_and_not_a_siblings(db, edit):
    async def replaces(state):
        if state.answer is None:
            return Interrupt(update=add("pending"))
        return Update(lambda s: evolve(s, log=(*s.log[:-1], edit(s.log[-1]))))

    graph = fan(db, a=replaces, b=logs_itself)
    await graph.execute(State(), thread="t")
    assert (await graph.resume("t", put(answer="yes"))).state.log == (edit("pending"), "b")


async def test_an_answer_reaches_a_branch_though_a_sibling_has_set_the_same_value(db):
    graph = fan(db, a=asks, b=returns(put(answer="yes")))
    await graph.execute(State(), thread="t")
    assert (await graph.resume("t", put(answer="yes"))).done


async def test_a_step_that_version_1_saved_goes_on_from_its_changes(db):
    entry = {
        "n": ["a"],
        "f": ["b"],
        "m": [["b", ["count"], False, 0, 0], ["b", ["log"], False, 0, 1]],
        "d": ["=", {"log": ["b"], "count": 1, "answer": None, "table": {}}],
    }
    async with db.checkpointer.hold("t", 1) as hold:
        await hold.claim(None)
        await hold.append(Checkpoint(1, 1, dumps(entry)), None, step=0, done=False, last=True)

    def graph(update):
        return fan(db, a=once_answered(update), b=raises(OSError()))

    assert not (await graph(None).resume("t")).done
    db.checkpointer.cache.discard("t")
    both = Update(lambda s: plus(2).apply(add("a").apply(s)))
    assert (await graph(both).resume("t", put(answer="y"))).state == State(("a", "b"), 3, "y")
