"""The errors of storage."""

from loom.errors import LoomError


class StorageError(LoomError):
    """A read or write failed. What was stored before is whole."""


class UnavailableError(StorageError):
    """The database cannot be reached, or another program keeps it locked."""


class FormatError(StorageError):
    """The database is newer than this Loom, not Loom's, or damaged. It was left untouched."""
