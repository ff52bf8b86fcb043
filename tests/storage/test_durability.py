"""The scenarios of benchmarks/durability.py, smaller."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import durability
from tests.support import ROOT, require


def test_kills_lose_no_finished_step(address):
    lost, _ = durability.kills(address, 8)
    assert lost == 0


def test_four_processes_lose_and_interleave_no_turn(address):
    assert durability.contention(address, 20, 3) == 0


@pytest.mark.parametrize("address", ["SQLite"], indirect=True)
def test_a_full_disk_is_reported_and_loses_nothing(address):
    assert durability.full_disk(address) == 0


def test_a_lost_server_is_reported_and_loses_nothing():
    server = Path(f"/var/tmp/loom-postgres-programs-{os.geteuid()}/complete")
    installed = server.exists() and Path("/usr/sbin/pgbouncer").exists()
    require(installed, "the programs that .ci/postgres installs are absent")
    assert durability.lost_server() == 0


def test_the_approval_example_resumes_in_a_new_process(tmp_path):
    def run(*arguments):
        command = [sys.executable, ROOT / "examples" / "approval.py", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "Refund 120.00 for order 4471?" in run("request").stdout
    assert "Refunded 120.00" in run("approve").stdout
    again = run("approve")
    assert (again.returncode, again.stdout) == (1, "")
    assert "Nothing is waiting" in again.stderr
    run("request")
    assert "Declined" in run("deny").stdout
    assert run().stdout.count("process") == 2
