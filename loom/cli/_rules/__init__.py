"""Why each provider rejects a history.

The rules read a file's own objects. Loom's messages would not do: reading merges and splits
items, which moves the indices, and hides faults that only one format can have.
"""

from loom.cli._formats import Format
from loom.cli._logs.log import Log
from loom.cli._rules import anthropic, gemini, logs, openai
from loom.cli._rules.finding import Finding
from loom.cli._transcripts import Transcript

__all__ = ["Finding", "findings"]

_RULES = {
    Format.OPENAI: openai.chat,
    Format.RESPONSES: openai.responses,
    Format.ANTHROPIC: anthropic.messages,
    Format.GEMINI: gemini.contents,
}


def findings(transcript: Transcript | Log) -> list[Finding]:
    """Everything that the transcript's provider may object to, in the order of the messages."""
    if isinstance(transcript, Log):
        return sorted(logs.pairs(transcript), key=lambda finding: finding.index)
    if not transcript.items and not openai.continues_on_server(transcript.body):
        return [Finding(0, "there are no messages")]
    found = _RULES[transcript.format](transcript.items, transcript.body)
    return sorted(found, key=lambda finding: finding.index)
