"""The size of a request: tool schemas, and corrections from what the provider reports."""

import json
import zlib
from functools import lru_cache

from loom.errors import ConfigError
from loom.memory._conversation import Conversation
from loom.memory._ledger import Tools
from loom.message import Assistant, Opaque, System, ToolSpec
from loom.wire.openai_chat import is_reasoning

# Tokenizers differ by about this much. A figure outside the range is a total of several requests,
# or comes from a server that cut the prompt, and following it would break the budget or churn.
_LEAST_CREDIBLE = 0.7
_MOST_CREDIBLE = 2.0
_MOST_OVERHEAD = 0.25  # of the budget, for what a provider adds to every request
_MOST_EXCESS = 0.6  # by which new messages are assumed to be undercounted too


def schema_message(tools: Tools) -> tuple[System, ...]:
    """The tools' schemas as a message, so that any counter can price them."""
    if not tools:
        return ()
    try:
        return (_as_message(json.dumps([*map(_schema, tools)], ensure_ascii=False)),)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"tools are ToolSpecs or OpenAI dicts: {error}") from error


@lru_cache(64)  # The same message on every turn need not be counted again.
def _as_message(text: str) -> System:
    return System(text)


def _schema(tool: object) -> object:
    if not isinstance(tool, ToolSpec):
        return tool
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def fingerprint(instructions: str | None, schemas: tuple[System, ...]) -> int:
    """A number that changes when the instructions or the tools do."""
    text = "\0".join(["", instructions or "", *(schema.text for schema in schemas)])
    return zlib.crc32(text.encode("utf-8", "surrogatepass"))


def correction(conversation: Conversation, tokens: int, budget: int) -> int:
    """How many more tokens the provider will count, in a request that the counter puts at `tokens`.

    It goes by the usage in the reply to the last fitted window, and else by the last correction.
    """
    log, last = conversation.messages, conversation.view.last_fit
    if last is None or not last.tokens:
        return 0
    excess = last.correction
    reply = log[last.length] if last.length < len(log) else None
    if isinstance(reply, Assistant) and reply.usage and reply.usage.input_tokens:
        reported = int(reply.usage.input_tokens)
        most = last.tokens * _MOST_CREDIBLE + budget * _MOST_OVERHEAD
        # A provider that ran tools of its own reports several requests in one figure.
        hosted = any(isinstance(b, Opaque) and not is_reasoning(b) for b in reply.content)
        # A counter that gives one for each message is not counting tokens.
        in_tokens = last.tokens > len(conversation.window) + 1
        if in_tokens and not hosted and last.tokens * _LEAST_CREDIBLE <= reported <= most:
            excess = reported - last.tokens
    if excess > 0:
        excess += int(min(excess / last.tokens, _MOST_EXCESS) * max(tokens - last.tokens, 0))
    return excess
