"""What Memory bills and loses on recorded runs, against trim to half.

`python -m benchmarks.bill` prints the whole table, and `--help` lists the ways to run a part of it.
It uses default settings, no summarizer and o200k_base, on runs longer than 1.25 times the budget.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import anyio
from attrs import frozen
from rich.console import Console
from rich.table import Table

from benchmarks.corpus import CORPUS, COUNTER, Recording, read_recordings
from benchmarks.harness import Row
from loom.llm import Embedder, connect_embedder
from loom.memory import Memory
from loom.message import ApproximateCounter, count_tokens
from loom.message.clip import full_text
from loom.replay import Policy, Replay, replay


@frozen
class Target:
    """At `budget`, Memory may bill `most_billed` times what trim to half does."""

    budget: int
    most_billed: float
    other_budgets: tuple[int, ...] = ()

    @property
    def budgets(self) -> tuple[int, ...]:
        return (self.budget // 2, self.budget, self.budget * 2, *self.other_budgets)


TARGETS = {
    "support": Target(4000, 1.15),
    "tools": Target(8000, 1.1),
    "coding": Target(16_000, 1.0, other_budgets=(100_000,)),
    "chat": Target(4000, 1.35),
}
MOST_UNUSABLE = 1 / 6  # of those of trim to half
LEAST_EVIDENCE = 0.55


@frozen
class Comparison:
    """The same runs under Memory and under trim to half."""

    corpus: str
    budget: int
    runs: Sequence[Recording]
    memory_by_run: Sequence[Replay]
    baseline: Replay

    @property
    def memory(self) -> Replay:
        return joined(self.memory_by_run)

    def verdict(self) -> str:
        """Which targets are missed. It is empty where none applies and no promise is broken."""
        memory, baseline = self.memory, self.baseline
        missed = {"promises": broken_promises(memory) > 0}
        target = TARGETS.get(self.corpus)
        has_target = target is not None and target.budget == self.budget
        if target and has_target:
            missed["bill"] = memory.billed > target.most_billed * baseline.billed
            missed["unusable"] = memory.unusable > MOST_UNUSABLE * baseline.unusable
            missed["evidence"] = bool(memory.evidence) and fmean(memory.evidence) < LEAST_EVIDENCE
        if any(missed.values()):
            return "MISSED " + ", ".join(name for name in missed if missed[name])
        return "met" if has_target else ""


def broken_promises(result: Replay) -> int:
    """Windows that are invalid, lack the request or are over the budget."""
    return sum(request.invalid or request.over_budget for request in result.requests)


def joined(replays: Sequence[Replay]) -> Replay:
    requests = tuple(request for result in replays for request in result.requests)
    evidence = tuple(share for result in replays for share in result.evidence)
    return Replay(replays[0].policy, requests, evidence)


async def replay_all(
    runs: Sequence[Recording], policy: Policy | Memory, budget: int
) -> list[Replay]:
    return [
        await replay(
            run.messages,
            policy,
            budget=budget,
            token_counter=COUNTER,
            tools=run.tools,
            questions=run.questions,
        )
        for run in runs
    ]


def compare(
    corpus: str, recordings: Sequence[Recording], budget: int, embedder: Embedder | None = None
) -> Comparison | None:
    """Replay the runs that outgrow `budget`. It gives None if there are none."""
    runs = [run for run in recordings if run.outgrows(budget)]
    if not runs:
        return None
    policy = Memory(budget, token_counter=COUNTER, embedder=embedder, embedder_timeout=600)
    memory = anyio.run(replay_all, runs, policy, budget)
    baseline = anyio.run(replay_all, runs, Policy.TRIM_TO_HALF, budget)
    return Comparison(corpus, budget, runs, memory, joined(baseline))


def table(comparisons: Sequence[Comparison]) -> Table:
    columns = (
        "Runs Budget Count Requests Billed Unusable Evidence Compactions Broken Refused Target"
    )
    result = Table(
        *columns.split(), caption="A pair of figures is Memory / trim to half.", box=None
    )
    for comparison in comparisons:
        memory, baseline = pair = comparison.memory, comparison.baseline
        result.add_row(
            Path(comparison.corpus).stem,
            f"{comparison.budget:,}",
            str(len(comparison.runs)),
            str(len(memory.requests)),
            f"{memory.billed / baseline.billed:.3f}x" if baseline.billed else "",
            " / ".join(str(side.unusable) for side in pair),
            " / ".join(f"{fmean(side.evidence):.3f}" for side in pair if side.evidence),
            " / ".join(str(side.compactions) for side in pair),
            " / ".join(str(broken_promises(side)) for side in pair),
            " / ".join(str(side.refused) for side in pair),
            comparison.verdict(),
        )
    return result


def unusable_lines(comparison: Comparison) -> Iterator[str]:
    """Each identifier that was unusable under Memory, with its run, request and source."""
    for run, result in zip(comparison.runs, comparison.memory_by_run, strict=True):
        for request in result.requests:
            for lost in request.unusable:
                source = run.messages[lost.source]
                text = full_text(source)
                at = max(text.find(lost.identifier), 0)
                excerpt = text[max(at - 50, 0) : at + len(lost.identifier) + 50]
                yield (
                    f"{run.id} at {comparison.budget}, request {request.index}: {lost.identifier} "
                    f"{'bare' if lost.shown else 'absent'}, "
                    f"from {source.role.value} message {lost.source}: {excerpt!r}"
                )


def estimates(recordings: Sequence[Recording]) -> Iterator[float]:
    """The default counter over the exact one, for each stretch of 2,000 tokens."""
    for run in recordings:
        estimate = exact = 0
        for message in run.messages:
            estimate += ApproximateCounter()(message)
            exact += count_tokens((message,), COUNTER)
            if exact >= 2000:
                yield estimate / exact
                estimate = exact = 0


def rows() -> Iterator[Row]:
    """The targets alone, for `benchmarks.run`."""
    if not CORPUS.is_dir():
        print("The recorded runs are left out: ../shared/corpus is absent.")
        return
    for name, target in TARGETS.items():
        recordings = read_recordings(name)
        if name in ("support", "coding"):
            ratios = list(estimates(recordings))
            yield Row(f"{name}: estimate over o200k_base, mean", fmean(ratios), "x", at_most=1.25)
            under = 100 * fmean(ratio < 1 for ratio in ratios)
            yield Row(f"{name}: stretches underestimated, of {len(ratios)}", under, "%", at_most=1)
        if comparison := compare(name, recordings, target.budget):
            yield from target_rows(comparison, target)


def target_rows(comparison: Comparison, target: Target) -> Iterator[Row]:
    memory, baseline = comparison.memory, comparison.baseline

    def row(measure: str, ours: float, theirs: float, unit: str, at_most: float) -> Row:
        work = f"{comparison.corpus} at {target.budget:,}: {measure}"
        return Row(work, ours, unit, {Policy.TRIM_TO_HALF.value: theirs}, at_most=at_most)

    most = target.most_billed * baseline.billed
    yield row("billed", memory.billed, baseline.billed, "tokens", most)
    if memory.evidence:
        ours, theirs = (100 * (1 - fmean(side.evidence)) for side in (memory, baseline))
        yield row("evidence not shown", ours, theirs, "%", 100 * (1 - LEAST_EVIDENCE))
    else:
        most = MOST_UNUSABLE * baseline.unusable
        yield row("unusable", memory.unusable, baseline.unusable, "ids", most)
    yield row("broken promises", broken_promises(memory), broken_promises(baseline), "windows", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "corpora", nargs="*", default=list(TARGETS), help=f"{', '.join(TARGETS)} or a .jsonl file"
    )
    budgets = parser.add_mutually_exclusive_group()
    budgets.add_argument("--budget", type=int, action="append", help="may be given several times")
    budgets.add_argument("--targets", action="store_true", help="only the budget of each target")
    parser.add_argument("--half", choices=["even", "odd"], help="every other task, with its trials")
    parser.add_argument("--list", action="store_true", help="print each unusable identifier")
    parser.add_argument("--embedder", type=connect_embedder, help="such as local:NAME")
    options = parser.parse_args()

    comparisons = []
    for corpus in options.corpora:
        recordings = read_recordings(corpus)
        if options.half:
            remainder = int(options.half == "odd")
            recordings = [run for run in recordings if run.task_number % 2 == remainder]
        target = TARGETS.get(corpus, TARGETS["support"])
        for budget in options.budget or ([target.budget] if options.targets else target.budgets):
            comparison = compare(corpus, recordings, budget, options.embedder)
            if comparison is None:
                print(f"No run of {corpus} is longer than 1.25 times {budget:,} tokens.")
                continue
            comparisons.append(comparison)
            if options.list:
                print(*unusable_lines(comparison), sep="\n")
    Console(width=160, markup=False).print(table(comparisons))


if __name__ == "__main__":
    main()
