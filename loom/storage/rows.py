"""Reads and deletes a thread's rows."""

from collections.abc import Iterable
from zlib import crc32

from loom.errors import ConfigError
from loom.graph import Checkpoint, Location
from loom.storage.driver import Sql
from loom.storage.errors import FormatError

MAX_NAME_BYTES = 1000

# One statement, so that it sees one moment whatever is being written or pruned.
_READ = """
    SELECT c.number, c.stamp, c.crc, t.stamp,
           CASE WHEN c.number = :number AND c.stamp = :stamp THEN NULL ELSE c.data END
    FROM loom_threads t LEFT JOIN loom_checkpoints c ON c.thread = t.id AND c.number >= COALESCE(
        (SELECT k.number FROM loom_checkpoints k
         WHERE k.thread = t.id AND k.number = :number AND k.stamp = :stamp), 0)
    WHERE t.name = :name AND t.number > 0
    ORDER BY c.number"""


def check_name(thread: str) -> None:
    if not isinstance(thread, str) or not thread:
        raise ConfigError(f"A thread's name is a string that is not empty, unlike {thread!r}.")
    encoded = thread.encode("utf-8", "replace")
    if len(encoded) > MAX_NAME_BYTES or "\0" in thread or encoded.decode() != thread:
        raise ConfigError(
            f"A thread's name has at most {MAX_NAME_BYTES:,} bytes, and no NUL or lone surrogate."
        )


def read_checkpoints(sql: Sql, thread: str, known: Location | None) -> list[Checkpoint]:
    number, stamp = (known.checkpoint, known.stamp) if known else (0, 0)
    rows = sql(_READ, {"name": thread, "number": number, "stamp": stamp})
    if rows and not (
        rows[-1][1] == rows[-1][3]
        and rows[-1][0] - rows[0][0] == len(rows) - 1
        and all(r[4] is None or (type(r[4]) is bytes and crc32(r[4]) == r[2]) for r in rows)
    ):
        raise FormatError(
            f"Thread {thread!r} is damaged: a checkpoint is missing or altered. Restore the "
            "database from a backup, or delete the thread."
        )
    make = tuple.__new__  # Three times as fast as the class's own, for a row each step.
    return [make(Checkpoint, (row[0], row[1], row[4] or b"")) for row in rows]


def delete_threads(sql: Sql, ids: Iterable[int]) -> None:
    for thread in ids:
        sql("DELETE FROM loom_checkpoints WHERE thread = :id", {"id": thread})
        sql("DELETE FROM loom_threads WHERE id = :id", {"id": thread})
