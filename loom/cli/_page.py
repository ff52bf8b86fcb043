"""A replay as one HTML page, with charts, that needs no script and no other file."""

import html
from collections.abc import Iterable, Iterator, Sequence

from loom.cli._charts import COLOURS, bill_against_loss, running_cost, window_sizes
from loom.cli._report import (
    ANSWER_HEADER,
    HEADER,
    NAMES,
    Comparison,
    Report,
    policies_of,
    requests_of,
    table,
    totals,
    verdict,
)
from loom.cli._terminal import counted, printable
from loom.replay import Policy

_MAX_CHARTS = 10  # on the whole page, for single conversations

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
td { white-space: nowrap }
.charts { display: flex; flex-wrap: wrap }
.charts div { flex: 1 1 20rem; max-width: 36rem }
svg { width: 100%; height: auto }
.key, .help { font-size: 14px }
.key span { display: inline-block; margin-right: 1rem }
.help { color: #555 }
@media (max-width: 40rem) { table { font-size: 12px } th, td { padding: .3rem } }
summary { cursor: pointer; padding: .2rem 0 }
details details { margin-left: 1.2rem }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f5f5f5; padding: .8rem;
      font-size: 13px }
</style>
<h1>Loom replay</h1>"""

_COLUMNS = """<p class="help">An identifier that the next call used is <i>missing</i> if a result or
the user had given it and the window lacked it. It is <i>unusable</i> if any earlier message held
it, and the window lacked it or showed it without the words that said what it was.</p>"""

_CHOOSING = """<h2>Choosing a budget</h2>
<p>Each line is a policy, with a point for each budget. Nearer the bottom left is better. Memory's
points are labelled. A point is hollow if some requests were refused, and so not billed.</p>"""


def page(reports: Sequence[Report]) -> str:
    """The whole page: how the budgets compare, if there are several, and then each budget."""
    parts = [_HEAD]
    if len(reports) > 1:
        chart = {"The bill against unusable identifiers": bill_against_loss(reports)}
        parts += [_CHOOSING, _figure(chart, policies_of(reports[0].comparisons))]
    for report in reports:
        parts += _summary(report)
        parts += _conversations(report, charts=_MAX_CHARTS // len(reports))
    return "\n".join(parts)


def _summary(report: Report) -> Iterator[str]:
    yield f"<h2>At {report.budget:,} tokens</h2><p>{_escaped(report.settings)}</p>"
    yield f"<p><b>{_escaped(verdict(report.comparisons))}</b></p>"
    yield _table(HEADER, table(report.comparisons))
    yield _COLUMNS
    if report.answers:
        yield f"<p>{_escaped(report.answers.title)}</p>"
        if report.answers.cases:
            yield _table(ANSWER_HEADER, report.answers.table())
    yield _request_charts(report.comparisons, report.budget)


def _conversations(report: Report, charts: int) -> Iterator[str]:
    """Each conversation with its compactions. The largest `charts` of them get charts too."""
    comparisons = report.comparisons
    if len(comparisons) == 1:
        yield f"<h3>Compactions in {_escaped(comparisons[0].name)}</h3>"
        yield from _compactions(comparisons[0])
        return
    yield f"<details><summary>{counted(len(comparisons), 'conversation')}, largest first</summary>"
    by_size = sorted(
        comparisons, key=lambda comparison: -totals([comparison], Policy.EVERYTHING)["tokens_sent"]
    )
    for rank, comparison in enumerate(by_size):
        total = totals([comparison], Policy.MEMORY)
        facts = ", ".join(counted(total[f"{noun}s"], noun) for noun in ("request", "compaction"))
        yield "<details>" if rank else "<details open>"
        yield f"<summary><b>{_escaped(comparison.name)}</b>: {facts}</summary>"
        yield _table(HEADER, table([comparison]))
        if rank < charts:
            yield _request_charts([comparison], report.budget)
        yield from _compactions(comparison)
        yield "</details>"
    yield "</details>"


def _escaped(text: str) -> str:
    return html.escape(printable(text.replace("\r\n", "\n"), lines=True))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{title}</th>" for title in header)
    body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
    grid = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="wide">{grid}</div>'


def _request_charts(comparisons: Sequence[Comparison], budget: int) -> str:
    charts = {
        "Window size per request": window_sizes(comparisons, budget),
        "Running cost per request": running_cost(comparisons),
    }
    return _figure(charts, policies_of(comparisons), "▲ Compaction", "- - Budget")


def _figure(charts: dict[str, str], policies: Sequence[Policy], *marks: str) -> str:
    """Charts by their descriptions, and a key to the policies and to any other `marks`."""
    drawn = "".join(f'<div role="img" aria-label="{k}">{svg}</div>' for k, svg in charts.items())
    colours = [f'<b style="color: {COLOURS[p]}">■</b> {NAMES[p]}' for p in policies]
    key = "".join(f"<span>{entry}</span>" for entry in (*colours, *marks))
    return f'<div class="charts">{drawn}</div><p class="key">{key}</p>'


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
