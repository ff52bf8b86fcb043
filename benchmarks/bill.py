"""What each policy bills and loses on recorded runs.

`python -m benchmarks.bill` also draws docs/bill.svg.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import mean

import anyio

from benchmarks.harness import Row
from loom.message import ApproximateCounter, TiktokenCounter, count_tokens, from_openai
from loom.replay import Policy, Replay, replay

ROOT = Path(__file__).parent.parent
CORPUS = ROOT.parent / "shared" / "corpus"
SETS = {"support": (4000, 0.65), "coding": (16_000, 0.33)}


def replayed(name: str, budget: int) -> dict[Policy, Replay]:
    """Every request of each run that is longer than 1.25 times the budget."""
    counter, requests = TiktokenCounter(), {policy: [] for policy in Policy}
    with (CORPUS / f"{name}.jsonl").open(encoding="utf-8") as lines:
        for run in map(json.loads, lines):
            messages = from_openai(run["messages"])
            if count_tokens(messages, counter) > 1.25 * budget:
                options = {
                    "budget": budget,
                    "token_counter": counter,
                    "tools": run.get("tools", ()),
                }
                for policy in Policy:
                    requests[policy] += anyio.run(
                        partial(replay, messages, policy, **options)
                    ).requests
    return {policy: Replay(policy, tuple(found)) for policy, found in requests.items()}


def estimates(name: str) -> list[float]:
    """The default counter over the exact one, for each stretch of 2,000 tokens."""
    ratios = []
    with (CORPUS / f"{name}.jsonl").open(encoding="utf-8") as lines:
        for run in map(json.loads, lines):
            estimate = exact = 0
            for message in from_openai(run["messages"]):
                estimate += ApproximateCounter()(message)
                exact += TiktokenCounter()(message)
                if exact >= 2000:
                    ratios.append(estimate / exact)
                    estimate = exact = 0
    return ratios


def rows() -> Iterator[Row]:
    if not CORPUS.is_dir():
        print("The recorded runs are left out: ../shared/corpus is absent.")
        return
    for name, (budget, most) in SETS.items():
        ratios = estimates(name)
        yield Row(f"{name}: estimate over o200k_base, mean", mean(ratios), "x", at_most=1.25)
        under = 100 * mean(ratio < 1 for ratio in ratios)
        yield Row(f"{name}: stretches underestimated, of {len(ratios)}", under, "%", at_most=1)
        results = replayed(name, budget)
        memory, sliding = results.pop(Policy.MEMORY), results[Policy.SLIDING]
        work = f"{name} at {budget:,}, {len(memory.requests)} requests"
        peers = {policy.value: result.billed for policy, result in results.items()}
        yield Row(f"{work}: billed", memory.billed, "tokens", peers, at_most=most * sliding.billed)
        del results[Policy.EVERYTHING]
        peers = {policy.value: result.missing for policy, result in results.items()}
        missing = f"{work}: missing, of {memory.needed}"
        yield Row(missing, memory.missing, "ids", peers, at_most=sliding.missing / 4)
        broken = memory.invalid + memory.over_budget + memory.refused
        yield Row(
            f"{work}: broken promises",
            broken,
            "windows",
            {"sliding trim": sliding.invalid},
            at_most=0,
        )


def draw() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.hashsalt": "loom", "svg.fonttype": "none"})
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    for axes, (name, (budget, _)) in zip(figure.subplots(1, 2), SETS.items(), strict=True):
        results = list(replayed(name, budget).values())
        colors = ["#1f6feb" if r.policy is Policy.MEMORY else "#aab2bd" for r in results]
        bars = axes.barh(
            [r.policy for r in results], [r.billed / 1e6 for r in results], color=colors
        )
        notes = ["over budget" if r.over_budget else f"{r.missing} ids missing" for r in results]
        axes.bar_label(bars, notes, padding=4)
        axes.set(title=f"{name} runs, {budget:,}-token budget", xlabel="million tokens billed")
        axes.margins(x=0.45)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "bill.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw()
