"""A generation that fails is retried, passed to another model or raised, and is always counted."""

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from loom import tracing
from loom.agent import ask, build_agent
from loom.errors import ConfigError
from loom.llm import (
    AuthenticationError,
    CallStoppedError,
    ContextOverflowError,
    FailedGenerationError,
    Fallback,
    FileRefusedError,
    InvalidRequestError,
    ModelCall,
    QuotaError,
    ServerError,
    call_model,
    observing_calls,
)
from loom.message import StopReason, Usage, User
from loom.stream import ModelFinished, ModelStarted, ReplyDiscarded, TextDelta, emit, without_text
from loom.testing import ScriptedModel
from tests.llm import fakes
from tests.llm.fakes import FakeProvider
from tests.llm.mocks import CLIENTS, listen

pytestmark = pytest.mark.usefixtures("waits")
ASK = [User("Hi")]
FINISHED = ModelFinished("m", "end", 10, 2)
each_api = pytest.mark.parametrize("api", CLIENTS)
both_ways = pytest.mark.parametrize("stream", [False, True])


def faulty(api, *faults):
    fake = FakeProvider(api)
    fake.faults += faults
    return fake


@each_api
@both_ways
@pytest.mark.parametrize("fault", [fakes.failed_generation, fakes.empty_reply])
async def test_a_failed_generation_is_retried_and_then_raised(api, stream, fault):
    fake, calls = faulty(api, *[fault] * 4), []
    with observing_calls(after=calls.append):
        with pytest.raises(FailedGenerationError):
            await fake.model(stream=stream).invoke(ASK)
        reply = await fake.model(stream=stream).invoke(ASK)
    assert (reply.text, reply.model) == ("Hello", "m-1")
    assert [call.usage for call in calls] == [Usage(10, 2)] * 5


async def test_an_agent_never_ends_on_a_failed_generation():
    fake = faulty("gemini", *[fakes.stops("MISSING_THOUGHT_SIGNATURE")] * 9)
    with pytest.raises(FailedGenerationError, match="MISSING_THOUGHT_SIGNATURE"):
        await build_agent(fake.model()).execute(ask("Book it."))


@both_ways
async def test_a_reply_that_fills_the_context_is_an_overflow(stream):
    fake = faulty("anthropic", fakes.stops("model_context_window_exceeded", "I"))
    with pytest.raises(ContextOverflowError):
        await fake.model(stream=stream).invoke(ASK)


@pytest.mark.parametrize("text", ["", "I will"])
@pytest.mark.parametrize(
    ("api", "reason"),
    [*zip(CLIENTS, ["length", "max_output_tokens", "max_tokens", "MAX_TOKENS"], strict=True)],
)
async def test_a_reply_at_the_output_limit_says_so(api, reason, text):
    reply = await faulty(api, fakes.stops(reason, text)).model().invoke(ASK)
    assert (reply.text, reply.stop_reason) == (text, StopReason.MAX_TOKENS)


@each_api
async def test_a_listener_is_told_to_discard_a_stream_that_is_retried(api):
    model = faulty(api, fakes.outage, fakes.cut_stream).model()
    _, events = await listen(call_model(model, ASK))
    texts = [TextDelta("Hel"), ReplyDiscarded("m"), TextDelta("Hello")]
    assert events == [ModelStarted("m"), *texts, FINISHED]
    assert events[-1].response_model == "m-1"


async def test_kinds_of_failure_share_the_retries():
    fake = faulty("anthropic", fakes.outage, fakes.cut_stream, fakes.empty_reply)
    with pytest.raises(FailedGenerationError):
        await fake.model().invoke(ASK)
    assert len(fake.requests) == 3


async def test_a_fallback_reports_the_calls_that_it_makes():
    primary = faulty("anthropic", fakes.cut_stream).model("first", max_retries=0)
    model, calls = Fallback(primary, FakeProvider("gemini").model()), []
    with observing_calls(after=calls.append):
        _, events = await listen(call_model(model, ASK))
    failed = [ModelStarted("first"), TextDelta("Hel"), ReplyDiscarded("first")]
    assert events == [*failed, ModelStarted("m"), TextDelta("Hello"), FINISHED]
    assert calls == [ModelCall("m-1", "gcp.gemini", Usage(10, 2))]


async def test_the_stream_of_any_model_is_discarded():
    class Stutters:
        async def invoke(self, messages, *, tools=()):
            await emit(TextDelta("Hel"))
            raise ServerError

    _, events = await listen(Fallback(Stutters(), ScriptedModel(["Hello"])).invoke(ASK))
    assert events[1:3] == [TextDelta("Hel"), ReplyDiscarded("Stutters")]


@pytest.mark.parametrize(
    "error", [QuotaError(), AuthenticationError(), InvalidRequestError(status=404)]
)
async def test_a_fallback_moves_on_when_another_model_could_answer(error):
    third = ScriptedModel(["Hello"], name="third")
    model = Fallback(ScriptedModel([error]), Fallback(ScriptedModel([error]), third))
    assert (await model.invoke(ASK)).model == "third"


@pytest.mark.parametrize(
    "error", [ContextOverflowError(), FileRefusedError(), CallStoppedError(), KeyError()]
)
async def test_a_fallback_leaves_the_callers_own_problems_to_the_caller(error):
    with pytest.raises(type(error)):
        await Fallback(ScriptedModel([error]), ScriptedModel(["Hello"])).invoke(ASK)


async def test_when_both_models_fail_both_errors_are_kept():
    first, second = ServerError(), QuotaError()
    with pytest.raises(QuotaError) as raised:
        await Fallback(ScriptedModel([first]), ScriptedModel([second])).invoke(ASK)
    assert raised.value.__context__ is first
    with pytest.raises(ConfigError, match="connect"):
        Fallback("openai:gpt-5", "ollama:qwen3")


async def test_observers_see_each_call_once_through_wrappers_and_tasks():
    class Twice:
        async def invoke(self, messages, *, tools=()):
            await client.invoke(messages)
            return await client.invoke(messages)

    client = FakeProvider("openai_chat").model(base_url="https://api.deepseek.com")
    outer, inner = [], []
    with observing_calls(after=outer.append):
        await call_model(ScriptedModel(["Hello"], name="own"), ASK)
        with observing_calls(after=inner.append):
            async with anyio.create_task_group() as group:
                group.start_soon(call_model, Twice(), ASK)
    assert inner == [ModelCall("m-1", "deepseek", Usage(10, 2))] * 2
    assert outer == [ModelCall("own", None, None), *inner]


async def test_an_observer_can_stop_a_retry():
    fake, calls = faulty("gemini", fakes.failed_generation), []

    def check():
        if calls:
            raise CallStoppedError

    with observing_calls(before=check, after=calls.append), pytest.raises(CallStoppedError):
        await fake.model().invoke(ASK)
    assert len(fake.requests) == 1


async def test_a_call_without_text_reports_its_usage_and_does_not_stream():
    fake = FakeProvider("anthropic")

    async def quietly():
        with without_text():
            await call_model(fake.model(), ASK)

    assert (await listen(quietly()))[1] == [ModelStarted("m"), FINISHED] and not fake.streams


async def test_a_span_names_the_server_and_the_model_that_answered(monkeypatch):
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(tracing, "tracer", provider.get_tracer("test"))
    await FakeProvider("openai_chat").model(base_url="https://api.groq.com/v1").invoke(ASK)
    [span] = spans.get_finished_spans()
    names = ("gen_ai.provider.name", "gen_ai.response.model", "server.address", "server.port")
    assert [span.attributes[name] for name in names] == ["groq", "m-1", "api.groq.com", 443]
