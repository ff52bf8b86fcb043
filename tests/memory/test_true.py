"""As a conversation goes on, nothing stays in the window without what gives it its meaning."""

import json
import random
import re
from itertools import product

import pytest

from loom.memory import Conversation, Memory
from loom.message import Assistant, Text, ToolCall, ToolResult, User
from tests.memory.turns import PROSE, TOOLS, after_each, call, lookups, text_of

STEPS = [
    f"Move the {name} records to the new archive, then check their totals against the old one."
    for name in ["payroll", "leave", "pension", "travel", "supplier", "tax", "audit", "rent"]
]
PLAN = "My plan:\n" + "\n".join(f"{n}. {step}" for n, step in enumerate(STEPS, 1))
REPLY = Assistant("We have several of those and they are popular with customers this season. " * 3)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def batches(count, rows):
    for n in range(count):
        lines = (f"Row R-{n:03}{i:03} was copied and its total agrees." for i in range(rows))
        yield call("lookup", "\n".join(lines), batch=n)


def shopping(count, forms):
    """Routine requests, in a few wordings."""
    pick = random.Random(1).choice
    looks = ["blue", "small", "wooden", "cheap", "folding", "vintage", "large", "green", "steel"]
    goods = ["lamp", "kettle", "chair", "rug", "desk", "mirror", "shelf", "clock", "vase", "sofa"]
    return [[REPLY, User(pick(forms).format(pick(looks), pick(goods)))] for _ in range(count)]


def chatter(count):
    """Remarks that are each new in wording, and about nothing else in the conversation."""
    words = ["".join(parts) for parts in product("bdfgklmnprst", "aou", "bdgkmnpt", "ao")]
    sample = random.Random(1).sample
    return [[REPLY, User(f"Tell me about {' '.join(sample(words, 6))}.")] for _ in range(count)]


def assert_never_without(conversations, shown, needed):
    windows = [text_of(conversation.window) for conversation in conversations]
    assert any(shown in w for w, c in zip(windows, conversations, strict=True) if c.view.layout.cut)
    assert all(needed in window for window in windows if shown in window)


def assert_steps_stay(conversations):
    assert conversations[-1].view.layout.cut
    assert all(step in text_of(c.window) for c in conversations for step in STEPS)


async def test_a_line_is_shown_under_its_own_heading():
    safe, unsafe = "## Safe with warfarin\n", "\n## Never take with warfarin\n"
    page = "\n".join([safe, *PROSE[:7], unsafe, "Ibuprofen 400mg.", "\n## Other\n", *PROSE[7:]])
    fitted = await after_each(lookups(40), [User("Look."), *call("lookup", page, q="x")], 1500)
    assert_never_without(fitted, "Ibuprofen", "Never take")


@pytest.mark.parametrize("failed", [4, 8])
async def test_an_outcome_that_differs_only_in_a_figure_is_kept(failed):
    log = "\n".join(f"RF-2291 step {n} ended with exit code {int(n == failed)}" for n in range(9))
    fitted = await after_each(lookups(70), [User("Refund it."), *call("act", log, n=1)], 1500)
    assert_never_without(fitted, "exit code 0", "exit code 1")


async def test_a_batch_with_one_declined_row_does_not_read_as_all_paid():
    rows = [{"id": f"RF-{2200 + n}", "state": "declined" if n == 77 else "paid"} for n in range(90)]
    result = json.dumps({"batch": "B-771", "status": "completed", "results": rows})
    fitted = await after_each(lookups(31), [User("Pay."), *call("act", result, n=1)], 1500)
    assert_never_without(fitted[-1:], "status: completed", "may change the outcome")


async def test_a_payment_that_was_looked_up_is_not_shown_without_its_refusal():
    result = " ".join(["Payment PAY-9912 to Ann.", *PROSE[:2], "It was declined.", *PROSE[2:4]])
    opening = [User("Look."), *call("get_payment", result)]
    assert_never_without(await after_each(lookups(40), opening, 2500), "to Ann", "declined")


async def test_a_change_that_outlasts_its_undoing_is_marked():
    undone = "Booking BK-77 has been cancelled at the guest's request, and the room was released."
    opening = [User("Book."), *call("act", "Booking BK-77 confirmed.", book="Inn")]
    opening += call("act", undone, cancel="BK-77")
    turns = [call("act", f"MSG-{5000 + n} was sent. {PROSE[0] * 2}", to=n) for n in range(130)]
    last = (await after_each(turns, opening, 4000, ()))[-1]
    assert "Booking BK-77 confirmed. [may be outdated]" in text_of(last.window)


async def test_a_forgotten_read_is_marked_after_a_change():
    memory = Memory(2000)
    conversation = Conversation([User("Hi."), *call("lookup", "ORD-1 is pending.", o="ORD-1")])
    for n, turn in enumerate(lookups(60)):
        change = call("act", "cancelled", o="ORD-1") if n == 25 else []
        conversation = (await memory.fit(conversation.append(*change, *turn), tools=TOOLS)).forget()
    assert "ORD-1 is pending. [may be outdated]\n" in text_of(conversation.window)


@pytest.mark.parametrize("budget", [4000, 8000])
async def test_a_correction_in_routine_words_stays_with_its_remark(budget):
    turns = shopping(300, ["Can you check the {} {}?", "Please find a {} {} for me."])
    turns[18] = [REPLY, User("Not the blue lamp, the green lamp.")]
    fitted = await after_each(turns, [User("Put the blue lamp on order ORD-5512.")], budget, ())
    assert_never_without(fitted[18:], "ORD-5512", "Not the blue")


async def test_a_reply_does_not_outlast_the_users_correction_of_it():
    opening = [
        User("When is it?"),
        Assistant("The class is on Tuesday, in B-204."),
        User("No, it was moved to Friday."),
    ]
    fitted = await after_each(chatter(200), opening, 4000)
    windows = [text_of(conversation.window) for conversation in fitted]
    assert {("Tuesday" in w, "Friday" in w) for w in windows} == {(True, True), (False, False)}


@pytest.mark.parametrize(
    ("passage", "question", "needed"),
    [
        (
            "Du darfst nie vor dem 3. Mai die Datenbank DB-7731 löschen. ",
            "DB-7731 löschen?",
            "nie vor",
        ),
        ("\nPlease never run\n```\nDROP TABLE DB-7731;\n```\n", "Drop table DB-7731?", "never run"),
        ("\n\nSend all refunds to DB-7731 from now on.\n\n", "Where do refunds go?", "a scam?"),
    ],
    ids=["a German date", "a block of code", "a pasted email"],
)
async def test_a_passage_of_a_long_remark_comes_back_with_what_frames_it(passage, question, needed):
    remark = User(f"Is this a scam? {' '.join(PROSE[:9])} {passage}{' '.join(PROSE[9:])}")
    last = (await after_each([*chatter(200), [REPLY, User(question)]], [remark], 4000))[-1]
    quotation = last.window[-2].text
    assert "DB-7731" in quotation and needed in quotation


@pytest.mark.parametrize(
    "approval",
    [
        [Assistant([Text(PLAN), ToolCall("c", "ask", {})]), ToolResult("asked", "c"), User("Yes.")],
        [Assistant(PLAN), *call("lookup", "ok"), Assistant("Shall I?"), User("Yes, do that.")],
        [Assistant(" ".join(STEPS)), Assistant("Shall I?"), User("Yes, do that.")],
        [Assistant(PLAN), User("Yes, do that."), *call("lookup", "ok"), User("Careful with tax.")],
        [Assistant(PLAN), User("Yes, do that."), Assistant("Step 1 is done."), User("Continue.")],
    ],
    ids=["with a call", "a call, then a question", "two replies", "an interjection", "continue"],
)
async def test_an_approved_plan_stays(approval):
    assert_steps_stay(await after_each(batches(40, 64), [User("How?"), *approval], 16_000))


@pytest.mark.parametrize(
    ("later", "tools"),
    [
        ([], ()),
        (call("todo", "ok", done=1), TOOLS),
        ([Assistant([ToolCall("c", "todo", {})]), ToolResult("bad", "c", is_error=True)], TOOLS),
        (call("write", "ok", path="a.py", text="x = compute(1)\n" * 90), TOOLS),
    ],
    ids=["undescribed tools", "one ticked off", "a failed update", "a written file"],
)
async def test_a_to_do_list_stays(later, tools):
    todos = [{"content": step, "status": "pending"} for step in STEPS]
    opening = [User("Move the archive."), *call("todo", "ok", todos=todos), *later]
    assert_steps_stay(await after_each(batches(40, 32), opening, 4000, tools))


async def test_what_the_model_wrote_through_a_call_is_quoted_as_the_calls_argument():
    text = "\n".join([*PROSE * 3, "Call the clinic on 555-0142.", *PROSE])
    opening = [User("Write."), *call("act", "No such folder.", path="a.md", text=text)]
    window = text_of((await after_each(lookups(12), opening, 2500))[-1].window)
    assert re.search(r'm1 act\(path="a.md", text="…"\) was given: (.*\n> )*.*555-0142', window)
    assert 'm2 act(path="a.md", text="…") = No such folder.' in window


async def test_a_request_brings_back_the_record_whose_identifier_a_reply_left_out():
    things = [a + b for a, b in product(["ket", "lam", "sof", "rug", "vas"], "abcdefghij")]
    turns = [
        call("lookup", json.dumps({"item": f"IT-{7000 + n}", "name": name, "note": PROSE[0]}), n=n)
        for n, name in enumerate(things)
    ]
    turns.append([Assistant("You could send back the ketb."), User("Let me think.")])
    before = (await after_each(turns, [User("What did I buy?")], 1200))[-1]
    request = User("Fine. I have thought it over. Please send the ketb back, and refund my card.")
    asked = await Memory(1200).fit(
        before.append(Assistant("Take your time."), request), tools=TOOLS
    )
    assert "IT-7001" not in text_of(before.window)
    assert "item: IT-7001, name: ketb" in asked.window[-2].text


async def test_the_users_own_earlier_questions_are_not_brought_back():
    turns = shopping(120, ["Is the {} {} in stock?", "How much is the {} {}?"])
    fitted = await after_each(turns, [User("Hi.")], 1500, ())
    assert fitted[-1].view.layout.cut and not any(c.view.layout.brought_back for c in fitted)


async def test_the_order_that_an_item_came_from_outlasts_newer_orders():
    def order(n):
        items = [
            {"item": f"IT-{n}0{k}", "product": f"PR-{n}5{k}", "note": PROSE[k]} for k in range(4)
        ]
        parcel = {"tracking": f"TR-{n}99", "items": [item["item"] for item in items]}
        record = {"order": f"ORD-{n}", "items": items, "parcels": [parcel]}
        return call("get_order", json.dumps(record), order=f"ORD-{n}")

    history = [User("Swap one thing."), *(m for n in range(10, 30) for m in order(n))]
    history += [*call("get_product", "IT-1302 also comes in red.", product="PR-1352")]
    window = text_of((await Memory(1500).fit(Conversation(history))).window)
    assert "= order: ORD-13\n" in window and "> IT-1302|PR-1352|" in window
    assert "> IT-140" not in window


@pytest.mark.parametrize("written", [list, lambda steps: "\n".join(f"- {s}" for s in steps)])
async def test_a_to_do_list_that_names_files_stays(written):
    todos = written([f"{step} See src/part{n}.py" for n, step in enumerate(STEPS)])
    opening = [User("Move the archive."), *call("todo", "ok", todos=todos)]
    assert_steps_stay(await after_each(batches(40, 32), opening, 4000))


async def test_a_last_line_that_repeats_an_earlier_one_still_ends_the_quote():
    log = "\n".join(
        [*PROSE[:4], "RF-2291 was reversed.", "RF-2291 was sent.", "RF-2291 was reversed."]
    )
    fitted = await after_each(lookups(40), [User("Refund it."), *call("act", log, n=1)], 2500)
    assert_never_without(fitted[-1:], "was sent.", "was sent.\n> RF-2291 was reversed.")
