"""The agent's errors."""

from loom.errors import LoomError


class MaxIterationsError(LoomError):
    """The model was still calling tools at the limit. All its work is saved."""
