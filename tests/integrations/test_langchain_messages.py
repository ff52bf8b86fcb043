import pytest
from langchain_core.messages import (
    AIMessage,
    ChatMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
)

from loom.integrations import from_langchain, to_langchain
from loom.message import (
    ApproximateCounter,
    Assistant,
    Document,
    Image,
    StopReason,
    System,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Usage,
    User,
    WireFormatError,
    from_openai,
    to_anthropic,
    trim_messages,
)

CALL = {"id": "c1", "name": "find", "args": {"order": "A7"}}
PNG = "iVBOR" + "A" * 199_995
IMAGES = [
    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}", "detail": "low"}},
    {"type": "image_url", "image_url": f"data:image/png;base64,{PNG}"},
    {"type": "image", "base64": PNG, "mime_type": "image/png"},
    {"type": "image", "source_type": "base64", "data": PNG, "mime_type": "image/png"},
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
    {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"},
]
CLAUDE = AIMessage(
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "sig"},
        {"type": "text", "text": "Looking.", "index": 1},
        {"type": "tool_use", "id": "c1", "name": "find", "input": {"order": "A7"}},
    ],
    tool_calls=[CALL],
    response_metadata={"model_provider": "anthropic"},
)
THEIRS = [
    SystemMessage([{"type": "text", "text": "Hi.", "cache_control": {"type": "ephemeral"}}]),
    HumanMessage("Hello", id="m1", name="al", additional_kwargs={"channel": "web"}),
    HumanMessage(["bare", {"type": "text", "text": "typed"}, {"type": "novel", "x": [1]}, *IMAGES]),
    HumanMessage([{"type": "text", "text": "one"}]),
    HumanMessage([{"type": "file", "file_id": "f1"}]),
    HumanMessage([]),
    ChatMessage(role="user", content="Hello"),
    AIMessage(""),
    AIMessage("", tool_calls=[CALL]),
    AIMessage("", invalid_tool_calls=[{"id": "c", "name": "f", "args": "{", "error": "bad"}]),
    AIMessage("a", usage_metadata={"input_tokens": 5, "output_tokens": 1, "total_tokens": 9}),
    AIMessage([{"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "e"}]),
    CLAUDE,
    ToolMessage("no", tool_call_id="c1", name="find", status="error", artifact={"rows": [1]}),
]
OURS = (
    System("Be brief."),
    User("Metric only.", pinned=True, id="m1", metadata={"at": [1]}),
    User("So far…", note="summary"),
    User([Text("See"), Image(url="https://example.com/a"), Document(url="https://example.com/b")]),
    Assistant([Thinking("Hm.", "sig"), Text("Looking."), ToolCall(**CALL)], usage=Usage(9, 2, 5)),
    ToolResult("no", "c1", is_error=True),
    Assistant([ToolCall("c2", "find", malformed_args="{")], stop_reason=StopReason.MAX_TOKENS),
)


@pytest.mark.parametrize("message", THEIRS, ids=range(len(THEIRS)))
def test_a_langchain_message_survives_a_round_trip(message):
    assert to_langchain(from_langchain([message])) == [message]


def test_a_loom_history_survives_a_round_trip():
    assert from_langchain(to_langchain(OURS)) == OURS


def test_recordings_keep_their_text_and_calls(corpus):
    def gist(history):
        calls = [[(c.id, c.args_json) for c in getattr(m, "tool_calls", ())] for m in history]
        return [(m.role, m.text) for m in history], calls

    for conversation in corpus[::7]:
        history = from_openai(conversation["messages"])
        assert gist(from_langchain(to_langchain(history))) == gist(history)


def test_shorthand_is_read_and_a_non_message_is_refused():
    assert from_langchain(["a", ("ai", "b")]) == (User("a"), Assistant("b"))
    with pytest.raises(WireFormatError, match=r"message 1.*'remove'"):
        from_langchain(["a", RemoveMessage(id="x")])


@pytest.mark.parametrize("part", IMAGES, ids=range(len(IMAGES)))
def test_an_image_is_priced_by_kind_in_every_spelling(part):
    [message] = from_langchain([HumanMessage([part])])
    assert message.content[0].data == PNG
    assert ApproximateCounter()(message) == ApproximateCounter()(User([Image(data=PNG)]))


def test_claudes_call_counts_once_and_its_thinking_goes_after_a_cut():
    earlier = [HumanMessage("word " * 500), AIMessage("Yes.")]
    history = from_langchain([*earlier, "Find A7.", CLAUDE, ToolMessage("Oslo", tool_call_id="c1")])
    sent = to_anthropic(history)["messages"][3]["content"]
    assert [block["type"] for block in sent] == ["thinking", "text", "tool_use"]
    reply = to_langchain(trim_messages(history, 100))[1]
    assert (reply.content, reply.tool_calls) == (CLAUDE.content[1:], CLAUDE.tool_calls)
