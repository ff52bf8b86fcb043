"""examples/support_service.py, on two workers and on both databases."""

import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import anyio
import httpx
import pytest

from loom.storage import open_database
from tests.service.conftest import Case, connect, until, uvicorn

DONE = ("done", "")


def text(events):
    assert events[-1] == DONE, events
    return "".join(data for kind, data in events if kind == "text")


def ask_for_refund(case):
    """Return a new order's number, and the id of the pause that asks about its refund."""
    order = str(uuid.uuid4().int % 10**12)
    (kind, pause), done = case.say(f"Refund order {order}.")
    assert (kind, done) == ("paused", DONE)
    return order, pause


def stored(service, case):
    """The case's stored state, as text."""

    async def read():
        async with open_database(service.address) as db:
            return await db.checkpointer.read_state(f"{case.tenant}/{case.customer}/{case.name}")

    return str(anyio.run(read))


def test_the_example_runs_as_it_is_on_sqlite_and_a_simulated_model(tmp_path):
    with uvicorn("support_service:create_app", tmp_path) as url, connect(url) as client:
        case = Case(client, "c7")
        order, pause = ask_for_refund(case)
        assert text(case.review(pause)) == f"Refunded 4900 cents of order {order}."
    log = (tmp_path / "log").read_text()
    assert "Model: simulated" in log and "Simulated payment: 4900" in log
    assert "Traceback" not in log and (tmp_path / "support.db").exists()


def test_words_arrive_while_the_model_is_still_writing(service, cases):
    case = cases[0]
    with ExitStack() as stack:
        with service.holding(case.customer):
            events = stack.enter_context(case.open("messages", text=f"Hold {case.customer}"))
            assert next(events) == ("text", "One moment. ")
        assert [kind for kind, _ in events] == ["text"] * 16 + ["done"]


def test_facts_reach_the_customers_other_cases_and_nobody_else(cases):
    here, there = cases
    text(here.say("My router is the RX-5400."))
    assert "RX-5400" in text(there.but(name="2").say("What is my router?"))
    assert there.show().status_code == 200
    for stranger in (there.but(tenant="globex"), there.but(customer=f"{there.customer}0")):
        assert stranger.show().status_code == 404
        assert text(stranger.say("What is my router?")) == "I have no note of it."


def test_bad_requests_are_refused_before_anything_is_stored(cases):
    case = cases[0]
    assert case.client.get(case.path).status_code == 401
    for bad, message, status in [
        (case.but(tenant="nobody"), "Hello.", 401),
        (case.but(name="a.b"), "Hello.", 422),
        (case, "", 422),
        (case, "x" * 4001, 422),
    ]:
        with pytest.raises(httpx.HTTPStatusError, match=str(status)):
            bad.say(message)
    assert case.show().status_code == 404


def test_a_reviewer_edits_a_refund_on_another_worker(service, cases):
    here, there = cases
    order, pause = ask_for_refund(here)
    assert there.show().json()["pauses"][pause]["args"] == {"order": order, "cents": 4900}
    assert here.say("Any news?") == [("error", "awaiting_review")]
    assert there.but(tenant="globex").review(pause) == [("error", "no_such_pause")]
    (kind, pause), _ = there.review(pause, args={"order": order, "cents": -1})
    assert kind == "paused" and "cents" in here.show().json()["pauses"][pause]["problem"]

    reply = text(there.review(pause, args={"order": order, "cents": 2000}))
    assert reply.startswith(f"Refunded 2000 cents of order {order}.")
    assert here.review(pause) == [("error", "no_such_pause")]
    assert service.lines(f"{order}.paid") == ["acme 2000"]


def test_a_denied_refund_is_not_paid(service, cases):
    order, pause = ask_for_refund(cases[0])
    assert "Refunded" not in text(cases[1].review(pause, approved=False))
    assert not service.lines(f"{order}.reached")


def test_two_reviewers_at_once_pay_once(service, cases):
    order, pause = ask_for_refund(cases[0])
    with ThreadPoolExecutor() as pool:
        endings = [events[-1] for events in pool.map(lambda case: case.review(pause), cases)]
    assert sorted(endings) == [DONE, ("error", "no_such_pause")]
    assert service.lines(f"{order}.paid") == ["acme 4900"]


def test_messages_to_both_workers_at_once_are_all_kept(service, cases):
    def send(index):
        return [text(cases[index].say(f"Note {index}-{n}.")) for n in range(5)]

    with ThreadPoolExecutor() as pool:
        list(pool.map(send, range(2)))
    state = stored(service, cases[0])
    assert all(state.count(f"Note {i}-{n}.") == 1 for i in range(2) for n in range(5))


def test_a_summary_is_never_streamed_to_the_customer(service, cases):
    before = len(service.lines("summaries"))
    replies = {text(cases[n % 2].say(f"Part {n}. " + "It rattles a lot. " * 200)) for n in range(8)}
    assert len(service.lines("summaries")) > before
    assert len(replies) == 1 and "Internal" not in replies.pop()


def test_a_reply_that_fails_halfway_is_discarded_and_replaced(cases):
    events = cases[0].say("Stumble.")
    assert events[:3] == [("text", "Let me look. "), ("text", "Half a "), ("discard", "Half a ")]
    assert text(events[3:]) == cases[1].show().json()["answer"]


def test_a_failure_shows_no_details_and_the_next_message_works(cases):
    events = cases[0].say("Fail.")
    assert events[-2:] == [("discard", "Half a "), ("error", "failed")]
    assert "private" not in str(events)
    assert text(cases[1].say("Hello."))


def test_what_the_sub_agent_spends_counts_towards_the_cap(cases):
    assert cases[0].say("Refund my costly kettle.") == [("error", "spend_cap")]
    assert text(cases[1].say("Hello."))


def test_a_refund_is_finished_and_saved_after_a_disconnect(service, cases):
    here, there = cases
    order, pause = ask_for_refund(here)
    with service.holding(order) as reached:
        with here.open("review", pause=pause, approved=True):
            reached()
        until(lambda: service.lines(f"{here.customer}.reviewed"))  # The request is over.
        assert not service.lines(f"{order}.paid")
    until(lambda: there.show().json()["done"])
    assert there.show().json()["answer"] == f"Refunded 4900 cents of order {order}."
    assert service.lines(f"{order}.paid") == ["acme 4900"]


def test_erasing_a_customer_leaves_nothing_of_theirs_and_all_of_the_others(service, cases):
    here, there = cases
    secret = uuid.uuid4().hex
    text(here.say(f"My router is {secret}."))
    ask_for_refund(here.but(name="2"))
    others = [here.but(tenant="globex"), here.but(customer=f"{here.customer}0")]
    for other in others:
        text(other.say("My router is the RX-5400."))

    assert there.erase().status_code == 204
    assert [here.but(name=name).show().status_code for name in "12"] == [404, 404]
    assert text(here.say("What is my router?")) == "I have no note of it."
    for other in others:
        assert other.show().status_code == 200
        assert "RX-5400" in text(other.but(name="2").say("What is my router?"))
    if "://" not in service.address:
        files = list(Path(service.address).parent.iterdir())
        assert files and not any(secret.encode() in file.read_bytes() for file in files)


def test_a_worker_that_is_killed_during_a_refund_never_causes_a_second(service, cases):
    here, there = cases
    order, pause = ask_for_refund(here)
    waiting_order, waiting_pause = ask_for_refund(here.but(name="2"))
    with service.holding(order) as reached, here.open("review", pause=pause, approved=True) as cut:
        os.kill(reached(), signal.SIGKILL)
        with pytest.raises(httpx.TransportError):
            list(cut)

    assert there.review(pause) == [("error", "no_such_pause")]
    assert text(there.say("Hello, are you there?"))
    assert "unknown" in stored(service, there)
    assert len(service.lines(f"{order}.reached")) == 1 and not service.lines(f"{order}.paid")
    assert waiting_order in text(there.but(name="2").review(waiting_pause))
