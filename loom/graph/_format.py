"""The format of a checkpoint, and what can be done with it without the state's type.

A checkpoint's data is one JSON object, called an entry. Empty members are left out.

    d   the patch to the state; in a thread's oldest checkpoint it sets the whole state
    s   the steps taken
    n   the step's unfinished nodes
    f   the step's finished nodes
    w   the joins that wait
    p   {node: [id, value]} for each pause
    c   {node: entry} for each subgraph and map under way

An unfinished parallel step adds these. A patch applies to the same view in the checkpoint before.
If there was none, `b` applies to this checkpoint's state and `v` to its base.

    b   the patch to the base, which is the state that the step began with
    v   {node: patch} for the views of unfinished nodes
    l   [[address, {node: count}]] for the items that later nodes appended
    m   marks, which version 1 wrote in place of the three above

A map has `i`: [count, first], in place of `f`. Its unfinished items are those in `n` and all from
`first` on.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from loom.codec import Json, apply_patch, dumps, loads
from loom.graph._checkpointer import Checkpoint
from loom.graph._errors import CheckpointError

Entry: TypeAlias = dict[str, Any]

PATCHES = ("d", "b", "v", "c")
"""The members of an entry that build on the checkpoint before."""

_BATCH = 64


def replay_state(thread: str, checkpoints: Sequence[Checkpoint]) -> Json:
    """Return the state at the last of a thread's checkpoints as JSON data, or None for none.

    Raises:
        CheckpointError: The checkpoints are damaged.
    """
    return replay(thread, checkpoints)["d"][1] if checkpoints else None


def fold_checkpoints(thread: str, checkpoints: Sequence[Checkpoint]) -> Checkpoint:
    """Return the last of a thread's checkpoints, rewritten so that it needs no earlier one.

    Raises:
        CheckpointError: The checkpoints are damaged.
    """
    return checkpoints[-1]._replace(data=dumps(replay(thread, checkpoints), large=True))


def parse(thread: str, checkpoints: Sequence[Checkpoint]) -> Iterator[Entry]:
    """Yield the checkpoints' entries."""
    for start in range(0, len(checkpoints), _BATCH):  # One call for many is twice as fast.
        texts = [checkpoint.data for checkpoint in checkpoints[start : start + _BATCH]]
        with _reporting_damage(thread):
            entries: Any = loads(b"[%s]" % b",".join(texts))
        yield from entries


def replay(thread: str, checkpoints: Sequence[Checkpoint]) -> Entry:
    """Return the last checkpoint's entry, with a whole value in place of each patch."""
    whole: Entry = {}
    with _reporting_damage(thread):
        for entry in parse(thread, checkpoints):
            _make_whole(entry, whole, None)
            whole = entry
        if "d" not in whole:
            raise LookupError("no checkpoint holds a state")
    return whole


@contextmanager
def _reporting_damage(thread: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The checkpoints of thread {thread!r} are damaged. Restore the database from a "
            "backup, or delete the thread."
        ) from error


def _make_whole(entry: Entry, earlier: Entry, outer: Any) -> None:
    """Replace the patches in `entry`, using up the whole values in `earlier`."""
    if "d" in entry:
        before = earlier["d"][1] if "d" in earlier else None
        entry["d"] = ["=", apply_patch(before, entry["d"], outer)]
    elif "d" in earlier:
        entry["d"] = earlier["d"]
    state = entry["d"][1] if "d" in entry else outer
    if "b" in entry:
        entry["b"] = _whole_view(entry["b"], earlier.get("b"), state)
        views, earlier_views = entry.get("v", {}), earlier.get("v", {})
        for name, patch in views.items():
            views[name] = _whole_view(patch, earlier_views.get(name), entry["b"][1])
    for name, child in entry.get("c", {}).items():
        _make_whole(child, earlier.get("c", {}).get(name, {}), state)


def _whole_view(patch: Any, earlier: Any, origin: Any) -> list[Any]:
    return ["=", apply_patch(earlier[1] if earlier else _copied(origin), patch)]


def _copied(data: Any) -> Any:
    """Copy as deep as patches reach: they never change an array's items."""
    if isinstance(data, dict):
        return {key: _copied(item) for key, item in data.items()}
    return list(data) if isinstance(data, list) else data
