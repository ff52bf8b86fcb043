"""What Memory makes of a client's replies, and how its own calls are reported."""

import pytest

from loom.llm import CallStoppedError, observing_calls
from loom.memory import (
    Conversation,
    Memory,
    Summarizer,
    SummarizerConfig,
    trigger_summary_on_fraction,
)
from loom.message import Assistant, Usage, User
from loom.stream import ModelFinished, TextDelta
from tests.llm.fakes import FakeProvider
from tests.llm.mocks import Server, listen

TALK = [m for n in range(150) for m in (User(f"Where is order {n}?"), Assistant("It has left."))]
LONG = Conversation([*TALK, User("And now?")])


def summarizing():
    model = FakeProvider("anthropic").model()
    config = SummarizerConfig(triggers=[trigger_summary_on_fraction(0.8)])
    return Memory(1500, summarizer=Summarizer(model, config))


async def test_a_summarizer_reports_its_usage_but_not_its_text():
    calls = []
    with observing_calls(after=calls.append):
        _, events = await listen(summarizing().fit(LONG))
    finished = [event for event in events if isinstance(event, ModelFinished)]
    assert finished == [ModelFinished("m", "end", 10, 2)] * len(calls)
    assert {call.usage for call in calls} == {Usage(10, 2)}
    assert not any(isinstance(event, TextDelta) for event in events)


async def test_a_stop_is_not_taken_for_the_summarizers_failure():
    def stop():
        raise CallStoppedError

    with observing_calls(before=stop), pytest.raises(CallStoppedError):
        await summarizing().fit(LONG)


async def test_the_usage_of_a_reply_with_reasoning_details_is_believed():
    memory = Memory(10**6)
    conversation = await memory.fit(Conversation([User("word " * 1000)]))
    message = {"content": "Yes", "reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]}
    server = Server({"choices": [{"message": message}], "usage": {"prompt_tokens": 1800}})
    reply = await server.model("openai_chat").invoke(conversation.window)
    assert memory.measure(conversation.append(reply)) >= 1800
