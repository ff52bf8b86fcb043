"""Replaying a recorded conversation under a context policy, to see what it costs and loses."""

from loom.replay._billing import Prices, shared_prefix
from loom.replay._evidence import Question
from loom.replay._identifiers import Unusable, identifiers
from loom.replay._policies import ContextPolicy, Policy, Window
from loom.replay._replay import Replay, Request, replay

__all__ = [
    "ContextPolicy",
    "Policy",
    "Prices",
    "Question",
    "Replay",
    "Request",
    "Unusable",
    "Window",
    "identifiers",
    "replay",
    "shared_prefix",
]
