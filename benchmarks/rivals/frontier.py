"""Replays Memory and its rivals on the same runs, and judges Memory against each result."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import fmean

from attrs import frozen

from benchmarks.bill import joined
from benchmarks.corpus import COUNTER, Recording, read_recordings
from benchmarks.rivals import langchain_editing, pydantic_compaction, strands_offloading
from benchmarks.rivals.policy import policy_for
from loom.memory import Memory
from loom.replay import ContextPolicy, Prices, replay

LOOM, PYDANTIC, STRANDS, LANGCHAIN = "Loom", "Pydantic AI Harness", "Strands", "LangChain"
RIVALS = {
    PYDANTIC: pydantic_compaction.SETTINGS,
    STRANDS: strands_offloading.SETTINGS,
    LANGCHAIN: langchain_editing.SETTINGS,
}
MOST_UNUSABLE = 1 / 5  # of the rival's


@frozen
class Corpus:
    """One set of runs serves every budget: those that outgrow `usual_budget`.

    Attributes:
        budgets: Where every library is measured.
        more_for_loom: Memory's other budgets, since it may use less room than a rival.
        best_settings: For each rival, the setting that billed least and the one that lost least
            when `--all-settings` tried them all at `usual_budget`.
    """

    name: str
    usual_budget: int
    budgets: tuple[int, ...]
    more_for_loom: tuple[int, ...]
    best_settings: Mapping[str, tuple[str, ...]]


CORPORA = (
    Corpus(
        "support",
        usual_budget=4000,
        budgets=(3000, 4000, 5000),
        more_for_loom=(2500, 3500, 4500),
        best_settings={
            PYDANTIC: ("reset", "slide to half"),
            STRANDS: ("drop to a quarter", "preview, then drop"),
            LANGCHAIN: ("keep 1 result", "clear in halves"),
        },
    ),
    Corpus(
        "tools",
        usual_budget=8000,
        budgets=(4000, 6000, 8000),
        more_for_loom=(3000, 5000, 7000),
        best_settings={
            PYDANTIC: ("slide to a quarter", "clear, then slide"),
            STRANDS: ("preview, then drop", "clear, then drop"),
            LANGCHAIN: ("keep 1 result", "keep 3 results"),
        },
    ),
    Corpus(
        "coding",
        usual_budget=16_000,
        budgets=(8000, 16_000, 32_000),
        more_for_loom=(6000, 12_000, 24_000),
        best_settings={
            PYDANTIC: ("reset", "clear, then slide"),
            STRANDS: ("drop to a quarter", "clear, then drop"),
            LANGCHAIN: ("keep 1 result", "keep 3 results"),
        },
    ),
    Corpus(
        "chat",
        usual_budget=4000,
        budgets=(2000, 4000, 8000),
        more_for_loom=(1000,),
        best_settings={
            # A reset keeps all that the user said, so on a chat it outgrows the budget.
            PYDANTIC: ("slide to a quarter", "slide to half"),
            STRANDS: ("drop to a quarter", "drop to half"),
            LANGCHAIN: ("keep 3 results",),  # A chat has no tool results, so no setting matters.
        },
    ),
)


@frozen
class Result:
    """One library's totals on a corpus, at one budget and with one setting."""

    corpus: str
    library: str
    setting: str
    budget: int
    requests: int
    billed: float
    unusable: int
    evidence: float | None
    over_budget: int
    invalid: int
    refused: int

    @property
    def failed(self) -> int:
        return self.over_budget + self.invalid + self.refused

    def loses_little_beside(self, rival: "Result") -> bool:
        if self.evidence is not None and rival.evidence is not None:
            return self.evidence >= rival.evidence
        return self.unusable <= MOST_UNUSABLE * rival.unusable


async def measure(
    corpus: str,
    runs: Sequence[Recording],
    library: str,
    setting: str,
    budget: int,
) -> Result:
    def policy(run: Recording) -> Memory | ContextPolicy:
        if library == LOOM:
            return Memory(budget, token_counter=COUNTER)
        return policy_for(run, RIVALS[library][setting], budget)

    play = partial(replay, budget=budget, token_counter=COUNTER)
    total = joined(
        [
            await play(run.messages, policy(run), tools=run.tools, questions=run.questions)
            for run in runs
        ]
    )
    # A refused request sends nothing, which must not look like a saving.
    refusals = total.refused * Prices().bill(budget, cached=0)
    return Result(
        corpus=corpus,
        library=library,
        setting=setting,
        budget=budget,
        requests=len(total.requests),
        billed=total.billed + refusals,
        unusable=total.unusable,
        evidence=fmean(total.evidence) if total.evidence else None,
        over_budget=total.over_budget,
        invalid=total.invalid,
        refused=total.refused,
    )


def _trials(corpus: Corpus, all_settings: bool) -> Iterator[tuple[str, str, int]]:
    for budget in sorted(corpus.budgets + corpus.more_for_loom):
        if not all_settings or budget == corpus.usual_budget:
            yield LOOM, "default", budget
    for budget in [corpus.usual_budget] if all_settings else corpus.budgets:
        for library, settings in RIVALS.items():
            for setting in settings:
                if all_settings or setting in corpus.best_settings[library]:
                    yield library, setting, budget


async def measure_corpus(corpus: Corpus, all_settings: bool) -> list[Result]:
    runs = [run for run in read_recordings(corpus.name) if run.outgrows(corpus.usual_budget)]
    return [await measure(corpus.name, runs, *trial) for trial in _trials(corpus, all_settings)]


@frozen
class Verdict:
    """A rival's result, Memory's best answer to it, and the parts of the target that missed."""

    rival: Result
    loom: Result
    missed: tuple[str, ...]


def judge(rival: Result, results: Sequence[Result]) -> Verdict:
    """Look for a budget, at or below the rival's, where Memory bills less and loses far less."""

    def verdict(loom: Result) -> Verdict:
        checks = {
            "bill": loom.billed < rival.billed,
            "loss": loom.loses_little_beside(rival),
            "refusals": loom.failed <= rival.failed,
        }
        return Verdict(rival, loom, tuple(name for name, holds in checks.items() if not holds))

    def distance(found: Verdict) -> tuple[int, bool, float]:
        """Prefer the fewest misses, then a smaller bill than the rival's, then the nearest."""
        loom, costs_more = found.loom, "bill" in found.missed
        loss = loom.unusable if loom.evidence is None else -loom.evidence
        return len(found.missed), costs_more, loom.billed if costs_more else loss

    ours = [r for r in results if r.library == LOOM and r.corpus == rival.corpus]
    return min((verdict(loom) for loom in ours if loom.budget <= rival.budget), key=distance)
