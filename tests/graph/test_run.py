import pickle

import anyio
import pytest
from attrs import evolve, frozen

from loom.errors import ConfigError, LoomError
from loom.graph import (
    END,
    START,
    Builder,
    NodeError,
    NodeTimeoutError,
    StepLimitError,
    Update,
    retry,
    runtime,
    timeout,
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


async def increments(state):
    return Update(lambda s: evolve(s, count=s.count + 1))


def loop(until):
    builder = with_nodes({"a": increments}).add_edge(START, "a")
    return builder.add_route_edge("a", lambda s: s.count < until, {True: "a", False: END})


def wrapped(node, *middleware):
    builder = Builder(State).add_node("a", node, middleware=middleware)
    return builder.add_sequence(START, "a", END)


async def test_nodes_run_in_order_on_a_state_or_an_update():
    graph = chain(a=logs_itself, quiet=returns(None), b=logs_itself)
    for start in (State(("x",)), add("x")):
        snapshot = await graph.execute(start)
        assert (snapshot.state.log, snapshot.step) == (("x", "a", "b"), 3)
        assert (snapshot.done, snapshot.next, snapshot.location) == (True, (), None)


async def test_conditional_edges_see_the_updated_state():
    builder = with_nodes({"a": increments, "b": logs_itself}).add_edge(START, "a")
    graph = (
        builder.add_conditional_edge("a", "b", lambda s: s.count == 1).add_edge("b", END).build()
    )
    assert (await graph.execute(State())).state.log == ("b",)
    assert (await graph.execute(State(count=1))).state.log == ()


async def test_the_step_limit_allows_exactly_that_many():
    assert (await loop(5).with_max_steps(5).build().execute(State())).done
    with pytest.raises(StepLimitError, match="10,000 steps"):
        await loop(10_001).build().execute(State())


async def test_an_endless_run_lets_others_work_and_can_be_cancelled():
    async with anyio.create_task_group() as group:
        group.start_soon(loop(10**12).with_max_steps(10**12).build().execute, State())
        await anyio.sleep(0.01)
        group.cancel_scope.cancel()
    assert group.cancel_scope.cancelled_caught


@pytest.mark.parametrize(
    ("node", "message", "cause"),
    [
        (raises(KeyError("k")), "KeyError", KeyError),
        (returns(put(totl=1)), "totl", TypeError),
        (returns(Update(lambda s: None)), "gave a NoneType, not a State", type(None)),
        (returns(State()), "returned a State", type(None)),
        (lambda state: add("x"), "async def", TypeError),
    ],
)
@pytest.mark.parametrize("shape", [chain, fan])
async def test_a_failure_names_the_node_and_keeps_its_cause(shape, node, message, cause):
    with pytest.raises(NodeError, match=f"'bad'.*{message}") as caught:
        await shape(good=logs_itself, bad=node).execute(State())
    assert isinstance(caught.value.__cause__, cause)
    assert pickle.loads(pickle.dumps(caught.value)).node == "bad"


@pytest.mark.parametrize("shape", [chain, fan])
async def test_looms_own_errors_arrive_as_themselves(shape):
    error = LoomError("over budget")
    for raised in (error, ExceptionGroup("tools", [ExceptionGroup("inner", [error])])):
        with pytest.raises(LoomError) as caught:
            await shape(good=logs_itself, bad=raises(raised)).execute(State())
        assert caught.value is error
        assert error.__notes__ == ["Raised in node 'bad'."]


async def unawaited(state):
    return True


@pytest.mark.parametrize(
    ("router", "message"),
    [(lambda s: "nope", "chose 'nope'"), (lambda s: 1 / 0, "ZeroDivision"), (unawaited, "async")],
)
async def test_a_bad_router_is_blamed_on_its_node(router, message):
    builder = with_nodes({"a": logs_itself}).add_edge(START, "a")
    with pytest.raises(NodeError, match=f"'a'.*{message}"):
        await builder.add_route_edge("a", router, {"ok": END}).build().execute(State())


async def test_bad_input_is_explained():
    @frozen
    class Needy:
        name: str

    with pytest.raises(ConfigError, match="State or an Update, not a dict"):
        await chain(a=logs_itself).execute({})
    with pytest.raises(ConfigError, match="checkpointer"):
        await chain(a=logs_itself).execute(State(), thread="t")
    with pytest.raises(ConfigError, match="no default"):
        await chain(state=Needy, a=logs_itself).execute(put(name="x"))


async def test_a_pause_needs_no_checkpointer():
    snapshot = await chain(ask=asks).execute(State())
    assert (snapshot.done, snapshot.next, snapshot.interrupts[0].node) == (False, ("ask",), "ask")


async def test_runtime_describes_the_running_node_only(db):
    seen = []

    async def node(state):
        seen.append(runtime())

    await chain(db, a=node, b=node).execute(State(), thread="t")
    assert [(r.thread, r.node, r.step) for r in seen] == [("t", "a", 1), ("t", "b", 2)]
    with pytest.raises(ConfigError, match="has ended"):
        await seen[0].save(add("late"))
    with pytest.raises(ConfigError, match="inside a node"):
        runtime()


async def test_middleware_wraps_from_the_outside_in():
    def tagging(tag):
        return lambda node: lambda state: node(evolve(state, log=(*state.log, tag)))

    async def node(state):
        return put(log=state.log)

    builder = wrapped(node, tagging("c")).with_middleware(tagging("a"), tagging("b"))
    assert (await builder.build().execute(State())).state.log == ("a", "b", "c")


async def test_retry_starts_from_what_was_saved():
    async def flaky(state):
        await runtime().save(add("try"))
        if len(state.log) < 2:
            raise OSError
        return add("done")

    snapshot = await wrapped(flaky, retry(3, delay=0)).build().execute(State())
    assert snapshot.state.log == ("try", "try", "try", "done")


@pytest.mark.parametrize(
    ("node", "error", "calls"),
    [
        (raises(OSError()), NodeError, 3),
        (raises(LoomError()), LoomError, 1),
        (returns(None, delay=60), NodeTimeoutError, 3),
    ],
)
async def test_retry_and_timeout_give_up_with_the_last_error(node, error, calls):
    node = counted(node)
    with pytest.raises(error):
        await wrapped(node, retry(3, delay=0), timeout(0.02)).build().execute(State())
    assert node.calls == calls
