"""A replay as one HTML page that needs no script and no other file."""

import html
from collections.abc import Iterator, Sequence

from loom.cli.plot import chart
from loom.cli.report import HEADER, Report, Run, requests_of, table, totals, verdict
from loom.cli.terminal import counted, inert
from loom.replay import Policy

MAX_CHARTS = 10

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
    runs = report.runs
    parts = [_HEAD, f"<p>{_text(report.settings)}</p>", f"<p><b>{verdict(runs)}</b></p>"]
    parts += [_table(runs), _figure(runs, report.budget)]
    if len(runs) == 1:
        parts += [f"<h2>Compactions in {_text(runs[0].name)}</h2>", *_compactions(runs[0])]
        return "\n".join(parts)
    parts.append(f"<h2>{counted(len(runs), 'conversation')}, largest first</h2>")
    if len(runs) > MAX_CHARTS:
        parts.append(f"<p>The first {MAX_CHARTS} have a chart of their own.</p>")
    by_size = sorted(runs, key=lambda run: -totals([run], Policy.EVERYTHING)["tokens_sent"])
    for rank, run in enumerate(by_size):
        total = totals([run], Policy.MEMORY)
        facts = ", ".join(counted(total[f"{noun}s"], noun) for noun in ("request", "compaction"))
        parts.append(
            f"<details{'' if rank else ' open'}><summary><b>{_text(run.name)}</b>: {facts}"
        )
        parts += ["</summary>", _table([run])]
        if rank < MAX_CHARTS:
            parts.append(_figure([run], report.budget))
        parts += [*_compactions(run), "</details>"]
    return "\n".join(parts)


def _text(text: str) -> str:
    return html.escape(inert(text.replace("\r\n", "\n"), lines=True))


def _table(runs: Sequence[Run]) -> str:
    head = "".join(f"<th>{title}</th>" for title in HEADER)
    rows = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in table(runs))
    grid = f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>"
    return f'<div class="wide">{grid}</div>'


def _figure(runs: Sequence[Run], budget: int) -> str:
    label = "Window size and running cost per request, for each policy"
    return f'<div class="wide" role="img" aria-label="{label}">{chart(runs, budget)}</div>'


def _compactions(run: Run) -> Iterator[str]:
    requests = enumerate(requests_of([run], Policy.MEMORY), start=1)
    cuts = [(number, request) for number, request in requests if request.digest is not None]
    if not cuts:
        yield "<p>Memory did not compact.</p>"
    for number, request in cuts:
        yield (
            f'<details class="compaction"><summary>Request {number:,}: compacted to '
            f"{request.tokens:,} tokens</summary>"
            f"<pre>{_text(request.digest or 'No digest was needed.')}</pre></details>"
        )
