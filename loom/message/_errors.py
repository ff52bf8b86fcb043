"""Errors about messages, their sizes and their wire formats."""

from collections.abc import Sequence

from attrs import frozen

from loom.errors import LoomError


@frozen
class Problem:
    """One reason for a provider to reject a history, and the index of the message at fault."""

    index: int
    reason: str

    def __str__(self) -> str:
        return f"message {self.index}: {self.reason}"


class InvalidHistoryError(LoomError):
    """Providers would reject a history. `problems` lists every reason, in order."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(tuple(problems))
        self.problems = tuple(problems)

    def __str__(self) -> str:
        listed = "".join(f"\n  {problem}" for problem in self.problems)
        return f"Providers would reject this history; repair() mends it:{listed}"


class BudgetError(LoomError):
    """What a window must hold is larger than its budget.

    `sizes` gives the tokens of each part that must stay, and `needed` is their sum.
    """

    def __init__(self, budget: int, sizes: dict[str, int], advice: str) -> None:
        super().__init__(budget, sizes, advice)
        self.budget = budget
        self.sizes = {part: size for part, size in sizes.items() if size}
        self.needed = sum(sizes.values())

    def __str__(self) -> str:
        parts = ", ".join(f"{part} {size}" for part, size in self.sizes.items())
        return (
            f"The window needs {self.needed} tokens ({parts}), "
            f"but the budget is {self.budget}. {self.args[2]}"
        )


class FileTooLargeError(LoomError):
    """A file has more bytes than any request may hold."""


class WireFormatError(LoomError, ValueError):
    """A converter was given data that is not in its provider's format."""


class VocabularyError(LoomError):
    """tiktoken's vocabulary could not be loaded."""
