"""The `loom` command as a whole process, on made-up tool loops. It has no peer."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import anyio

from benchmarks.harness import Row, cpu
from loom.message import Assistant, Message, ToolCall, ToolResult, User, to_anthropic, to_openai


def conversation(size: int) -> Iterator[Message]:
    for n in range(size // 4):
        order = {"id": f"ORD-{n:05}", "next": f"ORD-{n + 1:05}", "note": "Packed and sent. " * 20}
        yield User(f"Where is order {n}?")
        yield Assistant([ToolCall(f"c{n}", "get_order", {"id": order["id"]})])
        yield ToolResult(json.dumps(order), f"c{n}")
        yield Assistant("It is on its way.")


def claude_code_session(size: int) -> Iterator[str]:
    for n, message in enumerate(to_anthropic(conversation(size))["messages"]):
        ids = {"sessionId": "s", "uuid": f"u{n}", "parentUuid": f"u{n - 1}" if n else None}
        yield json.dumps({"type": message["role"], **ids, "message": message}) + "\n"


def loom(*args: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "loom", *map(str, args)], text=True)


def replay(path: Path, size: int) -> None:
    report = json.loads(loom("replay", path, "--budget=4000", "--json"))
    assert report["policies"]["memory"]["requests"] == size // 2


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        chat, session = Path(folder, "chat.json"), Path(folder, "session.jsonl")
        for size in (200, 20_000):
            chat.write_text(json.dumps(to_openai(conversation(size))))
            session.write_text("".join(claude_code_session(size)))
            for kind, path in {"OpenAI messages": chat, "lines of a session log": session}.items():
                seconds = anyio.run(cpu, partial(loom, "check", path))
                yield Row(f"`loom check`, {size:,} {kind}", seconds)
        for size in (200, 2000):
            chat.write_text(json.dumps(to_openai(conversation(size))))
            seconds = anyio.run(cpu, partial(replay, chat, size))
            yield Row(f"`loom replay`, {size:,} messages", seconds)
