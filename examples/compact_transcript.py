"""Trims a recorded OpenAI-format transcript to a budget, and prints its ledger.

The file is a list of messages, an object with "messages", or one of those a line.
For other formats, such as Claude Code sessions, and for costs, use `loom replay`.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from loom import LoomError
from loom.memory import Ledger
from loom.message import (
    ApproximateCounter,
    Message,
    TrimConfig,
    count_tokens,
    from_openai,
    trim_messages,
)


def json_values(text: str) -> Iterator[object]:
    decoder, more, at = json.JSONDecoder(), re.compile(r"\S"), 0
    while start := more.search(text, at):
        value, at = decoder.raw_decode(text, start.start())
        yield value


def conversations(path: Path) -> list[tuple[Message, ...]]:
    values = list(json_values(path.read_text("utf-8-sig")))
    if all(isinstance(value, dict) and "role" in value for value in values):
        values = [values]
    lists = [value.get("messages") if isinstance(value, dict) else value for value in values]
    if not all(isinstance(messages, list) and messages for messages in lists):
        raise ValueError('expected a list of messages, or an object with "messages"')
    return [from_openai(messages) for messages in lists if isinstance(messages, list)]


def show(history: tuple[Message, ...], budget: int) -> None:
    counter = ApproximateCounter()
    window = trim_messages(history, budget, TrimConfig(allow_partial=True))
    for label, messages in (("History", history), ("Window", window)):
        print(f"{label}: {len(messages)} messages, {count_tokens(messages, counter):,} tokens")
    ledger = Ledger.from_messages(history)
    print(f"Ledger: {len(ledger)} distinct calls")
    for line in ledger.render().splitlines():
        # Transcript text must not reach the terminal as control codes.
        shown = "".join(c if c.isprintable() else " " for c in line[:200])
        print(f"  {shown}{'…' * (len(line) > 200)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--budget", type=int, default=4000, help="tokens (default: 4000)")
    options = parser.parse_args()
    try:
        histories = conversations(options.file)
    except (OSError, ValueError, RecursionError) as error:
        sys.exit(f"{options.file}: {error}")
    failures = 0
    for number, history in enumerate(histories, 1):
        try:
            show(history, options.budget)
        except LoomError as error:
            print(f"Conversation {number}: {error}", file=sys.stderr)
            failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
