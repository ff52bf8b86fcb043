"""A replay as one HTML page, with charts, that needs no script and no other file."""

import html
import io
from collections.abc import Iterator, Sequence
from itertools import accumulate

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from loom.cli._report import HEADER, NAMES, Comparison, Report, requests_of, table, totals, verdict
from loom.cli._terminal import counted, printable
from loom.replay import Policy

_MAX_CHARTS = 10
_COLOURS = {
    Policy.EVERYTHING: "#8c8c8c",
    Policy.SLIDING: "#e69f00",
    Policy.LEDGER_LAST: "#cc79a7",
    Policy.MEMORY: "#0072b2",
}

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Loom replay</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
.wide { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; text-align: right; border-bottom: 1px solid #ddd }
tr > :first-child { text-align: left }
tbody tr:last-child { background: #e8f3fa; font-weight: 600 }
svg { width: 100%; min-width: 40rem; height: auto }
summary { cursor: pointer; padding: .2rem 0 }
details details { margin-left: 1.2rem }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f5f5f5; padding: .8rem;
      font-size: 13px }
</style>
<h1>Loom replay</h1>"""


def page(report: Report) -> str:
    """The whole page: the totals first, then each conversation with its compactions."""
    comparisons = report.comparisons
    parts = [_HEAD, f"<p>{_escaped(report.settings)}</p>", f"<p><b>{verdict(comparisons)}</b></p>"]
    parts += [_table(comparisons), _figure(comparisons, report.budget)]
    if len(comparisons) == 1:
        parts += [
            f"<h2>Compactions in {_escaped(comparisons[0].name)}</h2>",
            *_compactions(comparisons[0]),
        ]
        return "\n".join(parts)
    parts.append(f"<h2>{counted(len(comparisons), 'conversation')}, largest first</h2>")
    if len(comparisons) > _MAX_CHARTS:
        parts.append(f"<p>The first {_MAX_CHARTS} have a chart of their own.</p>")
    by_size = sorted(
        comparisons, key=lambda comparison: -totals([comparison], Policy.EVERYTHING)["tokens_sent"]
    )
    for rank, comparison in enumerate(by_size):
        total = totals([comparison], Policy.MEMORY)
        facts = ", ".join(counted(total[f"{noun}s"], noun) for noun in ("request", "compaction"))
        opening = "<details>" if rank else "<details open>"
        parts.append(f"{opening}<summary><b>{_escaped(comparison.name)}</b>: {facts}")
        parts += ["</summary>", _table([comparison])]
        if rank < _MAX_CHARTS:
            parts.append(_figure([comparison], report.budget))
        parts += [*_compactions(comparison), "</details>"]
    return "\n".join(parts)


def _escaped(text: str) -> str:
    return html.escape(printable(text.replace("\r\n", "\n"), lines=True))


def _table(comparisons: Sequence[Comparison]) -> str:
    head = "".join(f"<th>{title}</th>" for title in HEADER)
    rows = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in table(comparisons))
    grid = f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>"
    return f'<div class="wide">{grid}</div>'


def _figure(comparisons: Sequence[Comparison], budget: int) -> str:
    label = "Window size and running cost per request, for each policy"
    return f'<div class="wide" role="img" aria-label="{label}">{_chart(comparisons, budget)}</div>'


def _compactions(comparison: Comparison) -> Iterator[str]:
    requests = enumerate(requests_of([comparison], Policy.MEMORY), start=1)
    cuts = [(number, request) for number, request in requests if request.digest is not None]
    if not cuts:
        yield "<p>Memory did not compact.</p>"
    for number, request in cuts:
        yield (
            f'<details class="compaction"><summary>Request {number:,}: compacted to '
            f"{request.tokens:,} tokens</summary>"
            f"<pre>{_escaped(request.digest or 'No digest was needed.')}</pre></details>"
        )


def _chart(comparisons: Sequence[Comparison], budget: int) -> str:
    """An SVG element: window size and running cost per request, with Memory's compactions.

    No text from a transcript goes into it, so nothing in it needs escaping.
    """
    figure = Figure(figsize=(10, 3.6))
    figure.subplots_adjust(left=0.06, right=0.99, top=0.9, bottom=0.24, wspace=0.15)
    size, cost = figure.subplots(1, 2, width_ratios=(2, 1))
    memory = requests_of(comparisons, Policy.MEMORY)
    numbers = range(1, len(memory) + 1)
    marker = "." if len(memory) < 10 else ""
    for policy, name in NAMES.items():
        requests = requests_of(comparisons, policy)
        tokens = [request.tokens for request in requests]
        bill = list(accumulate(request.billed for request in requests))
        width = 1.2 if len(comparisons) == 1 else 0.4
        size.plot(numbers, tokens, color=_COLOURS[policy], linewidth=width, marker=marker)
        cost.plot(numbers, bill, color=_COLOURS[policy], label=name, marker=marker)
    cuts = [number for number in numbers if memory[number - 1].digest is not None]
    heights = [memory[number - 1].tokens for number in cuts]
    size.plot(cuts, heights, "^", color="#003a5c", markersize=4, label="Compaction")
    size.axhline(budget, color="black", linestyle="--", linewidth=0.8, label="Budget")
    # Sending everything soon dwarfs the rest, so its line may leave the top.
    size.set_ylim(0, budget * 1.5)
    cost.set_ylim(bottom=0)
    for axes, title in ((size, "Window size, in tokens"), (cost, "Running cost, in billed tokens")):
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xlabel("Request")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="lower center", ncols=6, frameon=False)
    drawn = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "loom"}):
        figure.savefig(
            drawn, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return "<svg" + drawn.getvalue().partition("<svg")[2]
