"""Runs benchmarks and prints their tables as Markdown. Exits 1 on an error or a missed target."""

import argparse
import importlib
import os
import platform
import re
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.harness import Row, table

QUICK = (
    "graph",
    "agent",
    "trimming",
    "imports",
    "storage",
    "stalls",
    "memory",
    "files",
    "wire",
    "connections",
    "adapters",
    "command",
    "code_action",
)
"""The modules that run when none is named. Any other module with a `rows` function can be named."""

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "performance.md"


def rows_of(name: str) -> list[Row]:
    return list(importlib.import_module(f"benchmarks.{name}").rows())


def measured_apart(name: str) -> list[Row]:
    """A module's rows, from a new process, so that no other module's imports or caches count."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(rows_of, name).result()


def note_on_load() -> str:
    load = os.getloadavg()[0]
    busy = load > (os.cpu_count() or 1)
    return f"\n\nThe machine was busy, at a load average of {load:.1f}." if busy else ""


def write_to_page(name: str, text: str) -> None:
    """Replace what stands between the page's two comments for this module, if it has them."""
    between = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)
    PAGE.write_text(between.sub(lambda _: f"\n{text}\n\n", PAGE.read_text("utf-8")), "utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=QUICK, help="modules in benchmarks/")
    parser.add_argument("--write", action="store_true", help="refresh docs/performance.md too")
    options = parser.parse_args()
    if (vocabularies := ROOT.parent / "shared" / "tiktoken").is_dir():
        os.environ.setdefault("TIKTOKEN_CACHE_DIR", str(vocabularies))
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    problems = []
    for name in options.names:
        start = time.monotonic()
        try:
            rows = measured_apart(name)
        except Exception:
            traceback.print_exc()
            problems.append(f"{name} failed.")
            continue
        text = table(rows) + note_on_load()
        print(f"\n## {name} ({time.monotonic() - start:.0f} s)\n\n{text}", flush=True)
        problems += [f"{name} missed a target: {row.work}" for row in rows if row.missed]
        if options.write:
            write_to_page(name, text)
    print("", *problems, sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
