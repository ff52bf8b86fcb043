"""Reading a provider's whole response."""

import subprocess
import sys
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion

from loom.message import (
    Assistant,
    StopReason,
    ToolCall,
    ToolResult,
    Usage,
    User,
    WireFormatError,
    from_anthropic,
    from_gemini,
    from_openai,
    from_openai_responses,
    to_openai,
)

CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
COMPLETION = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "created": 0,
    "model": "m",
    "choices": [
        {
            "index": 0,
            "finish_reason": "tool_calls",
            "message": {"role": "assistant", "tool_calls": [CALL], "annotations": []},
        }
    ],
    "usage": {
        "prompt_tokens": 9,
        "completion_tokens": 2,
        "total_tokens": 11,
        "prompt_tokens_details": {"cached_tokens": 4},
    },
}


@pytest.mark.parametrize("completion", [COMPLETION, ChatCompletion(**COMPLETION)])
def test_a_completion_is_read_with_its_usage(completion):
    [reply] = from_openai([completion])
    assert reply == Assistant(
        [ToolCall("c", "f")], stop_reason=StopReason.TOOL_CALLS, usage=Usage(9, 2, 4)
    )
    assert to_openai([reply]) == [{"role": "assistant", "content": None, "tool_calls": [CALL]}]


@pytest.mark.parametrize(
    ("read", "response"),
    [
        (
            from_openai_responses,
            {
                "id": "resp_1",
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
                "output": [{"role": "assistant", "content": "Hi"}],
                "usage": {"input_tokens": 9, "output_tokens": 2},
            },
        ),
        (
            from_anthropic,
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "text", "text": "Hi"}],
                "stop_reason": "max_tokens",
                "usage": {"input_tokens": 9, "output_tokens": 2},
            },
        ),
        (
            from_gemini,
            {
                "candidates": [
                    {"content": {"parts": [{"text": "Hi"}]}, "finishReason": "MAX_TOKENS"}
                ],
                "usageMetadata": {"promptTokenCount": 9, "candidatesTokenCount": 2},
            },
        ),
    ],
)
def test_the_other_formats_read_a_whole_response_too(read, response):
    question, reply = read(
        [*([{"role": "user", "content": "?"}] if read is not from_gemini else "?"), response]
    )
    assert question == User("?")
    assert reply == Assistant("Hi", stop_reason=StopReason.MAX_TOKENS, usage=Usage(9, 2))


def test_a_call_in_a_gemini_response_is_paired_with_its_result():
    response = {"candidates": [{"content": {"parts": [{"functionCall": {"name": "f"}}]}}]}
    reply, result = from_gemini([response, {"functionResponse": {"name": "f", "response": {}}}])
    assert type(result) is ToolResult and result.call_id == reply.tool_calls[0].id


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (ChatCompletion(**COMPLETION), "Expected a list"),
        ([{"choices": []}], "`choices` is empty"),
        ([{"choices": [{"delta": {"content": "Hi"}}]}], "`message` is missing"),
        ([{**COMPLETION, "usage": {"prompt_tokens": "9"}}], "`prompt_tokens` must be a whole"),
    ],
)
def test_a_bad_completion_is_named(given, cause):
    with pytest.raises(WireFormatError, match=cause):
        from_openai(given)


def test_mypy_accepts_the_converters_in_the_sdks_calls():
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent"]
    checked = subprocess.run(
        [*command, "tests/wire/typed_sdk_calls.py"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout
