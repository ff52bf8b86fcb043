"""Mock transports for the clients. Nothing here opens a socket."""

import json

import httpx

from loom.llm import Anthropic, Gemini, OpenAI, OpenAIChat
from loom.stream import writing_to

KEY = "sk-very-secret-key"
CLIENTS = {
    "openai_chat": OpenAIChat,
    "openai_responses": OpenAI,
    "anthropic": Anthropic,
    "gemini": Gemini,
}
HELLO = {
    "openai_chat": {"choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}]},
    "openai_responses": {
        "status": "completed",
        "output": [{"role": "assistant", "content": [{"type": "output_text", "text": "Hello"}]}],
    },
    "anthropic": {"content": [{"type": "text", "text": "Hello"}], "stop_reason": "end_turn"},
    "gemini": {"candidates": [{"content": {"parts": [{"text": "Hello"}]}, "finishReason": "STOP"}]},
}


class Server:
    """Gives its answers in order, and then repeats the last. A dict is a JSON body."""

    def __init__(self, *answers):
        self.answers, self.requests = list(answers), []
        self.client = httpx.AsyncClient(transport=httpx.MockTransport(self))

    def __call__(self, request):
        self.requests.append(request)
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        if callable(answer):
            answer = answer(request)
        if isinstance(answer, Exception):
            raise answer
        return httpx.Response(200, json=answer) if isinstance(answer, dict) else answer

    @property
    def body(self):
        return json.loads(self.requests[-1].content)

    def model(self, api, name="m", **options):
        return CLIENTS[api](name, **{"api_key": KEY, "client": self.client, **options})


def failure(status, error, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda request: httpx.Response(status, json={"error": error}, headers=headers)


def sse(*events):
    return "".join(f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events)


def streamed(text, size=None, then=None):
    """An answer that arrives `size` bytes at a time, and may end in an exception."""
    data = text.encode()

    async def chunks():
        for start in range(0, len(data), size or len(data) or 1):
            yield data[start : start + (size or len(data))]
        if then:
            raise then

    return lambda request: httpx.Response(200, content=chunks())


async def listen(call):
    """The result of `call`, and the events that it emitted."""
    events = []

    async def write(event):
        events.append(event)

    with writing_to(write):
        return await call, events
