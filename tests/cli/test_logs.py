"""Logs of agents and frameworks. The fixtures are made up, in the layouts that real files have."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from loom.cli._errors import CommandError
from loom.cli._rules import findings
from loom.cli._transcripts import read_transcripts
from loom.message import Image, ToolCall, ToolResult
from tests.cli.test_check import places
from tests.support import SHARED, require

STORY = ["user: Where is A7?", "assistant: find(c1)", "tool: Oslo", "assistant: In Oslo."]


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def told(path):
    """Each conversation of a file, with a short line for each message."""

    def line(message):
        calls = [f"{b.name}({b.id})" for b in message.content if type(b) is ToolCall]
        return f"{message.role}: {' '.join(filter(None, [message.text, *calls]))}"

    return [list(map(line, log.messages())) for log in read_transcripts(path).transcripts]


def sample(name):
    path = SHARED / "repro/files" / name
    require(path.exists(), "../shared/repro is absent")
    return path


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("codex.jsonl", "line 5: the tool call 'call_1' to 'shell' has no result"),
        ("pydantic_ai.json", "message 1: the tool call 'c1' to 'ls' has no result"),
        ("claude_code.jsonl", None),
        ("langchain.json", None),
        ("otel.json", None),
    ],
)
def test_each_sample_has_two_requests_and_its_stated_problem(loom, name, problem):
    report = json.loads(loom("replay", sample(name), "--budget=4000", "--json").out)
    assert report["policies"]["memory"]["requests"] == 2
    ran = loom("check", sample(name))
    assert ran.code == bool(problem) and (problem or "no problems") in ran.out
    ran = loom("check", sample(name), "--fix", "out.json")
    assert ran.code == 2 and "cannot write" in ran.err and not Path("out.json").exists()


def assert_refused(loom, path):
    for command in (["check"], ["check", "--fix=out.json"], ["replay", "--budget=4000"]):
        ran = loom(*command, path)
        assert (ran.code, ran.out) == (2, "") and "Loom reads these formats" in ran.err
    assert not Path("out.json").exists()


@pytest.mark.parametrize("name", ["other_parts.json", "other_nested.jsonl", "bedrock.json"])
def test_each_sample_of_another_format_is_refused(loom, name):
    assert_refused(loom, sample(name))


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "parts": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": [{"type": "tool-call", "toolCallId": "c"}]},
        {"role": "assistant", "content": [{"type": "toolCall", "id": "c"}]},
        {"role": "assistant", "content": [{"type": "tool_call", "id": "c"}]},
        {"role": "assistant", "content": "", "toolCalls": [{"id": "c"}]},
        {"role": "assistant", "content": {"content_type": "text", "parts": ["Hi"]}},
        {"role": "assistant", "text": "Hi"},
        {"role": "toolResult", "content": "Hi"},
        {"type": "tool_call", "call_id": "c"},
        {"type": "user_input", "text": "Hi"},
        {"from": "human", "value": "Hi"},
    ],
    ids=str,
)
def test_a_look_alike_is_refused(loom, save, message):
    assert_refused(loom, save([message]))
    assert_refused(loom, save(lines([message] * 2)))


def claude(id, parent, content, reply=None, **more):
    role = "assistant" if reply else "user"
    message = {"role": role, "content": content} | ({"id": reply} if reply else {})
    record = {"type": role, "uuid": id, "parentUuid": parent, "sessionId": "s", "message": message}
    return record | more


def use(id):
    return [{"type": "tool_use", "id": id, "name": "find", "input": {}}]


def used(id, text="Oslo"):
    return [{"type": "tool_result", "tool_use_id": id, "content": text}]


CLAUDE = [
    {"type": "summary", "summary": "A parcel", "leafUuid": "elsewhere"},
    claude("a", None, "Where is A7?"),
    claude("b", "a", [{"type": "thinking", "thinking": "Look.", "signature": "s"}], "m1"),
    claude("c", "b", use("c1"), "m1"),
    {"type": "progress", "uuid": "p", "parentUuid": "c", "sessionId": "s"},
    claude("d", "p", used("c1")),
    claude("e", "d", [{"type": "text", "text": "In Oslo."}], "m2"),
]


def test_parallel_calls_on_sibling_branches_are_one_exchange(loom, save):
    path = save(
        lines(
            [
                *CLAUDE[:4],
                claude("f", "c", use("c2"), "m1"),
                claude("g", "c", used("c1")),
                claude("h", "f", "A reminder.", isMeta=True),
                claude("i", "h", used("c2", "Rome")),
                claude("j", "i", "Both found.", "m2"),
            ]
        )
    )
    middle = ["assistant: find(c1) find(c2)", "tool: Oslo", "tool: Rome", "user: A reminder."]
    assert told(path) == [[STORY[0], *middle, "assistant: Both found."]]
    assert loom("check", path).out.count("\n") == 1


def test_a_side_chain_is_a_conversation_of_its_own(save):
    side = [
        claude("x", None, "Look it up.", isSidechain=True),
        claude("y", "x", "Done.", "m9", isSidechain=True),
    ]
    path = save(lines([*CLAUDE[:4], *side, *CLAUDE[4:]]))
    assert told(path) == [STORY, ["user: Look it up.", "assistant: Done."]]


def test_rewinds_errors_and_repeated_lines_are_left_out_and_queued_input_is_kept(loom, save):
    queued = {"type": "queued_command", "prompt": "Quickly."}
    rest = [
        claude("f", "e", "Cancel it."),
        claude("g", "f", use("c2"), "m3"),
        claude("h", "e", "Keep it."),
        claude("i", "h", "API Error", "m4", isApiErrorMessage=True),
        {"type": "attachment", "uuid": "j", "parentUuid": "i", "attachment": queued},
    ]
    path = save(lines([*CLAUDE, *CLAUDE, *rest]))
    assert told(path) == [[*STORY, "user: Keep it.", "user: Quickly."]]
    assert "Left out 2 lines on branches" in loom("check", path).out


@pytest.mark.parametrize("logical_parent", ["e", "not in the file", "h"])
def test_claude_codes_summary_is_read_only_where_the_originals_are_absent(save, logical_parent):
    boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "f", "sessionId": "s"}
    after = [
        boundary | {"parentUuid": None, "logicalParentUuid": logical_parent},
        claude("g", "f", "Summary.", isCompactSummary=True),
        claude("h", "g", "Thanks."),
    ]
    assert told(save(lines(CLAUDE + after))) == [[*STORY, "user: Thanks."]]
    assert told(save(lines(after))) == [["user: Summary.", "user: Thanks."]]


def test_parents_that_form_a_loop_end_the_walk(save):
    path = save(lines([claude("a", "b", "Hi"), claude("b", "a", "Hello.", "m")]))
    assert told(path) == [["user: Hi", "assistant: Hello."]]


def codex(kind="response_item", **payload):
    return {"timestamp": "2026-01-01T00:00:00Z", "type": kind, "payload": payload}


def said(role, text):
    kind = "output_text" if role == "assistant" else "input_text"
    return codex(type="message", role=role, content=[{"type": kind, "text": text}])


CODEX = [
    codex("session_meta", id="s", instructions="Repeated in a user message."),
    said("user", "Where is A7?"),
    codex("event_msg", type="user_message", message="Where is A7?"),
    codex(type="ghost_snapshot", ghost_commit={}),
    codex(type="reasoning", summary=[], content=None, encrypted_content="x"),
    codex(type="function_call", name="find", arguments="{}", call_id="c1"),
    codex(type="function_call_output", call_id="c1", output="Oslo"),
    said("assistant", "In Oslo."),
]


def test_codex_compactions_and_rollbacks(loom, save):
    compacted = codex("compacted", replacement_history=[said("user", "Summary.")["payload"]])
    rest = [
        said("user", "Cancel it."),
        said("user", "<turn_aborted>Stopped.</turn_aborted>"),
        codex("event_msg", type="thread_rolled_back", num_turns=1),
        said("user", "Thanks."),
    ]
    path = save(lines([*CODEX, compacted, *rest]))
    assert told(path) == [[*STORY, "user: Thanks."]]
    ran = loom("replay", path, "--budget=999", "--json")
    assert "compacted 1 time" in ran.err and "1 turn that the user rolled back" in ran.err
    assert told(save(lines([CODEX[0], compacted]))) == [["user: Summary."]]


def test_an_early_rollout_with_a_local_shell(save):
    header = [{"id": "s", "timestamp": "t", "instructions": None}, {"record_type": "state"}]
    shell = {"type": "local_shell_call", "call_id": "c1", "action": {"command": ["ls"]}}
    output = {"type": "function_call_output", "call_id": "c1", "output": {"content": "Oslo"}}
    path = save(lines([*header, CODEX[1]["payload"], shell, output]))
    assert told(path) == [[STORY[0], "assistant: shell(c1)", "tool: Oslo"]]


def test_joined_rollouts_are_several_conversations(save):
    other = codex("session_meta", id="t", base_instructions={"text": "Be brief."})
    assert told(save(lines([*CODEX, other, *CODEX[1:]]))) == [STORY, ["system: Be brief.", *STORY]]


def otel(role, *parts):
    return {"role": role, "parts": list(parts)}


def text(content):
    return {"type": "text", "content": content}


TURNS = [
    otel("user", text("Where is A7?")),
    otel("assistant", {"type": "tool_call", "id": "c1", "name": "find", "arguments": {}}),
    otel("tool", {"type": "tool_call_response", "id": "c1", "response": "Oslo"}),
    otel("assistant", text("In Oslo.")),
]


def span(start, request, reply=None, trace="t", operation="chat"):
    attributes = {"gen_ai.operation.name": operation, "gen_ai.input.messages": json.dumps(request)}
    if reply:
        attributes["gen_ai.output.messages"] = json.dumps([reply])
    return {
        "trace_id": trace,
        "span_id": f"s{start}",
        "start_time": start,
        "attributes": attributes,
    }


SPANS = [span(9, TURNS[:1], TURNS[1]), span(10, TURNS[:3], TURNS[3])]


def otlp(spans):
    written = [
        {
            "traceId": each["trace_id"],
            "startTimeUnixNano": str(each["start_time"]),
            "attributes": [
                {"key": key, "value": {"stringValue": value}}
                for key, value in each["attributes"].items()
            ],
        }
        for each in spans
    ]
    return {"resourceSpans": [{"scopeSpans": [{"spans": written}]}]}


TRACES = {
    "OTLP, out of order": otlp(SPANS[::-1]),
    "a batch a line": lines(otlp([each]) for each in SPANS),
    "in events": [each | {"attributes": {}, "events": [each]} for each in SPANS],
    "beside an agent's span": [span(0, TURNS[:1], TURNS[3], operation="invoke_agent"), *SPANS],
    "recorded twice": SPANS * 2,
    "a trace for each call": [SPANS[0], SPANS[1] | {"trace_id": "u"}],
    "a failed call, retried": [SPANS[0], span(9.5, TURNS[:3]), SPANS[1]],
    "trimmed requests": [SPANS[0], span(10, TURNS[1:3], TURNS[3])],
    "only the new messages": [SPANS[0], span(10, TURNS[2:3], TURNS[3])],
}


@pytest.mark.parametrize("data", TRACES.values(), ids=TRACES)
def test_spans_are_joined_into_one_conversation(save, data):
    assert told(save(data)) == [STORY]


def test_interleaved_traces_that_start_alike_stay_apart(save):
    twins = [each | {"trace_id": "u"} for each in SPANS]
    assert told(save([*SPANS, *twins])) == [STORY, STORY]


def test_spans_as_the_sdk_prints_them(save):
    from opentelemetry.sdk.trace import TracerProvider

    tracer, printed = TracerProvider().get_tracer("test"), []
    for each in SPANS:
        more = {"gen_ai.system_instructions": json.dumps([text("Be brief.")])}
        with tracer.start_as_current_span("chat", attributes=each["attributes"] | more) as made:
            pass
        printed.append(made.to_json())
    assert told(save("\n".join(printed))) == [["system: Be brief.", *STORY]]


def test_spans_without_whole_messages_are_refused(loom, save):
    ran = loom("check", save([SPANS[0] | {"attributes": {"gen_ai.operation.name": "chat"}}]))
    assert ran.code == 2 and "capture of message content" in ran.err
    ran = loom("check", save([SPANS[0] | {"attributes": {"gen_ai.input.messages": '[{"ro'}}]))
    assert ran.code == 2 and "span 0" in ran.err and "cut it short" in ran.err


@pytest.mark.parametrize("records", [CLAUDE, CODEX, SPANS], ids=["claude", "codex", "otel"])
def test_a_last_line_that_is_still_being_written_is_left_out(loom, save, records):
    assert told(save(lines(records))) == [STORY]
    for cut in (b'{"ty', b'{"type": tr', '{"text": "é'.encode()[:-1]):
        ran = loom("check", save(lines(records).encode() + cut))
        assert ran.code == 0 and f"Left out line {len(records) + 1}" in ran.out
    assert loom("check", save('{"ty\n'.join([lines(records)] * 2))).code == 2


@pytest.mark.parametrize(("records", "result"), [(CLAUDE, 5), (CODEX, 6)], ids=["claude", "codex"])
def test_a_lost_result_is_a_problem_unless_the_call_may_be_running(loom, save, records, result):
    ran = loom("check", save(lines(records[:result])))
    assert ran.code == 0 and "may still be running" in ran.out
    thanks = claude("d", "p", "Thanks.") if records is CLAUDE else said("user", "Thanks.")
    ran = loom("check", save(lines([*records[:result], thanks, *records[result + 1 :]])))
    assert ran.code == 1 and "'c1' to 'find' has no result" in ran.out
    assert loom("check", save(lines([*records[:result], *records[result + 1 :]]))).code == 1


def test_a_message_of_an_unknown_kind_is_not_taken_for_bookkeeping(loom, save):
    ran = loom("check", save(lines([*CLAUDE, claude("f", "e", "Hi", type="human")])))
    assert ran.code == 2 and "line 8: a message has the unknown type" in ran.err
    odd = codex(type="message", role="user", content=[{"text": "Hi"}])
    assert loom("check", save(lines([*CODEX, odd]))).code == 2


def langchain_dumps():
    from langchain_core.load import dumpd
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, messages_to_dict

    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        HumanMessage([{"type": "text", "text": "Where is A7?"}, picture]),
        AIMessage(use("c1"), tool_calls=[{"id": "c1", "name": "find", "args": {}}]),
        ToolMessage("Oslo", tool_call_id="c1", status="error"),
        AIMessage("In Oslo."),
    ]
    plain = [message.model_dump() for message in messages]
    return [plain, messages_to_dict(messages), dumpd(messages)]


def pydantic_ai_dump():
    from pydantic_ai import messages as m

    picture = m.BinaryContent(b"\0\0\0", media_type="image/png")
    messages = [
        m.ModelRequest([m.UserPromptPart(["Where is A7?", picture])]),
        m.ModelResponse([m.ThinkingPart("Look."), m.ToolCallPart("find", "{}", "c1")]),
        m.ModelRequest([m.ToolReturnPart("find", "Oslo", "c1", outcome="failed")]),
        m.ModelResponse([m.TextPart("In Oslo.")]),
    ]
    return json.loads(m.ModelMessagesTypeAdapter.dump_json(messages))


def test_what_the_frameworks_really_save_is_read_in_every_layout(loom, save):
    for dump in (*langchain_dumps(), pydantic_ai_dump()):
        for data in (dump, lines(dump), {"messages": dump}, {"values": {"messages": dump}}):
            assert told(save(data)) == [STORY]
        question, _, result, _ = read_transcripts(save(dump)).transcripts[0].messages()
        assert question.content[1] == Image(data="AAAA", media_type="image/png")
        assert result == ToolResult("Oslo", "c1", is_error=True)
        assert told(save([dump, dump])) == [STORY, STORY]
        ran = loom("check", save([dump[0], *dump[2:]]))
        assert ran.code == 1 and "message 1: the tool result 'c1' has no call" in ran.out
        assert loom("check", save([*dump, {"role": "user", "content": "Hi"}])).code == 2


def test_pydantic_ais_instructions_and_retries(save):
    dump = pydantic_ai_dump()
    retry = {"part_kind": "retry-prompt", "content": "Oslo", "tool_call_id": "c1"}
    parts = [retry | {"tool_name": None, "content": "Try again."}, retry | {"tool_name": "find"}]
    dump[2] |= {"parts": parts, "instructions": "Be brief."}
    assert told(save(dump)) == [["system: Be brief.", *STORY[:3], "user: Try again.", STORY[3]]]


def test_no_framework_is_needed(save):
    blocked = "langchain_core=None, pydantic_ai=None, opentelemetry=None"
    code = f"import sys; sys.modules.update({blocked}); from loom.cli import main; main()"
    path = save([langchain_dumps()[0], pydantic_ai_dump()])
    assert b"no problems in 2" in subprocess.check_output(
        [sys.executable, "-c", code, "check", path]
    )


def test_a_wrong_type_anywhere_gives_a_message_and_no_crash(save):
    structured = SPANS[0] | {"attributes": {"gen_ai.input.messages": TURNS}}
    for records in (
        CLAUDE,
        CODEX,
        [structured],
        otlp(SPANS),
        langchain_dumps()[2],
        pydantic_ai_dump(),
    ):
        original = json.dumps(records)
        for number in range(len(list(places(json.loads(original))))):
            for wrong in (None, 1, "x", [[]], {"a": {}}):
                data = json.loads(original)
                holder, key = list(places(data))[number]
                holder[key] = wrong
                try:
                    list(map(findings, read_transcripts(save(data)).transcripts))
                except CommandError as error:
                    assert "chat.json" in str(error)
