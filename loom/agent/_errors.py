"""The agent's errors."""

from loom.errors import LoomError


class MaxIterationsError(LoomError):
    """The model was still calling tools after `max_iterations` replies.

    With a checkpointer all its work is saved, and `resume` allows as many replies again.
    """
