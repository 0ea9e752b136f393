"""What the processes of a run tell each other through the `Channel`."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Union

from ..findings import Finding
from ..records.lines import Setup
from ..shortages import Shortage
from ..terms import DeviceKind, Guard, RunState, SampleName
from ..traces import Trace

__all__ = [
    "AskedToStop",
    "BestModelSaved",
    "CheckpointBegun",
    "CheckpointMessage",
    "CheckpointSaved",
    "GuardActed",
    "GuardedCodeLoaded",
    "InputCapped",
    "LoaderFinding",
    "LoaderMessage",
    "LoaderSpike",
    "Message",
    "Origin",
    "RanksFailed",
    "RecordEnded",
    "RecordStarted",
    "SampleReplaced",
    "SettingsChosen",
    "TrainingBegun",
    "TrainingEnded",
    "UncaughtError",
    "UncaughtShortage",
    "Unprotected",
    "WorkerDied",
]


class Origin(NamedTuple):
    """Whom a loader loads for: a process, and the thread in it that runs the loop."""

    pid: int
    thread: int


# From the script to the supervisor.


@dataclass(frozen=True)
class GuardedCodeLoaded:
    """The script has imported or run code that the guards cover."""


@dataclass(frozen=True)
class SettingsChosen:
    """The trainer's config has been read. It may move the records, or switch them off."""

    monitor: bool
    log_dir: str


@dataclass(frozen=True)
class RecordStarted:
    pid: int
    path: str


@dataclass(frozen=True)
class RecordEnded:
    """Repeats the record's `end` line, in case the record could not be written."""

    pid: int
    state: RunState


@dataclass(frozen=True)
class Unprotected:
    """An `unprotected` finding, which the sender has already logged."""

    pid: int
    finding: Finding


@dataclass(frozen=True)
class UncaughtShortage:
    """An out-of-memory error that no watched loop saw."""

    pid: int
    shortage: Shortage
    trace: Trace
    setup: Setup


# From the script to the supervisor, for `--restarts`.


@dataclass(frozen=True)
class UncaughtError:
    """Any error that ends a process's main thread."""

    pid: int
    is_shortage: bool


@dataclass(frozen=True)
class AskedToStop:
    """A trainer has got Ctrl-C or SIGTERM. A SIGKILL may follow, from the trainer itself or from the sender."""


@dataclass(frozen=True)
class RanksFailed:
    """Paddle's launcher has seen a failure, and is about to end the other ranks."""

    statuses: Sequence[int]
    """Of the ranks that have failed so far. A signal's number is negative."""


@dataclass(frozen=True)
class TrainingBegun:
    pid: int


@dataclass(frozen=True)
class TrainingEnded:
    """In any way that the process could see, so not by a kill."""

    pid: int


@dataclass(frozen=True)
class CheckpointBegun:
    """Whatever was saved at this path is not whole any more."""

    path: str


@dataclass(frozen=True)
class CheckpointSaved:
    training: str
    path: str
    finished: int
    """How many of `unit`."""
    unit: str = "epoch"
    """What the trainer counts, and repeats if it is unfinished."""


@dataclass(frozen=True)
class BestModelSaved:
    training: str
    metrics: Mapping[str, float]


# From a loader to the loop that it feeds. If no loop is recorded, the supervisor takes them.


@dataclass(frozen=True)
class LoaderFinding:
    """A finding that the loader has already logged."""

    origin: Origin
    finding: Finding
    sent: float = field(default_factory=time.time)


@dataclass(frozen=True)
class LoaderSpike:
    """A worker briefly needed `bytes` more while it loaded `sample`."""

    origin: Origin
    sample: SampleName
    bytes: int
    sent: float = field(default_factory=time.time)


@dataclass(frozen=True)
class GuardActed:
    origin: Origin
    guard: Guard
    saved: int
    sent: float = field(default_factory=time.time)


@dataclass(frozen=True)
class WorkerDied:
    origin: Origin
    pid: int
    signal: int
    sent: float = field(default_factory=time.time)


# From a loader to the evaluation that it feeds.


@dataclass(frozen=True)
class InputCapped:
    """The sample was resized to fewer pixels than the config asks for, since those would not fit."""

    origin: Origin
    sample: str
    needed: int
    """The bytes that it would take at full size, on `device`."""
    device: DeviceKind
    budget: int


@dataclass(frozen=True)
class SampleReplaced:
    """The sample could not be loaded, and the data set returned another."""

    origin: Origin
    sample: SampleName


LoaderMessage = Union[GuardActed, LoaderFinding, LoaderSpike, WorkerDied]
CheckpointMessage = Union[CheckpointBegun, CheckpointSaved, BestModelSaved]
Message = Union[
    UncaughtError,
    AskedToStop,
    RanksFailed,
    TrainingBegun,
    TrainingEnded,
    CheckpointMessage,
    GuardedCodeLoaded,
    SettingsChosen,
    RecordStarted,
    RecordEnded,
    Unprotected,
    UncaughtShortage,
    LoaderMessage,
    InputCapped,
    SampleReplaced,
]
