"""Telling apart models whose replies could differ."""

import json
from hashlib import sha256

from attrs import asdict

from loom.llm._client import _SECRET, Client
from loom.llm._fallback import Fallback
from loom.llm._model import Model

_NO_EFFECT_ON_A_REPLY = ("stream", "timeout", "max_retries")


def model_fingerprint(model: Model) -> str:
    """A hash of all that is known to shape a model's replies. The API key is no part of it.

    For one of Loom's clients, that is its name, address, options and headers. For a model of your
    own, it is the class and the attributes `name`, `provider`, `server` and `settings`.
    """
    facts: list[object] = [type(model).__module__, type(model).__qualname__]
    facts += [getattr(model, name, None) for name in ("name", "provider", "server", "settings")]
    if isinstance(model, Fallback):
        facts += [model_fingerprint(model.primary), model_fingerprint(model.secondary)]
    elif isinstance(model, Client):
        settings = asdict(model._settings)
        headers = model._transport.headers
        facts += [
            model._base_url,
            {name: value for name, value in settings.items() if name not in _NO_EFFECT_ON_A_REPLY},
            {name: value for name, value in headers.items() if not _SECRET.search(name)},
        ]
    return sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()
