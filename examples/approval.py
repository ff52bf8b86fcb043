"""A refund that pauses for approval, exits, and is resumed by a new process.

python examples/approval.py            # both halves, each in a process of its own
python examples/approval.py request    # or one at a time, on ./approval.db
python examples/approval.py approve    # or: deny
"""

import argparse
import os
import subprocess
import sys
import tempfile
from decimal import Decimal

import anyio
from attrs import evolve, frozen

from loom.graph import END, START, Builder, Command, Interrupt, Update
from loom.storage import open_database

THREAD = "refund-4471"


@frozen
class Refund:
    order: str = "4471"
    amount: Decimal = Decimal(0)
    approved: bool | None = None
    outcome: str = ""


async def price(refund: Refund) -> Command[Refund]:
    return Update(lambda r: evolve(r, amount=Decimal("120.00")))


async def settle(refund: Refund) -> Command[Refund]:
    if refund.approved is None:
        return Interrupt(f"Refund {refund.amount} for order {refund.order}?")
    outcome = f"Refunded {refund.amount}." if refund.approved else "Declined."
    return Update(lambda r: evolve(r, outcome=outcome))


async def main(action: str, database: str) -> None:
    async with open_database(database) as db:
        graph = (
            Builder(Refund)
            .add_node("price", price)
            .add_node("settle", settle)
            .add_sequence(START, "price", "settle", END)
            .with_checkpointer(db.checkpointer)
            .build()
        )
        if action == "request":
            paused = await graph.execute(Update(lambda _: Refund()), thread=THREAD, restart=True)
            print(f"[process {os.getpid()}] Paused: {paused.interrupts[0].value}")
            return
        waiting = await graph.load(THREAD)
        if waiting is None or not waiting.interrupts:
            sys.exit("Nothing is waiting for approval. Run `request` first.")
        answer = Update[Refund](lambda r: evolve(r, approved=action == "approve"))
        done = await graph.resume(THREAD, answer, at=waiting.location)
        print(f"[process {os.getpid()}] {done.state.outcome}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A refund that waits for approval.")
    parser.add_argument("action", nargs="?", choices=["request", "approve", "deny"])
    parser.add_argument("--db", default="approval.db", help="a SQLite path or PostgreSQL URL")
    options = parser.parse_args()
    if options.action:
        anyio.run(main, options.action, options.db)
    else:
        with tempfile.TemporaryDirectory() as folder:
            for half in ("request", "approve"):
                command = [sys.executable, __file__, half, "--db", f"{folder}/approval.db"]
                subprocess.run(command, check=True)
