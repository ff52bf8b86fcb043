"""The format of a checkpoint, and what can be done with one without knowing the state's type.

A checkpoint is a JSON object. Empty members are left out.

    s  steps taken          n  nodes to run        w  joins that wait     f  nodes finished
    d  the state's patch    p  {node: [id, value]} m  [branches' marks]   c  {node: the same}

The patch in a thread's oldest checkpoint sets the whole state. `c` lists every subgraph under way.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from loom.codec import Json, dumps
from loom.codec.patching import patch_data
from loom.graph._checkpointer import Checkpoint
from loom.graph.errors import CheckpointError

Entry: TypeAlias = dict[str, Any]

MISFIT = (AssertionError, AttributeError, LookupError, TypeError, ValueError)
"""What a patch raises on something that it was not made for."""


def parse(checkpoints: Sequence[Checkpoint]) -> Iterator[Entry]:
    for start in range(0, len(checkpoints), 64):  # One call for many is twice as fast.
        yield from json.loads(
            b"[%s]" % b",".join([c.data for c in checkpoints[start : start + 64]])
        )


def replay(thread: str, checkpoints: Sequence[Checkpoint]) -> Entry:
    """The last checkpoint, as it would be written if it were the first."""
    whole: Entry = {}
    try:
        for entry in parse(checkpoints):
            whole = _merge(whole, entry, None)
        assert "d" in whole
    except MISFIT as error:
        raise CheckpointError(
            f"The checkpoints of thread {thread!r} are damaged. Restore the database from a "
            "backup, or delete the thread."
        ) from error
    return whole


def replay_state(thread: str, checkpoints: Sequence[Checkpoint]) -> Json:
    """Return the state at the last of a thread's checkpoints as JSON data, or None for none."""
    return replay(thread, checkpoints)["d"][1] if checkpoints else None


def fold_checkpoints(thread: str, checkpoints: Sequence[Checkpoint]) -> Checkpoint:
    """Return the last of a thread's checkpoints, rewritten so that it needs no earlier one."""
    return checkpoints[-1]._replace(data=dumps(replay(thread, checkpoints)))


def _merge(whole: Entry, entry: Entry, outer: object) -> Entry:
    if "d" in entry:
        before = whole["d"][1] if "d" in whole else None
        entry["d"] = ["=", patch_data(before, entry["d"], outer)]
    elif "d" in whole:
        entry["d"] = whole["d"]
    if "c" in entry:
        state, earlier = entry["d"][1] if "d" in entry else outer, whole.get("c", {})
        for name, child in entry["c"].items():
            _merge(earlier.get(name, {}), child, state)
    return entry
