"""`loom replay`: what recorded conversations would have cost under each policy."""

import math
import sys
from collections.abc import Sequence

import anyio
from rich.console import Console
from rich.progress import Progress

from loom.cli._errors import CommandError
from loom.cli._files import STANDARD_STREAM, check_output, display_name, write_text
from loom.cli._formats import Format
from loom.cli._report import HEADER, NAMES, Comparison, Report, table, totals, verdict
from loom.cli._terminal import counted, print_json, print_table, printable
from loom.cli._transcripts import Transcript, read_transcripts
from loom.errors import MissingExtraError
from loom.message import ApproximateCounter, Assistant, TiktokenCounter, TokenCounter
from loom.replay import Policy, Prices, replay


def run(
    file: str,
    *,
    format: Format | None,
    budget: int,
    prices: Prices,
    encoding: str | None,
    as_json: bool,
    html: str | None,
) -> None:
    """Replay the file's conversations, print the result, and write the page if `html` is given."""
    if not (math.isfinite(prices.cached) and math.isfinite(prices.new)):
        raise CommandError("Prices must be finite numbers.")
    if html == STANDARD_STREAM:
        raise CommandError("--html needs a file name.")
    if html is not None:
        check_output(html, file)
        try:
            from loom.cli._page import page
        except ModuleNotFoundError as error:
            raise MissingExtraError("--html", "cli") from error
    counter = ApproximateCounter() if encoding is None else TiktokenCounter(encoding)
    transcripts = read_transcripts(file, format).transcripts
    comparisons = anyio.run(_replay_all, transcripts, budget, prices, counter)
    requests = totals(comparisons, Policy.MEMORY)["requests"]
    if not requests:
        raise CommandError(f"{display_name(file)} has no assistant message, so nothing to replay.")
    report = Report(budget, prices, encoding or "estimated", comparisons)
    if html is not None:
        write_text(html, page(report))
    if as_json:
        print_json(report.to_json())
        return
    print(f"{counted(len(comparisons), 'conversation')}, {counted(requests, 'request')}.")
    print(printable(report.settings), end="\n\n")
    print_table(HEADER, table(comparisons))
    print(f"\n{verdict(comparisons)}")


async def _replay_all(
    transcripts: Sequence[Transcript], budget: int, prices: Prices, counter: TokenCounter
) -> list[Comparison]:
    histories = [transcript.messages() for transcript in transcripts]
    sizes = [sum(isinstance(message, Assistant) for message in history) for history in histories]
    comparisons = []
    hidden = not sys.stderr.isatty()
    with Progress(
        console=Console(stderr=True, quiet=hidden), transient=True, disable=hidden
    ) as bar:
        task = bar.add_task("Replaying", total=sum(sizes) * len(NAMES))
        for number, transcript in enumerate(transcripts):
            replays, tools = {}, transcript.tools()
            for policy in NAMES:
                replays[policy] = await replay(
                    histories[number],
                    policy,
                    budget=budget,
                    token_counter=counter,
                    tools=tools,
                    prices=prices,
                )
                bar.advance(task, sizes[number])
            comparisons.append(Comparison(transcript.name or f"conversation {number}", replays))
    return comparisons
