"""The charts of the replay page, as SVG elements.

No text from a transcript goes into them, so nothing in them needs escaping.
"""

import io
from collections.abc import Sequence
from itertools import accumulate

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from loom.cli._report import Comparison, Report, policies_of, requests_of, totals
from loom.replay import Policy

COLOURS = {
    Policy.EVERYTHING: "#8c8c8c",
    Policy.SLIDING: "#e69f00",
    Policy.TRIM_TO_HALF: "#009e73",
    Policy.MASK: "#d55e00",
    Policy.LEDGER_LAST: "#cc79a7",
    Policy.MEMORY: "#0072b2",
}
_TOKENS = EngFormatter(sep="")


def window_sizes(comparisons: Sequence[Comparison], budget: int) -> str:
    """The size of each request under each policy, with Memory's compactions."""
    figure, axes = _chart("Window size, in tokens", "Request")
    for policy in policies_of(comparisons):
        sizes = [request.tokens for request in requests_of(comparisons, policy)]
        _plot_by_request(axes, policy, sizes, 1.2 if len(sizes) < 300 else 0.4)
    memory = enumerate(requests_of(comparisons, Policy.MEMORY), start=1)
    cuts = {number: request.tokens for number, request in memory if request.digest is not None}
    axes.plot(list(cuts), list(cuts.values()), "^", color="#003a5c", markersize=4)
    axes.axhline(budget, color="black", linestyle="--", linewidth=0.8)
    # Sending everything soon dwarfs the rest, so its line may leave the top.
    axes.set_ylim(0, budget * 1.5)
    return _svg(figure)


def running_cost(comparisons: Sequence[Comparison]) -> str:
    """The bill so far at each request, under each policy."""
    figure, axes = _chart("Running cost, in billed tokens", "Request")
    for policy in policies_of(comparisons):
        bills = accumulate(request.billed for request in requests_of(comparisons, policy))
        _plot_by_request(axes, policy, list(bills), 1.5)
    axes.set_ylim(bottom=0)
    return _svg(figure)


def bill_against_loss(reports: Sequence[Report]) -> str:
    """A line for each policy, with a point for each budget. Nearer the origin is better."""
    figure, axes = _chart("Unusable identifiers", "Tokens billed", height=4.2)
    for policy in policies_of(reports[0].comparisons):
        sums = {report.budget: totals(report.comparisons, policy) for report in reports}
        points = {b: (s["tokens_billed"], s["unusable_identifiers"]) for b, s in sums.items()}
        # Large budgets end on the point for sending everything, which must still show.
        colour, size = COLOURS[policy], 12 if policy is Policy.EVERYTHING else 6
        axes.plot(
            *zip(*points.values(), strict=True), color=colour, marker="o", ms=size, clip_on=False
        )
        for budget, point in points.items():
            if sums[budget]["refused"]:  # Its bill lacks the requests that were not sent.
                axes.plot(*point, "o", color=colour, markerfacecolor="white", clip_on=False)
        if policy is Policy.MEMORY:
            # Budgets that are large enough share a point, which takes the name of the smallest.
            for point, budget in {point: b for b, point in reversed(points.items())}.items():
                axes.annotate(
                    _TOKENS(budget),
                    point,
                    xytext=(-6, 3),
                    textcoords="offset points",
                    ha="right",
                    color=colour,
                    weight="bold",
                )
    axes.margins(x=0.12)
    least, most = axes.dataLim.intervalx
    if 0 < 3 * least < most:  # One costly policy would squeeze the rest together.
        axes.set_xscale("log")
        axes.set_xlabel("Tokens billed, on a log scale")
        axes.minorticks_off()
        steps = (1, 1.5, 2, 3, 5, 7) if most < 10 * least else (1, 3)
        axes.xaxis.set_major_locator(LogLocator(subs=steps))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_ylim(0, max(axes.get_ylim()[1], 1))
    return _svg(figure)


def _chart(title: str, across: str, height: float = 3.2) -> tuple[Figure, Axes]:
    """Each chart is narrow enough to be read on a phone."""
    figure = Figure(figsize=(5, height))
    figure.subplots_adjust(left=0.12, right=0.96, top=1 - 0.35 / height, bottom=0.5 / height)
    axes = figure.subplots()
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xlabel(across)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _plot_by_request(axes: Axes, policy: Policy, values: Sequence[float], width: float) -> None:
    marker = "." if len(values) < 10 else ""
    numbers = range(1, len(values) + 1)
    axes.plot(numbers, values, color=COLOURS[policy], linewidth=width, marker=marker)


def _svg(figure: Figure) -> str:
    drawn = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "loom"}):
        figure.savefig(
            drawn, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return "<svg" + drawn.getvalue().partition("<svg")[2]
