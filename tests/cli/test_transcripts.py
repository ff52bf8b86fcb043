import json
import subprocess
import sys

import pytest

from loom.cli import _files
from loom.cli._transcripts import read_transcripts
from loom.message import (
    Assistant,
    System,
    ToolCall,
    ToolResult,
    ToolSpec,
    User,
    to_anthropic,
    to_gemini,
    to_openai,
    to_openai_responses,
)

HISTORY = (
    System("Be brief."),
    User("Où est\u2028A7?"),
    Assistant([ToolCall("c1", "find", {"order": "A7"})]),
    ToolResult("Oslo", "c1"),
    Assistant("In Oslo."),
)
CHAT = to_openai(HISTORY)
SCHEMA = {"type": "object"}
FIND = {"name": "find", "description": "Finds."}


def lines(values, end="\n"):
    return "".join(json.dumps(value, ensure_ascii=False) + end for value in values)


@pytest.mark.parametrize(
    ("format", "body", "tool"),
    [
        ("openai", {"messages": CHAT}, {"function": FIND | {"parameters": SCHEMA}}),
        ("anthropic", to_anthropic(HISTORY), FIND | {"input_schema": SCHEMA}),
        ("gemini", to_gemini(HISTORY), {"functionDeclarations": [FIND | {"parameters": SCHEMA}]}),
        (
            "openai-responses",
            {"instructions": "Be brief.", "input": to_openai_responses(HISTORY[1:])},
            FIND | {"parameters": SCHEMA},
        ),
    ],
)
def test_each_format_is_recognised_with_or_without_its_body(save, format, body, tool):
    [whole] = read_transcripts(save(body | {"tools": [tool, {"type": "web_search"}]})).transcripts
    assert (whole.format, whole.messages()) == (format, HISTORY)
    assert whole.tools() == [ToolSpec("find", "Finds.", SCHEMA)]
    [bare] = read_transcripts(save(lines(whole.items))).transcripts
    assert (bare.format, bare.messages()[-4:]) == (format, HISTORY[1:])


LAYOUTS = {
    "list": (json.dumps(CHAT, indent=2), 1),
    "message a line": (lines(CHAT), 1),
    "BOM, CRLF and blank lines": ("\ufeff\r\n" + lines(CHAT, "\r\n \r\n"), 1),
    "UTF-16": (lines(CHAT).encode("utf-16"), 1),
    "indented messages": ("\n".join(json.dumps(message, indent=1) for message in CHAT), 1),
    "conversation a line": (lines([CHAT, {"id": 7, "messages": CHAT}]), 2),
    "files joined": (("\ufeff" + lines([CHAT])) * 2, 2),
    "list of bodies": (json.dumps([{"messages": CHAT}] * 2), 2),
    "list of lists": (json.dumps([CHAT] * 2), 2),
    "batch file": (lines([{"custom_id": "a", "body": {"messages": CHAT}}]), 1),
}


@pytest.mark.parametrize(("text", "count"), LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_reads_the_same_and_is_written_back(save, text, count):
    source = read_transcripts(save(text))
    assert [transcript.messages() for transcript in source.transcripts] == [HISTORY] * count
    again = read_transcripts(save(source.to_text()))
    assert [value.data for value in again.values] == [value.data for value in source.values]


DAMAGED = {
    "empty": (" \n", "is empty"),
    "cut short": (lines(CHAT)[:-9], "line 5, column 34: the JSON stops"),
    "bad line": (lines(CHAT[:2]) + "{'role': 1}\n", "line 3, column 2: this is not valid JSON"),
    "latin-1": (b'\n[{"role": "user", "content": "\xe9"}]', "line 2: this is not UTF-8"),
    "repeated key": ('{"messages": [], "messages": []}', "'messages' twice"),
    "two histories": ({"messages": CHAT, "contents": []}, "both `messages` and `contents`"),
    "other data": ({"turns": CHAT}, "the keys 'turns'"),
    "stray value": ([*CHAT, 4], "message 5 should be an object"),
    "mixed lines": (lines([CHAT[0], CHAT]), "line 2: expected a message"),
    "mixed formats": ([*CHAT, {"parts": []}], "message 5 is in the gemini format"),
    "unknown role": ([{"role": "robot", "content": "x"}], "message 0: the role 'robot'"),
    "deep": ("[" * 101 + "]" * 101, "limit of 100 levels"),
    "very deep": ("[" * 1_000_000, "limit of 100 levels"),
    "huge number": ("[" + "9" * 5000 + "]", "line 1"),
}


@pytest.mark.parametrize(("data", "message"), DAMAGED.values(), ids=DAMAGED)
def test_damage_is_named_with_its_place(loom, save, data, message):
    ran = loom("check", save(data))
    assert ran.code == 2 and "chat.json" in ran.err and message in ran.err


def test_a_format_that_the_file_contradicts_is_refused(loom, save):
    ran = loom("check", save(CHAT), "--format", "anthropic", "--fix", "-")
    assert (ran.code, ran.out) == (2, "") and "message 2 is in the openai format" in ran.err


def test_a_missing_or_oversized_file_is_refused(loom, save, monkeypatch):
    assert "Cannot read nope.json: No such file" in loom("check", "nope.json").err
    monkeypatch.setattr(_files, "MAX_BYTES", 50)
    assert "larger than the limit" in loom("check", save(CHAT)).err


def test_the_module_runs_on_standard_input():
    command = [sys.executable, "-m", "loom", "check", "-"]
    ran = subprocess.run(command, input=lines(CHAT).encode("utf-8-sig"), capture_output=True)
    assert ran.returncode == 0 and b"standard input: no problems" in ran.stdout


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['typer'] = None; from loom.cli import main; main()"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert ran.returncode == 2 and "`cli` extra" in ran.stderr and "Traceback" not in ran.stderr
