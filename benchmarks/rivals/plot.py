"""The picture of bill against loss, with one panel for each corpus."""

from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.rivals.frontier import LANGCHAIN, LOOM, PYDANTIC, STRANDS, Result

# The background is transparent, so every colour must read on both white and near black.
_INK = "#737d89"
_STYLES = {
    LOOM: {"color": "#2f81f7", "marker": "o"},
    PYDANTIC: {"color": "#d6559f", "marker": "s"},
    STRANDS: {"color": "#cf8500", "marker": "D"},
    LANGCHAIN: {"color": "#1fa187", "marker": "^"},
}
_TITLES = {"support": "Support", "tools": "Tool use", "coding": "Coding", "chat": "Long chats"}
_OFTEN_OVER = 0.05  # of its windows

matplotlib.rcParams.update(
    dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], _INK
    )
    | {"font.size": 11, "axes.spines.top": False, "axes.spines.right": False}
    | {"svg.hashsalt": "loom"}  # so that the same figures give the same file
)


def draw(results: Sequence[Result]) -> Figure:
    figure = Figure(figsize=(9, 6.8), layout="constrained")
    figure.suptitle("What each library bills and loses: lower left is better", weight="bold")
    for axes, (corpus, title) in zip(figure.subplots(2, 2).flat, _TITLES.items(), strict=True):
        axes.set_title(title, loc="left", weight="bold", size=11)
        _panel(axes, [result for result in results if result.corpus == corpus])
    keys = [
        Line2D([], [], label=name, linestyle="-" if name == LOOM else "", **style)
        for name, style in _STYLES.items()
    ]
    keys[0].set_label("Loom, by budget")
    hollow = f"Over budget in more than {_OFTEN_OVER:.0%} of requests"
    keys.append(Line2D([], [], label=hollow, linestyle="", marker="^", color=_INK, mfc="none"))
    figure.legend(
        handles=keys,
        loc="outside lower center",
        ncols=len(keys),
        frameon=False,
        fontsize=10,
        columnspacing=0.8,
        handletextpad=0.3,
        handlelength=1.4,
    )
    return figure


def _point(result: Result) -> tuple[float, float]:
    loss = result.unusable if result.evidence is None else 100 * (1 - result.evidence)
    return result.billed / 1e6, loss


def _panel(axes: Axes, results: Sequence[Result]) -> None:
    ours = [result for result in results if result.library == LOOM]
    axes.plot(*zip(*map(_point, ours), strict=True), linewidth=2, clip_on=False, **_STYLES[LOOM])
    for result in ours[0], ours[-1]:
        axes.annotate(
            f"{result.budget:,}",
            _point(result),
            xytext=(0, 7),
            textcoords="offset points",
            color=_STYLES[LOOM]["color"],
            size=9,
        )
    for result in results:
        if result.library != LOOM:
            fill = "none" if result.over_budget > _OFTEN_OVER * result.requests else "full"
            axes.plot(*_point(result), fillstyle=fill, clip_on=False, **_STYLES[result.library])

    bills = [result.billed for result in results]
    if max(bills) > 3 * min(bills):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel(f"Million tokens billed{' (log scale)' if axes.get_xscale() == 'log' else ''}")
    axes.set_ylabel("Unusable identifiers" if ours[0].evidence is None else "Evidence missing, %")
    axes.set_ylim(0, 1.12 * max(_point(result)[1] for result in results))
    axes.grid(color=_INK, alpha=0.15)
