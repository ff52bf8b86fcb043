"""OpenAI's Chat Completions API, and the many servers that copy it."""

import re
from collections.abc import Sequence
from secrets import token_hex
from typing import ClassVar

from loom.llm._assembly import Assembly
from loom.llm._chat_templates import for_chat_templates, for_mistral
from loom.llm._client import Client, finished, present
from loom.llm._failures import error_from
from loom.message import Assistant, Message, StopReason, ToolSpec, Usage
from loom.stream import TextDelta, ThinkingDelta
from loom.wire import Wire
from loom.wire.openai_chat import REASONING_FIELDS, from_openai, to_openai

_STOPS = {
    "stop": StopReason.END,
    "eos": StopReason.END,
    "tool_calls": StopReason.TOOL_CALLS,
    "function_call": StopReason.TOOL_CALLS,
    "length": StopReason.MAX_TOKENS,
    "model_length": StopReason.MAX_TOKENS,
    "content_filter": StopReason.REFUSAL,
}
_REASONING_MODEL = re.compile(r"gpt-[5-9]|o\d")
_MISTRAL_MODEL = re.compile(r"mi[sx]tral|(code|dev|magi|mini)stral|pixtral", re.IGNORECASE)


class _ChatAssembly(Assembly):
    def __init__(self) -> None:
        super().__init__()
        self._message: Wire = {}
        self._parts: list[Wire] = []
        self._calls: list[Wire] = []
        self._by_index: dict[object, Wire] = {}
        self._reason = self._usage = None
        self._done = False

    def add(self, event: Wire) -> None:
        self._usage = event.get("usage") or self._usage
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                self._reason = choice.get("finish_reason") or self._reason
                self._add_delta(choice.get("delta") or {})
        # A finish reason, usage and [DONE] end a stream. A server may leave out one of them.
        self._done |= bool(self._reason and event.get("usage"))
        self._done |= not event and bool(self._reason or self._usage)

    def _add_delta(self, delta: Wire) -> None:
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
                self._message.setdefault(key, []).extend(value)
            elif key in ("content", "refusal", *REASONING_FIELDS):
                self.extend(self._message, key, value)
                if key not in REASONING_FIELDS:
                    self.deltas.append(TextDelta(value))
                elif key == "reasoning_content" or not delta.get("reasoning_content"):
                    self.deltas.append(ThinkingDelta(value))
            else:
                self._message[key] = value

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
        call, id = self._by_index.get(piece.get("index")), piece.get("id")
        function = piece.get("function") or {}
        # Some servers give every call the same index, or none.
        if call is None or (function.get("name") and id and call.get("id") not in (None, id)):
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

    def body(self) -> Wire | None:
        message = {**self._message, "tool_calls": self._calls}
        if self._parts:
            opening = [{"type": "text", "text": text}] if (text := message.get("content")) else []
            message["content"] = opening + self._parts
        choice = {"message": message, "finish_reason": self._reason}
        return {"choices": [choice], "usage": self._usage} if self._done else None


class OpenAIChat(Client):
    """A model behind Chat Completions: OpenAI's or, with `base_url`, a compatible server's."""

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
        is_openai = self.provider == "openai" and (
            self._is_official or _REASONING_MODEL.match(self.name)
        )
        if not is_openai:
            sent = for_chat_templates(sent)
        if _MISTRAL_MODEL.search(self.name):
            sent = for_mistral(sent)
        return present(
            model=self.name,
            messages=sent,
            tools=[{"type": "function", "function": function_of(tool)} for tool in tools],
            temperature=settings.temperature,
            top_p=settings.top_p,
            stop=settings.stop,
            reasoning_effort=settings.thinking,
            stream=stream,
            stream_options={"include_usage": True} if stream else None,
            **{"max_completion_tokens" if is_openai else "max_tokens": settings.max_tokens},
        )

    def _reply(self, body: Wire, messages: Sequence[Message], request: Wire) -> Assistant:
        choice = body["choices"][0]
        if choice.get("finish_reason") == "error":
            raise error_from(repr(self), choice.get("error") or "the reply failed part-way")
        message: Wire = {"content": None, **present(**choice["message"]), "role": "assistant"}
        taken = {None, ""}  # Some servers give no ids, or one id to every call.
        for call in message.get("tool_calls", ()):
            call.pop("index", None)
            if call.get("id") in taken:
                call["id"] = f"call_{token_hex(8)}"
            taken.add(call["id"])
        stop = _STOPS.get(choice.get("finish_reason") or "stop", StopReason.OTHER)
        if message.get("refusal"):
            stop = StopReason.REFUSAL
        usage = read_usage(body.get("usage"), "prompt_tokens", "completion_tokens")
        return finished(from_openai([message]), stop, usage)


def function_of(tool: ToolSpec) -> Wire:
    parameters = {"type": "object", **tool.parameters}
    return present(name=tool.name, description=tool.description, parameters=parameters)


def read_usage(usage: Wire | None, input: str, output: str) -> Usage | None:
    if not usage:
        return None
    cache = usage.get(f"{input}_details") or {}
    return Usage(
        input_tokens=usage.get(input) or 0,
        output_tokens=usage.get(output) or 0,
        cache_read_tokens=cache.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or 0,
        cache_write_tokens=cache.get("cache_write_tokens") or 0,
    )
