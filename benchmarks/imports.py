"""A whole process that only imports."""

import compileall
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import loom
from benchmarks.harness import Row, best


def process(modules: str) -> float:
    return best(lambda: subprocess.run([sys.executable, "-c", f"import {modules}"], check=True), 15)


def rows() -> Iterator[Row]:
    compileall.compile_dir(Path(loom.__file__).parent, quiet=1)  # as an install does
    peers = {"pydantic-graph": process("pydantic_graph")}
    ours = process("loom.graph, loom.message; from loom.memory import Memory, Summarizer")
    yield Row("Import loom.graph, loom.memory and loom.message", ours, peers=peers, at_least=1)
    yield Row("Import loom.agent", process("loom.agent"))
