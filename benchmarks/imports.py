"""A whole process that only imports."""

import os
import subprocess
import sys
from collections.abc import Iterable
from functools import partial
from tempfile import TemporaryDirectory

import anyio

from benchmarks.harness import Row, cpu, race


async def measure(bytecode: str) -> list[Row]:
    # The first round compiles both sides and all that they import, as an install does.
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}

    def importing(modules: str) -> partial:
        command = [sys.executable, "-c", f"import {modules}"]
        return partial(subprocess.run, command, env=environment, check=True)

    peer = {"pydantic-graph": importing("pydantic_graph")}
    core = {"Loom": importing("loom.graph, loom.memory, loom.message"), **peer}
    return [
        await race("`loom.graph`, `loom.memory` and `loom.message`", core, rounds=9, at_least=1),
        await race("`loom.graph` alone", {"Loom": importing("loom.graph"), **peer}, rounds=5),
        Row("`loom.agent`", await cpu(importing("loom.agent"), 5)),
    ]


def rows() -> Iterable[Row]:
    with TemporaryDirectory() as bytecode:
        return anyio.run(measure, bytecode)
