"""Clients by name."""

from typing import Unpack

from loom.errors import ConfigError
from loom.llm._anthropic import Anthropic
from loom.llm._client import Client, Options
from loom.llm._gemini import Gemini
from loom.llm._ollama import Ollama
from loom.llm._openai import OpenAI
from loom.llm._openai_chat import OpenAIChat

_PROVIDERS: dict[str, type[Client]] = {
    "anthropic": Anthropic,
    "gemini": Gemini,
    "ollama": Ollama,
    "openai": OpenAI,
    "openai-chat": OpenAIChat,
}


def connect(name: str, **options: Unpack[Options]) -> Client:
    """Make the client for "provider:model", such as "openai:gpt-5-mini" or "ollama:qwen3:8b".

    `options` go to the client: see `Client`.

    Raises:
        ConfigError: if the provider is unknown, or an option is wrong.
        MissingKeyError: if the provider needs a key and none is found.
    """
    provider, _, model = name.strip().partition(":")
    if provider not in _PROVIDERS or not model:
        raise ConfigError(
            f'{name!r} is not "provider:model". The providers are {", ".join(_PROVIDERS)}.'
        )
    return _PROVIDERS[provider](model, **options)
