"""The errors that every package shares."""

__all__ = ["ConfigError", "LoomError", "MissingExtraError"]


class LoomError(Exception):
    """The base of every error that Loom raises."""


class ConfigError(LoomError, ValueError):
    """An argument or option is out of range, or contradicts another."""


class MissingExtraError(LoomError, ImportError):
    """A feature needs an optional dependency that is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(
            f"{feature} needs Loom's `{extra}` extra. "
            f"In a checkout of Loom, run: pip install '.[{extra}]'"
        )
