"""Help for your own tests: a simulated model and embedder, and a suite for checkpointers."""

from loom.testing._checkpointer import ContractError, check_checkpointer
from loom.testing._embedder import SimulatedEmbedder
from loom.testing._model import Reply, ScriptedModel, ScriptExhaustedError

__all__ = [
    "ContractError",
    "Reply",
    "ScriptExhaustedError",
    "ScriptedModel",
    "SimulatedEmbedder",
    "check_checkpointer",
]
