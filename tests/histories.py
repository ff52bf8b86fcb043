"""Histories for tests: built by hand, or drawn at random with every flaw that real logs have."""

import json

from hypothesis import strategies as st

from loom.message import (
    ApproximateCounter,
    Assistant,
    Image,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    User,
)

COUNTER = ApproximateCounter()


def size(messages, counter=COUNTER):
    return sum(map(counter, messages))


def prose(words):
    return " ".join(["the parcel went out late again"] * (words // 6 + 1))


def exchange(number, result="ok", name="lookup", call_id=None):
    call_id = call_id or f"c{number}"
    return [Assistant([ToolCall(call_id, name, {"n": number})]), ToolResult(result, call_id)]


def rounds(count, words=60, start=0, name="lookup"):
    results = ((n, f"item-{n:04} {prose(words)}") for n in range(start, start + count))
    return [message for n, result in results for message in exchange(n, result, name)]


def chat(turns, words=30, start=0):
    return [
        message
        for n in range(start, start + turns)
        for message in (User(f"question-{n:04} {prose(words)}"), Assistant(f"answer-{n:04} ok"))
    ]


def text_of(messages):
    return "\n".join(message.text for message in messages)


def assert_paired(window):
    """The providers' pairing rule, written apart from Loom's own."""
    waiting = []
    for message in window:
        if isinstance(message, ToolResult):
            assert message.call_id in waiting
            waiting.remove(message.call_id)
        else:
            assert not waiting
            if isinstance(message, Assistant):
                assert message.tool_calls or message.text.strip()
                waiting = [call.id for call in message.tool_calls]


texts = st.one_of(
    st.text(max_size=20),
    st.integers(1, 120).map(prose),
    st.integers(1, 60).map(lambda n: json.dumps([{"id": f"K{i}X", "n": i} for i in range(n)])),
    st.integers(1, 400).map(lambda n: "日本語" * n),
)
rarely = st.integers(0, 14).map(lambda n: n == 7)
ids = st.sampled_from(["a", "b", "call_0"])


@st.composite
def _exchanges(draw):
    calls = [
        ToolCall(call_id, draw(st.sampled_from(["read", "write"])), {"q": draw(texts)})
        for call_id in draw(st.lists(ids, min_size=1, max_size=3))
    ]
    opening = draw(st.sampled_from([[], [Text("Checking.")], [Thinking("hm", "sig")]]))
    results = [
        ToolResult(
            [Image(url="https://example.com/a.png")] if draw(rarely) else draw(texts),
            call.id,
            is_error=draw(rarely),
            pinned=draw(rarely) and draw(st.booleans()),
        )
        for call in calls
        if not draw(rarely)
    ]
    return [Assistant([*opening, *calls]), *results]


_users = st.builds(lambda text, pin: [User(text, pinned=pin)], texts, rarely)
_flaws = st.one_of(
    st.builds(lambda: [Assistant([])]),
    st.builds(lambda text, call_id: [ToolResult(text, call_id)], texts, ids),
    st.builds(lambda: [System("It is Tuesday.")]),
)
_parts = st.one_of(_users, _exchanges(), _exchanges(), texts.map(lambda t: [Assistant(t)]), _flaws)
histories = st.builds(
    lambda system, parts: [*([System("Be brief.")] if system else []), *sum(parts, [])],  # noqa: RUF017
    st.booleans(),
    st.lists(_parts, min_size=1, max_size=30),
)
