"""What tests need from outside the checkout."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"


def require(present, reason):
    """Skip for want of data or a server, except in CI, where everything must be there."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def read_corpus(name):
    path = SHARED / "corpus" / name
    require(path.is_file(), f"../shared/corpus/{name} is absent")
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
