"""Frames to checkpoint entries and back, by the state's declared type."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from attrs import evolve, frozen

from loom.codec import CodecError
from loom.codec.copying import detached
from loom.codec.decoding import decode_shape
from loom.codec.diffing import NO_GAPS, Gaps, diff, diff_from_outer, find_gaps
from loom.codec.hints import shape_of
from loom.codec.patching import patch_value
from loom.codec.shapes import JSON, Record
from loom.graph._checkpointer import Checkpoint
from loom.graph.branch import Branch
from loom.graph.errors import CheckpointError
from loom.graph.frame import Frame, Plan
from loom.graph.marks import Mark
from loom.graph.records import MISFIT, Entry, parse, replay
from loom.graph.snapshot import Location, Pause

Outer = tuple[object, Record]
"""The state around a subgraph, and its shape."""


@frozen(eq=False)
class Saved:
    """A frame as storage has it. Nothing else refers to the mutable parts of `state`.

    It is not `whole` if it was read by a graph that lacks one of its subgraphs.
    """

    position: Entry
    state: object
    shape: Record | None
    gaps: Gaps
    children: dict[str, "Saved"]
    whole: bool = True

    def fits(self, plan: Plan) -> bool:
        """Whether the states were decoded as the types that this graph declares."""
        return (
            self.whole
            and self.shape in (None, _shape(plan))
            and all(
                name in plan.subgraphs and child.fits(plan.subgraphs[name].plan)
                for name, child in self.children.items()
            )
        )

    def frame(self, prefix: str = "") -> Frame:
        get = self.position.get
        return Frame(
            Branch(detached(self.state, self.shape)) if self.shape else None,
            get("s", 0),
            tuple(get("n", ())),
            tuple(get("w", ())),
            tuple(get("f", ())),
            [Mark(node, tuple(path), *rest) for node, path, *rest in get("m", ())],
            {
                name: Pause(pause_id, prefix + name, decode_shape(value, JSON))
                for name, (pause_id, value) in get("p", {}).items()
            },
            {name: child.frame(f"{prefix}{name}/") for name, child in self.children.items()},
        )


@frozen(eq=False)
class Head:
    """A thread's newest checkpoint. `size` is about how many stored bytes it was made from."""

    location: Location
    saved: Saved
    size: int


def write(
    plan: Plan, frame: Frame, old: Saved | None, outer: Outer | None = None
) -> tuple[Entry, Saved]:
    """The entry that takes storage from `old` to `frame`, and what storage then has."""
    entry: Entry = {}
    state, shape = None, None
    if frame.branch is not None:
        state, shape = frame.branch.current(), _shape(plan)
        try:
            if frame.entered is not None and outer is not None:
                patch: object = diff_from_outer(frame.entered, state, shape, *outer)
            elif old is not None:
                patch = diff(old.state, state, shape, old.gaps)
            else:
                patch = ["=", shape.encode(state, 0)]
        except CodecError as error:
            raise error.under(shape.name) from error.__cause__
        if patch is not None:
            entry["d"] = patch
        state = detached(state, shape)
        outer = state, shape
    position, children = _position(frame), {}
    for name, child in frame.children.items():
        before = old.children.get(name) if old else None
        inner, children[name] = write(plan.subgraphs[name].plan, child, before, outer)
        entry.setdefault("c", {})[name] = inner
    return position | entry, Saved(position, state, shape, NO_GAPS, children)


def read(
    plan: Plan, thread: str, checkpoints: Sequence[Checkpoint], known: Head | None = None
) -> Head | None:
    """The head after `checkpoints`, which start at `known` or else at the thread's beginning."""
    if not checkpoints:
        return None
    size = sum([len(checkpoint.data) for checkpoint in checkpoints])
    if known is None or checkpoints[0].data:
        with no_collection():
            saved = _decoded(plan, thread, replay(thread, checkpoints))
    elif len(checkpoints) == 1:
        return known
    else:
        size, saved = size + known.size, known.saved
        for entry in parse(checkpoints[1:]):
            saved = _decoded(plan, thread, entry, saved)
    return Head(Location(thread, checkpoints[-1].number, checkpoints[-1].stamp), saved, size)


def read_each(
    plan: Plan, thread: str, checkpoints: Sequence[Checkpoint], first: int
) -> Iterator[Head]:
    """The head at each checkpoint from index `first` on. They share what did not change."""
    head = read(plan, thread, checkpoints[: first + 1])
    for index in range(first + 1, len(checkpoints) + 1):
        assert head is not None
        yield head
        pair = [checkpoints[index - 1]._replace(data=b""), *checkpoints[index : index + 1]]
        head = read(plan, thread, pair, head)


@contextmanager
def no_collection() -> Iterator[None]:
    """Loading makes many objects and no cycles, so each full collection would be wasted."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _decoded(
    plan: Plan, thread: str, entry: Entry, old: Saved | None = None, outer: object = None
) -> Saved:
    position = {key: value for key, value in entry.items() if key not in ("c", "d")}
    saved = evolve(old, position=position) if old else Saved(position, None, None, NO_GAPS, {})
    if (patch := entry.get("d")) is not None:
        shape = _shape(plan)
        try:
            state = patch_value(saved.state, patch, shape, outer)
        except MISFIT as error:
            problem = error.under(shape.name) if isinstance(error, CodecError) else repr(error)
            raise CheckpointError(
                f"Thread {thread!r} does not fit the state's type. {problem}. Nothing was "
                "changed: restore the type, or convert what checkpointer.read_state() gives."
            ) from error
        known = saved.gaps if saved.shape else dict.fromkeys(shape.fields)
        saved = Saved(position, state, shape, find_gaps(patch, shape, known), {})
    children = {}
    for name, child in entry.get("c", {}).items():
        if name in plan.subgraphs:
            before = old.children.get(name) if old else None
            around = saved.state if saved.shape else outer
            children[name] = _decoded(plan.subgraphs[name].plan, thread, child, before, around)
    return evolve(saved, children=children, whole=len(children) == len(entry.get("c", ())))


def _position(frame: Frame) -> Entry:
    paused: dict[str, Any] = {}
    for name, pause in frame.paused.items():
        try:
            paused[name] = [pause.id, JSON.encode(pause.value, 0)]
        except CodecError as error:
            raise error.under(f"The Interrupt of node {pause.node!r}, value") from None
    marks = frame.fan.marks() if frame.fan else frame.marks
    parts = (frame.step, frame.next, frame.waiting, frame.finished, marks, paused)
    return {key: part for key, part in zip("snwfmp", parts, strict=True) if part}


def _shape(plan: Plan) -> Record:
    shape = shape_of(plan.state_hint)
    assert isinstance(shape, Record)
    return shape
