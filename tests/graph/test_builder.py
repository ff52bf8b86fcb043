import attrs
import pytest

from loom.errors import ConfigError
from loom.graph import END, START, Builder, GraphBuildError
from loom.storage import SQLite
from tests.graph.parts import State, chain, logs_itself, with_nodes


def test_every_wiring_mistake_is_listed_at_once():
    builder = with_nodes(dict.fromkeys(["a", "island", "trap", END], logs_itself))
    builder.add_node("a", logs_itself).add_sequence(START, "a", "trap").add_edge("island", END)
    builder.add_route_edge("a", len, {0: "typo"}).add_edge("ghost", START)
    with pytest.raises(GraphBuildError) as caught:
        builder.build()
    expected = ["'a' is a duplicate", "'__end__' cannot", "'ghost'", "'typo'", "leads to START"]
    for problem in [*expected, "'island' is unreachable", "'trap' is a dead end"]:
        assert problem in str(caught.value)
    assert len(caught.value.problems) == 7


def test_a_state_that_cannot_be_saved_is_refused_only_with_a_checkpointer():
    @attrs.frozen
    class Held:
        client: object = None

    @attrs.define
    class Loose:
        count: int = 0

    chain(state=Held, a=logs_itself)
    with pytest.raises(GraphBuildError, match=r"Held\.client"):
        chain(SQLite(":memory:"), Held, a=logs_itself)
    with pytest.raises(GraphBuildError, match="frozen"):
        chain(SQLite(":memory:"), Loose, a=logs_itself)
    with pytest.raises(GraphBuildError, match="add_subgraph"):
        chain(a=chain(state=Held, b=logs_itself))


def test_bad_options_are_refused():
    with pytest.raises(ConfigError):
        Builder(State())
    with pytest.raises(ConfigError):
        Builder(State).with_max_steps(0)
    with pytest.raises(ConfigError, match=r"db\.checkpointer"):
        Builder(State).with_checkpointer(SQLite(":memory:"))


async def test_a_built_graph_does_not_follow_its_builder():
    builder = with_nodes({"a": logs_itself}).add_sequence(START, "a", END)
    graph = builder.build()
    builder.add_node("b", logs_itself).add_sequence("a", "b", END)
    assert (await graph.execute(State())).state.log == ("a",)


def test_mermaid_shows_each_kind_of_edge_and_keeps_names_as_text():
    odd = 'x"] --> <b>\n%%'
    builder = with_nodes({"end": logs_itself, odd: chain(a=logs_itself)}).add_edge(START, "end")
    builder.add_conditional_edge("end", odd, bool).add_route_edge(odd, len, {"a|b": END})
    assert builder.build().to_mermaid().split("\n    ") == [
        "flowchart TD",
        '__start__(["START"])',
        'n0["end"]',
        'n1[["x#34;#93; --#62; #60;b#62;#10;#37;#37;"]]',
        '__end__(["END"])',
        "__start__ --> n0",
        'n0 -.->|"bool"| n1',
        'n1 -.->|"a#124;b"| __end__\n',
    ]
