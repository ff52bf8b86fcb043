"""OpenAI's Chat Completions API, and the many servers that copy it."""

import json
import os
import re
from collections.abc import Sequence
from hashlib import sha256
from typing import ClassVar

from loom.llm._client import Assembly, Client, without_empty
from loom.llm._failures import classify_response
from loom.message import Assistant, Message, ToolSpec
from loom.stream import TextDelta, ThinkingDelta
from loom.wire import OPENING, Wire
from loom.wire.openai_chat import (
    REASONING_FIELDS,
    read_completion,
    to_openai,
    write_function,
)

_REASONING_MODEL = re.compile(r"gpt-[5-9]|o\d")
_REASONING_LISTS = ("reasoning_details", "thinking_blocks")  # OpenRouter's and LiteLLM's
_DETAIL_TEXTS = {"reasoning.text": "text", "reasoning.summary": "summary", "thinking": "thinking"}
_MISTRAL_FIELDS = ("role", "content", "tool_calls", "prefix")
_MISTRAL_MODEL = re.compile(r"mi[sx]tral|(code|dev|magi|mini)stral|pixtral", re.IGNORECASE)


class _ChatAssembly(Assembly):
    def __init__(self) -> None:
        super().__init__()
        self._message: Wire = {}
        self._parts: list[Wire] = []
        self._calls: list[Wire] = []
        self._by_index: dict[object, Wire] = {}
        self._open_details: dict[tuple[str, object], Wire] = {}
        self._reason = self._usage = self._model = None
        self._done = False

    def add(self, event: Wire) -> None:
        self._usage = event.get("usage") or self._usage
        self._model = event.get("model") or self._model
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                self._reason = choice.get("finish_reason") or self._reason
                self._add_delta(choice.get("delta") or {})
        # A finish reason, usage and [DONE] end a stream. A server may leave out one of them.
        self._done |= bool(self._reason and event.get("usage"))
        self._done |= not event and bool(self._reason or self._usage)

    def _add_delta(self, delta: Wire) -> None:
        if delta.get("reasoning_content") == "":  # DeepSeek wants even an empty one back.
            self._message.setdefault("reasoning_content", "")
        for key, value in delta.items():
            if not value:
                continue
            if key == "tool_calls":
                for piece in value:
                    self._add_call(piece)
            elif key == "content" and (self._parts or isinstance(value, list)):
                for part in value if isinstance(value, list) else [{"type": "text", "text": value}]:
                    self._add_part(part)
            elif isinstance(value, list):
                self._add_items(key, value)
            elif key in ("content", "refusal", *REASONING_FIELDS):
                self.extend(self._message, key, value)
                if key not in REASONING_FIELDS:
                    self.deltas.append(TextDelta(value))
                elif key == "reasoning_content" or not delta.get("reasoning_content"):
                    self.deltas.append(ThinkingDelta(value))
            else:
                self._message[key] = value

    def _add_items(self, key: str, pieces: list[Wire]) -> None:
        items = self._message.setdefault(key, [])
        for piece in pieces:
            if key not in _REASONING_LISTS or self._opens_detail(piece):
                items.append(piece)

    def _opens_detail(self, piece: Wire) -> bool:
        """Add a piece of reasoning to the block of its type and index, unless it opens one."""
        field = _DETAIL_TEXTS.get(piece.get("type", ""))
        if field is None:  # Encrypted reasoning comes whole, and ends what came before it.
            self._open_details.clear()
            return True
        slot = (piece["type"], piece.get("index"))
        block = self._open_details.get(slot)
        if block is None or (block.get("signature") and piece.get(field)):
            self._open_details[slot] = piece
            return True
        self.extend(block, field, piece.get(field) or "")
        block.update({key: value for key, value in piece.items() if value and key != field})
        return False

    def _add_part(self, part: Wire) -> None:
        """Mistral's reasoning models stream lists of parts, and then bare text."""
        last = self._parts[-1] if self._parts else {}
        if part["type"] == "text":
            self.deltas.append(TextDelta(part["text"]))
        if part["type"] == last.get("type") == "text":
            self.extend(last, "text", part["text"])
        elif part["type"] == last.get("type") == "thinking":
            last["thinking"] += part["thinking"]
        else:
            self._parts.append(part)

    def _add_call(self, piece: Wire) -> None:
        call = self._by_index.get(piece.get("index"))
        if call is None or self._opens_call(piece, call):
            call = self._by_index[piece.get("index")] = {}
            self._calls.append(call)
        for key, value in piece.items():
            if key in ("function", "custom") and value:
                body = call.setdefault(key, {})
                for name, text in value.items():
                    if name in ("arguments", "input") and isinstance(text, str):
                        self.extend(body, name, text)
                    elif text:
                        body[name] = text
            elif value:
                call.setdefault(key, value)

    def _opens_call(self, piece: Wire, call: Wire) -> bool:
        """Whether `piece` begins the call after `call`, though it has the same index.

        Some servers give every call one index and one id, or none. Others repeat the name and
        the id in every piece of one call.
        """
        name, function = (piece.get("function") or {}).get("name"), call.get("function", {})
        if not name:
            return False
        if piece.get("id") and call.get("id") not in (None, piece["id"]):
            return True
        is_other = function.get("name") not in (None, name)
        return is_other or _is_whole_object(self.pieces(function, "arguments"))

    def body(self) -> Wire | None:
        calls = [
            call
            for before, call in zip([{}, *self._calls], self._calls, strict=False)
            if not _echoes(call, before)
        ]
        message = {**self._message, "tool_calls": calls}
        if self._parts:
            opening = [{"type": "text", "text": text}] if (text := message.get("content")) else []
            message["content"] = opening + self._parts
        choice = {"message": message, "finish_reason": self._reason}
        body = {"choices": [choice], "usage": self._usage, "model": self._model}
        return body if self._done else None


def _is_whole_object(pieces: list[str]) -> bool:
    last = next((piece for piece in reversed(pieces) if piece.strip()), "")
    try:
        return last.rstrip().endswith("}") and isinstance(json.loads("".join(pieces)), dict)
    except (ValueError, RecursionError):
        return False


def _echoes(call: Wire, before: Wire) -> bool:
    """Whether `call` only repeats the one before it, as a stream's last piece may."""
    function, earlier = call.get("function", {}), before.get("function", {})
    if not earlier or function.get("name") != earlier.get("name"):
        return False
    if call.get("index") != before.get("index") or call.get("id") not in (None, before.get("id")):
        return False
    return not function.get("arguments") or (function == earlier and "id" in call)


class OpenAIChat(Client):
    """A model behind Chat Completions: OpenAI's, or with `base_url` any compatible server's.

    `Client` describes the arguments and errors.
    """

    provider = "openai"
    _default_url = "https://api.openai.com/v1"
    _url_variable = "OPENAI_BASE_URL"
    _key_variables: ClassVar[tuple[str, ...]] = ("OPENAI_API_KEY",)
    _assembly = _ChatAssembly
    _key_hosts: ClassVar[tuple[str, ...]] = ()  # A local server is not OpenAI's either.

    def _path(self, stream: bool) -> str:
        return "/chat/completions"

    def _request(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], stream: bool
    ) -> Wire:
        settings, sent = self._settings, to_openai(messages)
        is_mistral = self.provider == "mistral_ai" or bool(_MISTRAL_MODEL.search(self.name))
        for message in sent:
            if message["role"] == "assistant":
                self._adapt_reasoning(message, is_mistral=is_mistral)
        is_openai = self.provider in ("openai", "azure.ai.openai") and (
            self._is_official or _REASONING_MODEL.match(self.name)
        )
        if not is_openai:
            sent = _for_chat_templates(sent)
        if is_mistral:
            sent = _for_mistral(sent)
        # Mistral's own API reports usage unasked, and DeepSeek's has a switch for thinking.
        asks_for_usage = stream and self.provider != "mistral_ai"
        switches_off = self.provider == "deepseek" and settings.thinking == "none"
        return without_empty(
            model=self.name,
            messages=sent,
            tools=[{"type": "function", "function": write_function(tool)} for tool in tools],
            temperature=settings.temperature,
            top_p=settings.top_p,
            stop=settings.stop,
            reasoning_effort=None if switches_off else settings.thinking,
            thinking={"type": "disabled"} if switches_off else None,
            stream=stream,
            stream_options={"include_usage": True} if asks_for_usage else None,
            **{"max_completion_tokens" if is_openai else "max_tokens": settings.max_tokens},
        )

    def _adapt_reasoning(self, reply: Wire, *, is_mistral: bool) -> None:
        """Give an earlier reply, perhaps another provider's, the fields that this one takes."""
        if is_mistral:
            refused = [key for key in reply if key not in _MISTRAL_FIELDS]
        elif self.provider in ("groq", "cerebras"):
            refused = ["reasoning_content", *_REASONING_LISTS]
        else:
            refused = []
            if reply.get("tool_calls") and self.name.lower().startswith("deepseek"):
                reply.setdefault("reasoning_content", "")
        for key in refused:
            reply.pop(key, None)
        if not is_mistral and isinstance(parts := reply.get("content"), list):
            reply["content"] = [part for part in parts if part.get("type") != "thinking"] or ""
        if reply.get("content") is None and not reply.keys() - {"role", "content"}:
            reply["content"] = ""

    def _stop_word(self, body: Wire) -> object:
        return body["choices"][0].get("finish_reason")

    def _reply(self, body: Wire, messages: Sequence[Message], request: Wire) -> Assistant:
        choice = body["choices"][0]
        if choice.get("finish_reason") == "error":
            raise classify_response(
                None, choice.get("error") or "the reply failed part-way", source=repr(self)
            )
        taken = {None, ""}  # Some servers give no ids, or one id to every call.
        for call in choice["message"].get("tool_calls") or ():
            call.pop("index", None)
            if call.get("id") in taken:
                call["id"] = f"call_{os.urandom(8).hex()}"
            taken.add(call["id"])
        return read_completion(body)


def _for_chat_templates(messages: list[Wire]) -> list[Wire]:
    """Reshape messages for open models' templates.

    Many of those want one system message, first, and then turns that alternate from the user's.
    """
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


def _for_mistral(messages: list[Wire]) -> list[Wire]:
    """Reshape messages for Mistral: ids of nine characters, and no user turn after a result."""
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
