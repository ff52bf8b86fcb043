import subprocess
import sys

from tests.support import ROOT


def test_mypy_infers_the_state_and_rejects_each_marked_mistake():
    command = [sys.executable, "-m", "mypy", "--strict", "tests/graph/typing_sample.py"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
