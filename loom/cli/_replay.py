"""`loom replay`: what recorded conversations would have cost under each policy."""

import math
import sys
from collections.abc import Sequence

import anyio
from attrs import evolve

from loom.cli._asking import Examiner, ModelOptions
from loom.cli._errors import CommandError
from loom.cli._files import STANDARD_STREAM, check_output, display_name, write_text
from loom.cli._formats import Format
from loom.cli._report import ANSWER_HEADER, HEADER, NAMES, Comparison, Report, table, verdict
from loom.cli._terminal import counted, print_json, print_table, printable, progress_bar
from loom.cli._transcripts import read_transcripts
from loom.errors import MissingExtraError
from loom.message import ApproximateCounter, Assistant, TiktokenCounter, TokenCounter
from loom.replay import Policy, Prices, Recording, replay

# Ledger last writes a whole digest for each request, which takes minutes on a long conversation.
_MOST_REQUESTS_FOR_LEDGER_LAST = 300


def run(
    file: str,
    *,
    format: Format | None,
    budgets: Sequence[int],
    prices: Prices,
    encoding: str | None,
    as_json: bool,
    html: str | None,
    model: ModelOptions | None,
    ledger_last: bool,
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
    recordings = _read_recordings(file, format)
    examiner = Examiner(model, recordings, counter) if model else None
    budgets = sorted(set(budgets))
    policies = _policies(recordings, ledger_last=ledger_last)
    compared = anyio.run(_replay_all, recordings, budgets, policies, prices, counter)
    reports = [Report(b, prices, encoding or "estimated", compared[b]) for b in budgets]
    if examiner:
        answers = examiner.examine(budgets, policies)
        reports = [evolve(report, answers=answers[report.budget]) for report in reports]
    if as_json:
        each = [report.to_json() for report in reports]
        print_json(each[0] if len(each) == 1 else {"budgets": each})
    else:
        requests = sum(map(_count_requests, recordings))
        print(f"{counted(len(recordings), 'conversation')}, {counted(requests, 'request')}.")
        for report in reports:
            _print_report(report)
    if html is not None:
        write_text(html, page(reports))
    if examiner and examiner.failure:
        raise CommandError(f"The model did not answer every request: {examiner.failure}")


def _read_recordings(file: str, format: Format | None) -> list[Recording]:
    source, name = read_transcripts(file, format), display_name(file)
    recordings = [
        Recording(found.name or f"conversation {number}", found.messages(), found.tools())
        for number, found in enumerate(source.transcripts)
    ]
    if not any(map(_count_requests, recordings)):
        raise CommandError(f"{name} has no assistant message, so nothing to replay.")
    for note in source.notes:
        print(printable(f"{name}: note: {note}"), file=sys.stderr)
    return recordings


def _count_requests(recording: Recording) -> int:
    return sum(type(message) is Assistant for message in recording.messages[1:])


def _policies(recordings: Sequence[Recording], *, ledger_last: bool) -> list[Policy]:
    if ledger_last or max(map(_count_requests, recordings)) <= _MOST_REQUESTS_FOR_LEDGER_LAST:
        return list(NAMES)
    print(
        "note: Ledger last is left out, because it is slow on conversations of more than "
        f"{_MOST_REQUESTS_FOR_LEDGER_LAST} requests. To include it, pass --ledger-last.",
        file=sys.stderr,
    )
    return [policy for policy in NAMES if policy is not Policy.LEDGER_LAST]


async def _replay_all(
    recordings: Sequence[Recording],
    budgets: Sequence[int],
    policies: Sequence[Policy],
    prices: Prices,
    counter: TokenCounter,
) -> dict[int, list[Comparison]]:
    compared: dict[int, list[Comparison]] = {budget: [] for budget in budgets}
    with progress_bar() as bar:
        total = sum(map(_count_requests, recordings)) * len(policies) * len(budgets)
        task = bar.add_task("Replaying", total=total)
        for budget in budgets:
            for recording in recordings:
                replays = {}
                for policy in policies:
                    replays[policy] = await replay(
                        recording.messages,
                        policy,
                        budget=budget,
                        token_counter=counter,
                        tools=recording.tools,
                        prices=prices,
                    )
                    bar.advance(task, len(replays[policy].requests))
                compared[budget].append(Comparison(recording.name, replays))
    return compared


def _print_report(report: Report) -> None:
    print(f"\n{printable(report.settings)}\n")
    print_table(HEADER, table(report.comparisons))
    print(f"\n{verdict(report.comparisons)}")
    if report.answers:
        print(f"\n{printable(report.answers.title)}")
        if report.answers.cases:
            print()
            print_table(ANSWER_HEADER, report.answers.table())
