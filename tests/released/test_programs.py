"""The first release's own samples and examples, read from git, still run on today's code."""

import ast
import inspect
import json
import os
import re
import subprocess
import sys
import types

import anyio
import pytest

from tests.support import ROOT, require

RELEASE = "e34c4af"
SAMPLE = re.compile(r"^```python( no-run)?\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = "adapters agents graphs memory messages models persistence summaries tools"


def git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8")
    require(done.returncode == 0, f"this checkout lacks the commit {RELEASE}")
    return done.stdout


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES.split())])
async def test_the_samples_of_the_released_manual_run(page, tmp_path, monkeypatch, anyio_backend):
    samples = SAMPLE.findall(git("show", f"{RELEASE}:{page}"))
    assert samples
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("sample")
    monkeypatch.setitem(sys.modules, "sample", module)
    for needs_service, source in samples:
        if needs_service:
            source = "\n".join(re.findall(r"^from loom.*", source, re.MULTILINE))
        code = compile(source, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if code.co_flags & inspect.CO_COROUTINE:
            await eval(code, vars(module))
        else:  # It may start an event loop of its own.
            await anyio.to_thread.run_sync(eval, code, vars(module))


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for name in git("ls-tree", "--name-only", f"{RELEASE}:examples").split():
        (folder / name).write_text(git("show", f"{RELEASE}:examples/{name}"), encoding="utf-8")
    return folder


@pytest.fixture
def run(examples, tmp_path):
    def run(name, *arguments):
        environment = {key: value for key, value in os.environ.items() if key != "LOOM_MODEL"}
        done = subprocess.run(
            [sys.executable, examples / f"{name}.py", *arguments],
            cwd=tmp_path,
            env={**environment, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("adopt_memory", "highest average"),
        ("approval", "Paused.*Refunded 120.00"),
        ("chat_with_summary", "It is BK-20417"),
        ("demo", r"Memory[^\n]* right"),
        ("gather_and_write", r"write: Staff news: \w+ has the highest"),
        ("long_support_thread", r"1,902 messages.*RX-5400"),
        ("mcp_agent", "has the highest average tenure"),
        ("support_bot", r"Waiting for approval.*4471 is refunded.*dual-band RX-5400"),
    ],
)
def test_a_released_example_runs(run, name, expected):
    output = run(name)
    assert re.search(expected, output, re.DOTALL), output


def test_the_released_example_compacts_a_transcript(run, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": "Hi"}]))
    assert "Window: 1 messages" in run("compact_transcript", "chat.json")
