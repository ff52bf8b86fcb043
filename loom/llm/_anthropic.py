"""Anthropic's Messages API."""

import json
from collections.abc import Sequence
from typing import Literal, Unpack

from loom.errors import ConfigError
from loom.llm._client import CONTINUE, Assembly, Client, Options, Settings, without_empty
from loom.llm._errors import InvalidRequestError
from loom.llm._thinking import claude_thinking
from loom.message import Assistant, Message, Opaque, StopReason, System, ToolSpec, User
from loom.message.thinking import after_changed_prefix
from loom.stream import TextDelta, ThinkingDelta
from loom.wire import Wire, json_copy
from loom.wire.anthropic import (
    allows_thinking_budget,
    from_anthropic,
    to_anthropic_blocks,
    write_tool,
)

_REPLY_TOKENS = 8192  # The API has no default for max_tokens.
_LONGEST_UNSTREAMED = 21_333  # Anthropic expects a longer reply to be streamed.
_MAX_BREAKPOINTS = 4
_COUNTED = ("model", "system", "messages", "tools", "tool_choice", "thinking", "output_config")


class _MessagesAssembly(Assembly):
    def __init__(self) -> None:
        super().__init__()
        self._message: Wire = {"usage": {}}
        self._blocks: dict[int, Wire] = {}
        self._done = False

    def add(self, event: Wire) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._add_delta(self._blocks[event["index"]], event["delta"])
            case "message_start":
                self._message = {"usage": {}, **without_empty(**event["message"])}
                self._blocks = dict(enumerate(self._message.get("content", ())))
            case "content_block_start":
                block = self._blocks[event["index"]] = event["content_block"]
                if block["type"] == "text" and block.get("text"):
                    self.deltas.append(TextDelta(block["text"]))
            case "content_block_stop" if event.get("incomplete"):
                del self._blocks[event["index"]]
            case "message_delta":
                self._message.update(event.get("delta") or {})
                self._message["usage"].update(without_empty(**event.get("usage") or {}))
            case "message_stop":
                self._done = True

    def _add_delta(self, block: Wire, delta: Wire) -> None:
        for key, value in delta.items():
            if key == "citation":
                block["citations"] = [*(block.get("citations") or ()), value]
            elif key != "type" and isinstance(value, str):
                self.extend(block, key, value)
            elif key != "type" and value is not None:
                block[key] = value
        if delta["type"] == "text_delta":
            self.deltas.append(TextDelta(delta["text"]))
        elif delta["type"] == "thinking_delta":
            self.deltas.append(ThinkingDelta(delta["thinking"]))

    def body(self) -> Wire | None:
        content = []
        for block in self._blocks.values():
            if text := block.pop("partial_json", None):
                try:
                    block["input"] = json.loads(text)
                except ValueError:  # The output limit fell inside the arguments.
                    if block["type"] != "tool_use":
                        continue
                    block["input"] = text
            content.append(block)
        return {**self._message, "content": content} if self._done else None


class Anthropic(Client):
    """A Claude model, behind Anthropic's Messages API.

    `cache` is how long the prompt stays cached, or False for no caching. `Client` describes the
    other arguments and the errors.
    """

    provider = "anthropic"
    _default_url = "https://api.anthropic.com"
    _url_variable = "ANTHROPIC_BASE_URL"
    _key_variables = ("ANTHROPIC_API_KEY",)
    _assembly = _MessagesAssembly

    def __init__(
        self, model: str, *, cache: Literal["5m", "1h", False] = "5m", **options: Unpack[Options]
    ) -> None:
        if cache not in ("5m", "1h", False):
            raise ConfigError(f'cache is "5m", "1h" or False, not {cache!r}.')
        self._cache = cache
        super().__init__(model, **options)

    def _check(self, settings: Settings) -> None:
        self._thinking = claude_thinking(self.name, settings.thinking, settings.max_tokens)
        budget = self._thinking.get("thinking", {}).get("budget_tokens", 0)
        self._max_tokens = settings.max_tokens or _REPLY_TOKENS + budget
        if self._max_tokens <= budget:
            raise ConfigError(f"max_tokens includes thinking, so it must be more than {budget}.")

    def _address(self, url: str) -> str:
        return url.rstrip("/").removesuffix("/v1")

    def _auth_headers(self, key: str) -> dict[str, str]:
        # Later versions of the API refuse temperature and top_p.
        return {"anthropic-version": "2023-06-01", **without_empty(**{"x-api-key": key})}

    def _path(self, stream: bool) -> str:
        return "/v1/messages"

    def _streams(self) -> bool:
        is_long = self._settings.stream is None and self._max_tokens > _LONGEST_UNSTREAMED
        return is_long or super()._streams()

    async def _invoke(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Assistant:
        messages = _ending_with_user(messages)
        try:
            return await super()._invoke(messages, tools)
        except InvalidRequestError as error:
            if "bound to a different conversation" not in str(error):
                raise
        # Thinking that came from outside Loom was sent on trust, and the trust was misplaced.
        return await super()._invoke([after_changed_prefix(m) for m in messages], tools)

    def _request(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], stream: bool
    ) -> Wire:
        settings = self._settings
        own_tools = [write_tool(tool) for tool in tools]
        all_tools = [*own_tools, *((settings.extra or {}).get("tools") or ())]
        return to_anthropic_blocks(messages, all_tools) | without_empty(
            model=self.name,
            max_tokens=self._max_tokens,
            tools=own_tools,
            temperature=settings.temperature,
            top_p=settings.top_p,
            stop_sequences=settings.stop,
            stream=stream,
            **json_copy(self._thinking),
        )

    def _body(self, messages: Sequence[Message], tools: Sequence[ToolSpec], stream: bool) -> Wire:
        body = super()._body(messages, tools, stream)
        has_budget = body.get("thinking", {}).get("type") == "enabled"
        if has_budget and not allows_thinking_budget(body["messages"]):
            del body["thinking"]  # Until the user's next message.
        if self._cache and "cache_control" not in body:
            last = messages[-1]
            ends_in_ledger = isinstance(last, User) and last.note == "ledger"
            _add_breakpoints(body, self._cache, ends_in_ledger=ends_in_ledger)
        return body

    def _count_request(self, body: Wire) -> tuple[str, Wire, str]:
        counted = {key: body[key] for key in _COUNTED if key in body}
        return "/v1/messages/count_tokens", counted, "input_tokens"

    def _reply(self, body: Wire, messages: Sequence[Message], request: Wire) -> Assistant:
        content = [block for block in body["content"] if block != {"type": "text", "text": ""}]
        reason = body.get("stop_reason") or "end_turn"
        response = {
            "type": "message",
            "role": "assistant",
            "content": content,
            "stop_reason": reason,
            "usage": body.get("usage"),
            "model": body.get("model"),
        }
        [reply] = from_anthropic([response], after=messages, tools=request.get("tools", ()))
        assert isinstance(reply, Assistant)
        return reply

    def _stop_word(self, body: Wire) -> object:
        return body.get("stop_reason")


def _ending_with_user(messages: Sequence[Message]) -> Sequence[Message]:
    """Add a user turn at the end if there is none, unless a paused reply is being resumed."""
    last = messages[-1]
    if isinstance(last, Assistant):
        paused = last.stop_reason is StopReason.PAUSE or isinstance(last.content[-1], Opaque)
        return messages if paused else [*messages, User(CONTINUE)]
    only_instructions = all(isinstance(message, System) for message in messages)
    return [*messages, User(CONTINUE)] if only_instructions else messages


def _add_breakpoints(body: Wire, lifetime: str, *, ends_in_ledger: bool) -> None:
    """Put cache breakpoints after the instructions, the previous window and this window.

    The previous window's end is marked because the API looks only about 20 blocks back for a hit.
    """
    turns = body["messages"]
    head = [
        block for block in (*body.get("tools", ()), *body.get("system", ())) if type(block) is dict
    ]
    inputs = [turn["content"][-1] for turn in turns if turn["role"] == "user"]
    # A ledger is rewritten on each turn, so only what precedes the exchange can be read again.
    ends = inputs[:-1][:1] if ends_in_ledger else inputs[-2:]
    wanted = [*head[-1:], *ends]
    blocks = [*head, *(block for turn in turns for block in turn["content"])]
    taken = [index for index, block in enumerate(blocks) if block.get("cache_control")]
    if taken:  # The caller's own marks stay, and longer lifetimes must come first.
        later = set(map(id, blocks[taken[-1] + 1 :]))
        wanted, lifetime = [block for block in wanted if id(block) in later], "5m"
    for block in wanted[::-1][: max(0, _MAX_BREAKPOINTS - len(taken))]:
        block["cache_control"] = {"type": "ephemeral"} | ({"ttl": "1h"} if lifetime == "1h" else {})
