"""Replaying a recorded conversation under a context policy, to see what it costs and loses."""

from loom.replay._billing import Prices, shared_prefix
from loom.replay._evidence import Question
from loom.replay._identifiers import Unusable, identifiers
from loom.replay._policies import ContextPolicy, Policy, Window
from loom.replay._reading import Case, Recording, sample_cases
from loom.replay._replay import Replay, Request, replay
from loom.replay._scoring import Outcome, looks_up, score_answer, signatures

__all__ = [
    "Case",
    "ContextPolicy",
    "Outcome",
    "Policy",
    "Prices",
    "Question",
    "Recording",
    "Replay",
    "Request",
    "Unusable",
    "Window",
    "identifiers",
    "looks_up",
    "replay",
    "sample_cases",
    "score_answer",
    "shared_prefix",
    "signatures",
]
