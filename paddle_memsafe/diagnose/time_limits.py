"""Tells a kill by a time limit from a kill for memory. Both end in SIGKILL."""

from __future__ import annotations

import re

from ..findings import Finding
from ..terms import Cause, Code, Severity
from .kills import shows_a_kill
from .progress import has_progress

__all__ = ["time_limit_in"]

_LONGER_JOB = "Ask for more time, or resume from the last checkpoint in another job."
_COLLECTIVE = "Watchdog caught collective operation timeout"
_LIMITS = {
    "WORKER TIMEOUT": ("gunicorn", "A worker cannot answer gunicorn while Paddle runs. Start it with --timeout 300"),
    "HARAKIRI ON WORKER": ("uWSGI", "Raise uWSGI's harakiri setting."),
    "Hard time limit (": ("Celery", "Raise the task's time_limit."),
    "DUE TO TIME LIMIT": ("Slurm", _LONGER_JOB),
    "job killed: walltime": ("PBS", _LONGER_JOB),
    "TERM_RUNLIMIT": ("LSF", _LONGER_JOB),
    "longer than specified deadline": ("Kubernetes", "Raise activeDeadlineSeconds."),
    "longer than the specified deadline": ("Kubernetes", "Raise activeDeadlineSeconds."),
    "timeout: sending signal": ("timeout", "Give the timeout command a longer duration."),
    _COLLECTIVE: ("NCCL's watchdog", "One rank fell behind the others. Read the end of each rank's log."),
    "failed liveness probe": ("Kubernetes", "Raise the liveness probe's timeoutSeconds and failureThreshold."),
}
_KILLED_WORKER = re.compile(
    r"Worker (?:\(pid:|with pid )([0-9]{1,9})(?:\) was sent SIGKILL| was terminated due to signal 9)"
)


def time_limit_in(tail: str) -> Finding | None:
    """None unless a time limit explains the last kill in the end of a log."""
    at, sign = max((tail.rfind(sign), sign) for sign in _LIMITS)
    if at < 0 or has_progress(tail[at:]):
        return None
    # Ranks also wait in vain for one that was killed for memory.
    if sign == _COLLECTIVE and (shows_a_kill(tail[:at]) or not shows_a_kill(tail[at:])):
        return None
    killed = _KILLED_WORKER.findall(tail[at:])
    if killed and f"WORKER TIMEOUT (pid:{killed[-1]})" not in tail:
        return None
    killer, fix = _LIMITS[sign]
    message = (
        f"{killer} ended the process because it passed a time limit. That is not a kill for memory, though a machine "
        "that swaps is also slow."
    )
    return Finding(Code.PROCESS_KILLED, Severity.ERROR, message, fix, details={"cause": Cause.TIME_LIMIT})
