"""What `run --restarts` hands to the next attempt: where each of the script's trainings goes on from."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

__all__ = ["ResumePoint", "may_restart", "resume_environment", "resume_point"]

_VARIABLE = "PADDLE_MEMSAFE_RESUME"


class ResumePoint(NamedTuple):
    path: str
    """The checkpoint: a folder, or the name of its files without a suffix."""
    finished: int
    """How many epochs, or whatever else the trainer counts, were finished when it was saved."""
    best: Mapping[str, float]
    """The metrics of the best model so far. A trainer forgets them, and would save a worse model over that one."""


def resume_environment(points: Mapping[str, ResumePoint]) -> dict[str, str]:
    return {_VARIABLE: json.dumps(points)}


def may_restart() -> bool:
    """Whether this process is part of a run under `--restarts`."""
    return _VARIABLE in os.environ


def resume_point(training: str) -> ResumePoint | None:
    """None unless this process is part of a restart, and that training has a checkpoint."""
    point = json.loads(os.environ.get(_VARIABLE, "{}")).get(training)
    return ResumePoint(*point) if point else None
