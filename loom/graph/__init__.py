"""A small typed graph whose nodes return commands."""

from loom.graph._builder import Builder
from loom.graph._checkpoint import fold_checkpoints, replay_state
from loom.graph._checkpointer import Checkpoint, Checkpointer, Hold, ThreadCache
from loom.graph._commands import END, START, Command, Interrupt, Middleware, Node, Update
from loom.graph._errors import (
    CheckpointError,
    GraphBuildError,
    GraphError,
    NodeError,
    NodeTimeoutError,
    StepLimitError,
    ThreadBusyError,
    ThreadExistsError,
    ThreadLostError,
    ThreadMovedError,
    ThreadNotFoundError,
    ThreadPendingError,
    UpdateConflictError,
)
from loom.graph._events import Events
from loom.graph._graph import Graph
from loom.graph._runtime import Runtime, retry, runtime, timeout
from loom.graph._snapshot import Location, Pause, Snapshot
from loom.stream import CheckpointSaved, Custom, Event, NodeFinished, NodeStarted, Paused, emit

__all__ = [
    "END",
    "START",
    "Builder",
    "Checkpoint",
    "CheckpointError",
    "CheckpointSaved",
    "Checkpointer",
    "Command",
    "Custom",
    "Event",
    "Events",
    "Graph",
    "GraphBuildError",
    "GraphError",
    "Hold",
    "Interrupt",
    "Location",
    "Middleware",
    "Node",
    "NodeError",
    "NodeFinished",
    "NodeStarted",
    "NodeTimeoutError",
    "Pause",
    "Paused",
    "Runtime",
    "Snapshot",
    "StepLimitError",
    "ThreadBusyError",
    "ThreadCache",
    "ThreadExistsError",
    "ThreadLostError",
    "ThreadMovedError",
    "ThreadNotFoundError",
    "ThreadPendingError",
    "Update",
    "UpdateConflictError",
    "emit",
    "fold_checkpoints",
    "replay_state",
    "retry",
    "runtime",
    "timeout",
]
