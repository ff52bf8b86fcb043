"""The examples, run as users run them: as scripts, from another folder."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from tests.support import ROOT, SHARED

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "LOOM_MODEL"}


@pytest.fixture
def run(tmp_path):
    def run(*arguments, expect=(0,)):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True
        )
        assert done.returncode in expect, done.stderr
        return done

    return run


def example(name):
    return ROOT / "examples" / f"{name}.py"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("chat_with_summary", r"Summarized: .*It is BK-20417"),
        ("long_support_thread", r"1,902 messages. Largest prompt: 3,[0-4]\d\d tokens.*RX-5400"),
        ("adopt_memory", r"134 messages, of which the last request held \d\d?\..*highest average"),
        ("mcp_agent", r"has the highest average tenure"),
        ("gather_and_write", r"write: Staff news: \w+ has the highest.*from 3 messages"),
        ("support_bot", r"Waiting for approval.*4471 is refunded.*router: the dual-band RX-5400"),
        ("demo", r"trimming[^\n]*none in 200.*ledger[^\n]* 0  right.*Memory[^\n]* 0  right"),
        ("demo", r"model calls.*\ncode +2 [^\n]* 0  right"),
    ],
)
def test_the_example_runs_on_its_simulated_model_and_says_so(run, name, expected):
    output = run(example(name)).stdout
    assert "simulated" in output and re.search(expected, output, re.DOTALL), output


def test_an_example_uses_the_model_that_the_environment_names(run, monkeypatch):
    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            model = json.loads(self.rfile.read(int(self.headers["content-length"])))["model"]
            message = {"role": "assistant", "content": f"Hello from {model}."}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
            )

    with HTTPServer(("127.0.0.1", 0), Server) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setitem(ENVIRONMENT, "LOOM_MODEL", "openai-chat:tiny")
        monkeypatch.setitem(
            ENVIRONMENT, "OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}"
        )
        output = run(example("gather_and_write")).stdout
        server.shutdown()
    assert "write: Hello from tiny." in output and "simulated" not in output


@pytest.mark.parametrize(("name", "count"), [("support", 200), ("coding", 18)])
def test_every_recorded_transcript_is_compacted(run, corpus, name, count):
    output = run(example("compact_transcript"), SHARED / f"corpus/{name}.jsonl", "--budget", 4000)
    sizes = re.findall(
        r"^Window: \d+ messages, ([\d,]+) tokens\nLedger", output.stdout, re.MULTILINE
    )
    assert len(sizes) == count and all(int(size.replace(",", "")) <= 4000 for size in sizes)


def test_a_transcript_is_read_as_windows_saves_it_and_a_damaged_one_is_named(run, tmp_path):
    text = json.dumps([{"role": "user", "content": "Hi"}], indent=2).replace("\n", "\r\n")
    (tmp_path / "chat.json").write_bytes(text.encode("utf-8-sig"))
    assert "Window: 1 messages" in run(example("compact_transcript"), "chat.json").stdout
    (tmp_path / "chat.json").write_text(text[:-4])
    assert "line" in run(example("compact_transcript"), "chat.json", expect=(1,)).stderr


# Runs the bot, and kills it just before or just after its nth save.
KILLER = """
import os, runpy, signal, sys
from loom.graph._thread import ThreadWriter

moment, script = int(sys.argv[1]), sys.argv[2]

def tick():
    global moment
    if (moment := moment - 1) == 0:
        os.kill(os.getpid(), signal.SIGKILL)

def watched(save):
    async def saving(*args, **kwargs):
        tick()
        saved = await save(*args, **kwargs)
        tick()
        return saved
    return saving

ThreadWriter.open, ThreadWriter.save = watched(ThreadWriter.open), watched(ThreadWriter.save)
sys.argv = sys.argv[2:]
sys.path.insert(0, os.path.dirname(script))
runpy.run_path(script, run_name="__main__")
"""


def test_the_support_bot_never_refunds_twice_wherever_it_is_killed(tmp_path):
    steps = [("say", "c7/1", "Refund order 4471."), ("approve", "c7/1")]

    def attempt(case):
        victim, moment = case
        folder = tmp_path / f"{victim}-{moment}"
        folder.mkdir()

        def bot(*arguments, kill_at=0):
            command = [
                sys.executable,
                "-c",
                KILLER,
                str(kill_at),
                example("support_bot"),
                *arguments,
            ]
            return subprocess.run(
                command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True
            )

        if victim:
            bot(*steps[0])
        killed = bot(*steps[victim], kill_at=moment).returncode == -signal.SIGKILL
        if "no thread" in (last := bot("resume")).stderr:
            last = bot(*steps[0])
        if "Waiting for approval" in last.stdout:
            last = bot(*steps[1])
        payments = folder / "refunds.txt"
        return killed, len(payments.read_text().split()) if payments.exists() else 0, last.stdout

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(attempt, [(v, m) for v in (0, 1) for m in range(1, 12)]))
    for killed in ([o[0] for o in outcomes[:11]], [o[0] for o in outcomes[11:]]):
        assert all(killed[:8]) and not killed[-1], "every save of both steps must be reached"
    for _, refunds, output in outcomes:
        assert (refunds == 1 and "is refunded" in output) or (refunds <= 1 and "unknown" in output)
    assert {refunds for _, refunds, output in outcomes if "unknown" in output} == {0, 1}
