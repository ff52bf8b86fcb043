"""Timing and reporting for every benchmark."""

import gc
import time
from collections.abc import Awaitable, Callable, Iterable

from attrs import field, frozen
from rich.console import Console
from rich.markup import escape
from rich.table import Table


@frozen
class Row:
    """One figure, where less is better, beside the same figure for each peer.

    `unit` is "s", "B" or a label. `at_least` is how many times better than the best peer Loom
    must be; `at_most` is a ceiling on the figure itself.
    """

    work: str
    loom: float
    unit: str = "s"
    peers: dict[str, float] = field(factory=dict)
    at_least: float | None = None
    at_most: float | None = None

    @property
    def lead(self) -> float | None:
        return min(self.peers.values()) / self.loom if self.peers and self.loom else None

    @property
    def missed(self) -> bool:
        behind = self.at_least is not None and (self.lead or 0) < self.at_least
        return behind or (self.at_most is not None and self.loom > self.at_most)


def best(work: Callable[[], object], repeats: int = 5) -> float:
    """The seconds that the fastest of several runs took."""
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


async def best_async(work: Callable[[], Awaitable[object]], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.perf_counter()
        await work()
        times.append(time.perf_counter() - start)
    return min(times)


_SCALES = {
    "s": [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")],
    "B": [(1e6, "MB"), (1e3, "kB"), (1.0, "B")],
}


def _figure(value: float, unit: str) -> str:
    scales = _SCALES.get(unit, [(1.0, unit)])
    scale, label = next((step for step in scales if value >= step[0]), scales[-1])
    value /= scale
    return f"{value:,.0f} {label}" if value >= 100 else f"{value:.3g} {label}"


def show(title: str, rows: Iterable[Row]) -> None:
    table = Table("Work", "Loom", "Peers", "Lead", "Target", title=title)
    for row in rows:
        target = f"≥ {row.at_least:g}x" if row.at_least else ""
        if row.at_most is not None:
            target = f"≤ {_figure(row.at_most, row.unit)}"
        table.add_row(
            escape(row.work),
            _figure(row.loom, row.unit),
            ", ".join(f"{name} {_figure(value, row.unit)}" for name, value in row.peers.items()),
            f"{row.lead:.1f}x" if row.lead else "",
            target + (" MISSED" if row.missed else ""),
        )
    Console(width=160).print(table)
