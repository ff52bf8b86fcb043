import io
import json
import sys
from typing import NamedTuple

import pytest

from loom.cli import main


class Ran(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def loom(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*args, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["loom", *map(str, args)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ended:
            main()
        return Ran(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def save(tmp_path):
    """Saves bytes, text or JSON data, and gives the file's path."""

    def write(data, name="chat.json"):
        if not isinstance(data, bytes | str):
            data = json.dumps(data)
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return str(tmp_path / name)

    return write
