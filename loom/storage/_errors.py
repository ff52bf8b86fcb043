"""The errors of storage."""

from loom.errors import ConfigError, LoomError


class StorageError(LoomError):
    """A read or write failed. What was stored before is whole."""


class UnavailableError(StorageError):
    """The database cannot be reached, is read-only, or is kept locked by another program."""


class FormatError(StorageError):
    """The database is newer than this Loom, not Loom's, or damaged. It was left untouched."""


def check_positive(name: str, count: int | None) -> None:
    """Refuse an argument that counts something and is below 1."""
    if count is not None and count < 1:
        raise ConfigError(f"{name} must be at least 1, not {count}.")
