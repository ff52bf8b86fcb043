"""OpenAI's Responses API. Nothing is stored on the server, so the window is the whole context."""

from collections.abc import Sequence

from attrs import evolve

from loom.errors import ConfigError
from loom.llm._client import Assembly, Client, Settings, without_empty
from loom.llm._failures import classify_response
from loom.message import Assistant, Block, Message, StopReason, Thinking, ToolSpec
from loom.stream import TextDelta, ThinkingDelta
from loom.wire import Wire, hints_of
from loom.wire.openai_chat import write_function
from loom.wire.openai_responses import FORMAT, read_response, to_openai_responses

_DELTAS: dict[str, type[TextDelta | ThinkingDelta]] = {
    "response.output_text.delta": TextDelta,
    "response.refusal.delta": TextDelta,
    "response.reasoning_summary_text.delta": ThinkingDelta,
    "response.reasoning_text.delta": ThinkingDelta,
}
_COUNTED = ("model", "input", "instructions", "tools", "tool_choice", "reasoning", "text")


class _ResponsesAssembly(Assembly):
    def __init__(self) -> None:
        super().__init__()
        self._items: list[tuple[int, Wire]] = []
        self._response: Wire | None = None

    def add(self, event: Wire) -> None:
        kind = event.get("type", "")
        if kind in _DELTAS:
            self.deltas.append(_DELTAS[kind](event["delta"]))
        elif kind == "response.output_item.done":
            self._items.append((event.get("output_index", 0), event["item"]))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._response = {"status": kind.removeprefix("response."), **event["response"]}

    def body(self) -> Wire | None:
        if self._response and len(self._items) >= len(self._response.get("output") or ()):
            self._items.sort(key=lambda entry: entry[0])
            self._response["output"] = [item for _, item in self._items]
        return self._response


class OpenAI(Client):
    """A model behind OpenAI's Responses API. `Client` describes the arguments and errors."""

    provider = "openai"
    _default_url = "https://api.openai.com/v1"
    _url_variable = "OPENAI_BASE_URL"
    _key_variables = ("OPENAI_API_KEY",)
    _assembly = _ResponsesAssembly

    def _check(self, settings: Settings) -> None:
        super()._check(settings)
        if settings.stop:
            raise ConfigError("The Responses API has no stop sequences. Use OpenAIChat.")

    def _path(self, stream: bool) -> str:
        return "/responses"

    def _request(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], stream: bool
    ) -> Wire:
        settings = self._settings
        if not (settings.extra or {}).get("store"):
            messages = [_without_stored_reasoning(message) for message in messages]
        items = to_openai_responses(messages)
        for item in items:
            if item.get("role") == "assistant":
                item.setdefault("type", "message")  # Optional for OpenAI, but not for llama.cpp.
        return without_empty(
            model=self.name,
            input=items,
            # Strict mode, the API's default, would make every optional argument required.
            tools=[{"type": "function", **write_function(tool), "strict": False} for tool in tools],
            store=False,
            max_output_tokens=settings.max_tokens,
            temperature=settings.temperature,
            top_p=settings.top_p,
            reasoning=without_empty(effort=settings.thinking),
            stream=stream,
        )

    def _count_request(self, body: Wire) -> tuple[str, Wire, str]:
        counted = {key: body[key] for key in _COUNTED if key in body}
        return "/responses/input_tokens", counted, "input_tokens"

    def _reply(self, body: Wire, messages: Sequence[Message], request: Wire) -> Assistant:
        if body.get("status") == "failed":
            raise classify_response(
                None, body.get("error") or "the response failed", source=repr(self)
            )
        reply = read_response(body)
        at_limit = reply.usage and reply.usage.output_tokens == request.get("max_output_tokens")
        if at_limit and reply.stop_reason in (StopReason.END, StopReason.TOOL_CALLS):
            return evolve(reply, stop_reason=StopReason.MAX_TOKENS)  # llama.cpp says "completed".
        return reply

    def _stop_word(self, body: Wire) -> object:
        return (body.get("incomplete_details") or {}).get("reason") or body.get("status")


def _without_stored_reasoning(message: Message) -> Message:
    """Drop reasoning that is only an id. The server has stored nothing to look it up in."""
    for block in message.content:
        if _is_only_an_id(block):
            return evolve(message, content=[b for b in message.content if not _is_only_an_id(b)])
    return message


def _is_only_an_id(block: Block) -> bool:
    if not isinstance(block, Thinking) or block.signature:
        return False
    return not hints_of(block.native, FORMAT).get("item", {}).get("content")
