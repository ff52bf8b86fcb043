"""What the first release's `Conversation.to_json` wrote opens whole, and goes on working."""

import pytest

from loom.memory import Conversation
from loom.message import User
from tests.released import programs
from tests.released.stored import (
    assert_keeps,
    assert_opens_whole,
    assert_shows,
    read_json,
    text_of,
)

STORED = read_json("conversations")
each_conversation = pytest.mark.parametrize("name", STORED)


def opened(name):
    return Conversation.from_json(STORED[name]["json"])


@each_conversation
def test_it_opens_whole_and_can_be_stored_again(name):
    conversation = opened(name)
    assert_opens_whole(conversation, STORED[name])
    assert_opens_whole(Conversation.from_json(conversation.to_json()), STORED[name])


@each_conversation
async def test_it_goes_on_through_further_compactions(name):
    expected = STORED[name]
    memory = programs.memory(programs.summarizing_model() if expected["summary"] else None)
    conversation = await memory.fit(opened(name))
    assert_shows(conversation.window, expected)
    conversation = conversation.append(request := User("Now check the other trays."))
    for number in range(100, 140):
        conversation = await memory.fit(conversation.append(*programs.exchange(number)))
        assert_shows(conversation.window, expected)
    assert request in conversation.window
    assert programs.tray_call(100) not in conversation.window
    assert_keeps(conversation, expected)
    assert conversation.recall(f"m{expected['numbers'][-1] + 1}")[0] == request
    assert conversation.recall("TR-4100")[0].text == programs.tray_report(100)
    assert_shows(conversation.forget().window, expected)


@pytest.mark.parametrize("name", ["compacted", "forgotten"])
def test_a_clipped_result_and_a_late_one_are_still_shown(name):
    conversation = opened(name)
    shown = text_of(conversation.window)
    assert "The soil has pH 6.4." in shown
    assert programs.paragraph(0).strip() in shown and programs.paragraph(200) not in shown
    assert any(programs.paragraph(200) in message.text for message in conversation.messages)


async def test_a_missed_backlog_is_summarized_and_what_was_read_is_not_read_again():
    model = programs.summarizing_model()
    memory, conversation = programs.memory(model), opened("backlog")
    for number in range(100, 130):
        conversation = await memory.fit(conversation.append(*programs.exchange(number)))
    read = "\n".join(map(text_of, model.requests))
    assert programs.SUMMARY in read and "TR-4035" in read and "TR-4002" not in read
