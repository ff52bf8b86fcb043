"""Recorded runs: JSON lines with `id`, OpenAI `messages`, and maybe `tools` and `questions`."""

import json
import os
import re
from pathlib import Path

from attrs import frozen

from loom.memory import Tools
from loom.message import Message, TiktokenCounter, count_tokens, from_openai
from loom.replay import Question

SHARED = Path(__file__).parents[2] / "shared"
CORPUS = SHARED / "corpus"
COUNTER = TiktokenCounter("o200k_base")

if (SHARED / "tiktoken").is_dir():
    os.environ.setdefault("TIKTOKEN_CACHE_DIR", str(SHARED / "tiktoken"))

_TASK_AND_TRIAL = re.compile(r"(.+-\d+)-\d+")


@frozen
class Recording:
    """One run. The trials of one task, with ids such as `airline-17-0`, share a `task_number`."""

    id: str
    task_number: int
    messages: tuple[Message, ...]
    tools: Tools
    questions: tuple[Question, ...]

    def outgrows(self, budget: int) -> bool:
        """Whether the run is long enough to tell policies apart at this budget."""
        return count_tokens(self.messages, COUNTER) > 1.25 * budget


def read_recordings(corpus: str) -> list[Recording]:
    """The runs of a shared corpus, such as "support", or of the .jsonl file at that path."""
    path = Path(corpus) if corpus.endswith(".jsonl") else CORPUS / f"{corpus}.jsonl"
    task_numbers: dict[str, int] = {}
    recordings = []
    with path.open(encoding="utf-8-sig") as lines:
        for run in map(json.loads, filter(str.strip, lines)):
            trial = _TASK_AND_TRIAL.fullmatch(run["id"])
            number = task_numbers.setdefault(trial[1] if trial else run["id"], len(task_numbers))
            questions = tuple(
                Question(asked["question"], asked["evidence"])
                for asked in run.get("questions", ())
                if asked["evidence"]
            )
            messages = tuple(from_openai(run["messages"]))
            recordings.append(
                Recording(run["id"], number, messages, run.get("tools", ()), questions)
            )
    return recordings
