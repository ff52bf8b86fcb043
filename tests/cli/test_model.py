"""`loom replay --model`, against a scripted server on loopback."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from loom.message import to_openai
from tests.cli.test_replay import history

OPTIONS = ("--budget=1500", "--model=openai-chat:reader", "--samples=3")


def read_the_window(body):
    """A simulated model. It makes the recorded call if the window holds its id, or else recalls."""
    results = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    newest = int(re.search(r"ORD-(\d+)", results[-1])[1])
    order = f"ORD-{max(newest - 8, 0):04}"
    name, args = "read", {"order": order}
    if order not in json.dumps(body["messages"]):
        name, args = "recall", {"query": "order"}
    call = {
        "id": "x",
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(args)},
    }
    message = {"role": "assistant", "content": None, "tool_calls": [call]}
    return 200, {"choices": [{"message": message, "finish_reason": "tool_calls"}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        status, answer = self.server.answer(body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        with suppress(ConnectionError):  # After a fatal error the command hangs up.
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as made:
        made.bodies, made.answer = [], read_the_window
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{made.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=made.serve_forever, args=(0.01,)).start()
        yield made
        made.shutdown()


@pytest.fixture
def path(save):
    return save(to_openai(history()))


@pytest.mark.parametrize("answer", [b"", b"\n", b"n\n"])
def test_nothing_is_sent_without_a_yes(loom, server, path, answer):
    ran = loom("replay", path, *OPTIONS, stdin=answer)
    assert re.search(r"18 requests with about [\d,]+ tokens .* openai-chat:reader", ran.err)
    assert (ran.code, server.bodies) == (2, []) and "Nothing was sent" in ran.err


def test_answers_are_scored_for_each_policy(loom, server, path):
    ran = loom("replay", path, *OPTIONS, "--json", "--yes")
    scores = json.loads(ran.out)["model"]["policies"]
    assert (ran.code, len(server.bodies)) == (0, 18)
    assert scores["everything"]["right"] == 3 and scores["trim to half"]["looked_up"] > 0
    assert all(score["right"] + score["looked_up"] == 3 for score in scores.values())
    read, recall = (tool["function"] for tool in server.bodies[0]["tools"])
    assert read["parameters"]["properties"] == {"order": {"type": "string"}}
    assert recall["name"] == "recall"


def test_the_table_and_the_page_show_the_scores(loom, server, path):
    ran = loom("replay", path, *OPTIONS, "--html=page.html", stdin=b"y\n")
    assert re.search(r"Everything +3 of 3", ran.out)
    assert "<td>Everything</td><td>3 of 3</td>" in Path("page.html").read_text("utf-8")


def test_a_window_that_the_model_rejects_is_counted_and_the_rest_go_on(loom, server, path):
    error = 400, {"error": {"message": "Too many messages."}}
    server.answer = lambda body: error if len(body["messages"]) > 22 else read_the_window(body)
    ran = loom("replay", path, *OPTIONS, "--json", "--yes")
    assert ran.code == 0 and "Too many messages." in ran.err
    assert json.loads(ran.out)["model"]["policies"]["everything"]["failed"] > 0


def test_a_bad_key_stops_the_asking(loom, server, path):
    server.answer = lambda body: (401, {"error": {"message": "Bad key."}})
    ran = loom("replay", path, *OPTIONS, "--yes")
    assert ran.code == 2 and "Bad key." in ran.err and len(server.bodies) <= 4


def test_a_history_that_never_compacts_asks_nothing(loom, server, path):
    ran = loom("replay", path, "--budget=99999", "--model=openai-chat:reader")
    assert (ran.code, server.bodies) == (0, []) and "was not asked" in ran.out


def test_a_wrong_name_is_refused(loom, path):
    assert "provider:model" in loom("replay", path, "--budget=9", "--model=reader").err
