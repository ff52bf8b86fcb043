"""Chat Completions messages, reshaped for the templates of open models."""

import re
from hashlib import sha256

from loom.wire import OPENING, Wire


def for_chat_templates(messages: list[Wire]) -> list[Wire]:
    """Many open models' templates want one system message, first, and then strict turns
    that begin with the user's."""
    sent: list[Wire] = []
    for message in messages:
        last = sent[-1] if sent else {}
        is_first = last.get("role", "system") == "system"
        if message["role"] in ("system", "developer"):
            message = {**message, "role": "system" if is_first else "user"}
        elif is_first and message["role"] == "assistant":
            sent.append({"role": "user", "content": OPENING})
        is_repeat = message["role"] == last.get("role") and message["role"] != "tool"
        if is_repeat and not last.get("tool_calls"):
            content = _joined(last.get("content"), message.get("content"))
            sent[-1] = {**last, **message, "content": content}
        else:
            sent.append(message)
    return sent


def _joined(*contents: str | list[Wire] | None) -> str | list[Wire]:
    given = [content for content in contents if content]
    if all(isinstance(content, str) for content in given):
        return "\n\n".join(map(str, given))
    lists = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in given)
    return [part for parts in lists for part in parts]


def for_mistral(messages: list[Wire]) -> list[Wire]:
    """Its models take only ids of nine letters and digits, and no user turn after a result."""
    sent: list[Wire] = []
    for message in messages:
        if message["role"] == "user" and sent and sent[-1]["role"] == "tool":
            sent.append({"role": "assistant", "content": "Noted."})
        sent.append(message)
        for holder in (message, *(message.get("tool_calls") or ())):
            key = "tool_call_id" if holder is message else "id"
            if key in holder and not re.fullmatch(r"[a-zA-Z0-9]{9}", holder[key]):
                holder[key] = sha256(holder[key].encode(errors="replace")).hexdigest()[:9]
    return sent
