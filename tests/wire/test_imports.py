import subprocess
import sys

import pytest

FORMATS = ["anthropic", "gemini", "openai_chat", "openai_responses"]


@pytest.mark.parametrize(
    "first",
    ["loom.message", "loom.message.clip", "loom.wire", *(f"loom.wire.{f}" for f in FORMATS)],
)
def test_any_module_can_be_imported_first(first):
    code = f"import {first}; from loom.message import *; from loom.wire import *"
    subprocess.run([sys.executable, "-c", code], check=True)
