"""The agent's errors."""

from loom.errors import ConfigError, LoomError
from loom.llm import CallStoppedError, ModelError


class MaxIterationsError(LoomError):
    """The model was still calling tools after `max_iterations` replies.

    With a checkpointer all its work is saved, and `resume` allows as many replies again.
    """


class LimitError(CallStoppedError):
    """A run has used up its `Limits`, so its next model call was not made.

    With a checkpointer all its work is saved, and `resume` allows as much again.
    """


class UnknownPriceError(CallStoppedError, ConfigError):
    """There is a limit on cost, and a model has no known price."""


class NoAnswerError(ModelError):
    """The model's replies were empty, or did not give a valid answer of the `output_type`."""
