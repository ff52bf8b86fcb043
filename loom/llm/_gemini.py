"""Gemini's generateContent API."""

import os
import re
from collections.abc import Sequence
from urllib.parse import quote

from loom.llm._client import CONTINUE, Assembly, Client, Settings, without_empty
from loom.llm._thinking import gemini_thinking
from loom.message import Assistant, Message, ToolSpec
from loom.stream import TextDelta, ThinkingDelta
from loom.wire import Wire
from loom.wire.gemini import read_response, sign_calls, to_gemini

_SIGNATURE = "thoughtSignature"


class _GeminiAssembly(Assembly):
    def __init__(self) -> None:
        super().__init__()
        self._body: Wire = {}
        self._parts: list[Wire] = []
        self._reason = None

    def add(self, event: Wire) -> None:
        if "promptTokenCount" in (event.get("usageMetadata") or ()):
            self._body["usageMetadata"] = event["usageMetadata"]
        for key in ("promptFeedback", "modelVersion"):
            if event.get(key):
                self._body[key] = event[key]
        for candidate in event.get("candidates") or ():
            if not candidate.get("index"):
                self._reason = candidate.get("finishReason") or self._reason
                for part in (candidate.get("content") or {}).get("parts") or ():
                    self._add_part(part)

    def _add_part(self, part: Wire) -> None:
        last = self._parts[-1] if self._parts else {}
        if text := part.get("text"):
            self.deltas.append((ThinkingDelta if part.get("thought") else TextDelta)(text))
            if last.keys() == part.keys() and part.keys() <= {"text", "thought"}:
                self.extend(last, "text", text)
                return
        elif part.keys() <= {"text", "thought", _SIGNATURE}:
            if _SIGNATURE not in part:
                return
            if last and _SIGNATURE not in last:  # It seals the part before it.
                last[_SIGNATURE] = part[_SIGNATURE]
                return
        self._parts.append(part)

    def body(self) -> Wire | None:
        if not self._reason and not self._body.get("promptFeedback", {}).get("blockReason"):
            return None
        candidate = {"content": {"parts": self._parts}, "finishReason": self._reason}
        return {**self._body, "candidates": [candidate]}


class Gemini(Client):
    """A model behind Gemini's generateContent API. `Client` describes the arguments and errors."""

    provider = "gcp.gemini"
    _default_url = "https://generativelanguage.googleapis.com"
    _url_variable = "GOOGLE_GEMINI_BASE_URL"
    _key_variables = ("GOOGLE_API_KEY", "GEMINI_API_KEY")
    _assembly = _GeminiAssembly

    def _check(self, settings: Settings) -> None:
        self._thinking = gemini_thinking(self.name, settings.thinking)

    def _address(self, url: str) -> str:
        return url if re.search(r"/v1\w*(/|$)", url) else url.rstrip("/") + "/v1beta"

    def _auth_headers(self, key: str) -> dict[str, str]:
        return without_empty(**{"x-goog-api-key": key})

    @property
    def _resource(self) -> str:
        return self.name if "/" in self.name else f"models/{self.name}"

    def _path(self, stream: bool) -> str:
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return f"/{quote(self._resource)}:{method}"

    def _request(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], stream: bool
    ) -> Wire:
        settings, body = self._settings, to_gemini(messages)
        if not body["contents"] or body["contents"][-1].get("role") == "model":
            body["contents"].append({"role": "user", "parts": [{"text": CONTINUE}]})
        if not re.search(r"gemini-[12]\.", self.name):
            sign_calls(body["contents"])
        declarations = [
            without_empty(
                name=tool.name,
                description=tool.description,
                parametersJsonSchema={"type": "object", **tool.parameters},
            )
            for tool in tools
        ]
        return body | without_empty(
            tools=[{"functionDeclarations": declarations}] if tools else None,
            generationConfig=without_empty(
                maxOutputTokens=settings.max_tokens,
                temperature=settings.temperature,
                topP=settings.top_p,
                stopSequences=settings.stop,
                thinkingConfig=dict(self._thinking),
            ),
        )

    def _count_request(self, body: Wire) -> tuple[str, Wire, str]:
        if "systemInstruction" in body or "tools" in body:
            body = {"generateContentRequest": {"model": self._resource, **body}}
        else:
            body = {"contents": body["contents"]}
        return f"/{quote(self._resource)}:countTokens", body, "totalTokens"

    def _reply(self, body: Wire, messages: Sequence[Message], request: Wire) -> Assistant:
        return read_response(body, id_stem=f"call_{os.urandom(6).hex()}")

    def _stop_word(self, body: Wire) -> object:
        return (body.get("candidates") or [{}])[0].get("finishReason")
