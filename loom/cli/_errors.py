"""Errors of the command."""

from loom.errors import LoomError


class CommandError(LoomError):
    """The command cannot do what was asked. Its text is all that the user sees."""
