"""`loom replay --model` against a real llama.cpp server, which .ci/live starts.

Its model is tiny, so this judges the protocol and never the scores.
"""

import json
import os
import subprocess
import sys

import httpx
import pytest

from loom.message import Assistant, System, ToolCall, ToolResult, User, to_openai
from tests.support import require

pytestmark = pytest.mark.live


def test_every_policys_window_is_accepted_and_scored(tmp_path):
    if reason := os.environ.get("LOOM_LIVE_NO_MODEL"):
        pytest.skip(reason)
    url = os.environ.get("LOOM_LIVE_URL")
    require(url, os.environ.get("LOOM_LIVE_MISSING", "no server: run `make test-live`"))
    history = [System("Use the tools."), User("Read each page of the report.")]
    for page in range(6):
        call = ToolCall(f"c{page}", "read", {"page": page})
        history += [Assistant([call]), ToolResult("All is well here. " * 16, call.id)]
    path = tmp_path / "chat.json"
    path.write_text(json.dumps(to_openai(history)))
    options = ["--budget=400", "--model=openai-chat:smol", "--samples=1", "--max-tokens=16"]
    settings = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none", "no_proxy": httpx.URL(url).host}
    printed = subprocess.check_output(
        [sys.executable, "-m", "loom", "replay", path, *options, "--json", "--yes"],
        env=os.environ | settings,
    )
    scores = json.loads(printed)["model"]["policies"].values()
    assert [(sum(score.values()), score["failed"]) for score in scores] == [(1, 0)] * 6
