"""The format of a checkpoint, and how a run's progress is written to it and read back.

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

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from attrs import Factory, frozen

from loom.codec import Codec, CodecError, Json, Stored, apply_patch, decode, dumps, encode, loads
from loom.graph._checkpointer import Checkpoint
from loom.graph._errors import CheckpointError
from loom.graph._merge import Branch, ParallelStep
from loom.graph._progress import Plan, Progress, item_names
from loom.graph._snapshot import Location, Pause, Snapshot

Entry: TypeAlias = dict[str, Any]

_PATCHES = ("d", "b", "v", "c")
"""The members of an entry that build on the checkpoint before."""

_BATCH = 64


@frozen(eq=False)
class Saved:
    """A `Progress` as storage has it. Nothing that a node can change is shared with it.

    Attributes:
        position: The entry without its patches.
        state: None in a subgraph or map that works on its parent's state.
        base: With `views`, the states of an unfinished parallel step.
        children: None for a subgraph or map that the reading graph does not have.
    """

    position: Entry
    state: Stored[Any] | None
    base: Stored[Any] | None = None
    views: dict[str, Stored[Any]] = Factory(dict)
    children: dict[str, "Saved | None"] = Factory(dict)

    def fits(self, plan: Plan) -> bool:
        """Say whether this is what `plan` would have read from storage."""
        if self.state is not None and self.state.codec != plan.codec:
            return False
        return all(
            child and (inner := _inner_plan(plan, name, child.position)) and child.fits(inner)
            for name, child in self.children.items()
        )

    def restore(self, prefix: str = "") -> Progress:
        """Make the progress that a run can go on from."""
        get = self.position.get
        progress = Progress(Branch(_copy(self.state)) if self.state else None, get("s", 0))
        progress.begin_step(tuple(get("n", ())), tuple(get("w", ())))
        progress.nodes += tuple(get("f", ()))
        progress.old_marks = get("m", [])
        if "i" in self.position:
            count, first = self.position["i"]
            progress.is_map, progress.nodes = True, item_names(count)
            progress.unfinished |= dict.fromkeys(progress.nodes[first:])
        for name, (pause_id, value) in get("p", {}).items():
            progress.paused[name] = Pause(pause_id, prefix + name, decode(value, Json))
        if self.base:
            progress.parallel = ParallelStep(
                _copy(self.base),
                {name: _copy(view) for name, view in self.views.items()},
                {tuple(address): dict(counts) for address, counts in get("l", ())},
            )
        for name, child in self.children.items():
            inner = child.restore(f"{prefix}{name}/") if child else Progress(None, known=False)
            progress.children[name] = inner
        return progress


_NOTHING_SAVED = Saved({}, None)


@frozen(eq=False)
class Head:
    """A checkpoint, decoded. `size` is about how many stored bytes it was made from."""

    location: Location
    saved: Saved
    size: int

    def snapshot(self) -> Snapshot[Any]:
        return self.saved.restore().snapshot(self.location)


def write(
    plan: Plan, progress: Progress, old: Saved | None, outer: Stored[Any] | None = None
) -> tuple[Entry, Saved]:
    """Return the entry that takes storage from `old` to `progress`, and what it then has."""
    old, position = old or _NOTHING_SAVED, _position(progress)
    entry, state, base, views = dict(position), None, None, {}
    if progress.branch is not None:
        value = progress.branch.state
        if old.state is None and progress.entered is not None:
            patch, state = plan.codec.write(value, None, entered=progress.entered, outer=outer)
        else:
            patch, state = plan.codec.write(value, old.state)
        if patch is not None:
            entry["d"] = patch
    merged = state or outer
    assert merged is not None
    if step := progress.parallel:
        patch, base = merged.codec.write(step.base, old.base or merged)
        entry["b"] = patch or {}
        for name, view in step.views.items():
            patch, views[name] = merged.codec.write(view, old.views.get(name) or base)
            entry.setdefault("v", {})[name] = patch or {}
    children: dict[str, Saved | None] = {}
    for name, child in progress.children.items():
        inner = plan if child.is_map else plan.subgraphs[name].plan
        child_entry, children[name] = write(inner, child, old.children.get(name), merged)
        entry.setdefault("c", {})[name] = child_entry
    return entry, Saved(position, state, base, views, children)


def read(plan: Plan, thread: str, checkpoints: Sequence[Checkpoint]) -> Head:
    """Decode the last of `checkpoints`, which start at the thread's oldest."""
    saved = _read_entry(plan, thread, _replay(thread, checkpoints), None)
    size = sum(len(checkpoint.data) for checkpoint in checkpoints)
    return Head(Location(thread, checkpoints[-1].number, checkpoints[-1].stamp), saved, size)


def read_after(plan: Plan, head: Head, checkpoints: Sequence[Checkpoint]) -> Iterator[Head]:
    """Decode each of the checkpoints that follow `head`. They share what did not change."""
    thread = head.location.thread
    for checkpoint, entry in zip(checkpoints, _parse(thread, checkpoints), strict=True):
        location = Location(thread, checkpoint.number, checkpoint.stamp)
        saved = _read_entry(plan, thread, entry, head.saved)
        head = Head(location, saved, head.size + len(checkpoint.data))
        yield head


def _read_entry(
    plan: Plan, thread: str, entry: Entry, old: Saved | None, outer: Stored[Any] | None = None
) -> Saved:
    def patched(codec: Codec[Any], patch: Any, before: Stored[Any] | None) -> Stored[Any]:
        if before is not None and not patch:
            return before
        try:
            return codec.read(patch, before, outer)
        except CodecError as error:
            raise CheckpointError(
                f"Thread {thread!r} does not fit the state's type. {error}. Nothing was changed: "
                "restore the type, or convert the data with with_checkpointer(..., migrate=)."
            ) from error

    old = old or _NOTHING_SAVED
    state = patched(plan.codec, entry["d"], old.state) if "d" in entry else old.state
    merged = state or outer
    assert merged is not None
    base = patched(merged.codec, entry["b"], old.base or merged) if "b" in entry else None
    views = {
        name: patched(merged.codec, patch, old.views.get(name) or base)
        for name, patch in entry.get("v", {}).items()
    }
    children: dict[str, Saved | None] = {}
    for name, child in entry.get("c", {}).items():
        inner, before = _inner_plan(plan, name, child), old.children.get(name)
        children[name] = _read_entry(inner, thread, child, before, merged) if inner else None
    position = {key: value for key, value in entry.items() if key not in _PATCHES}
    return Saved(position, state, base, views, children)


def _inner_plan(plan: Plan, name: str, entry: Entry) -> Plan | None:
    """Return the plan to read a node's nested entry with, or None if it has no such node."""
    if "i" in entry:
        return plan if name in plan.maps else None
    return plan.subgraphs[name].plan if name in plan.subgraphs else None


def _copy(stored: Stored[Any]) -> Any:
    return stored.codec.copy(stored.value)


def _position(progress: Progress) -> Entry:
    unfinished = list(progress.unfinished)
    position: Entry = {"s": progress.step, "n": unfinished, "w": progress.waiting}
    if progress.is_map:
        # Items start in order, so nearly all the unfinished ones are a row at the end. That row
        # begins with the first item that has every finished one before it.
        count = len(progress.nodes)
        finished = count - len(unfinished)
        row = bisect_left(range(len(unfinished)), finished, key=lambda i: int(unfinished[i]) - i)
        position |= {"n": unfinished[:row], "i": [count, finished + row]}
    else:
        position["f"] = [name for name in progress.nodes if name not in progress.unfinished]
    position["p"] = {name: _encoded(pause) for name, pause in progress.paused.items()}
    if step := progress.parallel:
        position["l"] = [
            [address, counts]
            for address, counts in step.later_items.items()
            if counts and all(type(key) in (str, int) for key in address)
        ]
    return {key: value for key, value in position.items() if value}


def _encoded(pause: Pause) -> list[Json]:
    try:
        return [pause.id, encode(pause.value, Json)]
    except CodecError as error:
        raise CodecError(f"The Interrupt of node {pause.node!r} is not JSON: {error}") from None


def replay_state(thread: str, checkpoints: Sequence[Checkpoint]) -> Json:
    """Return the state at the last of a thread's checkpoints as JSON data, or None for none.

    Raises:
        CheckpointError: The checkpoints are damaged.
    """
    return _replay(thread, checkpoints)["d"][1] if checkpoints else None


def fold_checkpoints(thread: str, checkpoints: Sequence[Checkpoint]) -> Checkpoint:
    """Return the last of a thread's checkpoints, rewritten so that it needs no earlier one.

    Raises:
        CheckpointError: The checkpoints are damaged.
    """
    return checkpoints[-1]._replace(data=dumps(_replay(thread, checkpoints), large=True))


def _parse(thread: str, checkpoints: Sequence[Checkpoint]) -> Iterator[Entry]:
    """Yield the checkpoints' entries."""
    for start in range(0, len(checkpoints), _BATCH):  # One call for many is twice as fast.
        texts = [checkpoint.data for checkpoint in checkpoints[start : start + _BATCH]]
        with _reporting_damage(thread):
            entries: Any = loads(b"[%s]" % b",".join(texts))
        yield from entries


def _replay(thread: str, checkpoints: Sequence[Checkpoint]) -> Entry:
    """Return the last checkpoint's entry, with a whole value in place of each patch."""
    whole: Entry = {}
    with _reporting_damage(thread):
        for entry in _parse(thread, checkpoints):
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
    if earlier:
        return ["=", apply_patch(earlier[1], patch)]
    # A "^" patch works on a copy, so `origin` stays as it is.
    return ["=", apply_patch(None, ["^", "origin", patch], {"origin": origin})]
