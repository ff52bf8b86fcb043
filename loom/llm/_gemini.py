"""Gemini's generateContent API."""

import re
from collections.abc import Sequence
from secrets import token_hex
from urllib.parse import quote

from loom.llm._assembly import Assembly
from loom.llm._client import CONTINUE, Client, Settings, finished, present
from loom.message import Assistant, Message, StopReason, ToolSpec, Usage
from loom.stream import TextDelta, ThinkingDelta
from loom.wire import Wire
from loom.wire.gemini import NO_SIGNATURE, TurnReader, spelled, to_gemini

_STOPS = {
    "STOP": StopReason.END,
    "MAX_TOKENS": StopReason.MAX_TOKENS,
    "CONTINUATION": StopReason.MAX_TOKENS,
}
_REFUSAL = re.compile("SAFETY|PROHIBITED|RECITATION|BLOCKLIST|SPII|MODEL_ARMOR|LANGUAGE|JAILBREAK")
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
        if event.get("promptFeedback"):
            self._body["promptFeedback"] = event["promptFeedback"]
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
    """A Gemini model."""

    provider = "gcp.gemini"
    _default_url = "https://generativelanguage.googleapis.com"
    _url_variable = "GOOGLE_GEMINI_BASE_URL"
    _key_variables = ("GOOGLE_API_KEY", "GEMINI_API_KEY")
    _assembly = _GeminiAssembly

    def _check(self, settings: Settings) -> None:
        """Both a budget and an effort are fine."""

    def _address(self, url: str) -> str:
        return url if re.search(r"/v1\w*(/|$)", url) else url.rstrip("/") + "/v1beta"

    def _auth_headers(self, key: str) -> dict[str, str]:
        return present(**{"x-goog-api-key": key})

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
            _sign_steps(body["contents"])
        thinking: Wire = {}
        if settings.thinking in ("none", 0):
            thinking = {"thinkingBudget": 0}
        elif settings.thinking:
            key = "thinkingBudget" if isinstance(settings.thinking, int) else "thinkingLevel"
            thinking = {key: settings.thinking, "includeThoughts": True}
        declarations = [
            present(
                name=tool.name,
                description=tool.description,
                parametersJsonSchema={"type": "object", **tool.parameters},
            )
            for tool in tools
        ]
        return body | present(
            tools=[{"functionDeclarations": declarations}] if tools else None,
            generationConfig=present(
                maxOutputTokens=settings.max_tokens,
                temperature=settings.temperature,
                topP=settings.top_p,
                stopSequences=settings.stop,
                thinkingConfig=thinking,
            ),
        )

    def _count_request(self, body: Wire) -> tuple[str, Wire, str]:
        if "systemInstruction" in body or "tools" in body:
            body = {"generateContentRequest": {"model": self._resource, **body}}
        else:
            body = {"contents": body["contents"]}
        return f"/{quote(self._resource)}:countTokens", body, "totalTokens"

    def _reply(self, body: Wire, messages: Sequence[Message], request: Wire) -> Assistant:
        counts, usage = body.get("usageMetadata") or {}, None
        if any(key.endswith("Count") for key in counts):
            usage = Usage(
                counts.get("promptTokenCount", 0),
                counts.get("candidatesTokenCount", 0) + counts.get("thoughtsTokenCount", 0),
                counts.get("cachedContentTokenCount", 0),
            )
        if body.get("promptFeedback", {}).get("blockReason"):
            return finished([], StopReason.REFUSAL, usage)
        if usage and not body.get("candidates"):
            return finished([], StopReason.OTHER, usage)
        candidate = body["candidates"][0]
        reason = candidate.get("finishReason") or "STOP"
        stop = StopReason.REFUSAL if _REFUSAL.search(reason) else _STOPS.get(reason)
        parts = (candidate.get("content") or {}).get("parts") or ()
        content = {
            "role": "model",
            "parts": [p for p in parts if p != {"text": ""} and p.keys() - {_SIGNATURE}],
        }
        turn = TurnReader(f"call_{token_hex(6)}").turn(content)
        blocks = [piece for piece in turn.pieces if not isinstance(piece, Message)]
        return finished([Assistant(blocks)], stop or StopReason.OTHER, usage)


def _sign_steps(contents: list[Wire]) -> None:
    """Older Gemini models' calls have no signature, which the newer ones insist on."""
    for content in contents:
        if content.get("role") == "model":
            first = next((part for part in content["parts"] if spelled(part, "functionCall")), None)
            if first and not spelled(first, _SIGNATURE):
                first[_SIGNATURE] = NO_SIGNATURE
