"""Simulated providers that refuse what the real ones refuse, in the real ones' words.

    fake = FakeProvider("anthropic", max_bytes=50_000, refuses=lambda file: b"bad" in file.content)
    fake.faults += [overflow(), cut_stream]  # Each answers one request, in order.
    model = fake.model(max_retries=0)

A request that breaks a rule of `rules.py` fails the test. The `waits` fixture skips retry pauses.
"""

import json
from base64 import b64decode
from typing import NamedTuple

import httpx

from tests.llm import rules
from tests.llm.mocks import Server, sse, streamed

OVERFLOWS = {
    "Anthropic": "prompt is too long: 210000 tokens > 200000 maximum",
    "Anthropic, with output": "input length and `max_tokens` exceed context limit: 198000 + 8192",
    "Bedrock": "Input is too long for requested model.",
    "Cohere": "too many tokens: size limit exceeded by 100 tokens",
    "DashScope": "Range of input length should be [1, 129024]",
    "Gemini": "The input token count (9) exceeds the maximum number of tokens allowed (8).",
    "Groq": "Please reduce the length of the messages or completion.",
    "Kimi": "Invalid request: Your request exceeded model token limit: 262144",
    "LiteLLM": "litellm.ContextWindowExceededError: Context Window exceeded for given call.",
    "llama.cpp": "request (3000 tokens) exceeds the available context size (2048 tokens)",
    "LM Studio": "The number of tokens to keep from the prompt is greater than the context length.",
    "MiniMax": "invalid params, context window exceeds limit",
    "Mistral": "Prompt has 40000 tokens, too large for model with 32768 maximum context length",
    "OpenAI": "Input tokens exceed the configured limit of 272000 tokens.",
    "OpenAI Responses": "Your input exceeds the context window of this model.",
    "Together": "The input (140000 tokens) is longer than the model's context length (131072).",
    "xAI": "This model's maximum prompt length is 131072 but the request contains 537812 tokens",
    "Z.ai": "Prompt exceeds max length",
}
_CHECKS = {
    "openai_chat": rules.check_chat,
    "openai_responses": rules.check_responses,
    "anthropic": rules.check_anthropic,
    "gemini": rules.check_gemini,
}
_REFUSALS = {  # For an image, and for any other file. Only Anthropic says where it is.
    "openai_chat": ("You uploaded an unsupported image.", "Invalid file data: it is corrupted."),
    "openai_responses": (
        "The image data you provided does not represent a valid image.",
        "The file you uploaded is badly formatted or corrupted. Please fix the file and try again.",
    ),
    "anthropic": (
        "{path}.image.source.base64.data: At least one of the image dimensions exceed max allowed "
        "size: 8000 pixels",
        "{path}.pdf.source.base64.data: The PDF specified was not valid.",
    ),
    "gemini": ("Unable to process input image. Please retry.", "The document has no pages."),
}


class File(NamedTuple):
    path: str
    media_type: str
    content: bytes


def files_in(value, path=""):
    """The files that a request carries inline, in any of the four formats."""
    if isinstance(value, str) and value.startswith("data:"):
        media_type, _, data = value.removeprefix("data:").partition(";base64,")
        yield File(path, media_type, b64decode(data))
    elif isinstance(value, dict | list):
        fields = value if isinstance(value, dict) else dict(enumerate(value))
        media_type = fields.get("media_type") or fields.get("mimeType")
        if media_type and "data" in fields and fields.get("type") != "text":
            yield File(path.removesuffix(".source"), media_type, b64decode(fields["data"]))
        else:
            for key, item in fields.items():
                yield from files_in(item, f"{path}.{key}".lstrip("."))


class FakeProvider:
    """Answers "Hello", whole or streamed, unless a fault is due or a limit is passed.

    `refuses` is given each `File`. `max_tokens` counts four characters, or a file's 1,000.
    `accepted` holds the body of each request that was answered.
    """

    def __init__(self, api, *, refuses=None, max_bytes=32 << 20, max_tokens=None, max_images=100):
        self.api, self.refuses, self.max_images = api, refuses, max_images
        self.max_bytes, self.max_tokens = max_bytes, max_tokens
        self.faults, self.accepted = [], []
        self.server = Server(self)
        self.requests = self.server.requests

    def model(self, name="m", **options):
        return self.server.model(self.api, name, **{"base_url": "https://fake.test", **options})

    def __call__(self, request):
        body = json.loads(request.content)
        _CHECKS[self.api](body)
        self.streams = bool(body.get("stream")) or "alt=sse" in str(request.url)
        if self.faults:
            return self.faults.pop(0)(self)
        if refusal := self._refusal(body, len(request.content)):
            return refusal
        self.accepted.append(body)
        return self.answer("Hello")

    def _refusal(self, body, size):
        if size > self.max_bytes:
            return too_large(self)
        files = list(files_in(body))
        for file in files:
            if self.refuses and self.refuses(file):
                words = _REFUSALS[self.api][not file.media_type.startswith("image/")]
                return self.error(400, words.format(path=file.path))
        if sum(file.media_type.startswith("image/") for file in files) > self.max_images:
            return self.error(400, f"Too many images in the request. At most {self.max_images}.")
        tokens = size // 4 + sum(1000 - len(file.content) // 3 for file in files)
        return overflow()(self) if self.max_tokens and tokens > self.max_tokens else None

    def error(self, status, message, kind="invalid_request_error"):
        labels = {"code": status} if self.api == "gemini" else {"type": kind}
        return httpx.Response(status, json={"error": {"message": message, **labels}})

    def answer(self, text, reason=None):
        """A response with `text`, which stops for the provider's own `reason`."""
        whole, events = _FORMS[self.api](text, reason)
        return httpx.Response(200, text=sse(*events)) if self.streams else whole


def _chat(text, reason):
    rest = {"model": "m-1", "usage": {"prompt_tokens": 10, "completion_tokens": 2}}
    end = {"finish_reason": reason or "stop"}
    events = [{"choices": [{"delta": {"content": text}}]}, {"choices": [end], **rest}, "[DONE]"]
    return {"choices": [{"message": {"content": text}, **end}], **rest}, events


def _responses(text, reason):
    content = [{"type": "output_text", "text": text}]
    status = "incomplete" if reason else "completed"
    whole = {
        "model": "m-1",
        "status": status,
        "incomplete_details": reason and {"reason": reason},
        "output": [{"type": "message", "role": "assistant", "content": content}],
        "usage": {"input_tokens": 10, "output_tokens": 2},
    }
    delta = {"type": "response.output_text.delta", "delta": text}
    return whole, [delta, {"type": f"response.{status}", "response": whole}]


def _anthropic(text, reason):
    start = {"model": "m-1", "usage": {"input_tokens": 10, "output_tokens": 2}}
    block, end = {"type": "text", "text": text}, {"stop_reason": reason or "end_turn"}
    events = [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "message_delta", "delta": end},
        {"type": "message_stop"},
    ]
    return {**start, "content": [block], **end}, events


def _gemini(text, reason):
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 2}
    rest = {"modelVersion": "m-1", "usageMetadata": usage}
    said, end = {"content": {"parts": [{"text": text}]}}, {"finishReason": reason or "STOP"}
    events = [{"candidates": [said]}, {"candidates": [end], **rest}]
    return {"candidates": [said | end], **rest}, events


_FORMS = {
    "openai_chat": _chat,
    "openai_responses": _responses,
    "anthropic": _anthropic,
    "gemini": _gemini,
}


# A fault is a function from the fake to its response.


def overflow(who="Anthropic"):
    return lambda fake: fake.error(400, OVERFLOWS[who])


def stops(reason, text=""):
    return lambda fake: fake.answer(text, reason)


def too_large(fake):
    if fake.api == "anthropic":
        return fake.error(413, "Request exceeds the maximum size", "request_too_large")
    if fake.api == "gemini":
        return fake.error(400, f"Request payload size exceeds the limit: {fake.max_bytes} bytes.")
    return httpx.Response(413, text="<html><h1>413 Request Entity Too Large</h1></html>")


def rate_limit(fake):
    return fake.error(429, "Slow down.", "rate_limit_error")


def outage(fake):
    return fake.error(503, "Overloaded", "overloaded_error")


def empty_reply(fake):
    return fake.answer("")


def failed_generation(fake):
    reasons = {
        "openai_chat": "insufficient_system_resource",
        "openai_responses": "cancelled",
        "anthropic": "schema_enforcement_failed",
        "gemini": "MALFORMED_FUNCTION_CALL",
    }
    return fake.answer("I will bo", reasons[fake.api])


def cut_stream(fake):
    _, events = _FORMS[fake.api]("Hel", None)
    start = sse(*events[: 2 if fake.api == "anthropic" else 1])
    return streamed(start, then=httpx.ReadError("reset"))(None)


FAULTS = [
    *map(overflow, OVERFLOWS),
    too_large,
    rate_limit,
    outage,
    empty_reply,
    failed_generation,
    cut_stream,
]
