"""What `loom replay` found at one budget, as tables and as JSON."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from attrs import frozen

from loom.cli._terminal import counted
from loom.codec import JsonObject
from loom.replay import Outcome, Policy, Prices, Replay, Request

NAMES = {
    Policy.EVERYTHING: "Everything",
    Policy.SLIDING: "Sliding trim",
    Policy.TRIM_TO_HALF: "Trim to half",
    Policy.MASK: "Mask old results",
    Policy.LEDGER_LAST: "Ledger last",
    Policy.MEMORY: "Memory",
}
HEADER = (
    "Policy",
    "Tokens sent",
    "Tokens billed",
    "Missing ids",
    "Unusable ids",
    "Invalid windows",
    "Over budget",
    "Refused",
)
ANSWER_HEADER = ("Policy", "Same call", "Looked up", "Other call", "No call", "Failed")


@frozen
class Comparison:
    """One conversation, replayed under each policy."""

    name: str
    replays: Mapping[Policy, Replay]


@frozen
class Answers:
    """How a model answered the sampled requests. None stands for a request that failed."""

    model: str
    outcomes: Mapping[Policy, Counter[Outcome | None]]

    @property
    def cases(self) -> int:
        """How many requests were put to the model under each policy."""
        return self.outcomes[Policy.MEMORY].total()

    @property
    def title(self) -> str:
        """The sentence that introduces the table."""
        if not self.cases:
            return f"{self.model} was not asked: no single tool call follows a compaction."
        return f"The next step of {self.model} in {counted(self.cases, 'sampled request')}:"

    def table(self) -> list[list[str]]:
        """The rows that go under `ANSWER_HEADER`."""
        rows = []
        for policy, counts in self.outcomes.items():
            right, *others = (counts[outcome] for outcome in (*Outcome, None))
            rows.append([NAMES[policy], f"{right} of {self.cases}", *map(str, others)])
        return rows

    def to_json(self) -> JsonObject:
        """The counts, under the names that `--json` gives them."""
        keys = {outcome: outcome.name.lower() for outcome in Outcome} | {None: "failed"}
        policies = {
            policy.value: {key: counts[outcome] for outcome, key in keys.items()}
            for policy, counts in self.outcomes.items()
        }
        return {"name": self.model, "cases": self.cases, "policies": policies}


@frozen
class Report:
    """The options of one replay, and what it found for each conversation."""

    budget: int
    prices: Prices
    counter: str
    comparisons: Sequence[Comparison]
    answers: Answers | None = None

    @property
    def settings(self) -> str:
        """The options, as a sentence."""
        return (
            f"Budget {self.budget:,} tokens ({self.counter}); "
            f"cached input priced at {self.prices.cached:g}, new input at {self.prices.new:g}."
        )

    def to_json(self) -> JsonObject:
        """What `--json` prints."""
        return {
            "budget": self.budget,
            "counter": self.counter,
            "prices": {"cached": self.prices.cached, "new": self.prices.new},
            "policies": _by_policy(self.comparisons),
            **({"model": self.answers.to_json()} if self.answers else {}),
            "conversations": [
                {"name": comparison.name, "policies": _by_policy([comparison])}
                for comparison in self.comparisons
            ],
        }


def policies_of(comparisons: Sequence[Comparison]) -> list[Policy]:
    """The policies that were replayed, in the order of the table."""
    return list(comparisons[0].replays)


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
        "unusable_identifiers": whole.unusable,
        "invalid_windows": whole.invalid,
        "over_budget": whole.over_budget,
        "refused": whole.refused,
        "compactions": whole.compactions,
    }


def _by_policy(comparisons: Sequence[Comparison]) -> JsonObject:
    return {policy.value: totals(comparisons, policy) for policy in policies_of(comparisons)}


def table(comparisons: Sequence[Comparison]) -> list[list[str]]:
    """The rows that go under `HEADER`."""
    rows = []
    for policy in policies_of(comparisons):
        cell = {key: f"{value:,}" for key, value in totals(comparisons, policy).items()}
        missing = f"{cell['missing_identifiers']} of {cell['needed_identifiers']}"
        lost = missing, cell["unusable_identifiers"]
        faults = cell["invalid_windows"], cell["over_budget"], cell["refused"]
        rows.append([NAMES[policy], cell["tokens_sent"], cell["tokens_billed"], *lost, *faults])
    return rows


def verdict(comparisons: Sequence[Comparison]) -> str:
    """Memory against the best of the other policies that keep to the budget, on each measure."""
    policies = policies_of(comparisons)
    by_request = list(zip(*(requests_of(comparisons, policy) for policy in policies), strict=True))
    # A refused request is not billed, which would pass for a saving.
    sent = [row for row in by_request if not any(request.refused for request in row)]
    refusals = (
        f"For {counted(len(by_request) - len(sent), 'request')}, what a window must hold is over "
        "the budget, so raise --budget."
    )
    if not any(request.over_budget for row in sent for request in row):
        if len(sent) < len(by_request):
            return refusals
        return "Every request fits the budget as it is, so nothing had to leave the window."
    others = {
        p: Replay(p, column) for p, column in zip(policies, zip(*sent, strict=True), strict=True)
    }
    memory, everything = others.pop(Policy.MEMORY), others.pop(Policy.EVERYTHING)
    cheapest = min(others, key=lambda policy: others[policy].billed)
    safest = min(others, key=lambda policy: (others[policy].unusable, others[policy].billed))
    sentences = [
        f"Memory's bill is {memory.billed / (others[cheapest].billed or 1):.2f}x that of the "
        f"cheapest other policy within the budget ({cheapest}), and "
        f"{memory.billed / (everything.billed or 1):.2f}x that of sending everything.",
        f"It leaves {counted(memory.unusable, 'identifier')} unusable, against "
        f"{others[safest].unusable:,} for the best other policy within the budget ({safest}).",
    ]
    if len(sent) < len(by_request):
        sentences.append(f"{refusals} These two comparisons leave those out.")
    return "\n".join(sentences)
