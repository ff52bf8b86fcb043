"""The chart of a replay. No text from a transcript goes into it."""

import io
from collections.abc import Sequence
from itertools import accumulate

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from loom.cli.report import NAMES, Run, requests_of
from loom.replay import Policy

_COLOURS = {
    Policy.EVERYTHING: "#8c8c8c",
    Policy.SLIDING: "#e69f00",
    Policy.LEDGER_LAST: "#cc79a7",
    Policy.MEMORY: "#0072b2",
}


def chart(runs: Sequence[Run], budget: int) -> str:
    """An SVG element: window size and running cost per request, with Memory's compactions."""
    figure = Figure(figsize=(10, 3.6))
    figure.subplots_adjust(left=0.06, right=0.99, top=0.9, bottom=0.24, wspace=0.15)
    size, cost = figure.subplots(1, 2, width_ratios=(2, 1))
    memory = requests_of(runs, Policy.MEMORY)
    numbers = range(1, len(memory) + 1)
    marker = "." if len(memory) < 10 else ""
    for policy, name in NAMES.items():
        requests = requests_of(runs, policy)
        tokens = [request.tokens for request in requests]
        bill = list(accumulate(request.billed for request in requests))
        width = 1.2 if len(runs) == 1 else 0.4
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
