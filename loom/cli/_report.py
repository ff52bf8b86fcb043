"""What `loom replay` found, as a table and as JSON."""

from collections.abc import Iterable, Mapping, Sequence

from attrs import frozen

from loom.codec import Json
from loom.replay import Policy, Prices, Replay, Request

NAMES = {
    Policy.EVERYTHING: "Everything",
    Policy.SLIDING: "Sliding trim",
    Policy.LEDGER_LAST: "Ledger last",
    Policy.MEMORY: "Memory",
}
HEADER = (
    "Policy",
    "Tokens sent",
    "Tokens billed",
    "Missing identifiers",
    "Invalid windows",
    "Over budget",
    "Refused",
)


@frozen
class Comparison:
    """One conversation, replayed under every policy."""

    name: str
    replays: Mapping[Policy, Replay]


@frozen
class Report:
    """The options of one `loom replay`, and what it found for each conversation."""

    budget: int
    prices: Prices
    counter: str
    comparisons: Sequence[Comparison]

    @property
    def settings(self) -> str:
        """The options, as a sentence."""
        return (
            f"Budget {self.budget:,} tokens ({self.counter}); "
            f"cached input priced at {self.prices.cached:g}, new input at {self.prices.new:g}."
        )

    def to_json(self) -> Json:
        """What `--json` prints."""
        return {
            "budget": self.budget,
            "counter": self.counter,
            "prices": {"cached": self.prices.cached, "new": self.prices.new},
            "policies": _by_policy(self.comparisons),
            "conversations": [
                {"name": comparison.name, "policies": _by_policy([comparison])}
                for comparison in self.comparisons
            ],
        }


def requests_of(comparisons: Iterable[Comparison], policy: Policy) -> list[Request]:
    """Every request that `policy` made, over all the conversations."""
    return [
        request for comparison in comparisons for request in comparison.replays[policy].requests
    ]


def totals(comparisons: Iterable[Comparison], policy: Policy) -> dict[str, int]:
    """The figures of `policy`, summed over the conversations, under their names in the JSON."""
    whole = Replay(policy, tuple(requests_of(comparisons, policy)))
    return {
        "requests": len(whole.requests),
        "tokens_sent": whole.tokens,
        "tokens_billed": round(whole.billed),
        "needed_identifiers": whole.needed,
        "missing_identifiers": whole.missing,
        "invalid_windows": whole.invalid,
        "over_budget": whole.over_budget,
        "refused": whole.refused,
        "compactions": whole.compactions,
    }


def _by_policy(comparisons: Sequence[Comparison]) -> Json:
    return {policy.value: totals(comparisons, policy) for policy in NAMES}


def table(comparisons: Sequence[Comparison]) -> list[list[str]]:
    """The rows that go under `HEADER`."""
    rows = []
    for policy, name in NAMES.items():
        cell = {key: f"{value:,}" for key, value in totals(comparisons, policy).items()}
        missing = f"{cell['missing_identifiers']} of {cell['needed_identifiers']}"
        faults = cell["invalid_windows"], cell["over_budget"], cell["refused"]
        rows.append([name, cell["tokens_sent"], cell["tokens_billed"], missing, *faults])
    return rows


def verdict(comparisons: Sequence[Comparison]) -> str:
    """The table in one sentence, or why its rows cannot be compared."""
    sums = {policy: totals(comparisons, policy) for policy in NAMES}
    if any(total["refused"] for total in sums.values()):
        return (
            "Some requests were refused, because what a window must hold is over the budget. "
            "They are not billed, so raise --budget before you compare."
        )
    if not sums[Policy.EVERYTHING]["over_budget"]:
        return "Every request fits the budget as it is, so nothing had to leave the window."
    memory, sliding, everything = (
        sums[policy]["tokens_billed"]
        for policy in (Policy.MEMORY, Policy.SLIDING, Policy.EVERYTHING)
    )
    return (
        f"Memory's bill is {memory / (sliding or 1):.2f}x that of a sliding trim, "
        f"and {memory / (everything or 1):.2f}x that of sending everything."
    )
