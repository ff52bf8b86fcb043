import json
import re

import pytest

from loom.errors import ConfigError
from loom.memory import Conversation, ConversationFormatError, Memory
from loom.message import Assistant, System, ToolCall, User
from tests.histories import chat, rounds, text_of
from tests.support import ROOT


async def compacted():
    history = [System("s"), User("Metric.", pinned=True), *chat(30), User("Go."), *rounds(30)]
    return await Memory(2000).fit(Conversation(history).remember(router="RX-1"))


def test_appending_changes_no_earlier_conversation():
    base = Conversation([User("a")])
    left, right = base.append(Assistant("left")), base.append(Assistant("right"), User("b"))
    assert [text_of(c.window) for c in (base, left, right)] == ["a", "a\nleft", "a\nright\nb"]


@pytest.mark.parametrize("wrong", [{"role": "user"}, [User("a")], "text"])
def test_what_is_no_message_is_refused(wrong):
    with pytest.raises(ConfigError, match="from_openai"):
        Conversation().append(wrong)


async def test_a_fact_is_in_every_window_until_it_is_removed():
    conversation = await compacted()
    assert "router: RX-1" in text_of(conversation.window)
    assert "RX-1" not in text_of(conversation.remember(router="RX-2").window)
    assert "router" not in text_of(conversation.remember(router=None).window)


def test_recall_ranks_by_rare_whole_words_and_reads_arguments():
    wanted = User("Please refund order 4471.")
    call = Assistant([ToolCall("c", "open", {"path": "src/Größe.py"})])
    noise = [User(f"Please refund order {n}.") for n in range(44_710, 48_710)]
    conversation = Conversation([wanted, call, User("注文番号を教えてください"), *noise])
    assert conversation.recall("refund 4471")[0] is wanted
    assert conversation.recall("what about the REFUND of my order, number 4471?")[0] is wanted
    assert conversation.recall("größe.py") == (call,)
    assert conversation.recall("注文番号") == (conversation.messages[2],)
    assert conversation.recall("zebra") == conversation.recall("") == ()


async def test_every_reference_in_a_digest_recalls_its_original():
    conversation = await compacted()
    lines = re.findall(r"^(m\d+) lookup\(n=(\d+)\)", conversation.window[1].text, re.MULTILINE)
    assert lines
    for reference, n in lines:
        assert conversation.recall(reference)[0].text.startswith(f"item-{int(n):04}")


async def test_forget_shrinks_the_log_and_keeps_the_window_and_its_references():
    conversation = await compacted()
    last = f"m{len(conversation.messages) - 1}"
    forgotten = conversation.forget()
    assert forgotten.window == conversation.window
    assert len(forgotten.messages) == len(forgotten.window) - 1
    assert forgotten.recall(last) == conversation.recall(last)
    assert forgotten.recall("m1") == (conversation.messages[1],)
    assert forgotten.recall("question-0003") == forgotten.recall("m5") == ()


async def test_json_keeps_the_log_and_the_window():
    conversation = (await compacted()).append(User("\ud800\0"))
    restored = Conversation.from_json(conversation.to_json().encode())
    assert restored == conversation and restored.window == conversation.window


async def test_a_version_1_conversation_opens():
    conversation = Conversation.from_json((ROOT / "tests/memory/version-1.json").read_bytes())
    assert conversation.facts == {"router": "RX-1"}
    assert conversation.messages == (await compacted()).messages
    assert await Memory(4000).fit(conversation.append(*rounds(60))) != conversation


def test_foreign_newer_or_damaged_json_is_refused():
    stored = json.loads(Conversation([User("a")]).to_json())
    cases = {
        "not valid JSON": "{",
        "not written by": "[]",
        "version 3": json.dumps({**stored, "version": 3}),
        "damaged": json.dumps({**stored, "conversation": {"messages": 4}}),
    }
    for problem, text in cases.items():
        with pytest.raises(ConversationFormatError, match=problem):
            Conversation.from_json(text)
