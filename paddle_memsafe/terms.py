"""The fixed words of findings and records. Each member is also the string that stands for it in JSON."""

from __future__ import annotations

from enum import Enum

__all__ = ["Code", "DeviceKind", "Phase", "Severity", "Term"]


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
    SAMPLE_REPLACED = "sample-replaced"
    UNPROTECTED = "unprotected"
    BAD_RECORD = "bad-record"


class Phase(Term):
    """The phases of the trainers' loops. A user's own loop may name others."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "predict"


class DeviceKind(Term):
    CPU = "cpu"
    GPU = "gpu"
