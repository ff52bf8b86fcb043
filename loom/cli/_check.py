"""`loom check`: why a provider would reject a history."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout

from attrs import evolve

from loom.cli._files import STANDARD_STREAM, check_output, display_name, write_text
from loom.cli._fix import fix_transcript
from loom.cli._formats import Format
from loom.cli._rules import Finding, findings
from loom.cli._terminal import counted, printable
from loom.cli._transcripts import Transcript, read_transcripts


def run(file: str, *, format: Format | None, fix: str | None) -> bool:
    """Print the file's problems, and write a repaired copy to `fix` if that is given.

    Returns whether the file, or with `fix` its copy, would be accepted.
    """
    if fix is not None:
        check_output(fix, file)
    source = read_transcripts(file, format)
    # When the copy goes to standard output, the report must not be mixed into it.
    report_stream = sys.stderr if fix == STANDARD_STREAM else sys.stdout
    with redirect_stdout(report_stream):
        faulty = _report(display_name(file), source.transcripts)
        if fix is None:
            return not faulty
        remaining = [line for transcript in faulty for line in _fix_and_recheck(transcript)]
    write_text(fix, source.to_text())
    outcome = f"{counted(len(remaining), 'problem')} left" if remaining else "no problems"
    for line in (*remaining, f"Wrote {fix}, with {outcome}."):
        print(printable(line), file=report_stream)
    return not remaining


def _report(name: str, transcripts: Sequence[Transcript]) -> list[Transcript]:
    """Print every finding. Returns the conversations that would be rejected."""
    faulty, problems = [], 0
    for transcript in transcripts:
        found = findings(transcript)
        if certain := sum(finding.certain for finding in found):
            faulty.append(transcript)
            problems += certain
        else:
            transcript.messages()  # Raises on a message that is not of the format at all.
            found += _notes_for_anthropic(transcript)
        for finding in found:
            kind = "" if finding.certain else "note: "
            print(printable(f"{transcript.label}: message {finding.index}: {kind}{finding.reason}"))
    formats = ", ".join(sorted({transcript.format for transcript in transcripts}))
    total = counted(len(transcripts), "conversation")
    outcome = (
        f"{counted(problems, 'problem')} in {len(faulty):,} of" if faulty else "no problems in"
    )
    print(printable(f"{name}: {outcome} {total}, read as {formats}."))
    return faulty


def _notes_for_anthropic(transcript: Transcript) -> list[Finding]:
    """What Anthropic would reject, if the transcript's format is only assumed.

    Plain text messages suit both OpenAI and Anthropic, and Anthropic is the stricter.
    """
    if not transcript.format_is_assumed:
        return []
    return [
        Finding(found.index, f"with --format anthropic, {found.reason}", certain=False)
        for found in findings(evolve(transcript, format=Format.ANTHROPIC))
        if found.certain
    ]


def _fix_and_recheck(transcript: Transcript) -> Iterator[str]:
    """Repair the transcript in place, and yield a line for each problem that remains."""
    fix_transcript(transcript)
    left = [finding for finding in findings(transcript) if finding.certain]
    if not left:
        transcript.messages()
    for finding in left:
        place = f"{transcript.label}: message {finding.index} of the copy"
        yield f"not mended: {place}: {finding.reason}"
