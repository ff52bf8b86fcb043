"""The `loom` command."""

import io
import sys

from loom.errors import LoomError, MissingExtraError

__all__ = ["main"]


def main() -> None:
    """Run the command. Exits 1 on a history that would be rejected, and 2 on any other failure."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        from loom.cli._app import app
        from loom.cli._terminal import printable
    except ModuleNotFoundError:
        print(f"loom: {MissingExtraError('The command', 'cli')}", file=sys.stderr)
        sys.exit(2)
    try:
        app(prog_name="loom")
    except (LoomError, OSError) as error:
        print(f"loom: {printable(str(error), lines=True)}", file=sys.stderr)
        sys.exit(2)
