"""The providers' reasons to reject a history. Each check takes a request's body."""

import hashlib
import json
import re
from itertools import groupby, pairwise


class Rejected(AssertionError):
    pass


def need(condition, reason):
    if not condition:
        raise Rejected(reason)


def check_chat(body, *, template=False):
    waiting = []
    for message in body["messages"]:
        if message["role"] == "tool":
            need(message["tool_call_id"] in waiting, "a tool message follows no call")
            waiting.remove(message["tool_call_id"])
            content = message["content"]
            need(isinstance(content, str) or all(p["type"] == "text" for p in content), "not text")
            continue
        need(not waiting, "a call has no result")
        if message["role"] == "assistant":
            need(message.get("tool_calls") != [], "empty tool_calls")
            need(message.get("content") is not None or "tool_calls" in message, "empty assistant")
            waiting = [call["id"] for call in message.get("tool_calls", ())]
            need(all(0 < len(id) <= 64 for id in waiting), "id too long")
    need(not waiting, "a call has no result")
    if template:
        roles = [message["role"] for message in body["messages"]]
        need("system" not in roles[1:], "the system message must be first")
        need(all(a != b or a == "tool" for a, b in pairwise(roles)), "roles must alternate")


def check_responses(body, followers=None):
    """`followers` maps the id of each reasoning item that was served to the id after it."""
    items = body["input"]
    ids = [item["id"] for item in items if item.get("id")]
    need(len(ids) == len(set(ids)), "repeated item id")
    calls, outputs = [], []
    for item, after in zip(items, [*items[1:], {}], strict=True):
        kind = item.get("type")
        if kind == "function_call":
            need(item.get("id", "fc").startswith("fc"), "a call's id must start with fc")
            need(isinstance(item["arguments"], str), "arguments must be a string")
            need(item["call_id"] not in calls and len(item["call_id"]) <= 64, "bad call_id")
            calls.append(item["call_id"])
        elif kind == "function_call_output":
            need(item["call_id"] in calls, "an output has no call")
            outputs.append(item["call_id"])
        elif kind == "reasoning":
            need(item.get("encrypted_content"), "the reasoning item is not stored")
            need(after.get("role", "assistant") == "assistant" and after, "no following item")
    need(sorted(calls) == sorted(outputs), "a call has no output")
    pairs = set(pairwise(item.get("id") for item in items))
    for pair in (followers or {}).items():
        need(pair in pairs or not set(pair) & set(ids), "reasoning without its following item")


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def seal(body, turns):
    """The signature of thinking that follows `turns`: it binds the system, tools and messages."""
    prefix = [blocks_of(body.get("system", [])), body.get("tools", []), turns]
    text = json.dumps(prefix, sort_keys=True)
    text = re.sub(r'"cache_control": \{[^}]*\}, ', "", text)
    return "sealed-" + hashlib.sha256(text.encode()).hexdigest()[:16]


def anthropic_turns(body):
    return [
        (role, [block for message in run for block in blocks_of(message["content"])])
        for role, run in groupby(body["messages"], key=lambda message: message["role"])
    ]


def check_anthropic(body):
    need(body["messages"], "no messages")
    need(all(message["content"] for message in body["messages"]), "empty message")
    need(json.dumps(body).count('"cache_control"') <= 4, "too many cache breakpoints")
    turns = anthropic_turns(body)
    need(turns[-1][0] != "assistant", "this model takes no prefill")
    seen, server_calls, waiting, opening = set(), set(), [], None
    for index, (role, blocks) in enumerate(turns):
        kinds = [block["type"] for block in blocks]
        need(role != "system" or (index and turns[index - 1][0] == "user"), "misplaced system")
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        need(sorted(results) == sorted(waiting), "tool_use and tool_result do not pair")
        need(set(kinds[: len(results)]) <= {"tool_result"}, "results must come first")
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        if role == "user" and not results:
            opening = None
        elif role == "assistant":
            opening = opening or kinds[0]
        for block in blocks:
            _check_block(block, seen, server_calls)
            if block.get("signature", "").startswith("sealed-"):
                bound = block["signature"] == seal(body, turns[:index])
                need(bound, "thinking is bound to a different conversation")
    if body.get("thinking", {}).get("type") == "enabled":
        need(opening in (None, "thinking", "redacted_thinking"), "a turn must open with thinking")


def _check_block(block, seen, server_calls):
    kind = block["type"]
    if kind == "text":
        need(block["text"].strip(), "empty text")
    elif kind == "thinking":
        need(block["signature"], "empty signature")
    elif kind == "tool_use":
        need(re.fullmatch(r"[\w-]+", block["id"], re.ASCII), "illegal id")
        need(block["id"] not in seen and isinstance(block["input"], dict), "repeated id")
        seen.add(block["id"])
    elif kind.endswith("_tool_use"):
        server_calls.add(block["id"])
    elif kind.endswith("_tool_result"):
        need(block["tool_use_id"] in server_calls, "a server result has no call")


def check_gemini(body):
    contents = body["contents"]
    need(contents and contents[-1]["role"] == "user", "contents must end with the user")
    waiting, previous = [], None
    for content in contents:
        parts = content["parts"]
        need(content["role"] in ("user", "model") and parts, "bad role, or no parts")
        for part in parts:
            need(part != {"text": ""} and set(part) != {"thoughtSignature"}, "empty part")
        responses = [part["functionResponse"] for part in parts if "functionResponse" in part]
        need([(r.get("id"), r["name"]) for r in responses] == waiting, "responses do not match")
        need(len(responses) in (0, len(parts)), "text after responses")
        need(all(isinstance(r["response"], dict) for r in responses), "response is no object")
        calls = [part for part in parts if "functionCall" in part]
        waiting = [(c["functionCall"].get("id"), c["functionCall"]["name"]) for c in calls]
        if calls:
            need(previous == "user", "a call turn must follow a user turn")
            need(calls[0].get("thoughtSignature"), "missing thought signature")
        previous = content["role"]
