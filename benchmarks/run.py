"""Runs the benchmarks named on the command line, or all of them. Exits 1 on a missed target."""

import importlib
import os
import platform
import sys
from pathlib import Path

from benchmarks.harness import show


def main() -> int:
    if (vocabularies := Path(__file__).parents[2] / "shared" / "tiktoken").is_dir():
        os.environ.setdefault("TIKTOKEN_CACHE_DIR", str(vocabularies))
    modules = sorted(Path(__file__).parent.glob("*.py"))
    names = sys.argv[1:] or [m.stem for m in modules if "\ndef rows(" in m.read_text("utf-8")]
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    missed = False
    for name in names:
        rows = list(importlib.import_module(f"benchmarks.{name}").rows())
        show(name, rows)
        missed |= any(row.missed for row in rows)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
