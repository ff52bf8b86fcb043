"""Output in which a transcript's text stays text."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

# Control codes, line separators, direction overrides and lone surrogates.
_ACTIVE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_BLOCK = re.compile(f"[{_ACTIVE}]")
_IN_LINE = re.compile(f"[{_ACTIVE}\t\n]")


def printable(text: str, *, lines: bool = False) -> str:
    """`text` with an escape for each character that a terminal would act on."""
    return (_IN_BLOCK if lines else _IN_LINE).sub(lambda found: ascii(found[0])[1:-1], text)


def print_json(data: object) -> None:
    """Print JSON, with escapes only for control characters and what the output cannot encode."""
    in_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    text = json.dumps(data, ensure_ascii=not in_unicode, indent=2)
    print(_IN_BLOCK.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as "1 thread" or "2,000 threads"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def confirm(question: str, *, err: bool = False) -> bool:
    """Ask a question, on standard error if `err` is set. The end of the input means no."""
    try:
        return typer.confirm(printable(question), err=err)
    except typer.Abort:
        typer.echo(err=err)
        return False


def progress_bar() -> Progress:
    """A bar on standard error, which is drawn only on a terminal."""
    hidden = not sys.stderr.isatty()
    return Progress(console=Console(stderr=True, quiet=hidden), transient=True, disable=hidden)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table, which is never wrapped when it goes to a file or a pipe."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, title in enumerate(header):
        table.add_column(title, justify="right" if place else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000
    console.print(table)
