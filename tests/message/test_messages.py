import pickle

import attrs
import pytest

from loom.errors import ConfigError
from loom.message import (
    ApproximateCounter,
    Assistant,
    Image,
    InvalidHistoryError,
    Role,
    System,
    Text,
    Thinking,
    TiktokenCounter,
    ToolCall,
    ToolResult,
    User,
    count_tokens,
    repair,
    to_openai,
    trim_messages,
    validate,
)
from tests.histories import exchange


def test_messages_are_immutable_hashable_values():
    args = {"ids": [1]}
    reply = Assistant([Thinking("hm"), Text("On it."), ToolCall("c", "f", args)], metadata={"a": 1})
    args["ids"].append(2)
    count_tokens([reply], ApproximateCounter())
    assert (reply.role, reply.text) == (Role.ASSISTANT, "On it.")
    assert reply.tool_calls[0].args == {"ids": [1]}
    assert len({reply, pickle.loads(pickle.dumps(reply))}) == 1
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        reply.pinned = True


def test_reprs_stay_short():
    assert repr(User("Hi", pinned=True)) == "User('Hi', pinned=True)"
    big = ToolResult([Text("x" * 10**6), Image(data="A" * 10**6, media_type="image/png")], "c")
    assert len(repr(big)) < 150


@pytest.mark.parametrize("content", [None, 4, ["text"], [{"type": "text"}]])
def test_content_of_another_type_is_refused(content):
    with pytest.raises(ConfigError, match="string or a list of blocks"):
        User(content)


def test_validate_lists_every_problem_with_its_index():
    history = [System("s"), ToolResult("r", "x"), exchange(1)[0], User("u"), Assistant("")]
    with pytest.raises(InvalidHistoryError, match=r"message 2: call 'c1'") as caught:
        validate(history)
    assert [problem.index for problem in caught.value.problems] == [1, 2, 4]


def test_repair_closes_aborted_calls_and_drops_what_says_nothing():
    call = exchange(1)[0]
    repaired = repair([ToolResult("r", "x"), User("a"), call, Assistant([]), User("b")])
    assert repaired[:2] == (User("a"), call)
    assert repaired[2].is_error and "outcome unknown" in repaired[2].text.lower()
    assert repaired[3:] == (User("b"),)


def test_a_late_result_rejoins_its_call():
    call, result = exchange(1)
    assert repair([User("a"), call, User("b"), result]) == (User("a"), call, result, User("b"))


def test_reused_ids_and_live_calls_are_valid_as_they_are():
    history = [User("go"), *(m for n in range(3) for m in exchange(n, call_id="call_0"))]
    history.append(exchange(4)[0])
    validate(history)
    assert repair(history) == tuple(history)


@pytest.mark.parametrize("base", [System, User, Assistant, ToolResult])
def test_subclassing_a_message_is_refused_with_advice(base):
    with pytest.raises(ConfigError, match=r"Mine cannot subclass.*metadata="):

        class Mine(base):
            pass


def test_a_subclass_of_a_block_is_refused():
    class Mine(Text):
        pass

    with pytest.raises(ConfigError, match="cannot be subclassed"):
        User([Mine("Hi")])


@pytest.mark.parametrize(
    "use",
    [
        lambda history: trim_messages(history, 100),
        lambda history: count_tokens(history, ApproximateCounter()),
        lambda history: count_tokens(history, TiktokenCounter()),
        repair,
        validate,
        to_openai,
    ],
)
def test_plain_dicts_are_refused_with_the_way_to_convert_them(use):
    with pytest.raises(ConfigError, match=r"not a dict.*from_openai"):
        use([{"role": "user", "content": "Hi"}, User("Hi")])
