"""Turns a run's progress into checkpoints and back, by the state's declared type."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

from attrs import Factory, frozen

from loom.codec import Codec, CodecError, Json, Stored, decode, encode
from loom.graph._checkpointer import Checkpoint
from loom.graph._errors import CheckpointError
from loom.graph._format import PATCHES, Entry, parse, replay
from loom.graph._merge import Branch, ParallelStep
from loom.graph._progress import Plan, Progress, item_names
from loom.graph._snapshot import Location, Pause, Snapshot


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
    saved = _read_entry(plan, thread, replay(thread, checkpoints), None)
    size = sum(len(checkpoint.data) for checkpoint in checkpoints)
    return Head(Location(thread, checkpoints[-1].number, checkpoints[-1].stamp), saved, size)


def read_after(plan: Plan, head: Head, checkpoints: Sequence[Checkpoint]) -> Iterator[Head]:
    """Decode each of the checkpoints that follow `head`. They share what did not change."""
    thread = head.location.thread
    for checkpoint, entry in zip(checkpoints, parse(thread, checkpoints), strict=True):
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
    position = {key: value for key, value in entry.items() if key not in PATCHES}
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
