"""What stays verbatim, what comes back, and what a window depends on."""

import base64
import copy
import json
import pickle
import re
import threading

import pytest
from attrs import frozen

from loom.errors import ConfigError
from loom.memory import Conversation, Match, Memory, ledger_last
from loom.message import (
    Assistant,
    Document,
    Opaque,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Usage,
    User,
    to_anthropic,
)
from tests.histories import COUNTER, chat, exchange, prose, rounds, size, text_of

TASK = User("Go.")
CONTRACT = " ".join(f"Clause {n}: the tenant keeps the house in good repair." for n in range(120))
ROUTER = [User("The flat has a dual-band router."), Assistant("Good to know.")]
CARD = "4111 1111 1111 1111"


class Nothing:
    async def write(self, material):
        return ""


def quotations(conversation):
    return [m.text for m in conversation.window if getattr(m, "note", None) == "context"]


@pytest.mark.parametrize(
    "turn",
    [
        [User(CONTRACT), User("Summarise it.")],
        [User("Draft a lease."), Assistant(CONTRACT), User("Translate that.")],
    ],
    ids=["pasted", "drafted"],
)
async def test_what_the_request_is_about_stays_whole_for_the_turn(turn):
    memory = Memory(8000)
    conversation = await memory.fit(Conversation([*chat(200), *turn]))
    for n in range(0, 120, 20):
        assert turn[-2] in conversation.window and turn[-1] in conversation.window
        conversation = await memory.fit(conversation.append(*rounds(20, 200, start=n)))


async def test_an_approved_plan_that_takes_over_half_the_room_is_clipped_with_a_mark():
    fitted = await Memory(1500).fit(Conversation([TASK, Assistant(CONTRACT), User("Yes, do it.")]))
    assert fitted.window[-2].text.startswith("Clause 0") and "recall m1" in fitted.window[-2].text


@pytest.mark.parametrize("style", [{}, {"separators": (",", ":")}, {"indent": 2}])
async def test_a_large_json_result_is_clipped_between_its_records(style):
    rows = [{"id": f"K{n:04}", "state": "not paid"} for n in range(2000)]
    fitted = await Memory(1000).fit(Conversation([TASK, *exchange(1, json.dumps(rows, **style))]))
    heading, *lines = fitted.window[-1].text.splitlines()
    assert heading == "(id|state):" and len(lines) > 20
    assert [line for line in lines if "recall m2" in line] == [
        line for line in lines if not re.fullmatch(r"K\d{4}\|not paid", line)
    ]


@pytest.mark.parametrize(
    ("args", "result", "shown"),
    [
        ({}, '{"a": [1.50, 1e3], "b": "x, \\" y: é"}', '{"a":[1.50,1e3],"b":"x, \\" y: é"}'),
        ({"to": "mia@example.com", "profile": "a"}, '{"a": 1}', '{"a":1}'),
        ({"path": "settings"}, '{"a": 1}', None),
        ({"command": "cat conf/app.json"}, '{"a": 1}', None),
        ({"options": [{"source": "app.json"}]}, '{"a": 1}', None),
        ({}, '{\n  "a": 1\n}', None),
        ({}, "[a, b]: not JSON", None),
    ],
)
async def test_one_line_json_loses_its_spaces_unless_the_call_names_a_file(args, result, shown):
    history = [TASK, Assistant([ToolCall("c", "get", args)]), ToolResult(result, "c")]
    fitted = await Memory(1000).fit(Conversation(history))
    assert fitted.window[-1].text == (shown or result) and fitted.messages[-1].text == result


async def test_a_request_brings_back_what_it_asks_about_until_the_next_compaction():
    memory = Memory(2000)
    history = [TASK, Assistant(f"{prose(90)}. Your router is the dual-band RX-5400. {prose(90)}.")]
    before = await memory.fit(Conversation([*history, User("Thanks."), *chat(400)]))
    assert "RX-5400" not in text_of(before.window)
    question = User("Which routers do I have?")
    asked = await memory.fit(before.append(question))
    assert asked.window[:-2] == before.window and asked.window[-1] == question
    assert "m1 assistant: " in quotations(asked)[0]
    assert "Your router is the dual-band RX-5400." in quotations(asked)[0]
    assert await memory.fit(asked) is asked
    assert Conversation.from_json(asked.to_json()).window == asked.forget().window == asked.window

    again = await memory.fit(asked.append(Assistant("One."), User("Is the router dual-band?")))
    assert again.window[:-2] == asked.window and quotations(again) == quotations(asked)
    assert not quotations(await memory.compact(again))


async def test_routine_requests_bring_nothing_back():
    memory, conversation = Memory(1500), Conversation()
    for n in range(150):
        request = User("Yes, go on." if n % 2 else f"Can you check order ORD-{n:04}?")
        conversation = await memory.fit(conversation.append(request))
        assert not quotations(conversation)
        conversation = conversation.append(Assistant(prose(60)))
    assert conversation.view.layout.cut


async def test_a_search_of_ones_own_serves_fit_and_recall():
    @frozen
    class Synonyms:
        async def search(self, messages, query, limit):
            wanted = "router" if "wifi" in query else query
            return [Match(n, 1.0) for n, message in enumerate(messages) if wanted in message.text]

    memory = Memory(1500, search=Synonyms(), digest_writer=Nothing())
    fitted = await memory.fit(Conversation([*ROUTER, *chat(90), User("My wifi box?")]))
    assert f"m0 user: {ROUTER[0].text}" in quotations(fitted)[0]
    assert await memory.recall(fitted, "wifi") == (ROUTER[0],)
    assert await memory.recall(fitted, "m1") == (ROUTER[1],)


async def test_compact_shrinks_a_window_that_fits_and_leaves_an_empty_one_alone():
    memory, conversation = Memory(100_000), Conversation([*ROUTER, TASK, *rounds(40)])
    compacted = await memory.compact(conversation, instructions="Be brief.")
    assert size(compacted.window) < 0.7 * size(conversation.window)
    assert compacted.window[0].text == "Be brief." and ROUTER[0].text in text_of(compacted.window)
    assert compacted.messages == conversation.messages
    assert (await memory.compact(Conversation([TASK]))).window == (TASK,)
    assert (await memory.compact(Conversation())).window == ()


@pytest.mark.parametrize("forget", [False, True])
@pytest.mark.parametrize("secret", [CARD, re.compile(r"\d{4}(?: \d{4}){3}")])
async def test_redact_removes_a_secret_from_every_part(secret, forget):
    text_file = base64.b64encode(f"card {CARD}".encode()).decode()
    reply = [Thinking(f"It is {CARD}", "sig"), ToolCall("c", "pay", {"cards": [{"n": CARD}]})]
    history = [
        User([Text(f"My card is {CARD}."), Document(data=text_file, media_type="text/plain")]),
        Assistant([*reply, Opaque("anthropic", {"query": CARD})], metadata={"raw": CARD}),
        ToolResult(json.dumps({"paid with": CARD}), "c"),
        *chat(60),
        User("Which card is mine?"),
        *exchange(1, f"{CARD} {prose(5000)} {CARD}"),
    ]
    memory = Memory(2000)
    conversation = await memory.fit(Conversation(history).remember(card=CARD))
    redacted = (conversation.forget() if forget else conversation).redact(secret)
    assert "4111" not in redacted.to_json() and text_file not in redacted.to_json()
    assert b"4111" not in pickle.dumps(redacted) and not redacted.recall("4111")
    window = (await memory.fit(redacted)).window
    assert size(window) <= 2000 and "My card is [redacted]." in text_of(window)
    assert "4111" not in str(to_anthropic(window)) and redacted.redact(secret) is redacted


def test_redact_finds_numbers_and_escaped_text_and_refuses_a_blank():
    call = Assistant([ToolCall("c", "pay", {"pin": 4471})])
    conversation = Conversation([call, ToolResult(json.dumps({"name": "Zoë"}), "c")])
    call, result = conversation.redact("4471").redact("Zoë").messages
    assert call.tool_calls[0].args == {"pin": "[redacted]"}
    assert json.loads(result.text) == {"name": "[redacted]"}
    with pytest.raises(ConfigError, match="redact takes"):
        conversation.redact(" ")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
async def test_a_copy_of_a_template_holds_nothing_that_grew_from_it(duplicate):
    template = await Memory(1000).fit(Conversation([TASK]))
    grown = await Memory(1000).fit(template.append(User("SECRET")))
    assert grown.recall("secret") and duplicate(template) == template
    assert b"SECRET" not in pickle.dumps(duplicate(template))


async def test_equal_conversations_have_equal_windows_and_new_instructions_replace_the_old():
    fitted = await Memory(1000).fit(Conversation([TASK, *rounds(40)]), instructions="Never refund.")
    restored = Conversation.from_json(fitted.to_json())
    assert restored == fitted and restored.window == fitted.window
    assert restored.window[0].text == "Never refund."
    assert "Never refund." not in (await Memory(1000).fit(restored, instructions="New.")).to_json()


async def test_a_counter_that_changes_is_believed():
    class Scaled:
        factor = 1

        def __call__(self, message):
            return self.factor * COUNTER(message)

    memory = Memory(3000, token_counter=Scaled())
    fitted = await memory.fit(Conversation([TASK, *rounds(20)]))
    memory.token_counter.factor = 3
    assert size((await memory.fit(fitted)).window) <= 1000


@pytest.mark.parametrize(
    "report",
    [sum, lambda sizes: int(0.4 * sizes[-1]), lambda sizes: -5, lambda sizes: sizes[-1] + 9000],
    ids=["cumulative", "40%", "negative", "huge overhead"],
)
async def test_an_odd_usage_figure_neither_breaks_the_budget_nor_causes_churn(report):
    memory, conversation, sizes, cuts = Memory(4000), Conversation(), [], set()
    for n in range(200):
        conversation = await memory.fit(conversation.append(User(f"Order {n}. {prose(30)}")))
        sizes.append(size(conversation.window))
        cuts.add(conversation.view.layout.cut)
        reply = Assistant(prose(30), usage=Usage(input_tokens=report(sizes)))
        conversation = conversation.append(reply)
    assert max(sizes) <= 4000 and len(cuts) <= 12


async def test_a_thread_can_switch_to_the_ledger_after_usage_was_reported():
    memory, conversation = Memory(4000), Conversation()
    for turn in range(6):
        conversation = await memory.fit(conversation.append(TASK))
        window = conversation.window
        if turn >= 2:
            conversation, window = await ledger_last(memory, conversation)
        usage = Usage(input_tokens=size(window) + 300)
        conversation = conversation.append(Assistant("Fine.", usage=usage))
    assert memory.measure(conversation) == size(conversation.window)


async def test_a_large_history_is_counted_and_compacted_off_the_event_loop():
    on_the_loop = []

    def counter(message):
        if threading.current_thread() is loop_thread:
            on_the_loop.append(len(message.text))
        return COUNTER(message)

    loop_thread, history = threading.current_thread(), [TASK, *rounds(5000, 120)]
    fitted = await Memory(400_000, token_counter=counter).fit(Conversation(history))
    assert fitted.view.layout.cut and sum(on_the_loop) < 20_000


async def test_a_request_that_names_an_identifier_brings_back_the_call_that_looked_it_up():
    record = {"booking": "H8Q05L", "paid_with": "card_4196779"}
    lookup = [
        Assistant([ToolCall("c", "get", {"id": "H8Q05L"})]),
        ToolResult(json.dumps(record), "c"),
    ]
    memory = Memory(1500, digest_writer=Nothing())
    talk = [Assistant("You could upgrade booking H8Q05L."), User("Let me think.")]
    fitted = await memory.fit(Conversation([TASK, *lookup, *chat(90), *talk]))
    request = User("Fine. I would like to upgrade H8Q05L to business, please.")
    asked = await memory.fit(fitted.append(Assistant("Take your time."), request))
    assert quotations(asked)[0].endswith(
        'm2 get(id="H8Q05L") = booking: H8Q05L, paid_with: card_4196779'
    )
    again = await memory.fit(asked.append(Assistant("Sure?"), User("Yes. Upgrade H8Q05L now.")))
    assert quotations(again) == quotations(asked)


async def test_a_counter_that_gives_every_message_one_size_still_gets_a_digest_and_a_ledger():
    conversation = Conversation([TASK, *rounds(30)])
    fitted = await Memory(50, token_counter=lambda message: 10).fit(conversation)
    assert len(fitted.window) <= 5 and "lookup(n=28) = item-0028" in fitted.window[0].text
    _, window = await ledger_last(Memory(60, token_counter=lambda message: 10), conversation)
    assert len(window) <= 6 and "lookup(n=28) = item-0028" in window[-1].text


@pytest.mark.parametrize(
    ("result", "secret", "part"),
    [
        ("It goes to 12 Elm St\nYork YO1.", "12 Elm St\nYork YO1", "Elm"),
        ('{"key": "key\\/AB12\\/zz"}', "key/AB12/zz", "AB12"),
        (
            json.dumps({"body": json.dumps({"name": "Zoë Müller"})}),
            re.compile("Zoë Müller"),
            "ller",
        ),
        (repr({"card": "4111 1111\n1111 1111"}), "4111 1111 1111 1111", "4111"),
        ("https://x.example/u?e=ann%40example.com", "ann@example.com", "ann%40"),
        ("<p>Ann O&#x27;Neil</p>", "Ann O'Neil", "Neil"),
        ("Jose\u0301 Nu\u0301n\u0303ez", "José Núñez", "Jose"),
        ("北京市朝阳区\n建国路88号", "北京市朝阳区建国路88号", "建国路"),
        ("The code is 4471.", re.compile(r"\d+"), "4471"),
    ],
    ids=[
        *["two lines", "escaped", "encoded twice", "wrapped in a repr", "in a URL", "in HTML"],
        *["decomposed", "wrapped Chinese", "matches references"],
    ],
)
@pytest.mark.parametrize("forget", [False, True])
async def test_redact_finds_a_secret_however_it_is_spelled(result, secret, part, forget):
    memory, rule = Memory(1500), User("Never ship on Friday.")
    conversation = await memory.fit(Conversation([rule, *exchange(1, result), *chat(40)]))
    assert part in text_of(conversation.window)
    redacted = (conversation.forget() if forget else conversation).redact(secret)
    later = await memory.fit(redacted.append(*chat(40)))
    assert part not in redacted.to_json() + later.to_json()
    assert f"m0 user: {rule.text}" in text_of(later.window)


def test_redact_keeps_facts_whose_names_become_the_same():
    conversation = Conversation().remember(card_4111="visa", card_5500="mastercard")
    assert [*conversation.redact(re.compile(r"\d{4}")).facts.values()] == ["visa", "mastercard"]


@pytest.mark.parametrize(
    ("said", "asked"),
    [
        ("The cabin's wifi password is tangerine.", "What was the cabin wifi password? I need it."),
        ("The cabin's wifi password is tangerine.", "Remind me of the cabin wifi password."),
        ("Пароль от вайфая на даче: мандарин.", "Какой пароль на даче?"),
    ],
)
async def test_a_match_comes_back_with_the_remark_that_followed_it(said, asked):
    correction = User("Scratch that, it has changed.")
    history = [User(said), Assistant("Noted."), correction, *chat(90), User(asked)]
    fitted = await Memory(1500, digest_writer=Nothing()).fit(Conversation(history))
    assert f"m0 user: {said}\nm2 user: {correction.text}" in quotations(fitted)[0]
