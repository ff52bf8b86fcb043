import pickle

import attrs
import pytest

from loom.errors import ConfigError
from loom.message import (
    Assistant,
    Image,
    InvalidHistoryError,
    Role,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    User,
    count_tokens,
    repair,
    validate,
)
from tests.histories import exchange


def test_messages_are_immutable_hashable_values():
    args = {"ids": [1]}
    reply = Assistant([Thinking("hm"), Text("On it."), ToolCall("c", "f", args)], metadata={"a": 1})
    args["ids"].append(2)
    count_tokens([reply], lambda message: 1)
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
