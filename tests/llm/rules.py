"""Strict checks of a request's body.

They are the rules of `loom check`, which recorded rejections and acceptances bear out, with every
note counted as a rejection. Added here is what only a server can know, such as its own signatures.
"""

import hashlib
import json
import re
from itertools import groupby, pairwise

from loom.cli._formats import Format
from loom.cli._rules import findings
from loom.cli._transcripts import Transcript


class Rejected(AssertionError):
    pass


def need(condition, reason):
    if not condition:
        raise Rejected(reason)


def check(format, items, body):
    found = findings(Transcript("request", items, body, format))
    need(not found, "; ".join(f"message {each.index}: {each.reason}" for each in found))


def check_chat(body, *, template=False):
    check(Format.OPENAI, body["messages"], body)
    if template:
        roles = [message["role"] for message in body["messages"]]
        need("system" not in roles[1:], "the system message must be first")
        need(roles[roles[0] == "system"] == "user", "the user must speak first")
        need(all(a != b or a == "tool" for a, b in pairwise(roles)), "roles must alternate")


def check_responses(body, followers=None):
    """`followers` maps the id of each reasoning item that was served to the id after it."""
    items = body["input"]
    check(Format.RESPONSES, items, body)
    calls = [item["call_id"] for item in items if item.get("type") == "function_call"]
    need(len(calls) == len(set(calls)), "repeated call_id")
    ids = [item.get("id") for item in items]
    pairs = set(pairwise(ids))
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
    check(Format.ANTHROPIC, body["messages"], body)
    need(json.dumps(body).count('"cache_control"') <= 4, "too many cache breakpoints")
    turns = anthropic_turns(body)
    for index, (_, blocks) in enumerate(turns):
        for block in blocks:
            if block.get("signature", "").startswith("sealed-"):
                bound = block["signature"] == seal(body, turns[:index])
                need(bound, "thinking is bound to a different conversation")


def check_gemini(body):
    check(Format.GEMINI, body["contents"], body)
    for before, content in pairwise(body["contents"]):
        calls = [part["functionCall"] for part in before["parts"] if "functionCall" in part]
        answers = [p["functionResponse"] for p in content["parts"] if "functionResponse" in p]
        need([c["name"] for c in calls] == [a["name"] for a in answers], "responses out of order")
