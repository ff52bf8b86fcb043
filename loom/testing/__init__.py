"""Help for your own tests: a scripted model, and a contract suite for checkpointers."""

from loom.testing._checkpointer import ContractError, check_checkpointer
from loom.testing._model import Reply, ScriptedModel, ScriptExhaustedError

__all__ = ["ContractError", "Reply", "ScriptExhaustedError", "ScriptedModel", "check_checkpointer"]
