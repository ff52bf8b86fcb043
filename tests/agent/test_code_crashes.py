"""Kills a real process at each inner call of a program, and resumes in another."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from loom.agent import approve, ask, build_agent, code_action
from loom.message import Assistant, ToolCall, ToolResult
from loom.storage import SQLite, _leases
from loom.tool import tool

PROGRAM = """
import random
for name in ["ada", "bo"]:
    cents = await owed(name) + random.randrange(1000)
    for attempt in range(3):
        try:
            await pay(name, cents)
            break
        except RuntimeError:
            pass
await close_books()
"Settled."
"""
CALLS = ["owed ada", "pay ada", "owed bo", "pay bo", "close books"]
CHANGES = ["pay ada", "pay bo", "close books"]


class Programmer:
    async def invoke(self, messages, *, tools=()):
        if isinstance(messages[-1], ToolResult):
            return Assistant(messages[-1].text)
        return Assistant([ToolCall("c1", "run_code", {"code": PROGRAM})])


async def work(folder, kill_at=None):
    """Start or resume the thread. With `kill_at`, die just before or after that call's effect."""

    def effect(what):
        if kill_at == f"before {what}":
            os.kill(os.getpid(), signal.SIGKILL)
        with (folder / "effects").open("a") as effects:
            print(what, file=effects)
        if kill_at == f"after {what}":
            os.kill(os.getpid(), signal.SIGKILL)
        return 1

    tools = [
        tool(lambda name: effect(f"owed {name}"), name="owed", read_only=True),
        tool(lambda name, cents: effect(f"pay {name}"), name="pay"),
        tool(lambda: effect("close books"), name="close_books", approval=True),
    ]
    async with SQLite(folder / "threads.db") as db:
        agent = build_agent(Programmer(), tools=[code_action(tools)], checkpointer=db.checkpointer)
        snapshot = await (agent.execute(ask("Go."), thread="t") if kill_at else agent.resume("t"))
        if snapshot.interrupts:
            snapshot = await agent.resume("t", approve(snapshot.interrupts[0]))
        return snapshot.state.outputs["agent"]


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("call", CALLS)
def test_no_change_runs_twice_wherever_the_process_is_killed(tmp_path, call, moment):
    (tmp_path / "effects").touch()
    killed = subprocess.run([sys.executable, __file__, tmp_path, f"{moment} {call}"], check=False)
    assert killed.returncode == -signal.SIGKILL

    told = anyio.run(work, tmp_path)

    changes = [e for e in (tmp_path / "effects").read_text().splitlines() if e in CHANGES]
    if call in CHANGES:
        done = CHANGES.index(call)
        assert changes == CHANGES[: done + (moment == "after")]
        assert "unknown" in told and told.count("\n- ") == done + 1
    else:
        assert changes == CHANGES and told == "Settled."


if __name__ == "__main__":
    _leases.LEASE_SECONDS = 1.0  # The next process waits for this one's hold to run out.
    anyio.run(work, Path(sys.argv[1]), sys.argv[2])
