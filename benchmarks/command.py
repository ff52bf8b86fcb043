"""The `loom` command as a whole process, on made-up tool loops. It has no peer."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, best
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


def replay(path: Path, size: int, *options: object) -> None:
    report = json.loads(loom("replay", path, "--budget=4000", "--json", *options))
    assert report["policies"]["memory"]["requests"] == size // 2


def rows() -> Iterator[Row]:
    yield Row("loom --help", best(partial(loom, "--help")))
    with tempfile.TemporaryDirectory() as folder:
        for size in (200, 2000, 20_000):
            path, repeats = Path(folder, "chat.json"), 1 if size > 2000 else 3
            path.write_text(json.dumps(to_openai(conversation(size))))
            yield Row(f"loom check, {size:,} messages", best(partial(loom, "check", path), repeats))
            session = Path(folder, "session.jsonl")
            session.write_text("".join(claude_code_session(size)))
            check_session = partial(loom, "check", session)
            yield Row(f"loom check, a session log of {size:,} lines", best(check_session, repeats))
            yield Row(f"loom replay, {size:,} messages", best(partial(replay, path, size), repeats))
            if size == 2000:
                with_page = partial(replay, path, size, "--html", Path(folder, "page.html"))
                yield Row(f"loom replay --html, {size:,} messages", best(with_page, repeats))
