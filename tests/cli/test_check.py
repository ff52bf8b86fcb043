import copy
import json
import random
import re
from pathlib import Path

import pytest

from loom.cli._check import run
from loom.cli._errors import CommandError
from loom.cli._fix import fix_transcript
from loom.cli._formats import Format
from loom.cli._rules import findings
from loom.cli._transcripts import Transcript
from tests.support import read_corpus

FUNCTION = {"name": "find", "arguments": "{}"}
ASK = {"role": "user", "content": "Where is A7?"}
SAY = {"role": "assistant", "content": "One moment."}


def chat_call(*ids):
    calls = [{"id": id, "type": "function", "function": FUNCTION} for id in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def chat_result(id, content="Oslo"):
    return {"role": "tool", "tool_call_id": id, "content": content}


def item_call(id, /, **more):
    return {"type": "function_call", "call_id": id, **FUNCTION, **more}


def item_result(id):
    return {"type": "function_call_output", "call_id": id, "output": "Oslo"}


def claude(role, *blocks):
    return {"role": role, "content": list(blocks)}


def use(id):
    return {"type": "tool_use", "id": id, "name": "find", "input": {}}


def used(id, **more):
    return {"type": "tool_result", "tool_use_id": id, "content": "Oslo", **more}


def text(words):
    return {"type": "text", "text": words}


def turn(role, *parts):
    return {"role": role, "parts": list(parts)}


def gemini_call(**more):
    return {"functionCall": {"name": "find", "args": {}, **more}, "thoughtSignature": "c2ln"}


def gemini_result(**more):
    return {"functionResponse": {"name": "find", "response": {"output": "Oslo"}, **more}}


IMAGE = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "e"}
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": ""}
ROUND = [claude("assistant", use("a")), claude("user", used("a"))]
GEMINI_ASK = turn("user", {"text": "Where is A7?"})
GEMINI_CALL = turn("model", gemini_call())
GEMINI_RESULT = turn("user", gemini_result())

REJECTED = {
    "chat: orphan": ([ASK, chat_result("a")], [1]),
    "chat: unanswered": ([ASK, chat_call("a", "b"), chat_result("a"), ASK], [1]),
    "chat: ends on a call": ([ASK, chat_call("a")], [1]),
    "chat: late": ([ASK, chat_call("a"), ASK, chat_result("a")], [1, 3]),
    "chat: twice": ([ASK, chat_call("a"), chat_result("a"), chat_result("a")], [3]),
    "chat: aborted": ([ASK, {"role": "assistant", "content": None}, ASK], [1]),
    "chat: no calls": ([ASK, SAY | {"tool_calls": []}], [1]),
    "chat: long id": ([ASK, chat_call("a" * 65), chat_result("a" * 65)], [1]),
    "chat: image result": ([ASK, chat_call("a"), chat_result("a", [IMAGE])], [2]),
    "responses: unanswered": ([ASK, SAY, item_call("a"), item_call("b"), item_result("a")], [3]),
    "responses: orphan": ([ASK, item_result("a")], [1]),
    "responses: item id": ([ASK, item_call("a", id="x"), item_result("a")], [1]),
    "responses: repeated id": (
        [ASK, *(item_call(id, id="fc_1") for id in "ab"), item_result("a"), item_result("b")],
        [2],
    ),
    "responses: lone reasoning": ([ASK, REASONING, ASK], [1]),
    "responses: unstored": (
        {
            "store": False,
            "input": [ASK, REASONING | {"encrypted_content": None}, SAY | {"id": "m"}],
        },
        [1],
    ),
    "anthropic: unanswered": ({"system": "Hi.", "messages": [ASK, ROUND[0], ASK]}, [1]),
    "anthropic: orphan": ([ASK, SAY, claude("user", used("a"), text("And?"))], [2]),
    "anthropic: text first": ([ASK, ROUND[0], claude("user", text("So"), used("a"))], [2]),
    "anthropic: reused id": ([ASK, *ROUND, *ROUND], [3]),
    "anthropic: odd id": ([ASK, claude("assistant", use("a.b")), claude("user", used("a.b"))], [1]),
    "anthropic: empty": ([ASK, claude("assistant", text(" ")), ASK, *ROUND], [1]),
    "anthropic: unsigned": ([ASK, claude("assistant", THOUGHT, use("a")), ROUND[1]], [1]),
    "anthropic: system": ({"messages": [{"role": "system", "content": "Hi."}, ASK, *ROUND]}, [0]),
    "anthropic: bare system": ([{"role": "system", "content": "Hi."}, ASK, *ROUND], [0]),
    "anthropic: server call": ([ASK, claude("assistant", SEARCH, text("Hm.")), ASK], [1]),
    "anthropic: server result": ([ASK, claude("assistant", FOUND, text("Hm.")), ASK], [1]),
    "gemini: too few": ([GEMINI_ASK, turn("model", *[gemini_call()] * 2), GEMINI_RESULT], [1]),
    "gemini: split": (
        [GEMINI_ASK, turn("model", *[gemini_call()] * 2), GEMINI_RESULT, GEMINI_RESULT],
        [1, 3],
    ),
    "gemini: no id": ([GEMINI_ASK, turn("model", gemini_call(id="a")), GEMINI_RESULT], [1, 2]),
    "gemini: opens on a call": ([GEMINI_CALL, GEMINI_RESULT, GEMINI_ASK], [0]),
    "gemini: after the model": (
        [GEMINI_ASK, turn("model", {"text": "Hm."}), GEMINI_CALL, GEMINI_RESULT],
        [2],
    ),
    "gemini: role": ([GEMINI_ASK, turn("assistant", {"text": "Hm."}), GEMINI_ASK], [1]),
    "gemini: response": ([GEMINI_ASK, GEMINI_CALL, turn("user", gemini_result(response="x"))], [2]),
    "gemini: signature only": ([GEMINI_ASK, turn("model", {"thoughtSignature": "c2ln"})], [1]),
    "gemini: unsigned": (
        {
            "model": "gemini-3-pro",
            "contents": [
                GEMINI_ASK,
                turn("model", {"functionCall": {"name": "find"}}),
                GEMINI_RESULT,
            ],
        },
        [1],
    ),
}
ACCEPTED = {
    "chat: reused ids": [ASK, *[chat_call("a"), chat_result("a")] * 2],
    "chat: empty text": [ASK, SAY | {"content": ""}, ASK],
    "responses: late": [ASK, item_call("a"), ASK, item_result("a")],
    "responses: stored call": {"previous_response_id": "r", "input": [item_result("a")]},
    "responses: text": {"input": "Hello"},
    "anthropic: neighbours": [ASK, ROUND[0], SAY, ROUND[1], ASK, SAY],
    "anthropic: running": [
        ASK,
        ROUND[0],
        claude("user", used("a", status="running")),
        SAY,
        ROUND[1],
    ],
    "gemini: greeting": [turn("model", {"text": "Hello."}), GEMINI_ASK],
}


def blamed(output):
    return [int(index) for index in re.findall(r"message (\d+): (?!note)", output)]


@pytest.mark.parametrize(("data", "indices"), REJECTED.values(), ids=REJECTED)
def test_a_fault_is_named_by_the_files_index_and_mended(loom, save, data, indices):
    path = save(data)
    ran = loom("check", path)
    assert (ran.code, blamed(ran.out)) == (1, indices)
    assert loom("check", path, "--fix", "out.json").code == 0
    assert loom("check", "out.json", "--format", re.search(r"as (\S+)\.", ran.out)[1]).code == 0
    mended = Path("out.json").read_text()
    assert type(json.loads(mended)) is type(data) and "Where is A7?" in mended
    assert json.loads(Path(path).read_text()) == data


@pytest.mark.parametrize("data", ACCEPTED.values(), ids=ACCEPTED)
def test_what_the_provider_allows_passes_and_is_copied_as_it_is(loom, save, data):
    assert loom("check", save(data)).code == 0
    assert json.loads(loom("check", save(data), "--fix", "-").out) == data


def test_a_late_result_moves_back_and_the_rest_of_the_file_stays(loom, save):
    body = {"model": "m", "messages": [ASK | {"name": "al"}, chat_call("a"), ASK, chat_result("a")]}
    ran = loom("check", save(f"{json.dumps([ASK])}\n{json.dumps(body)}"), "--fix", "-")
    assert "line 2: message 1" in ran.err
    first, call, second, result = body["messages"]
    assert list(map(json.loads, ran.out.splitlines())) == [
        [ASK],
        {"model": "m", "messages": [first, call, result, second]},
    ]


def test_a_fault_that_no_edit_can_mend_still_fails(loom, save):
    ran = loom("check", save([chat_result("a")]), "--fix", "out.json")
    assert ran.code == 1 and "not mended" in ran.out and "no messages" in ran.out


def test_plain_text_that_only_anthropic_rejects_gets_a_note(loom, save):
    path = save([ASK, SAY | {"content": ""}, ASK])
    assert "message 1: note: with --format anthropic" in loom("check", path).out
    assert loom("check", path, "--format", "anthropic").code == 1


def test_the_transcript_is_never_overwritten(loom, save):
    path = save([chat_result("a")])
    assert "the transcript itself" in loom("check", path, "--fix", "./chat.json").err
    assert json.loads(Path(path).read_text()) == [chat_result("a")]


def test_control_codes_do_not_reach_the_terminal(loom, save):
    trap = "\x1b]0;x\x07\x9b\u202e\ud800[red]"
    ran = loom("check", save({"id": trap, "messages": [ASK, chat_call(trap)]}), "--fix", "out.json")
    assert ran.out.replace("\n", "").isprintable() and "[red]" in ran.out
    assert json.loads(Path("out.json").read_text())["id"] == trap


RECORDINGS = {
    "openai_chat": (Format.OPENAI, "messages"),
    "openai_responses": (Format.RESPONSES, "input"),
    "anthropic": (Format.ANTHROPIC, "messages"),
    "gemini": (Format.GEMINI, "contents"),
}


def accepted_requests(name):
    format, key = RECORDINGS[name]
    bodies = [row["request"] for row in read_corpus(f"wire/{name}.jsonl") if row["status"] == 200]
    return [Transcript(name, b[key], b, format) for b in bodies if isinstance(b.get(key), list)]


def problems(transcript):
    return [finding.reason for finding in findings(transcript) if finding.certain]


@pytest.mark.parametrize("name", RECORDINGS)
def test_no_request_that_a_provider_accepted_is_blamed(name):
    assert [reason for sent in accepted_requests(name) for reason in problems(sent)] == []


@pytest.mark.parametrize("name", RECORDINGS)
def test_recordings_with_a_message_lost_repeated_or_moved_are_mended(name):
    chance = random.Random(1)
    for original in accepted_requests(name) * 4:
        transcript = copy.deepcopy(original)
        transcript.body.pop("thinking", None)
        items = transcript.items
        if len(items) < 3 or '"compaction"' in json.dumps(items):
            continue
        taken = items.pop(chance.randrange(1, len(items)))
        for _ in range(chance.randrange(3)):
            items.insert(chance.randint(0, len(items)), copy.deepcopy(taken))
        fix_transcript(transcript)
        assert problems(transcript) == []


def places(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.mark.parametrize("case", REJECTED)
def test_a_wrong_type_anywhere_gives_a_message_and_no_crash(case, save, capsys):
    text = json.dumps(REJECTED[case][0])
    for number in range(len(list(places(json.loads(text))))):
        for wrong in (None, 1, "x", [[]], {"a": {}}):
            data = json.loads(text)
            holder, key = list(places(data))[number]
            holder[key] = wrong
            try:
                run(save(data), format=None, fix="-")
            except CommandError as error:
                assert "chat.json" in str(error)


@pytest.mark.parametrize("data", [{"city": "Oslo"}, [{"city": "Oslo"}], [1], 0])
def test_a_tools_bare_data_becomes_json_text(data):
    transcript = Transcript("t", [ASK, chat_call("c"), chat_result("c", data)], {})
    assert [finding.index for finding in findings(transcript)] == [2]
    fix_transcript(transcript)
    assert json.loads(transcript.items[2]["content"]) == data


def test_a_budget_is_turned_off_where_the_opening_thought_is_gone():
    items = [ASK, claude("assistant", use("c")), claude("user", used("c"))]
    body = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    fix_transcript(transcript := Transcript("t", items, body, Format.ANTHROPIC))
    assert (findings(transcript), body) == ([], {"thinking": {"type": "disabled"}})


LOSSES = {
    "a stray result": ([ASK, chat_result("x", "Kept nowhere.")], "message 1, 'Kept nowhere.'"),
    "an empty stray result": ([ASK, chat_result("x", "")], "message 1, an empty result"),
    "a stray twin": (
        [ASK, chat_result("x", "ok"), chat_call("a"), chat_result("a", "ok")],
        "message 1, 'ok'",
    ),
    "an empty reply": ([ASK, {"role": "assistant"}, ASK], "message 1, an empty message"),
    "unsigned thinking": (
        {
            "system": "s",
            "messages": [ASK, claude("assistant", {"type": "thinking", "thinking": "Hm."})],
        },
        "message 1, 'Hm.'",
    ),
}


@pytest.mark.parametrize(("data", "loss"), LOSSES.values(), ids=LOSSES)
def test_a_fix_says_what_it_left_out(loom, save, data, loss):
    ran = loom("check", save(data), "--fix", "out.json")
    assert re.findall(r"left out: .*: from (.*)", ran.out) == [loss]
    assert "lacks all or part of 1 message" in ran.out


@pytest.mark.parametrize(
    "data",
    [
        [ASK, chat_call("a"), ASK, chat_result("a")],
        [ASK, chat_call("a" * 99), chat_result("a" * 99, {"city": 'Os"lo'})],
        {"system": "s", "messages": [{"role": "system", "content": "Be brief."}, ASK]},
    ],
)
def test_a_fix_that_only_moves_or_rewords_claims_no_loss(loom, save, data):
    ran = loom("check", save(data), "--fix", "out.json")
    assert "1 of 1" in ran.out and "left out" not in ran.out
