"""The command's arguments and options. Each command imports its own work, to start quickly."""

from typing import Annotated

import typer
from typer import Argument, Option

from loom.cli._formats import Format

# Locals in a traceback could show a transcript or a database password.
app = typer.Typer(
    help="See what Loom would save on your transcripts, and look after stored threads.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
threads = typer.Typer(help="List, show, delete and prune stored threads.", no_args_is_help=True)
app.add_typer(threads, name="threads")

File = Annotated[str, Argument(metavar="FILE", help="JSON or JSON Lines; - is standard input.")]
WireFormat = Annotated[Format | None, Option(help="The wire format, if the file does not show it.")]
Database = Annotated[str, Argument(metavar="DB", help="A SQLite path or a postgresql:// URL.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Yes = Annotated[bool, Option("--yes", help="Do not ask first.")]


@app.command()
def replay(
    file: File,
    budget: Annotated[
        list[int],
        Option(min=1, max=10**9, metavar="N", help="Tokens that a request may hold. Repeatable."),
    ],
    as_json: AsJson = False,
    html: Annotated[
        str | None, Option(metavar="OUT", help="Also write a page with charts.")
    ] = None,
    cached_price: Annotated[float, Option(min=0, help="The price of a cached input token.")] = 0.1,
    new_price: Annotated[float, Option(min=0, help="The price of a new input token.")] = 1.25,
    encoding: Annotated[
        str | None, Option(help="Count with this tiktoken encoding, such as o200k_base.")
    ] = None,
    format: WireFormat = None,
    ledger_last: Annotated[
        bool, Option("--ledger-last", help="Include that policy on long conversations too.")
    ] = False,
    model: Annotated[
        str | None,
        Option(metavar="PROVIDER:NAME", help="Also ask this model for its next step."),
    ] = None,
    samples: Annotated[int, Option(min=1, help="With --model: how many requests to sample.")] = 20,
    max_tokens: Annotated[int, Option(min=1, help="With --model: the limit on a reply.")] = 4096,
    yes: Yes = False,
) -> None:
    """Compare Memory with five other policies on recorded conversations."""
    from loom.cli._asking import ModelOptions
    from loom.cli._replay import run
    from loom.replay import Prices

    prices = Prices(cached=cached_price, new=new_price)
    run(
        file,
        format=format,
        budgets=budget,
        prices=prices,
        encoding=encoding,
        as_json=as_json,
        html=html,
        ledger_last=ledger_last,
        model=None if model is None else ModelOptions(model, samples, max_tokens, yes),
    )


@app.command()
def check(
    file: File,
    fix: Annotated[str | None, Option(metavar="OUT", help="Write a repaired copy.")] = None,
    format: WireFormat = None,
) -> None:
    """Say why a provider would reject a history. Messages are numbered from 0."""
    from loom.cli._check import run

    raise typer.Exit(0 if run(file, format=format, fix=fix) else 1)


@threads.command("list")
def list_threads(database: Database, as_json: AsJson = False) -> None:
    """List the threads."""
    from loom.cli._threads import list_threads

    list_threads(database, as_json=as_json)


@threads.command()
def show(database: Database, thread: str) -> None:
    """Print a thread's status and latest state, as JSON."""
    from loom.cli._threads import show

    show(database, thread)


@threads.command()
def delete(database: Database, thread: str, yes: Yes = False) -> None:
    """Delete a thread and all of its checkpoints."""
    from loom.cli._threads import delete

    delete(database, thread, yes=yes)


@threads.command()
def prune(
    database: Database,
    older_than: Annotated[str, Option(metavar="AGE", help="Such as 90d. Units: s, m, h, d, w.")],
    include_unfinished: Annotated[
        bool, Option("--include-unfinished", help="Also delete paused and crashed threads.")
    ] = False,
    yes: Yes = False,
) -> None:
    """Delete the finished threads that were last saved long ago."""
    from loom.cli._threads import prune

    prune(database, older_than, include_unfinished=include_unfinished, yes=yes)
