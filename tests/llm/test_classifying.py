"""Each provider's way of refusing a request gives the right class of error, and the cause."""

import json
from base64 import b64encode

import httpx
import httpx2
import openai
import pytest
from pydantic_ai.exceptions import ModelHTTPError

from loom.llm import (
    AuthenticationError,
    ContextOverflowError,
    FailedGenerationError,
    FileRefusedError,
    InvalidRequestError,
    ModerationError,
    QuotaError,
    RateLimitError,
    RequestTooLargeError,
    ServerError,
    classify_error,
    classify_response,
)
from loom.message import Assistant, Document, Image, Text, ToolCall, ToolResult, User
from tests.llm.fakes import OVERFLOWS, FakeProvider
from tests.llm.mocks import CLIENTS, Server, failure

GOOD = Image(data=b64encode(b"good").decode(), media_type="image/png")
BAD = Image(data=b64encode(b"bad").decode(), media_type="image/png")
BAD_PDF = Document(data=b64encode(b"bad").decode(), media_type="application/pdf")


@pytest.mark.parametrize("who", OVERFLOWS)
def test_every_wording_of_an_overflow_is_known(who):
    words = OVERFLOWS[who]
    passed_on = {"message": "Provider returned error", "metadata": {"raw": json.dumps(words)}}
    for body in (words, {"message": words}, {"error": words}, {"error": passed_on}):
        error = classify_response(400, body)
        assert type(error) is ContextOverflowError and words in str(error)


@pytest.mark.parametrize(
    ("status", "words", "kind"),
    [
        (429, "Your account is suspended due to insufficient balance", QuotaError),
        (402, "Insufficient Balance", QuotaError),
        (429, "Too many tokens, please wait before trying again.", RateLimitError),
        (
            429,
            "Request too large for gpt-4o on tokens per min (TPM): Limit 9",
            ContextOverflowError,
        ),
        (403, "You may not use this model.", AuthenticationError),
        (400, "Your prompt was flagged as violating our usage policy.", ModerationError),
        (400, "The request's total referenced files bytes are too large", RequestTooLargeError),
        (400, "Could not process image", FileRefusedError),
        (400, "A maximum of 100 PDF pages may be provided.", FileRefusedError),
        (400, "Provided image is not valid", FileRefusedError),
        (400, "Unsupported MIME type: image/bmp", FileRefusedError),
        (404, "No endpoints found that support image input", FileRefusedError),
        (500, "image input is not supported - hint: provide the mmproj", FileRefusedError),
        (400, "Invalid schema for function 'edit': image_url has no type", InvalidRequestError),
        (400, "max_tokens: 99999 > 64000, which is the maximum allowed", InvalidRequestError),
        (500, "context deadline exceeded", ServerError),
    ],
)
def test_a_refusal_has_its_class(status, words, kind):
    assert type(classify_response(status, json.dumps({"error": {"message": words}}))) is kind


def test_quoted_text_does_not_decide_the_class():
    metadata = {"reasons": ["violence"], "flagged_input": "my credit balance is too low"}
    error = classify_response(403, {"error": {"message": "Input flagged", "metadata": metadata}})
    assert type(error) is ModerationError and "violence" in str(error)
    body = {"message": "No", "code": "tool_use_failed", "failed_generation": "insufficient funds"}
    assert type(classify_response(400, {"error": body})) is FailedGenerationError


@pytest.mark.parametrize("api", CLIENTS)
@pytest.mark.parametrize("bad", [BAD, BAD_PDF])
async def test_a_refused_file_is_named_where_the_provider_points_to_it(api, bad):
    fake = FakeProvider(api, refuses=lambda file: file.content == b"bad")
    look = [Assistant([ToolCall("c", "look")]), ToolResult([Text("Here"), GOOD, bad], "c")]
    with pytest.raises(FileRefusedError) as raised:
        await fake.model().invoke([User([Text("Look"), GOOD]), *look])
    assert raised.value.file is (bad if api == "anthropic" else None)
    assert raised.value.kind in (type(bad), None) and len(fake.requests) == 1


async def test_a_file_that_cannot_be_fetched_is_found_by_its_address():
    files = [Image(url="https://a.test/1"), Image(url="https://a.test/12")]
    server = Server(failure(400, {"message": "Error while downloading https://a.test/12."}))
    with pytest.raises(FileRefusedError) as raised:
        await server.model("openai_chat").invoke([User(files)])
    assert raised.value.file is files[1]


@pytest.mark.parametrize("api", CLIENTS)
async def test_too_many_bytes_are_told_from_too_many_tokens(api):
    ask = [User("word " * 1000)]
    with pytest.raises(RequestTooLargeError):
        await FakeProvider(api, max_bytes=1000).model().invoke(ask)
    with pytest.raises(ContextOverflowError):
        await FakeProvider(api, max_tokens=1000).model().invoke(ask)


def test_other_libraries_exceptions_are_classified():
    body = {"message": "messages.2.content.1.image.source.base64: image exceeds 5 MB maximum"}
    request = httpx2.Request("POST", "https://fake.test")
    sdk = openai.BadRequestError("400", response=httpx2.Response(400, request=request), body=body)
    wrapped = RuntimeError("The call failed.")
    wrapped.__cause__ = sdk
    plain = httpx.HTTPStatusError("400", request=None, response=httpx.Response(400, json=body))
    for error in (sdk, wrapped, plain, ModelHTTPError(400, "m", body)):
        found = classify_error(error)
        assert (found.position, found.kind) == (("messages", 2, "content", 1), Image)
    assert type(classify_error(ValueError(OVERFLOWS["Bedrock"]))) is ContextOverflowError
    assert classify_error(KeyError("image")) is None
