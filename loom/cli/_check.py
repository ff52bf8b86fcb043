"""`loom check`: why a provider would reject a history."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout

from attrs import evolve

from loom.cli._errors import CommandError
from loom.cli._files import STANDARD_STREAM, check_output, display_name, write_text
from loom.cli._fix import fix_transcript
from loom.cli._formats import Format
from loom.cli._logs.log import Log
from loom.cli._losses import contents, losses
from loom.cli._rules import Finding, findings
from loom.cli._terminal import counted, printable
from loom.cli._transcripts import Transcript, read_transcripts


def run(file: str, *, format: Format | None, fix: str | None) -> bool:
    """Print the file's problems, and write a repaired copy to `fix` if that is given.

    Returns whether the file, or with `fix` its copy, would be accepted.
    """
    if fix is not None:
        check_output(fix, file)
    source, name = read_transcripts(file, format), display_name(file)
    if fix is not None and (logs := [t for t in source.transcripts if isinstance(t, Log)]):
        raise CommandError(
            f"{name} holds {logs[0].format}, which --fix cannot write. Leave it out to see the "
            f"problems. It writes these formats: {', '.join(Format)}."
        )
    # When the copy goes to standard output, the report must not be mixed into it.
    with redirect_stdout(sys.stderr if fix == STANDARD_STREAM else sys.stdout) as report_stream:
        for note in source.notes:
            print(printable(f"{name}: note: {note}"))
        faulty = _report(name, source.transcripts)
    if fix is None:
        return not faulty
    mendable = [transcript for transcript in faulty if isinstance(transcript, Transcript)]
    lost = [line for transcript in mendable for line in _fix(transcript)]
    remaining = [line for transcript in mendable for line in _recheck(transcript)]
    write_text(fix, source.to_text())
    outcome = f"{counted(len(remaining), 'problem')} left" if remaining else "no problems"
    if lost:
        outcome += f". It lacks all or part of {counted(len(lost), 'message')}"
    for line in (*lost, *remaining, f"Wrote {fix}, with {outcome}."):
        print(printable(line), file=report_stream)
    return not remaining


def _report(name: str, transcripts: Sequence[Transcript | Log]) -> list[Transcript | Log]:
    """Print every finding. Returns the conversations that would be rejected."""
    faulty, problems = [], 0
    for transcript in transcripts:
        found = findings(transcript)
        if certain := sum(finding.certain for finding in found):
            faulty.append(transcript)
            problems += certain
        elif isinstance(transcript, Transcript):
            transcript.messages()  # Raises on a message whose fields have the wrong types.
            found += _notes_for_anthropic(transcript)
        for finding in found:
            where = f"message {finding.index}"
            if isinstance(transcript, Log):
                where = transcript.entries[finding.index].where
            kind = "" if finding.certain else "note: "
            print(printable(f"{transcript.label}: {where}: {kind}{finding.reason}"))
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


def _fix(transcript: Transcript) -> Iterator[str]:
    """Repair the transcript in place, and yield a line for each message that lost something."""
    faulty = {finding.index for finding in findings(transcript) if finding.certain}
    before = contents(transcript.items)
    fix_transcript(transcript)
    # Anthropic takes instructions only beside the messages, so a repair may move them there.
    after = contents([*transcript.items, {"system": transcript.body.get("system") or "none"}])
    for index, what in losses(before, after, faulty).items():
        yield f"left out: {transcript.label}: from message {index}, {what}"


def _recheck(transcript: Transcript) -> Iterator[str]:
    """Yield a line for each problem that a repair has left."""
    left = [finding for finding in findings(transcript) if finding.certain]
    if not left:
        transcript.messages()
    for finding in left:
        place = f"{transcript.label}: message {finding.index} of the copy"
        yield f"not mended: {place}: {finding.reason}"
