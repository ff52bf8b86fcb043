"""Timing and reporting for every benchmark."""

import gc
import inspect
import resource
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping

from attrs import field, frozen


@frozen
class Row:
    """One figure, where less is better, beside the same figure for each peer.

    `unit` is "s", "B" or a label. `at_least` is how many times better than the best peer Loom
    must be; `at_most` is a ceiling on the figure itself. `aim` is a ceiling too, but missing it
    is only shown, and does not fail the run.
    """

    work: str
    loom: float
    unit: str = "s"
    peers: dict[str, float] = field(factory=dict)
    at_least: float | None = None
    at_most: float | None = None
    aim: float | None = None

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


def cpu_seconds() -> float:
    """The CPU time of this process and its finished children. Other programs barely move it."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


async def cpu(work: Callable[[], object], repeats: int = 1) -> float:
    """The least CPU time of several runs. `work` may be plain or async."""
    times = []
    for _ in range(repeats):
        start = cpu_seconds()
        if inspect.isawaitable(result := work()):
            await result
        times.append(cpu_seconds() - start)
    return min(times)


async def race(
    work: str,
    sides: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 3,
    per: int = 1,
    at_least: float | None = None,
) -> Row:
    """Each side's least CPU time over `per`. They take turns, so that a slow spell hits all."""
    times = dict.fromkeys(sides, float("inf"))
    for _ in range(rounds):
        gc.collect()
        for name, side in sides.items():
            times[name] = min(times[name], await cpu(side) / per)
    return Row(work, times.pop("Loom"), peers=times, at_least=at_least)


_SCALES = {
    "s": [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")],
    "B": [(1e6, "MB"), (1e3, "kB"), (1.0, "B")],
}


def _figure(value: float, unit: str) -> str:
    scales = _SCALES.get(unit, [(1.0, unit)])
    scale, label = next((step for step in scales if value >= step[0]), scales[-1])
    value /= scale
    return f"{value:,.0f} {label}" if value >= 100 else f"{value:.3g} {label}"


def _target(row: Row) -> str:
    target = f"≥ {row.at_least:g}x" if row.at_least else ""
    if (ceiling := row.aim if row.at_most is None else row.at_most) is not None:
        target = f"≤ {_figure(ceiling, row.unit)}"
    missed = row.missed or (row.aim is not None and row.loom > row.aim)
    return f"{target}, **missed**" if missed else target


def _cells(row: Row) -> list[str]:
    peers = sorted(row.peers.items(), key=lambda peer: peer[1])
    lead = f"{row.lead:,.{1 if row.lead < 20 else 0}f}x" if row.lead else ""
    named = ", ".join(f"{name} {_figure(value, row.unit)}" for name, value in peers)
    return [row.work, _figure(row.loom, row.unit), named, lead, _target(row)]


def table(rows: Iterable[Row]) -> str:
    """The rows as a Markdown table, less the columns that none of them fills."""
    lines = [["Work", "Loom", "Peers", "Lead", "Target"], *map(_cells, rows)]
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    text = [f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True)]
    return "\n".join([*text[:1], "|---" * len(columns) + "|", *text[1:]])
