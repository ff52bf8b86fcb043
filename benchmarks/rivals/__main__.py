"""Compare Memory with its rivals on the recorded runs, and redraw docs/frontier.svg.

It prints Markdown tables, and exits 1 on a missed target. No model is called.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import anyio
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.corpus import CORPUS
from benchmarks.rivals.frontier import CORPORA, LOOM, RIVALS, Result, Verdict, judge, measure_corpus
from benchmarks.rivals.plot import draw

PICTURE = Path(__file__).parents[2] / "docs" / "frontier.svg"


def _figures(result: Result) -> list[str]:
    loss = str(result.unusable) if result.evidence is None else f"{result.evidence:.2f}"
    failed = f"{result.over_budget} / {result.invalid} / {result.refused}"
    return [f"{result.budget:,}", f"{result.billed / 1000:,.0f}k", loss, failed]


def _outcome(verdict: Verdict) -> str:
    return f"MISSED {', '.join(verdict.missed)}" if verdict.missed else "met"


def details(corpus: str, results: Sequence[Result]) -> Table:
    """Every result on one corpus. Each rival's has Memory's best answer beside it."""
    loss = "Unusable" if results[0].evidence is None else "Evidence"
    columns = "Budget", "Billed", loss, "Over / invalid / refused", "Loom's best answer", "Target"
    title = f"{corpus}: {results[0].requests:,} requests"
    table = Table("Library", *columns, title=title, box=box.MARKDOWN)
    for result in results:
        if result.library == LOOM:
            table.add_row(LOOM, *_figures(result))
            continue
        verdict = judge(result, results)
        answer = "at {}: {}, {}".format(*_figures(verdict.loom))
        name = f"{result.library}: {result.setting}"
        table.add_row(name, *_figures(result), answer, _outcome(verdict))
    return table


def summary(verdicts: Sequence[Verdict]) -> Table:
    table = Table("Runs", *RIVALS, title="Results for which the target is met", box=box.MARKDOWN)
    for corpus in dict.fromkeys(verdict.rival.corpus for verdict in verdicts):
        cells = []
        for library in RIVALS:
            own = [v for v in verdicts if (v.rival.corpus, v.rival.library) == (corpus, library)]
            cells.append(f"{sum(not verdict.missed for verdict in own)} of {len(own)}")
        table.add_row(corpus, *cells)
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [corpus.name for corpus in CORPORA]
    parser.add_argument("--only", choices=names, help="one corpus; the picture is left as it is")
    parser.add_argument(
        "--all-settings",
        action="store_true",
        help="try every setting, at the usual budget alone; the picture is left as it is",
    )
    options = parser.parse_args()
    if not CORPUS.is_dir():
        print("The rivals are left out: ../shared/corpus is absent.")
        return 0

    console = Console(width=160, markup=False)
    results: list[Result] = []
    for corpus in CORPORA:
        if options.only in (None, corpus.name):
            measured = anyio.run(measure_corpus, corpus, options.all_settings)
            console.print(details(corpus.name, measured))
            results += measured
    verdicts = [judge(result, results) for result in results if result.library != LOOM]
    console.print(summary(verdicts))
    if not (options.only or options.all_settings):
        draw(results).savefig(PICTURE, transparent=True, metadata={"Date": None})
    return int(any(verdict.missed for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
