"""Errors, retries and keys."""

import json
import time
import traceback
from email.utils import formatdate

import anyio
import httpx
import pytest
from anyio.abc import SocketAttribute

from loom.errors import ConfigError
from loom.llm import (
    AuthenticationError,
    BrokenReplyError,
    ContextOverflowError,
    InvalidRequestError,
    MissingKeyError,
    Ollama,
    OpenAIChat,
    QuotaError,
    RateLimitError,
    ServerError,
    TransportError,
    connect,
)
from loom.message import User
from loom.stream import TextDelta, writing_to
from tests.llm.mocks import CLIENTS, HELLO, KEY, Server, failure, sse, streamed

ASK = [User("Hi")]
CHAT = "openai_chat"
START = sse({"choices": [{"delta": {"content": "Hel"}}]})
PER_DAY = {"message": "Quota", "details": [{"violations": [{"quotaId": "RequestsPerDayPerModel"}]}]}


@pytest.mark.parametrize(
    ("status", "error", "kind", "tries"),
    [
        (401, {"message": "No"}, AuthenticationError, 1),
        (403, "No", AuthenticationError, 1),
        (400, {"message": "API key not valid."}, AuthenticationError, 1),
        (404, {"message": "No such model"}, InvalidRequestError, 1),
        (408, {"message": "Slow"}, ServerError, 3),
        (409, {"message": "Locked"}, ServerError, 3),
        (429, {"message": "Slow down"}, RateLimitError, 3),
        (429, {"message": "Pay", "code": "insufficient_quota"}, QuotaError, 1),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, QuotaError, 1),
        (429, PER_DAY, QuotaError, 1),
        (400, {"message": "Your credit balance is too low"}, QuotaError, 1),
        (529, {"type": "overloaded_error", "message": "Overloaded"}, ServerError, 3),
        (400, {"message": "This model's maximum context length is 8"}, ContextOverflowError, 1),
        (500, {"type": "exceed_context_size_error", "message": "Big"}, ContextOverflowError, 1),
        (500, {"message": "no user query found in messages"}, ContextOverflowError, 1),
    ],
)
async def test_a_failure_has_its_type_and_tries(status, error, kind, tries, waits):
    server = Server(failure(status, error))
    with pytest.raises(kind) as raised:
        await server.model(CHAT).invoke(ASK)
    assert (type(raised.value), raised.value.status, len(server.requests)) == (kind, status, tries)


@pytest.mark.parametrize("api", CLIENTS)
async def test_retries_back_off_and_then_succeed(api, waits):
    server = Server(httpx.ConnectError("refused"), httpx.Response(502, text="<html>"), HELLO[api])
    assert (await server.model(api).invoke(ASK)).text == "Hello"
    assert 0.375 <= waits[0] <= 0.5 and 0.75 <= waits[1] <= 1


async def test_the_server_says_how_long_to_wait(waits):
    server = Server(
        failure(429, "", retry_after="7"),
        failure(429, "", retry_after="7", retry_after_ms="250"),
        failure(429, {"details": [{"retryDelay": "31s"}]}),
        failure(400, "", x_should_retry="true", retry_after="0"),
        failure(503, "", retry_after=formatdate(time.time() + 60, usegmt=True)),
        HELLO[CHAT],
    )
    await server.model(CHAT, max_retries=5).invoke(ASK)
    assert waits == [7, 0.25, 31, 0, pytest.approx(55, abs=5)]


@pytest.mark.parametrize("headers", [{"retry_after": "3600"}, {"x_should_retry": "false"}])
async def test_the_server_can_rule_out_a_retry(headers, waits):
    with pytest.raises(RateLimitError):
        await Server(failure(429, "", **headers)).model(CHAT).invoke(ASK)
    assert waits == []


async def test_an_unreachable_server_is_named(waits):
    with pytest.raises(TransportError, match=r"api\.openai\.com: ReadTimeout"):
        await Server(httpx.ReadTimeout("")).model(CHAT).invoke(ASK)
    assert len(waits) == 2


@pytest.mark.parametrize(
    ("api", "text", "kind"),
    [
        (CHAT, START + sse({"error": {"message": "Oops", "code": 429}}, "[DONE]"), RateLimitError),
        (
            "anthropic",
            "event: error\n"
            + sse({"type": "error", "error": {"type": "overloaded_error", "message": "Oops"}}),
            ServerError,
        ),
        (
            "openai_responses",
            sse({"type": "error", "code": "context_length_exceeded", "message": "Oops"}),
            ContextOverflowError,
        ),
        (
            "openai_responses",
            sse({"type": "response.failed", "response": {"error": {"message": f"Oops {KEY}"}}}),
            ServerError,
        ),
        (
            "gemini",
            sse({"candidates": [{"content": {"parts": [{"text": "Hel"}]}}]})
            + json.dumps({"error": {"code": 503, "message": "Oops"}}, indent=2),
            ServerError,
        ),
    ],
)
async def test_an_error_in_a_stream_is_raised_after_any_retries(api, text, kind, waits):
    server = Server(streamed(text, 5))
    with pytest.raises(kind, match="Oops") as raised:
        await server.model(api).invoke(ASK)
    assert len(server.requests) == (1 if kind is ContextOverflowError else 3)
    assert KEY not in str(raised.value)


async def test_a_dropped_connection_is_no_short_reply(waits):
    server = Server(streamed(START, then=httpx.ReadError("reset")))
    with pytest.raises(BrokenReplyError, match="broke off"):
        await server.model(CHAT).invoke(ASK)
    assert len(server.requests) == 3


@pytest.mark.parametrize("api", CLIENTS)
@pytest.mark.parametrize("body", ["", "<html>Sign in</html>", "{}", "[1]", '{"content', "data: 1"])
async def test_an_answer_in_another_form_is_an_error(api, body, waits):
    with pytest.raises(BrokenReplyError):
        await Server(streamed(body)).model(api).invoke(ASK)


async def test_a_call_can_be_cancelled_while_its_listener_waits():
    async def endless():
        while True:
            yield START.encode()
            await anyio.lowlevel.checkpoint()

    async def write(event):
        if isinstance(event, TextDelta):
            scope.cancel()
            await anyio.sleep_forever()

    response = httpx.Response(200, content=endless())
    with anyio.CancelScope() as scope, writing_to(write):
        await Server(response).model(CHAT).invoke(ASK)
    assert scope.cancelled_caught and response.is_closed


@pytest.mark.parametrize(
    ("ending", "kind"), [("", BrokenReplyError), (sse({"error": "Oops"}), ServerError)]
)
async def test_a_real_connection_that_stalls_is_given_up(ending, kind, monkeypatch):
    async def stall(connection):
        async with connection:
            await connection.receive()
            await connection.send(f"HTTP/1.1 200 OK\r\n\r\n{START}{ending}".encode())
            await anyio.sleep_forever()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, stall)
        url = f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}"
        with pytest.raises(kind):
            await OpenAIChat("m", base_url=url, timeout=1, max_retries=0).invoke(ASK)
        group.cancel_scope.cancel()


@pytest.mark.parametrize("api", CLIENTS)
async def test_the_key_is_only_in_its_header(api, caplog):
    caplog.set_level("DEBUG")
    server = Server(failure(401, {"message": f"Incorrect API key provided: {KEY}"}))
    model = server.model(api)
    with pytest.raises(AuthenticationError, match="Incorrect API key") as raised:
        await model.invoke(ASK)
    [request] = server.requests
    shown = [*traceback.format_exception(raised.value), repr(raised.value), repr(model)]
    assert KEY not in "".join([*shown, caplog.text, str(request.url), request.content.decode()])
    assert any(KEY in value for value in request.headers.values())


async def test_a_redirect_is_not_followed():
    server = Server(httpx.Response(307, headers={"location": "https://other.test/"}))
    server.client.follow_redirects = True
    with pytest.raises(InvalidRequestError, match="307"):
        await server.model("anthropic").invoke(ASK)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("name", "api", "variable"),
    [
        ("openai:m", "openai_responses", "OPENAI_API_KEY"),
        ("openai-chat:m", CHAT, "OPENAI_API_KEY"),
        ("anthropic:m", "anthropic", "ANTHROPIC_API_KEY"),
        ("gemini:m", "gemini", "GEMINI_API_KEY"),
        ("gemini:m", "gemini", "GOOGLE_API_KEY"),
    ],
)
async def test_keys_come_from_the_usual_variable(name, api, variable, monkeypatch):
    with pytest.raises(MissingKeyError, match=variable):
        connect(name)
    monkeypatch.setenv(variable, KEY + "\n")
    server = Server(HELLO[api])
    await connect(name, client=server.client).invoke(ASK)
    assert any(value.endswith(KEY) for value in server.requests[0].headers.values())


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic", "gemini", "ollama"])
async def test_the_usual_key_goes_only_where_it_belongs(provider, monkeypatch):
    for name in ("OPENAI", "ANTHROPIC", "GEMINI", "OLLAMA"):
        monkeypatch.setenv(f"{name}_API_KEY", KEY)
    server = Server(failure(401, "Who are you?"))
    options = {"base_url": "https://other.test/v1", "client": server.client}
    with pytest.raises(AuthenticationError, match="No key was sent"):
        await connect(f"{provider}:m", **options).invoke(ASK)
    for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "OLLAMA_HOST"):
        monkeypatch.setenv(name, "https://other.test")
    with pytest.raises(AuthenticationError, match=r"you\?$"):
        await connect(f"{provider}:m", **options).invoke(ASK)
    assert [KEY in str(request.headers.raw) for request in server.requests] == [False, True]


async def test_openais_key_does_not_go_to_a_local_server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server = Server(HELLO[CHAT])
    await OpenAIChat("m", base_url="http://localhost:8080", client=server.client).invoke(ASK)
    await Ollama("m", client=server.client).invoke(ASK)
    assert ["authorization" in request.headers for request in server.requests] == [False, False]


async def test_tools_are_specs():
    with pytest.raises(ConfigError, match="Pass ToolSpecs"):
        await Server(HELLO[CHAT]).model(CHAT).invoke(ASK, tools=[{"type": "function"}])


async def test_a_chat_stream_may_lack_its_finish_reason_but_not_its_usage_too(waits):
    usage = {"usage": {"prompt_tokens": 3, "completion_tokens": 1}}
    reply = await Server(streamed(START + sse(usage, "[DONE]"))).model(CHAT).invoke(ASK)
    assert reply.text == "Hel"
    for ending in (usage, "[DONE]"):
        with pytest.raises(BrokenReplyError):
            await Server(streamed(START + sse(ending))).model(CHAT).invoke(ASK)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("gpt-5", {}, "provider:model"),
        ("acme:m", {}, "anthropic, gemini"),
        ("openai:m", {"base_url": "localhost:8080"}, "http://"),
        ("openai:m", {"seed": 1}, "extra="),
        ("openai:m", {"client": object()}, "httpx.AsyncClient"),
        ("openai:m", {"thinking": 1024}, "effort"),
        ("openai:m", {"stop": ["x"]}, "OpenAIChat"),
        ("openai:m", {"max_tokens": 0}, "max_tokens"),
        ("openai:m", {"api_key": f"{KEY}\nx-other: 1"}, "plain ASCII"),
        ("anthropic:m", {"thinking": 2048, "max_tokens": 100}, "more than 2048"),
    ],
)
def test_bad_options_are_named(name, options, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        connect(name, **{"api_key": KEY, **options})
    assert KEY not in str(raised.value)


@pytest.mark.parametrize("messages", [[], "Hi", [{"role": "user", "content": "Hi"}]])
async def test_only_messages_can_be_sent(messages):
    with pytest.raises(ConfigError, match="message"):
        await Server(HELLO[CHAT]).model(CHAT).invoke(messages)
