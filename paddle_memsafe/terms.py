"""The fixed words of findings and records. Each member is also the string that stands for it in JSON."""

from __future__ import annotations

from enum import Enum
from typing import Union

__all__ = [
    "Cause",
    "Code",
    "Container",
    "DeviceKind",
    "Guard",
    "Phase",
    "Place",
    "Protection",
    "Refusal",
    "RunState",
    "SampleName",
    "Series",
    "Severity",
    "Sizes",
    "Term",
]


class Term(str, Enum):
    """Compares, prints and is serialised as its value, like `enum.StrEnum` from Python 3.11 on."""

    __str__ = str.__str__
    __repr__ = str.__repr__
    __format__ = str.__format__  # type: ignore[assignment]
    __hash__ = str.__hash__


class Severity(Term):
    """The worst comes first."""

    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


class Code(Term):
    """What a finding is about. docs/findings.md explains each."""

    PASTE_TOO_LARGE = "paste-too-large"
    INPUT_TOO_LARGE = "input-too-large"
    BATCH_TOO_LARGE = "batch-too-large"
    POLYGON_TOO_LARGE = "polygon-too-large"
    DENSE_GROUND_TRUTH = "dense-ground-truth"
    SHARED_MEMORY = "shared-memory"
    IGNORED_SETTING = "ignored-setting"
    MISSING_FILE = "missing-file"
    UNREADABLE_IMAGE = "unreadable-image"
    TRUNCATED_IMAGE = "truncated-image"
    SIZE_MISMATCH = "size-mismatch"
    BAD_LABEL = "bad-label"
    BAD_CONFIG = "bad-config"
    UNSUPPORTED = "unsupported"
    OOM = "oom"
    LEAK = "leak"
    SPIKE = "spike"
    WORKER_KILLED = "worker-killed"
    PROCESS_KILLED = "process-killed"
    PROCESS_CRASHED = "process-crashed"
    THROTTLED = "throttled"
    GPU_SPILL = "gpu-spill"
    SAMPLE_REPLACED = "sample-replaced"
    UNPROTECTED = "unprotected"
    BAD_RECORD = "bad-record"
    STALLED = "stalled"


class Phase(Term):
    """The phases of the trainers' loops. A user's own loop may name others."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "predict"


class DeviceKind(Term):
    CPU = "cpu"
    GPU = "gpu"
    """Also stands for any other accelerator, such as an NPU."""


class Container(Term):
    """What runs a container, and so knows why it ended."""

    KUBERNETES = "kubernetes"
    DOCKER = "docker"


class Cause(Term):
    """Why memory ran out. docs/explain.md explains each."""

    MASK_PASTE = "mask-paste"
    INPUT_TOO_LARGE = "input-too-large"
    BATCH_TOO_LARGE = "batch-too-large"
    POLYGON = "polygon"
    DENSE_GROUND_TRUTH = "dense-ground-truth"
    LEAK = "leak"
    OTHER_PROCESS = "other-process"
    OVERLOAD = "overload"
    DEVICE_FULL = "device-full"
    BROKEN_INSTALL = "broken-install"
    SHARED_MEMORY = "shared-memory"
    WORKER_KILLED = "worker-killed"
    PROCESS_KILLED = "process-killed"
    PROCESS_CRASHED = "process-crashed"
    TIME_LIMIT = "time-limit"
    UNDECIDED = "undecided"


class Refusal(Term):
    """Why a guard raised `BudgetError`."""

    DENSE_MASKS = "dense-masks"
    """Dense masks were asked for, and the result alone is too large."""
    NOT_ALLOWED = "not-allowed"
    """The input could be made to fit, but the `oversize` setting forbids the method."""
    NOTHING_FITS = "nothing-fits"
    UPLOAD = "upload"
    """Decoding and preparing the input would not fit, whatever the network."""
    BUSY = "busy"
    """Other calls held the memory for longer than `wait`, or hold part of what a step needs. It may succeed later."""


class Protection(Term):
    """A kind of guard that can be in place, whether or not it ever has to act."""

    MASKS = "masks"
    LARGE_INPUTS = "large-inputs"
    ASSIGNMENT = "label-assignment"
    BORDER_MAP = "border-map"
    TRUTH_MASKS = "truth-masks"
    RECOMPUTE = "recompute"
    OFFLOAD = "offload"

    @property
    def setting(self) -> str:
        """The setting that switches it on and off."""
        return _SETTING_OF_PROTECTION[self]


_SETTING_OF_PROTECTION = {
    Protection.MASKS: "paste",
    Protection.LARGE_INPUTS: "oversize",
    Protection.ASSIGNMENT: "targets",
    Protection.BORDER_MAP: "targets",
    Protection.TRUTH_MASKS: "targets",
    Protection.RECOMPUTE: "recompute",
    Protection.OFFLOAD: "offload",
}


class Guard(Term):
    """What a guard has done, in a record."""

    PASTED = "pasted"
    BANDED = "banded"
    TILED = "tiled"
    CAPPED = "capped"
    ASSIGNED = "assigned"
    RECOMPUTED = "recomputed"
    OFFLOADED = "offloaded"
    BORDER_MAP = "border-map"
    TRUTH_MASKS = "truth-masks"


class Place(Term):
    """Where memory grew, in a `leak` or `spike` finding."""

    GPU = "GPU"
    HOST = "host"
    WORKERS = "loader worker"
    LOADER = "loader"

    @property
    def device(self) -> DeviceKind:
        return DeviceKind.GPU if self is Place.GPU else DeviceKind.CPU


class Series(Term):
    """A number of bytes that is recorded over time."""

    RSS = "rss"
    """The resident size of the process."""
    CPU = "cpu"
    """The framework's tensors on the host."""
    GPU = "gpu"
    """The framework's tensors on the card."""
    GPU_RESERVED = "gpu_reserved"
    """Those, and what the framework has cached for later ones."""
    WORKERS = "workers"
    """The private memory of all loader workers."""
    HOST_USED = "host_used"
    HOST_CACHE = "host_cache"
    HOST_LIMIT = "host_limit"
    HIGH_USED = "high_used"
    HIGH_LIMIT = "high_limit"
    """The cgroup's `memory.high`, where the kernel begins to slow a process down."""
    COMMIT_USED = "commit_used"
    COMMIT_LIMIT = "commit_limit"
    """The most that Windows will promise: the system's limit, or a job object's if less is left under that."""
    RLIMIT = "rlimit"
    SHM_USED = "shm_used"
    SHM_LIMIT = "shm_limit"
    CARD_USED = "card_used"
    CARD_FREE = "card_free"
    CARD_LIMIT = "card_limit"
    CARD_OTHERS = "card_others"


class RunState(Term):
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    STOPPED = "stopped"
    """By the user or a scheduler, as with Ctrl-C."""
    KILLED = "killed"


Sizes = dict[Series, int]
"""Bytes by series. A series that could not be read is left out."""
SampleName = Union[str, int]
"""A sample's path, or else its index in the data set."""
